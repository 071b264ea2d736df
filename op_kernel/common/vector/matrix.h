// A matrix in global memory, and the copies and casts that turn its tiles into floats and back.
#pragma once

#include "tile.h"

namespace mindspeed_ops {

using Bytes = AscendC::LocalTensor<uint8_t>;

struct Matrix {
    GM_ADDR data;
    int64_t width;
    FloatType type;

    __aicore__ __inline__ bool Present() const { return type != kAbsent; }
    __aicore__ __inline__ uint32_t ElementBytes() const { return type == kFloat32 ? 4 : 2; }

    // The part from this element on.
    __aicore__ __inline__ Matrix From(int64_t row, int64_t col) const {
        return {Present() ? data + (row * width + col) * ElementBytes() : data, width, type};
    }

    __aicore__ __inline__ void CopyIn(const Bytes& dst, const Tile& tile) const {
        AscendC::DataCopyPad(dst, At(tile), Bursts(tile, true), AscendC::DataCopyPadExtParams<uint8_t>());
    }

    __aicore__ __inline__ void CopyOut(const Bytes& src, const Tile& tile) const {
        AscendC::DataCopyPad(At(tile), src, Bursts(tile, false));
    }

    __aicore__ __inline__ void ToFloats(const Floats& dst, const Bytes& src, const Tile& tile) const {
        const uint32_t count = tile.Count();
        if (type == kBFloat16) {
            AscendC::Cast(dst, src.ReinterpretCast<bfloat16_t>(), AscendC::RoundMode::CAST_NONE, count);
        } else if (type == kFloat16) {
            AscendC::Cast(dst, src.ReinterpretCast<half>(), AscendC::RoundMode::CAST_NONE, count);
        } else {
            CopyFloats(dst, src.ReinterpretCast<float>(), count);
        }
    }

    __aicore__ __inline__ void FromFloats(const Bytes& dst, const Floats& src, const Tile& tile) const {
        const uint32_t count = tile.Count();
        if (type == kBFloat16) {
            AscendC::Cast(dst.ReinterpretCast<bfloat16_t>(), src, AscendC::RoundMode::CAST_RINT, count);
        } else if (type == kFloat16) {
            AscendC::Cast(dst.ReinterpretCast<half>(), src, AscendC::RoundMode::CAST_RINT, count);
        } else {
            CopyFloats(dst.ReinterpretCast<float>(), src, count);
        }
    }

private:
    __aicore__ __inline__ AscendC::GlobalTensor<uint8_t> At(const Tile& tile) const {
        AscendC::GlobalTensor<uint8_t> start;
        start.SetGlobalBuffer(From(tile.row, tile.col).data);
        return start;
    }

    __aicore__ __inline__ AscendC::DataCopyExtParams Bursts(const Tile& tile, bool inbound) const {
        const uint32_t rowBytes = tile.cols * ElementBytes();
        if (tile.rows == 1 || (tile.cols == width && tile.cols == tile.pitch)) {
            return AscendC::DataCopyExtParams(1, tile.rows * rowBytes, 0, 0, 0);
        }
        const int64_t globalGap = (width - tile.cols) * ElementBytes();
        const uint32_t localGap = (tile.pitch * ElementBytes() - rowBytes) / kBlockBytes;
        return AscendC::DataCopyExtParams(tile.rows, rowBytes, inbound ? globalGap : localGap,
                                          inbound ? localGap : globalGap, 0);
    }
};

// What the first pipe has been given so far finishes before the second goes on.
template <AscendC::HardEvent event>
__aicore__ __inline__ void Order() {
    const int32_t id = GetTPipePtr()->FetchEventID(event);
    AscendC::SetFlag<event>(id);
    AscendC::WaitFlag<event>(id);
}

// Load and Store stall the pipes. They suit weights and states, which move seldom; streams use stream.h.
__aicore__ __inline__ void Load(const Floats& dst, const Matrix& src, const Tile& tile, const Floats& scratch) {
    const Bytes raw = scratch.ReinterpretCast<uint8_t>();
    Order<AscendC::HardEvent::V_MTE2>();
    src.CopyIn(raw, tile);
    Order<AscendC::HardEvent::MTE2_V>();
    src.ToFloats(dst, raw, tile);
}

__aicore__ __inline__ void Store(const Matrix& dst, const Floats& src, const Tile& tile, const Floats& scratch) {
    const Bytes raw = scratch.ReinterpretCast<uint8_t>();
    dst.FromFloats(raw, src, tile);
    Order<AscendC::HardEvent::V_MTE3>();
    dst.CopyOut(raw, tile);
    Order<AscendC::HardEvent::MTE3_V>();
}

}  // namespace mindspeed_ops
