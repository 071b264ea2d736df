#include "rules.h"

#include <cmath>
#include <vector>

#include "sim/chip.h"
#include "sim/launch.h"

namespace mindspeed_sim {
namespace {

constexpr int64_t kMaxRepeats = 255;

void CheckFields(const VectorInstruction& in, const Access& access) {
    const int64_t lanesPerRepeat = kRepeatBytes / std::max(ElementBytes(in.dst.type), ElementBytes(in.src0.type));
    if (IsCompare(in.op) && in.lanes % lanesPerRepeat != 0) {
        access.Fail("field out of range: a comparison covers whole repeats of 64 lanes, not " +
                    std::to_string(in.lanes));
    }
    if (in.counted) {
        const int64_t most = in.op == VectorOp::kGather ? kMaxRepeats * lanesPerRepeat : INT32_MAX;
        return access.RequireField("the count", in.lanes, 0, most);
    }
    if (!IsSort(in.op)) access.RequireField("the mask", in.lanes, IsCompare(in.op), lanesPerRepeat);
    access.RequireField("the repeat count", in.repeats, 0, kMaxRepeats);
    const int64_t mostBlockStride = IsBinary(in.op) || IsSelect(in.op) ? UINT8_MAX : UINT16_MAX;
    const int64_t mostRepeatStride = IsReduction(in.op) || in.op == VectorOp::kBrcb ? UINT16_MAX : UINT8_MAX;
    for (const VectorOperand* operand : {&in.dst, &in.src0, &in.src1}) {
        access.RequireField("a block stride", operand->blockStride, operand == &in.dst, mostBlockStride);
        access.RequireField("a repeat stride", operand->repeatStride, 0, mostRepeatStride);
    }
}

bool Intersect(const Footprint& a, const Footprint& b) {
    return !a.Empty() && !b.Empty() && a.address.at < b.End() && b.address.at < a.End();
}

// A repeat's source is its destination or is apart from it, and no repeat reads what an earlier one wrote.
void CheckOverlap(const Footprint& dst, const Footprint& src, bool mayCoincide, bool mayChain, const Access& access) {
    if (!Intersect(dst, src)) return;
    const bool sameShape = dst.bytes == src.bytes && dst.blockStep == src.blockStep;
    const uint8_t* first = dst.address.at;
    std::vector<int16_t> writtenBy((dst.End() - first) / kBlockBytes + 1, -1);
    for (int64_t repeat = 0; repeat < dst.repeats; ++repeat) {
        const bool coincide = mayCoincide && sameShape && dst.At(repeat, 0) == src.At(repeat, 0);
        const auto refuse = [&](bool sameRepeat, const char* what) {
            src.ForEachRun(repeat, [&](const uint8_t* start, int64_t bytes) {
                for (const uint8_t* at = start; at < start + bytes; at += kBlockBytes) {
                    if (at < first || at >= dst.End()) continue;
                    const int16_t writer = writtenBy[(at - first) / kBlockBytes];
                    if (sameRepeat ? writer == repeat : writer >= 0) access.Fail(what);
                }
            });
        };
        if (!mayChain) refuse(false, "partial overlap: a repeat reads what an earlier repeat wrote");
        dst.ForEachRun(repeat, [&](const uint8_t* start, int64_t bytes) {
            std::fill(&writtenBy[(start - first) / kBlockBytes],
                      &writtenBy[(start + bytes - 1 - first) / kBlockBytes] + 1, repeat);
        });
        if (!coincide) refuse(true, "partial overlap of a source and the destination");
    }
}

void CheckOverlaps(const VectorInstruction& in, const Footprints& all, const Access& access) {
    const bool mayCoincide = in.op != VectorOp::kBrcb && in.op != VectorOp::kGather && !IsSort(in.op);
    const bool accumulates = in.op == VectorOp::kAdd || in.op == VectorOp::kSub || in.op == VectorOp::kMul ||
                             in.op == VectorOp::kMax || in.op == VectorOp::kMin;
    const bool mayChain = accumulates && (in.dst.repeatStride == 0 || in.src1.repeatStride == 0);
    CheckOverlap(all.dst, all.src0, mayCoincide, false, access);
    CheckOverlap(all.dst, all.src1, mayCoincide, mayChain, access);
    CheckOverlap(all.dst, all.bits, false, false, access);
    if (ReadsDestination(in.op) && all.dst.repeatStep < all.dst.bytes)
        CheckOverlap(all.dst, all.dst, true, false, access);
}

Footprint GatherSource(const VectorInstruction& in, const Access& access) {
    const auto* offsets = reinterpret_cast<const uint32_t*>(in.src1.address.at);
    int64_t reach = 0;
    for (int64_t lane = 0; lane < in.lanes; ++lane) {
        const int64_t offset = int64_t{offsets[lane]} + static_cast<uint32_t>(in.immediate.integer);
        if (offset % sizeof(float) != 0)
            access.Fail("misaligned address: an offset is no multiple of the element size");
        reach = std::max<int64_t>(reach, offset + sizeof(float));
    }
    return {in.src0.address, 1, 0, reach};
}

// The manual gives no order for NaN, nor for lists that are not sorted.
void CheckScores(const VectorInstruction& in, const Footprint& src, const Access& access) {
    const bool merges = in.op == VectorOp::kMrgSort;
    const int64_t step = merges ? 2 : 1;
    for (int64_t repeat = 0; repeat < in.repeats; ++repeat) {
        const float* score = reinterpret_cast<const float*>(src.At(repeat, 0));
        for (int64_t lane = 0; lane < in.lanes; ++lane, score += step) {
            if (std::isnan(*score)) access.Fail("undefined order: a score is NaN");
            if (merges && lane % (in.lanes / kMergedLists) > 0 && *score > score[-step])
                access.Fail("undefined order: a list is not sorted");
        }
    }
}

struct Alignments {
    uint32_t dst;
    uint32_t sources;
};

Alignments AlignmentsOf(VectorOp op) {
    if (op == VectorOp::kSort32) return {kRepeatBytes, kRepeatBytes / 2};
    if (op == VectorOp::kMrgSort) return {kBlockBytes, sizeof(SortEntry)};
    return {IsReduction(op) ? ElementBytes(Element::kFloat32) : kBlockBytes, kBlockBytes};
}

}  // namespace

void CheckPlacement(const Footprint& footprint, const char* operand, uint32_t alignment, const Access& access) {
    if (footprint.Empty()) return;
    const LocalAddress& address = footprint.address;
    if (address.end == nullptr) access.Fail(std::string("buffer overflow: ") + operand + " has no buffer");
    if (const int64_t offset = address.at - CurrentCore().unifiedBuffer; offset % alignment != 0) {
        access.Fail(std::string("misaligned address: ") + operand + " lies at byte " + std::to_string(offset) +
                    " of the unified buffer, and needs a multiple of " + std::to_string(alignment));
    }
    if (footprint.End() > address.end) {
        access.Fail(std::string("buffer overflow: ") + operand + " reaches " +
                    std::to_string(footprint.End() - address.end) + " bytes past the end of its buffer");
    }
}

Footprints CheckRules(const VectorInstruction& in, const Access& access) {
    if (in.op == VectorOp::kRsqrt || in.op == VectorOp::kReciprocal) {
        access.Fail("imprecise instruction: the chip gives about three digits; use Sqrt and Div");
    }
    CheckFields(in, access);
    Footprints all = FootprintsOf(in);
    const Alignments alignments = AlignmentsOf(in.op);
    CheckPlacement(all.dst, "dst", alignments.dst, access);
    CheckPlacement(all.src1, "src1", alignments.sources, access);
    CheckPlacement(all.bits, "the bits", kBlockBytes, access);
    if (in.op == VectorOp::kGather) all.src0 = GatherSource(in, access);
    CheckPlacement(all.src0, "src0", alignments.sources, access);
    CheckOverlaps(in, all, access);
    if (IsSort(in.op)) CheckScores(in, all.src0, access);
    return all;
}

void CheckRules(const CopyInstruction& copy, const Access& access) {
    access.RequireField("the block count", copy.bursts, 0, 4095);
    access.RequireField("the block length", copy.bytes, 0, 2097151);
    const Footprint local = FootprintOf(copy);
    access.RequireField("the stride in global memory", copy.globalPitch - copy.bytes, 0, UINT32_MAX);
    access.RequireField("the stride in the unified buffer", (copy.localPitch - local.bytes) / kBlockBytes, 0,
                        UINT32_MAX);
    CheckPlacement(local, "the local tensor", kBlockBytes, access);
}

}  // namespace mindspeed_sim
