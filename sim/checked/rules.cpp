#include "rules.h"

#include <cmath>
#include <unordered_set>
#include <vector>

#include "sim/chip.h"
#include "sim/launch.h"

namespace mindspeed_sim {
namespace {

void CheckFields(const VectorInstruction& in, const Access& access) {
    const int64_t lanesPerRepeat = LanesPerRepeat(in);
    if (IsCompare(in.op) && in.lanes % lanesPerRepeat != 0) {
        access.Fail("field out of range: a comparison covers whole repeats of " + std::to_string(lanesPerRepeat) +
                    " lanes, not " + std::to_string(in.lanes));
    }
    if (in.op == VectorOp::kShiftLeft || in.op == VectorOp::kShiftRight)
        access.RequireField("the shift", in.immediate.integer, 0, ElementBits(in.dst.type));
    if ((in.dst.type == Element::kInt4 || in.src0.type == Element::kInt4) && in.lanes % 2 != 0)
        access.Fail("field out of range: int4 lanes come in pairs");
    if (in.counted) {
        const int64_t most = in.op == VectorOp::kGather ? kMaxRepeats * lanesPerRepeat : INT32_MAX;
        return access.RequireField("the count", in.lanes, 0, most);
    }
    const bool packs = in.op == VectorOp::kGatherMask;
    if (!IsSort(in.op))
        access.RequireField("the mask", in.lanes, IsCompare(in.op) || packs, packs ? UINT32_MAX : lanesPerRepeat);
    access.RequireField("the repeat count", in.repeats, 0, packs ? UINT16_MAX : kMaxRepeats);
    const int64_t mostBlockStride = IsBinary(in.op) || IsSelect(in.op) || packs ? UINT8_MAX : UINT16_MAX;
    const int64_t mostRepeatStride = IsReduction(in.op) || in.op == VectorOp::kBrcb || in.blocks || packs ? UINT16_MAX
                                     : in.op == VectorOp::kCopy                                           ? 4095
                                                                                                          : UINT8_MAX;
    for (const VectorOperand* operand : {&in.dst, &in.src0, &in.src1}) {
        access.RequireField("a block stride", operand->blockStride, operand == &in.dst, mostBlockStride);
        access.RequireField("a repeat stride", operand->repeatStride, 0,
                            operand == &in.src1 ? UINT8_MAX : mostRepeatStride);
    }
}

bool Intersect(const Footprint& a, const Footprint& b) {
    return !a.Empty() && !b.Empty() && a.address.at < b.End() && b.address.at < a.End();
}

// A repeat's source is its destination or is apart from it, and no repeat reads what an earlier one wrote.
void CheckOverlap(const Footprint& dst, const Footprint& src, bool mayCoincide, bool mayChain, const Access& access) {
    if (!Intersect(dst, src)) return;
    // A result that is smaller than its source may take the start of it.
    const bool fits = dst.bytes <= src.bytes && dst.blockStep == src.blockStep;
    const bool inPlace = mayCoincide && fits && dst.address.at == src.address.at && dst.repeatStep == src.repeatStep;
    const bool apart = src.repeats == 1 || src.At(1, 0) > src.At(0, src.bytes - 1);
    if (inPlace && (apart || mayChain)) return;
    const uint8_t* first = dst.address.at;
    std::vector<int16_t> writtenBy((dst.End() - first) / kBlockBytes + 1, -1);
    for (int64_t repeat = 0; repeat < dst.repeats; ++repeat) {
        const bool coincide = mayCoincide && fits && dst.At(repeat, 0) == src.At(repeat, 0);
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
    if (in.op == VectorOp::kGatherMask || in.op == VectorOp::kGatherb) {
        const bool inPlace = in.op == VectorOp::kGatherMask && all.dst.address.at == all.src0.address.at &&
                             all.src0.blockStep == kBlockBytes &&
                             (in.repeats == 1 || all.src0.repeatStep * in.repeats >= all.dst.bytes);
        if ((Intersect(all.dst, all.src0) && !inPlace) || Intersect(all.dst, all.bits))
            access.Fail("partial overlap of a source and the destination");
        return;
    }
    // A call whose page in the manual allows no overlap has none.
    const bool mayCoincide = in.op != VectorOp::kBrcb && in.op != VectorOp::kGather &&
                             in.op != VectorOp::kTransposeImage && !IsSort(in.op) && !IsCompare(in.op);
    const bool accumulates = in.op == VectorOp::kAdd || in.op == VectorOp::kSub || in.op == VectorOp::kMul ||
                             in.op == VectorOp::kMax || in.op == VectorOp::kMin || in.op == VectorOp::kAddRelu;
    const bool mayChain =
        accumulates && in.dst.type != Element::kInt16 && (in.dst.repeatStride == 0 || in.src1.repeatStride == 0);
    CheckOverlap(all.dst, all.src0, mayCoincide, false, access);
    CheckOverlap(all.dst, all.src1, mayCoincide, mayChain, access);
    CheckOverlap(all.dst, all.bits, false, false, access);
    if (ReadsDestination(in.op) && all.dst.repeatStep < all.dst.bytes)
        CheckOverlap(all.dst, all.dst, true, false, access);
}

Footprint GatherSource(const VectorInstruction& in, const Footprint& list, const Access& access) {
    const auto* offsets = reinterpret_cast<const uint32_t*>(in.src1.address.at);
    const int64_t bytes = in.op == VectorOp::kGatherb ? kBlockBytes : ElementBytes(in.dst.type);
    int64_t reach = 0;
    for (int64_t lane = 0; lane < list.bytes / Field{sizeof(uint32_t)}; ++lane) {
        const int64_t offset = int64_t{offsets[lane]} + static_cast<uint32_t>(in.immediate.integer);
        if (offset % bytes != 0) access.Fail("misaligned address: an offset is no multiple of the element size");
        reach = std::max<int64_t>(reach, offset + bytes);
    }
    return {in.src0.address, 1, 0, reach};
}

// The manual gives no order for NaN, nor for lists that are not sorted.
void CheckScores(const VectorInstruction& in, const Footprint& src, const Access& access) {
    const bool merges = in.op == VectorOp::kMrgSort;
    const int64_t step = merges ? 2 : 1;
    for (int64_t repeat = 0; repeat < src.repeats; ++repeat) {
        const float* score = reinterpret_cast<const float*>(src.At(repeat, 0));
        for (int64_t i = 0; i < src.bytes / Field{sizeof(float)}; i += step) {
            if (std::isnan(score[i])) access.Fail("undefined order: a score is NaN");
            if (merges && i > 0 && score[i] > score[i - step]) access.Fail("undefined order: a list is not sorted");
        }
    }
}

struct Alignments {
    uint32_t dst;
    uint32_t sources;
};

Alignments AlignmentsOf(const VectorInstruction& in) {
    const VectorOp op = in.op;
    if (op == VectorOp::kGetCmpMask) return {kBlockBytes / 2, kBlockBytes};
    if (op == VectorOp::kSort32) return {kRepeatBytes, kRepeatBytes / 2};
    const int64_t results = IsReduction(op) ? LanesPerRepeat(in) / ReducedLanes(in) * ResultBytes(in) : kBlockBytes;
    return {std::min<uint32_t>(results, kBlockBytes), kBlockBytes};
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
    const Alignments alignments = AlignmentsOf(in);
    CheckPlacement(all.dst, "dst", alignments.dst, access);
    CheckPlacement(all.src1, "src1", alignments.sources, access);
    CheckPlacement(all.bits, "the bits", kBlockBytes, access);
    if (in.op == VectorOp::kGather || in.op == VectorOp::kGatherb) all.src0 = GatherSource(in, all.src1, access);
    CheckPlacement(all.src0, "src0", alignments.sources, access);
    CheckOverlaps(in, all, access);
    if (in.op == VectorOp::kSort32) CheckScores(in, all.src0, access);
    return all;
}

Footprint CheckRules(const SortedList& list, const VectorInstruction& merge, const Access& access) {
    access.RequireField("a list's length", list.length, 0, 4095);
    const Footprint entries = FootprintOf(list, merge);
    CheckPlacement(entries, "a list", sizeof(SortEntry), access);
    if (Intersect(FootprintsOf(merge).dst, entries)) access.Fail("partial overlap of a source and the destination");
    CheckScores(merge, entries, access);
    return entries;
}

// Within a repeat all is read before anything is written.
void CheckListedBlocks(const VectorInstruction& in, const Access& access) {
    for (int64_t i = 0; i < 2 * kListedBlocks; ++i)
        CheckPlacement(FootprintOfListed(i, in), "a listed block", kBlockBytes, access);
    std::unordered_set<const uint8_t*> written;
    for (int64_t repeat = 0; repeat < in.repeats; ++repeat) {
        for (int64_t i = kListedBlocks; i < 2 * kListedBlocks; ++i) {
            if (written.count(FootprintOfListed(i, in).At(repeat, 0)) != 0)
                access.Fail("partial overlap: a repeat reads what an earlier repeat wrote");
        }
        for (int64_t i = 0; i < kListedBlocks; ++i) written.insert(FootprintOfListed(i, in).At(repeat, 0));
    }
}

void CheckRules(const CopyInstruction& copy, const Access& access) {
    access.RequireField("the block count", copy.bursts, 0, 4095);
    access.RequireField("the block length", copy.bytes, 0, 2097151);
    const Footprint local = FootprintOf(copy);
    access.RequireField("the stride in global memory", copy.globalPitch - copy.bytes, 0, UINT32_MAX);
    access.RequireField("the stride in the unified buffer", (copy.localPitch - local.bytes) / kBlockBytes, 0,
                        UINT32_MAX);
    if (!CurrentCore().IsCube()) CheckPlacement(local, "the local tensor", kBlockBytes, access);
}

}  // namespace mindspeed_sim
