// From the cube's products to the logits of a softmax: the scale, the soft cap and the mask. Rows are whole repeats.
#pragma once

#include "../common/vector/select.h"
#include "row_io.h"

namespace mindspeed_ops {

class Logits {
public:
    // Mask and MaskTail overwrite this much of `scratch`.
    static constexpr uint32_t kScratchFloats = kMaxCoreRows * (kBlockFloats + 1 + 2);

    __aicore__ __inline__ Logits(AscendC::TPipe& pipe, const AttentionPlan& plan, const Floats& scratch)
        : plan_(plan),
          counting_(AllocateFloats(pipe, kMaxCoreRows)),
          lanes_(AllocateFloats(pipe, kRepeatFloats)),
          twos_(AllocateFloats(pipe, kRepeatFloats)),
          spreadBounds_(scratch),
          bounds_(scratch[kMaxCoreRows * kBlockFloats]),
          bits_(bounds_[kMaxCoreRows].ReinterpretCast<uint8_t>()) {
        for (int32_t i = 0; i < static_cast<int32_t>(kBlockFloats); ++i) counting_.SetValue(i, static_cast<float>(i));
        for (int32_t known = kBlockFloats; known < static_cast<int32_t>(kMaxCoreRows); known *= 2)
            AscendC::Adds(counting_[known], counting_, static_cast<float>(known), known);
        AscendC::Duplicate(twos_, 2.0f, kRepeatFloats);
    }

    // With a soft cap, `slopes` gets its derivative if it is given.
    __aicore__ __inline__ void ScaleAndCap(const Floats& scores, const Tile& tile,
                                           const Floats* slopes = nullptr) const {
        const int32_t count = tile.Count();
        const float cap = plan_.softcap;
        AscendC::Muls(scores, scores, cap > 0 ? 2 * plan_.scale / cap : plan_.scale, count);
        if (!(cap > 0)) return;
        // tanh(x) = 1 - u, and its derivative is u (2 - u), with u = 2 / (exp(2 x) + 1).
        AscendC::Exp(scores, scores, count);
        AscendC::Adds(scores, scores, 1.0f, count);
        const AscendC::BinaryRepeatParams fromTwos(1, 1, 1, 8, 0, 8);
        Repeat<Arithmetic::kDiv>(scores, twos_, scores, kRepeatFloats, count / kRepeatFloats, fromTwos);
        if (slopes != nullptr) {
            Repeat<Arithmetic::kSub>(*slopes, twos_, scores, kRepeatFloats, count / kRepeatFloats, fromTwos);
            AscendC::Mul(*slopes, *slopes, scores, count);
        }
        AscendC::Muls(scores, scores, -cap, count);
        AscendC::Adds(scores, scores, cap, count);
    }

    // The tile's corner is that row and key of its sequence. Only the repeats that an edge of the mask touches cost
    // anything.
    __aicore__ __inline__ void Mask(const Floats& scores, const Tile& tile, const Visibility& visibility, int64_t row,
                                    int64_t key) {
        if (visibility.SeesAll({row, row + tile.rows}, {key, key + tile.cols})) return;
        const int64_t slope = visibility.slope, corner = row - slope * key;
        if (slope != slope_) AscendC::Muls(lanes_, counting_, ToFloat(slope_ = slope), kRepeatFloats);
        for (uint32_t col = 0; col < tile.cols; col += kRepeatFloats) {
            // r - slope * j runs over these, within the repeats at this column.
            const int64_t start = corner - slope * col;
            const int64_t least = start - slope * (kRepeatFloats - 1), most = start + tile.rows - 1;
            if (most < visibility.first || least >= visibility.last) {
                AscendC::Duplicate(scores[col], -kInfinity, uint64_t{kRepeatFloats}, tile.rows, 1, RowBlocks(tile));
                continue;
            }
            if (least < visibility.first) KeepLanes(scores[col], tile, AscendC::CMPMODE::LE, start - visibility.first);
            if (most >= visibility.last) KeepLanes(scores[col], tile, AscendC::CMPMODE::GT, start - visibility.last);
        }
    }

    // This also masks the junk that fills each row up to its pitch. Where it stands for hidden keys, that costs
    // nothing.
    __aicore__ __inline__ void MaskWithTail(const Floats& scores, const Tile& tile, const Visibility& visibility,
                                            int64_t row, int64_t key) {
        const bool hidesTail = row + tile.rows - 1 - visibility.slope * (key + tile.cols) < visibility.first;
        Mask(scores, hidesTail ? TileOf(tile.rows, tile.pitch) : tile, visibility, row, key);
        if (!hidesTail) MaskTail(scores, tile);
    }

    __aicore__ __inline__ void MaskTail(const Floats& scores, const Tile& tile) const {
        if (tile.cols == tile.pitch) return;
        AscendC::Compares(bits_, counting_, ToFloat(tile.cols % kRepeatFloats), AscendC::CMPMODE::LT,
                          uint64_t{kRepeatFloats}, tile.rows, AscendC::UnaryRepeatParams(1, 1, 8, 0));
        KeepBits(scores[tile.pitch - kRepeatFloats], tile);
    }

private:
    __aicore__ __inline__ static uint32_t RowBlocks(const Tile& tile) { return tile.pitch / kBlockFloats; }

    // Keeps lane c of row i where slope * c compares so with i + offset.
    __aicore__ __inline__ void KeepLanes(const Floats& scores, const Tile& tile, AscendC::CMPMODE mode,
                                         int64_t offset) const {
        AscendC::Adds(bounds_, counting_, ToFloat(offset), tile.rows);
        Spread(spreadBounds_, bounds_, tile);
        AscendC::Compare(bits_, lanes_, spreadBounds_, mode, uint64_t{kRepeatFloats}, tile.rows,
                         AscendC::BinaryRepeatParams(1, 1, 0, 8, 0, 1));
        KeepBits(scores, tile);
    }

    __aicore__ __inline__ void KeepBits(const Floats& scores, const Tile& tile) const {
        AscendC::Select(scores, bits_, scores, -kInfinity, AscendC::SELMODE::VSEL_TENSOR_SCALAR_MODE,
                        uint64_t{kRepeatFloats}, tile.rows,
                        AscendC::BinaryRepeatParams(1, 1, 1, RowBlocks(tile), RowBlocks(tile), 8));
    }

    const AttentionPlan& plan_;
    // 0, 1, 2 and so on, and the same times slope_.
    Floats counting_;
    Floats lanes_;
    Floats twos_;
    Floats spreadBounds_;
    Floats bounds_;
    Bits bits_;
    int64_t slope_ = 0;
};

}  // namespace mindspeed_ops
