// Matrices in a cube core's L1, where they can stay for any number of products.
//
// The compiler inserts no syncs on a cube core, so nothing here is inlined by force, and callers can share the code.
#pragma once

#include "block.h"
// CATLASS needs AscendC first.
#include "catlass/gemm/tile/copy_gm_to_l1.hpp"

namespace mindspeed_ops {

using CubeArch = Catlass::Arch::AtlasA2;
constexpr uint32_t kFractalSide = Catlass::C0_NUM_PER_FRACTAL;

// Copies only move bits, so one type stands for both 16-bit ones until Mmad, and the code is there once.
using Bits16 = half;

template <typename Layout, AscendC::TPosition position = AscendC::TPosition::GM, typename T = Bits16>
using Typed = Catlass::Gemm::GemmType<T, Layout, position>;

template <AscendC::TPosition position, typename T>
__aicore__ inline AscendC::LocalTensor<T> AllocateOnCube(AscendC::TPipe& pipe, uint32_t count) {
    AscendC::TBuf<position> buffer;
    pipe.InitBuffer(buffer, count * sizeof(T));
    return buffer.template Get<T>();
}

template <typename T>
__aicore__ inline AscendC::GlobalTensor<T> Global(GM_ADDR data) {
    AscendC::GlobalTensor<T> tensor;
    tensor.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(data));
    return tensor;
}

// A 16-bit matrix in L1, or its transpose. It is stored in strips of 16 columns, which CATLASS calls zN.
struct L1Matrix {
    // The offset counts elements from the start of L1.
    uint32_t offset;
    // The rows that a stored strip has room for: a multiple of 16.
    uint32_t stripRows;
    // These are the sizes that a product sees.
    uint32_t rows;
    uint32_t cols;
    bool transposed;

    __aicore__ inline L1Matrix Transposed() const { return {offset, stripRows, cols, rows, !transposed}; }

    // A part starts on a multiple of 16 stored columns. One that a product reads also starts on a multiple of 16 rows.
    __aicore__ inline L1Matrix Part(uint32_t row, uint32_t col, uint32_t partRows, uint32_t partCols) const {
        const uint32_t start = transposed ? row * stripRows + col * kFractalSide : col * stripRows + row * kFractalSide;
        return {offset + start, stripRows, partRows, partCols, transposed};
    }
};

// Room for a matrix, or for any of fewer elements. Sizes count in whole fractals.
struct L1Buffer {
    uint32_t offset;

    __aicore__ inline L1Matrix As(uint32_t rows, uint32_t cols) const {
        return {offset, RoundUp(rows, kFractalSide), rows, cols, false};
    }
};

class L1 {
public:
    static constexpr uint32_t kElements = CubeArch::L1_SIZE / sizeof(Bits16);

    // Takes `count` elements, which Allocate then hands out.
    __aicore__ inline L1(AscendC::TPipe& pipe, uint32_t count)
        : all_(AllocateOnCube<AscendC::TPosition::A1, Bits16>(pipe, count)) {}

    __aicore__ inline L1Buffer Allocate(uint32_t rows, uint32_t cols) {
        const L1Buffer buffer{used_};
        used_ += RoundUp(rows, kFractalSide) * RoundUp(cols, kFractalSide);
        return buffer;
    }

    __aicore__ inline AscendC::LocalTensor<Bits16> Data(const L1Matrix& matrix) const { return all_[matrix.offset]; }

    // Fills dst, as it is stored, from the corner of src. Pages of a cache go to Parts of one matrix, at any row.
    __aicore__ inline void Load(const L1Matrix& dst, const Matrix& src) const {
        using Catlass::layout::RowMajor;
        const uint32_t rows = dst.transposed ? dst.cols : dst.rows, cols = dst.transposed ? dst.rows : dst.cols;
        Catlass::Gemm::Tile::CopyGmToL1<CubeArch, Typed<RowMajor>>()(
            Data(dst), Global<Bits16>(src.data),
            Catlass::layout::zN::MakeLayout<Bits16>(dst.stripRows, RoundUp(cols, kFractalSide)),
            RowMajor(rows, cols, src.width));
    }

private:
    AscendC::LocalTensor<Bits16> all_;
    uint32_t used_ = 0;
};

// Buffers that one pipe fills and another drains.
template <AscendC::HardEvent filled, AscendC::HardEvent drained, uint32_t count>
class PipeRing {
public:
    // TPipe keeps some of a cube's event ids for itself, so these cannot be constants.
    __aicore__ inline explicit PipeRing(AscendC::TPipe& pipe) {
        for (uint32_t i = 0; i < count; ++i) {
            filled_[i] = pipe.AllocEventID<filled>();
            drained_[i] = pipe.AllocEventID<drained>();
            AscendC::SetFlag<drained>(drained_[i]);
        }
    }

    __aicore__ inline void Close() {
        for (uint32_t i = 0; i < count; ++i) {
            AscendC::WaitFlag<drained>(drained_[i]);
            GetTPipePtr()->ReleaseEventID<filled>(filled_[i]);
            GetTPipePtr()->ReleaseEventID<drained>(drained_[i]);
        }
    }

    __aicore__ inline uint32_t BeginFill() {
        last_ = (last_ + 1) % count;
        AscendC::WaitFlag<drained>(drained_[last_]);
        return last_;
    }

    __aicore__ inline void EndFill(uint32_t i) { AscendC::SetFlag<filled>(filled_[i]); }
    __aicore__ inline void BeginDrain(uint32_t i) { AscendC::WaitFlag<filled>(filled_[i]); }
    __aicore__ inline void EndDrain(uint32_t i) { AscendC::SetFlag<drained>(drained_[i]); }

private:
    AscendC::TEventID filled_[count];
    AscendC::TEventID drained_[count];
    uint32_t last_ = count - 1;
};

// Guards `count` sets of L1 buffers that are loaded from global memory. A set may be drained for as long as one likes.
// The rings of one kind on a core have six event ids among them.
template <uint32_t count>
using L1Ring = PipeRing<AscendC::HardEvent::MTE2_MTE1, AscendC::HardEvent::MTE1_MTE2, count>;

}  // namespace mindspeed_ops
