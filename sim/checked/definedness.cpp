#include "definedness.h"

#include <cstring>

namespace mindspeed_sim {
namespace {

constexpr uint32_t kUndefined = UINT32_MAX;

bool AllZero(const uint8_t* at, int64_t bytes) {
    return bytes <= 0 || (*at == 0 && std::memcmp(at, at + 1, bytes - 1) == 0);
}

}  // namespace

void Definedness::Reset(const uint8_t* memory, int64_t bytes) {
    base_ = memory;
    selects_ = false;
    reach_ = 0;
    shadow_.assign(bytes, 0xFF);
}

void Definedness::Mark(const uint8_t* at, int64_t bytes, bool defined) {
    reach_ = std::max(reach_, at + bytes - base_);
    std::memset(Shadow(at), defined ? 0 : 0xFF, bytes);
}

void Definedness::Require(const uint8_t* at, int64_t bytes, const Access& access) {
    if (!AllZero(Shadow(at), bytes)) {
        const int64_t offset =
            std::find_if(Shadow(at), Shadow(at + bytes), [](uint8_t bits) { return bits != 0; }) - shadow_.data();
        access.Fail("the value at byte " + std::to_string(offset) +
                    " of the unified buffer depends on uninitialised memory");
    }
}

template <typename Dst, typename Src>
void Definedness::Elementwise(const Footprints& all, bool readsDst) {
    const Footprint& second = all.src1.Empty() ? all.src0 : all.src1;
    const int64_t lanes = all.dst.bytes / sizeof(Dst);
    const bool adjacent =
        all.dst.blockStep == kBlockBytes && all.src0.blockStep == kBlockBytes && second.blockStep == kBlockBytes;
    const int64_t run = adjacent ? lanes : kBlockBytes / std::max(sizeof(Dst), sizeof(Src));
    const Dst kept = readsDst ? Dst(kUndefined) : 0;
    for (int64_t repeat = 0; repeat < all.dst.repeats; ++repeat) {
        for (int64_t first = 0; first < lanes; first += run) {
            Dst* dst = Shadow<Dst>(all.dst.At(repeat, first * sizeof(Dst)));
            const Src* a = Shadow<Src>(all.src0.At(repeat, first * sizeof(Src)));
            const Src* b = Shadow<Src>(second.At(repeat, first * sizeof(Src)));
            const int64_t count = std::min(run, lanes - first);
            for (int64_t lane = 0; lane < count; ++lane)
                dst[lane] = (a[lane] | b[lane] | (dst[lane] & kept)) ? Dst(kUndefined) : 0;
        }
    }
}

void Definedness::Compare(const Footprints& all) {
    const Footprint& second = all.src1.Empty() ? all.src0 : all.src1;
    for (int64_t repeat = 0; repeat < all.dst.repeats; ++repeat) {
        for (int64_t block = 0; block < all.dst.bytes; ++block) {
            const uint32_t* a = Shadow<uint32_t>(all.src0.At(repeat, block * kBlockBytes));
            const uint32_t* b = Shadow<uint32_t>(second.At(repeat, block * kBlockBytes));
            uint8_t bits = 0;
            for (int lane = 0; lane < 8; ++lane) bits |= ((a[lane] | b[lane]) != 0) << lane;
            *Shadow(all.dst.At(repeat, block)) = bits;
        }
    }
}

// Junk on the side that is not chosen does not reach dst.
void Definedness::Select(const Footprints& all) {
    for (int64_t repeat = 0; repeat < all.dst.repeats; ++repeat) {
        for (int64_t byte = 0; byte < all.dst.bytes; byte += sizeof(float)) {
            const uint8_t* bits = all.bits.At(repeat, byte / kBlockBytes);
            const int bit = 1 << byte % kBlockBytes / sizeof(float);
            const Footprint& chosen = *bits & bit ? all.src0 : all.src1;
            const bool undefined =
                (*Shadow(bits) & bit) || (!chosen.Empty() && *Shadow<uint32_t>(chosen.At(repeat, byte)));
            *Shadow<uint32_t>(all.dst.At(repeat, byte)) = undefined ? kUndefined : 0;
        }
    }
}

void Definedness::KeepSelectScratchFree(const VectorInstruction& in, const Footprints& all, const Access& access) {
    selects_ |= IsSelect(in.op);
    for (const Footprint* footprint : {&all.dst, &all.src0, &all.src1, &all.bits}) {
        if (!footprint->Empty()) reach_ = std::max(reach_, footprint->address.end - base_);
    }
    if (selects_ && reach_ > static_cast<int64_t>(shadow_.size() - kSelectScratchBytes)) {
        access.Fail("buffer overflow: a buffer reaches byte " + std::to_string(reach_) +
                    ", and Select overwrites the last 8 KiB of the unified buffer");
    }
}

void Definedness::Propagate(const VectorInstruction& in, const Footprints& all, const Access& access) {
    if (all.dst.Empty()) return;
    KeepSelectScratchFree(in, all, access);
    if (IsCompare(in.op)) return Compare(all);
    if (IsSelect(in.op)) return Select(all);
    switch (in.op) {
        case VectorOp::kSort32:
        case VectorOp::kMrgSort:
            // Junk could be NaN, and would decide where every other entry goes.
            for (const Footprint& source : {all.src0, all.src1})
                source.ForEachRun([&](const uint8_t* at, int64_t bytes) { Require(at, bytes, access); });
            [[fallthrough]];
        case VectorOp::kDuplicate:
            return all.dst.ForEachRun([this](const uint8_t* at, int64_t bytes) { Mark(at, bytes, true); });
        case VectorOp::kCopy:
            return void(std::memmove(Shadow(all.dst.address.at), Shadow(all.src0.address.at), all.dst.bytes));
        case VectorOp::kBrcb:
            for (int64_t value = 0; value < in.repeats * kBlocksPerRepeat; ++value) {
                const uint8_t* block = all.dst.At(value / kBlocksPerRepeat, value % kBlocksPerRepeat * kBlockBytes);
                Mark(block, kBlockBytes, Shadow<uint32_t>(all.src0.address.at)[value] == 0);
            }
            return;
        case VectorOp::kWholeReduceSum:
        case VectorOp::kWholeReduceMax:
            for (int64_t repeat = 0; repeat < in.repeats; ++repeat) {
                bool defined = true;
                all.src0.ForEachRun(repeat,
                                    [&](const uint8_t* at, int64_t bytes) { defined &= AllZero(Shadow(at), bytes); });
                Mark(all.dst.At(repeat, 0), sizeof(float), defined);
            }
            return;
        case VectorOp::kGather:
            Require(all.src1.address.at, all.src1.bytes, access);
            for (int64_t lane = 0; lane < in.lanes; ++lane) {
                const uint32_t offset = reinterpret_cast<const uint32_t*>(all.src1.address.at)[lane];
                Shadow<uint32_t>(all.dst.address.at)[lane] =
                    *Shadow<uint32_t>(all.src0.address.at + in.immediate.integer + offset);
            }
            return;
        default:
            const bool readsDst = ReadsDestination(in.op);
            const bool wideSource = ElementBytes(in.src0.type) == 4;
            if (ElementBytes(in.dst.type) == 4) {
                return wideSource ? Elementwise<uint32_t, uint32_t>(all, readsDst)
                                  : Elementwise<uint32_t, uint16_t>(all, readsDst);
            }
            return wideSource ? Elementwise<uint16_t, uint32_t>(all, readsDst)
                              : Elementwise<uint16_t, uint16_t>(all, readsDst);
    }
}

}  // namespace mindspeed_sim
