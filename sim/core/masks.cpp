#include "masks.h"

#include "ascendc/vector/move.h"
#include "footprint.h"

namespace mindspeed_sim {
namespace {

// Copy alone keeps its repeat count under a counter mask. Each repeat takes all the lanes, however many blocks they
// fill.
void CopyLongRepeats(VectorInstruction in, int64_t lanes, void (*run)(const VectorInstruction&)) {
    for (; lanes > 0; lanes -= in.lanes, in.continues = true) {
        in.lanes = std::min(lanes, LanesPerRepeat(in));
        run(in);
        for (VectorOperand* operand : {&in.dst, &in.src0}) operand->address.at += operand->blockStride * kRepeatBytes;
    }
}

}  // namespace

Field LeadingLanes(uint64_t low, uint64_t high, Site site) {
    if ((low & (low + 1)) != 0 || (high & (high + 1)) != 0 || (high != 0 && low != UINT64_MAX))
        Fault("sim/ takes only masks whose lanes start at 0 and have no gap", site);
    return __builtin_popcountll(low) + __builtin_popcountll(high);
}

void ApplyMask(VectorInstruction in, MaskRegister& mask, void (*run)(const VectorInstruction&)) {
    if (in.lanes != kLanesOfRegister) mask.lanes = in.lanes;
    const int64_t perRepeat = LanesPerRepeat(in);
    if (!mask.counts) {
        in.lanes = std::min(mask.lanes, perRepeat);
        return run(in);
    }
    if (in.op == VectorOp::kCopy) return CopyLongRepeats(in, mask.lanes, run);
    for (int64_t left = mask.lanes; left > 0; left -= in.repeats * in.lanes, in.continues = true) {
        in.lanes = std::min(left, perRepeat);
        in.repeats = std::min(left / in.lanes, kMaxRepeats);
        run(in);
        const Footprints done = FootprintsOf(in);
        in.dst.address.at = done.dst.At(in.repeats, 0);
        in.src0.address.at = done.src0.At(in.repeats, 0);
        in.src1.address.at = done.src1.At(in.repeats, 0);
        in.bits.at = done.bits.At(in.repeats, 0);
    }
}

uint64_t IssueGatherMask(VectorInstruction in) {
    int64_t kept = 0;
    if (in.mode != 0) {
        const auto [first, step] = PatternOf(in);
        kept = (in.lanes - first + step - 1) / step * in.repeats;
    }
    const Footprint bits = FootprintsOf(in).bits;
    // Bits outside their buffer are not read here. Checked mode reports them.
    for (int64_t repeat = 0; !bits.Empty() && bits.End() <= bits.address.end && repeat < in.repeats; ++repeat) {
        const auto* words = reinterpret_cast<const uint64_t*>(bits.At(repeat, 0));
        for (int64_t lane = 0; lane < in.lanes; lane += 64)
            kept += __builtin_popcountll(words[lane / 64] << std::max<int64_t>(lane + 64 - in.lanes, 0));
    }
    in.immediate.integer = kept;
    Issue(in);
    CurrentCore().mask.counts = false;
    return kept;
}

}  // namespace mindspeed_sim
