#include "definedness.h"

#include <cstring>

namespace mindspeed_sim {
namespace {

constexpr uint32_t kUndefined = UINT32_MAX;

}  // namespace

void Definedness::Reset(const uint8_t* memory, int64_t bytes) {
    base_ = memory;
    shadow_.assign(bytes, 0xFF);
}

void Definedness::Mark(const uint8_t* at, int64_t bytes, bool defined) {
    std::memset(Shadow(at), defined ? 0 : 0xFF, bytes);
}

void Definedness::Require(const uint8_t* at, int64_t bytes, const Access& access) {
    if (const void* found = std::memchr(Shadow(at), 0xFF, bytes)) {
        const int64_t offset = static_cast<const uint8_t*>(found) - shadow_.data();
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
    const int64_t run = adjacent ? lanes : kBlockBytes / sizeof(Dst);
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

void Definedness::Propagate(const VectorInstruction& in, const Footprints& all, const Access& access) {
    if (all.dst.Empty()) return;
    switch (in.op) {
        case VectorOp::kDuplicate:
            return Mark(all.dst.address.at, all.dst.bytes, true);
        case VectorOp::kCopy:
            return void(std::memmove(Shadow(all.dst.address.at), Shadow(all.src0.address.at), all.dst.bytes));
        case VectorOp::kBrcb:
            for (int64_t value = 0; value < in.repeats * kBlocksPerRepeat; ++value) {
                const uint8_t* block = all.dst.At(value / kBlocksPerRepeat, value % kBlocksPerRepeat * kBlockBytes);
                Mark(block, kBlockBytes, Shadow<uint32_t>(all.src0.address.at)[value] == 0);
            }
            return;
        case VectorOp::kWholeReduceSum:
            for (int64_t repeat = 0; repeat < in.repeats; ++repeat) {
                bool defined = true;
                all.src0.ForEachRun(repeat, [&](const uint8_t* at, int64_t bytes) {
                    defined &= !std::memchr(Shadow(at), 0xFF, bytes);
                });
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
            const bool readsDst = in.op == VectorOp::kMulAddDst;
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
