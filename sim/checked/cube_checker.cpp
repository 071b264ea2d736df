#include "cube_checker.h"

#include <cstring>
#include <numeric>

#include "core/cube_unit.h"

namespace mindspeed_sim {
namespace {

// A product of at least this many fractals needs no barrier before the next one adds to it.
constexpr int64_t kSelfOrderingFractals = 10;

Footprint Whole(LocalAddress address, int64_t bytes) {
    return {address, 1, 0, bytes};
}

void RequireWholeStrips(int64_t cols, const Access& access) {
    access.RequireField("nSize", cols, 0, 4095);
    if (cols % kFractalSide != 0)
        access.Fail("field out of range: nSize is " + std::to_string(cols) + ", and must be a multiple of 16");
}

}  // namespace

void CubeChecker::Reset(uint8_t* buffers) {
    base_ = buffers;
    shadow_.assign(kCubeBufferBytes, 0xFF);
}

void CubeChecker::RequireUnitsEmpty() const {
    if (passed_) Fault("Mmad: unpaired flag: the kernel ends with no Fixpipe for its unit flags", passed_->site);
}

bool CubeChecker::Undefined(const uint8_t* at, int64_t bytes) {
    return std::memchr(Shadow(at), 0xFF, bytes) != nullptr;
}

void CubeChecker::Use(const Footprint& footprint, Buffer buffer, uint32_t alignment, bool write, const Access& access) {
    if (footprint.Empty()) return;
    const BufferSpan& span = SpanOf(buffer);
    const std::string operand = std::string("the operand in ") + span.name;
    const uint8_t* start = base_ + span.offset;
    if (footprint.address.end <= start || footprint.address.end > start + span.bytes)
        access.Fail("wrong buffer: an operand must lie in " + std::string(span.name));
    if (const int64_t offset = footprint.address.at - start; offset % alignment != 0) {
        access.Fail("misaligned address: " + operand + " lies at byte " + std::to_string(offset) +
                    ", and needs a multiple of " + std::to_string(alignment));
    }
    if (footprint.End() > footprint.address.end) {
        access.Fail("buffer overflow: " + operand + " reaches " +
                    std::to_string(footprint.End() - footprint.address.end) + " bytes past the end of its buffer");
    }
    ordering_.Touch(footprint, write, access, span.name);
}

void CubeChecker::Check(const FractalCopy& copy) {
    const Access access = ordering_.Begin("DataCopy Nd2Nz", copy.site, Pipe::kMte2);
    // One row has no use for the strides between rows.
    const int64_t least = copy.rows > 1;
    access.RequireField("nValue", copy.rows, 0, 16384);
    access.RequireField("dValue", copy.cols, 0, UINT16_MAX);
    access.RequireField("srcDValue", copy.globalPitch, least, UINT16_MAX);
    access.RequireField("dstNzNStride", copy.rowStride, least, 16384);
    access.RequireField("dstNzC0Stride", copy.blockStride, 1, 16384);
    // Two blocks meet if some rows reach just as far as some strips.
    const int64_t reach = std::lcm(copy.rowStride, copy.blockStride);
    if (copy.rows > 1 && reach < copy.rows * copy.rowStride && reach < Fractals(copy.cols) * copy.blockStride)
        access.Fail("undefined order: two blocks go to the same place in L1");
    const Footprint local{copy.local, Fractals(copy.cols), copy.blockStride * kBlockBytes, copy.rows * kBlockBytes,
                          copy.rowStride * kBlockBytes};
    Use(local, Buffer::kL1, kBlockBytes, true, access);
    for (int64_t row = 0; row < (local.Empty() ? 0 : copy.rows); ++row) {
        const bool defined = global_.Read(copy.global + row * copy.globalPitch * 2, copy.cols * 2, access, ordering_);
        for (int64_t block = 0; block < local.repeats; ++block)
            std::memset(Shadow(local.At(block, row * kBlockBytes)), defined ? 0 : 0xFF, kBlockBytes);
    }
}

void CubeChecker::Check(const CopyInstruction& copy, const Access& access) {
    if (!copy.wholeBlocks) access.Fail("wrong core: sim/ copies only whole blocks to L1");
    const Footprint local = FootprintOf(copy);
    Use(local, Buffer::kL1, kBlockBytes, true, access);
    for (int64_t burst = 0; burst < copy.bursts; ++burst) {
        const bool defined = global_.Read(copy.global + burst * copy.globalPitch, copy.bytes, access, ordering_);
        std::memset(Shadow(local.At(burst, 0)), defined ? 0 : 0xFF, copy.bytes);
    }
}

void CubeChecker::Check(const FractalLoad& load) {
    const Access access = ordering_.Begin("LoadData", load.site, Pipe::kMte1);
    access.RequireField("repeatTimes", load.repeats, 0, UINT8_MAX);
    access.RequireField("srcStride", load.srcStride, 0, UINT16_MAX);
    access.RequireField("dstGap", load.dstGap, 0, UINT16_MAX);
    const Buffer target = load.dst.end > base_ + SpanOf(Buffer::kL0B).offset ? Buffer::kL0B : Buffer::kL0A;
    Use({load.src, load.repeats, load.srcStride * kFractalBytes, kFractalBytes}, Buffer::kL1, kBlockBytes, false,
        access);
    Use({load.dst, load.repeats, (load.dstGap + 1) * kFractalBytes, kFractalBytes}, target, kFractalBytes, true,
        access);
    FractalLoad shadow = load;
    shadow.dst.at = Shadow(load.dst.at);
    shadow.src.at = Shadow(load.src.at);
    Cube().load(shadow);
}

void CubeChecker::Check(const CubeMultiply& in) {
    const Access access = ordering_.Begin("Mmad", in.site, Pipe::kCube);
    for (const Field size : {in.m, in.n, in.k}) access.RequireField("m, n or k", size, 0, 4095);
    if (in.m == 0 || in.n == 0 || in.k == 0) return;
    if (in.unit != UnitFlag::kOff) {
        if (passed_) access.Fail("deadlock: the unit flags still wait for a Fixpipe");
        ordering_.Imply(Pipe::kFix, Pipe::kCube);
        if (in.unit == UnitFlag::kPass) passed_ = in;
    }
    const auto [m, n, k] = std::tuple(Fractals(in.m), Fractals(in.n), Fractals(in.k));
    Use(Whole(in.a, in.m == 1 ? k * kBlockBytes : m * k * kFractalBytes), Buffer::kL0A, kFractalBytes, false, access);
    Use(Whole(in.b, n * k * kFractalBytes), Buffer::kL0B, kFractalBytes, false, access);
    Use(Whole(in.c, m * n * 2 * kFractalBytes), Buffer::kL0C, 2 * kFractalBytes, true, access);
    if ((in.m / kFractalSide) * (in.n / kFractalSide) >= kSelfOrderingFractals)
        ordering_.Imply(Pipe::kCube, Pipe::kCube);
    Propagate(in);
}

// Junk in a row of a spoils that row of c, and junk in a column of b that column. What lies past m or n is junk.
void CubeChecker::Propagate(const CubeMultiply& in) {
    const auto spoiled = [&](auto blockAt, int64_t index, int64_t size) {
        for (int64_t step = 0; index < size && step < Fractals(in.k); ++step) {
            if (Undefined(blockAt(index, step), 2 * std::min(kFractalSide, in.k - step * kFractalSide))) return true;
        }
        return index >= size;
    };
    const auto a = [&](int64_t row, int64_t step) {
        return in.m == 1 ? in.a.at + step * kBlockBytes : in.A(row, step);
    };
    const auto b = [&](int64_t col, int64_t step) { return in.B(col, step); };
    std::vector<uint32_t> columns(Fractals(in.n) * kFractalSide);
    for (size_t col = 0; col < columns.size(); ++col) columns[col] = spoiled(b, col, in.n) ? UINT32_MAX : 0;
    const uint32_t kept = in.accumulate ? UINT32_MAX : 0;
    for (int64_t row = 0; row < Fractals(in.m) * kFractalSide; ++row) {
        const uint32_t whole = spoiled(a, row, in.m) ? UINT32_MAX : 0;
        for (int64_t strip = 0; strip < Fractals(in.n); ++strip) {
            auto* c = reinterpret_cast<uint32_t*>(Shadow(in.C(row, strip)));
            for (int64_t col = 0; col < kFractalSide; ++col)
                c[col] = (c[col] & kept) | whole | columns[strip * kFractalSide + col];
        }
    }
}

void CubeChecker::Check(const ResultCopy& copy) {
    const Access access = ordering_.Begin("Fixpipe", copy.site, Pipe::kFix);
    RequireWholeStrips(copy.cols, access);
    access.RequireField("mSize", copy.rows, 0, 8192);
    access.RequireField("srcStride", copy.stripStride, 0, UINT16_MAX);
    access.RequireField("dstStride", copy.globalPitch, 1, UINT32_MAX);
    const Footprint local{copy.local, Fractals(copy.cols), copy.stripStride * kResultRowBytes,
                          copy.rows * kResultRowBytes};
    if (copy.unit != UnitFlag::kOff) {
        if (!passed_ || passed_->c.at != copy.local.at || passed_->m != copy.rows || passed_->n != copy.cols)
            access.Fail("deadlock: no Mmad has set the unit flags of just these rows and columns");
        ordering_.Imply(Pipe::kCube, Pipe::kFix);
        passed_.reset();
    }
    Use(local, Buffer::kL0C, kResultRowBytes, false, access);
    const int64_t bytes = copy.cols * ElementBytes(copy.type);
    for (int64_t row = 0; row < (local.Empty() ? 0 : copy.rows); ++row) {
        const uint8_t* global = copy.global + row * copy.globalPitch * ElementBytes(copy.type);
        if (!global_.Write(global, bytes, access, ordering_) && copy.atomicAdd)
            access.Fail("the atomic add depends on uninitialised memory");
        // Junk may fill up the last fractal. It stays junk in global memory.
        int64_t cols = copy.cols;
        const auto isJunk = [&](int64_t col, int64_t count) {
            return Undefined(copy.At(row, col / kFractalSide) + col % kFractalSide * sizeof(float),
                             count * sizeof(float));
        };
        while (cols > copy.cols - kFractalSide + 1 && isJunk(cols - 1, 1)) --cols;
        if (const int64_t kept = cols * ElementBytes(copy.type); kept < bytes)
            global_.Spoil(global + kept, bytes - kept, access);
        for (int64_t col = 0; col < cols; col += kFractalSide) {
            if (isJunk(col, std::min(kFractalSide, cols - col)))
                access.Fail("row " + std::to_string(row) + " of the result depends on uninitialised memory");
        }
    }
}

void CubeChecker::Check(const ResultToL1& copy) {
    const Access access = ordering_.Begin("Fixpipe", copy.site, Pipe::kFix);
    RequireWholeStrips(copy.cols, access);
    access.RequireField("mSize", copy.rows, 0, UINT16_MAX);
    access.RequireField("srcStride", copy.srcStripStride, 0, UINT16_MAX);
    access.RequireField("dstStride", copy.dstStripStride, std::max<int64_t>(copy.rows, 1), UINT32_MAX);
    const int64_t strips = Fractals(copy.cols);
    Use({copy.src, strips, copy.srcStripStride * kResultRowBytes, copy.rows * kResultRowBytes}, Buffer::kL0C,
        kResultRowBytes, false, access);
    Use({copy.dst, strips, copy.dstStripStride * kBlockBytes, copy.rows * kBlockBytes}, Buffer::kL1, kBlockBytes, true,
        access);
    for (int64_t strip = 0; strip < strips; ++strip) {
        const auto* from = reinterpret_cast<const uint32_t*>(Shadow(copy.From(0, strip)));
        std::copy_n(from, copy.rows * kFractalSide, reinterpret_cast<uint16_t*>(Shadow(copy.To(0, strip))));
    }
}

}  // namespace mindspeed_sim
