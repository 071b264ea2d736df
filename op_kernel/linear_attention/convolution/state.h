// A convolution state is [channels, taps] in global memory, and [taps, channels] in the unified buffer.
#pragma once

#include "../../common/vector/matrix.h"
#include "tiling.h"

namespace mindspeed_ops {

class StateTransposer {
public:
    __aicore__ __inline__ StateTransposer(AscendC::TPipe& pipe, const ConvTiling& tiling)
        : taps_(tiling.stateLength), pitch_(tiling.tile.pitch) {
        if (tiling.initialType == kAbsent && tiling.finalType == kAbsent) return;
        flat_ = AllocateFloats(pipe, taps_ * pitch_);
        raw_ = AllocateFloats(pipe, taps_ * pitch_);
        toRows_ = OffsetTable(pipe, 1, taps_);
        toFlat_ = OffsetTable(pipe, taps_, 1);
    }

    __aicore__ __inline__ void Read(const Floats& rows, const Matrix& states, int64_t sequence, const Range& strip) {
        Load(flat_, states, FlatTile(sequence, strip), raw_);
        for (uint32_t tap = 0; tap < taps_; ++tap) {
            AscendC::Gather(rows[tap * pitch_], flat_, toRows_, tap * kFloatBytes, static_cast<uint32_t>(strip.Size()));
        }
    }

    __aicore__ __inline__ void Write(const Matrix& states, const Floats& rows, int64_t sequence, const Range& strip) {
        const Tile tile = FlatTile(sequence, strip);
        AscendC::Gather(flat_, rows, toFlat_, 0, tile.cols);
        Store(states, flat_, tile, raw_);
    }

private:
    static constexpr uint32_t kFloatBytes = sizeof(float);

    __aicore__ __inline__ Tile FlatTile(int64_t sequence, const Range& strip) const {
        return {sequence, strip.begin * taps_, 1, static_cast<uint32_t>(strip.Size()) * taps_, taps_ * pitch_};
    }

    // Entry channel * group + tap is the byte offset of float channel * step + tap * pitch.
    // The scalar unit writes eight channels, and the vector unit doubles them.
    __aicore__ __inline__ AscendC::LocalTensor<uint32_t> OffsetTable(AscendC::TPipe& pipe, uint32_t group,
                                                                     uint32_t step) {
        const AscendC::LocalTensor<int32_t> table = AllocateFloats(pipe, group * pitch_).ReinterpretCast<int32_t>();
        for (uint32_t entry = 0; entry < kBlockFloats * group; ++entry) {
            table.SetValue(entry, static_cast<int32_t>((entry / group * step + entry % group * pitch_) * kFloatBytes));
        }
        for (uint32_t done = kBlockFloats; done < pitch_; done *= 2) {
            AscendC::Adds(table[done * group], table, static_cast<int32_t>(done * step * kFloatBytes),
                          static_cast<int32_t>(Least(done, pitch_ - done) * group));
        }
        return table.ReinterpretCast<uint32_t>();
    }

    uint32_t taps_;
    uint32_t pitch_;
    Floats flat_;
    Floats raw_;
    AscendC::LocalTensor<uint32_t> toRows_;
    AscendC::LocalTensor<uint32_t> toFlat_;
};

}  // namespace mindspeed_ops
