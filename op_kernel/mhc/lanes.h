// Small values of up to 64 tokens, in lanes: each value is a repeat, in which each token has a lane.
#pragma once

#include "../common/vector/matrix.h"
#include "tiling.h"

namespace mindspeed_ops {

// `rows` values of these tokens, in a matrix that has a column for each token.
__aicore__ __inline__ Tile LaneTile(uint32_t rows, const Range& tokens) {
    return {0, tokens.begin, rows, static_cast<uint32_t>(tokens.Size()), kTokenLanes};
}

__aicore__ __inline__ Range FirstLanes(const Range& tokens) {
    return {tokens.begin, Least<int64_t>(tokens.begin + kTokenLanes, tokens.end)};
}

// Moves values between lanes and matrices that have a row for each token.
class LaneIo {
public:
    __aicore__ __inline__ LaneIo(AscendC::TPipe& pipe, uint32_t mostValues)
        : ramp_(AllocateFloats(pipe, kBlockFloats)),
          offsets_(AllocateFloats(pipe, mostValues * kTokenLanes)),
          rows_(AllocateFloats(pipe, mostValues * kTokenLanes)) {
        for (int32_t i = 0; i < static_cast<int32_t>(kBlockFloats); ++i) ramp_.SetValue(i, static_cast<float>(i));
    }

    // An absent matrix reads as zeros.
    __aicore__ __inline__ void Read(const Floats& lanes, const Matrix& src, const Range& tokens) {
        const int32_t width = static_cast<int32_t>(src.width), count = width * kTokenLanes;
        if (!src.Present()) return AscendC::Duplicate(lanes, 0.0f, count);
        Load(rows_, src, Dense(src, tokens), offsets_);
        Transpose(lanes, rows_, kTokenLanes, width, count);
    }

    __aicore__ __inline__ void Write(const Matrix& dst, const Floats& lanes, const Range& tokens) {
        const Tile dense = Dense(dst, tokens);
        Transpose(rows_, lanes, static_cast<int32_t>(dst.width), kTokenLanes, dense.Count());
        Store(dst, rows_, dense, offsets_);
    }

    // Two buffers of `mostValues` repeats, which are free between calls.
    __aicore__ __inline__ const Floats& Spare(uint32_t which) const { return which == 0 ? offsets_ : rows_; }

private:
    // The tokens' rows as one burst.
    __aicore__ __inline__ static Tile Dense(const Matrix& matrix, const Range& tokens) {
        const uint32_t count = static_cast<uint32_t>(tokens.Size() * matrix.width);
        return {tokens.begin, 0, 1, count, count};
    }

    // dst[row * dstCols + col] = src[col * srcCols + row]. The byte offsets are worked out in floats, and are exact.
    __aicore__ __inline__ void Transpose(const Floats& dst, const Floats& src, int32_t dstCols, int32_t srcCols,
                                         int32_t count) {
        constexpr int32_t kFloatBytes = sizeof(float);
        const Floats& row = dst;
        CopyFloats(offsets_, ramp_, kBlockFloats);
        for (int32_t done = kBlockFloats; done < count; done *= 2)
            AscendC::Adds(offsets_[done], offsets_, static_cast<float>(done), Least(done, count - done));
        AscendC::Adds(row, offsets_, 0.5f, count);
        AscendC::Muls(row, row, 1.0f / static_cast<float>(dstCols), count);
        AscendC::Cast(row.ReinterpretCast<int32_t>(), row, AscendC::RoundMode::CAST_FLOOR, count);
        AscendC::Cast(row, row.ReinterpretCast<int32_t>(), AscendC::RoundMode::CAST_NONE, count);
        AscendC::Muls(offsets_, offsets_, static_cast<float>(kFloatBytes * srcCols), count);
        AscendC::Axpy(offsets_, row, static_cast<float>(kFloatBytes * (1 - dstCols * srcCols)), count);
        AscendC::Cast(offsets_.ReinterpretCast<int32_t>(), offsets_, AscendC::RoundMode::CAST_RINT, count);
        AscendC::Gather(dst, src, offsets_.ReinterpretCast<uint32_t>(), 0, count);
    }

    const Floats ramp_;
    const Floats offsets_;
    const Floats rows_;
};

}  // namespace mindspeed_ops
