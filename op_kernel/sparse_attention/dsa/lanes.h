// What the vector cores do alike in several of these kernels.
#pragma once

#include "../../common/cube/block.h"
#include "../../common/vector/reduce.h"
#include "../../common/vector/select.h"
#include "../../common/vector/sort.h"
#include "../../common/vector/tile_io.h"
#include "plan.h"

namespace mindspeed_ops::dsa {

constexpr float kMinusInfinity = -__builtin_inff();
// A maximum stops here, so that an absent score less an absent maximum is -inf and not NaN.
constexpr float kLowest = -3.0e38f;
constexpr float kTiny = 1.0e-37f;

__aicore__ __inline__ Tile RowOf(uint32_t cols) {
    return {0, 0, 1, cols, RoundUp(cols, kPitchMultiple)};
}

// In a launch that has no work for the cube, all the vector cores share it alike.
__aicore__ __inline__ int64_t VectorCores() {
    return AscendC::GetBlockNum() * kVectorsPerCube;
}

// How many lanes of `values` have their bit set. Those are packed into dst.
__aicore__ __inline__ uint32_t Pack(const Floats& dst, const Floats& values, const Bits& bits, uint32_t lanes) {
    uint64_t kept = 0;
    AscendC::GatherMask(dst, values, bits.ReinterpretCast<uint32_t>(), true, lanes,
                        AscendC::GatherMaskParams(1, 1, 0, 0), kept);
    return kept;
}

// Clears those of `bits` that are clear in `other`.
__aicore__ __inline__ void Intersect(const Bits& bits, const Bits& other, uint32_t lanes) {
    const auto words = bits.ReinterpretCast<uint16_t>();
    AscendC::And(words, words, other.ReinterpretCast<uint16_t>(), static_cast<int32_t>(lanes / 16));
}

// The indexer's score: sums += the sum over the band's heads of weight * relu(score). It overwrites the scores.
__aicore__ __inline__ void AddHeads(const Floats& sums, const Floats& scores, const Floats& weightBlocks,
                                    const Tile& band) {
    AscendC::Relu(scores, scores, band.Count());
    Scale(scores, PerRow(weightBlocks[band.row * kBlockFloats]), band);
    AccumulateRows(sums, scores, band);
}

// Reads any run of the lists' slots as floats, and tells which of them name a key.
class ListReader {
public:
    __aicore__ __inline__ ListReader(AscendC::TPipe& pipe, const KeyLists& lists, uint32_t capacity)
        : keys(AllocateFloats(pipe, capacity)),
          listed(AllocateBits(pipe, capacity)),
          lists_(lists),
          below_(AllocateBits(pipe, capacity)) {
        pipe.InitBuffer(queue_, 1, capacity * sizeof(int64_t));
    }

    // Slots count through all the lists. Each fetch must be taken before the next.
    __aicore__ __inline__ void Fetch(int64_t first, uint32_t count) {
        count_ = count;
        if (count == 0) return;
        const Bytes raw = queue_.AllocTensor<uint8_t>();
        const uint32_t words = count * lists_.indexBytes / sizeof(float);
        Matrix{At(lists_.indices) + first * lists_.indexBytes, words, kFloat32}.CopyIn(raw, RowOf(words));
        queue_.EnQue(raw);
    }

    // `lanes` is whole repeats. Those past the fetched slots are padding.
    __aicore__ __inline__ void Take(uint32_t lanes) {
        if (count_ < lanes) AscendC::Duplicate(keys, -1.0f, lanes);
        if (count_ > 0) {
            Bytes raw = queue_.DeQue<uint8_t>();
            if (lists_.indexBytes == sizeof(int32_t)) {
                AscendC::Cast(keys, raw.ReinterpretCast<int32_t>(), AscendC::RoundMode::CAST_RINT, count_);
            } else {
                AscendC::Cast(keys, raw.ReinterpretCast<int64_t>(), AscendC::RoundMode::CAST_RINT, count_);
            }
            queue_.FreeTensor(raw);
        }
        Where(listed, keys, AscendC::CMPMODE::GE, 0.0f, lanes);
        Where(below_, keys, AscendC::CMPMODE::LT, static_cast<float>(lists_.keys), lanes);
        Intersect(listed, below_, lanes);
    }

    // Reads `count` slots of one list. They may reach past its end.
    __aicore__ __inline__ void Read(int64_t query, uint32_t first, uint32_t count) {
        Fetch(query * lists_.length + first, first < lists_.length ? Least(count, lists_.length - first) : 0);
        Take(RoundUp(count, kRepeatFloats));
    }

    const Floats keys;
    const Bits listed;

private:
    const KeyLists& lists_;
    Bits below_;
    AscendC::TQue<AscendC::TPosition::VECIN, 1> queue_;
    uint32_t count_ = 0;
};

// A stable sort of scores with a label each, the highest first. Sort32 needs its operands on 256 bytes, so a kernel
// makes this first.
class EntrySorter {
public:
    __aicore__ __inline__ EntrySorter(AscendC::TPipe& pipe, uint32_t capacity)
        : scores(AllocateFloats(pipe, 2 * capacity)),
          labels(scores[capacity]),
          spare_(AllocateFloats(pipe, 2 * capacity)) {}

    // The sort takes a power of two.
    __aicore__ __inline__ static uint32_t LanesFor(uint32_t count) {
        uint32_t lanes = kRepeatFloats;
        while (lanes < count) lanes *= 2;
        return lanes;
    }

    // Returns the (score, label) entries, which may have overwritten the scores and the labels.
    __aicore__ __inline__ Floats Sort(uint32_t lanes) const {
        Floats sorted = spare_, unused = scores;
        SortRuns(sorted, scores, labels, lanes);
        for (uint32_t length = kSortLength; length < lanes;) {
            length *= MergeWays(lanes / length);
            Merge(unused, sorted, length, lanes / length);
            const Floats merged = unused;
            unused = sorted;
            sorted = merged;
        }
        return sorted;
    }

    const Floats scores;
    const Floats labels;

private:
    Floats spare_;
};

}  // namespace mindspeed_ops::dsa
