// Products of matrices in L1, one tile of the result at a time, through CATLASS's tile layer.
//
// L1 feeds the two halves of L0A and L0B in turn, and the sums take turns in L0C. The caller orders L1 itself.
#pragma once

#include "l1.h"
// CATLASS needs AscendC first.
#include "catlass/gemm/tile/copy_l0c_to_gm.hpp"
#include "catlass/gemm/tile/copy_l1_to_l0a.hpp"
#include "catlass/gemm/tile/copy_l1_to_l0b.hpp"
#include "catlass/gemm/tile/tile_mmad.hpp"

namespace mindspeed_ops {

// A product may be the first or the last term of its sum.
struct TermPlace {
    bool first;
    bool last;
};

// A sum has at most kSumFloats elements, counted in whole fractals, and at most 1024 rows or columns.
template <uint32_t kSumFloats>
class TileMultiplier {
    using Event = AscendC::HardEvent;
    using Position = AscendC::TPosition;
    using Local = AscendC::LocalTensor<Bits16>;
    using RowMajor = Catlass::layout::RowMajor;
    // Fractal layouts: zN is a matrix as L1 stores it, and nZ its transpose. L0A takes zZ, and L0B nZ.
    using ZN = Catlass::layout::zN;
    using NZ = Catlass::layout::nZ;
    using ZZ = Catlass::layout::zZ;

    static_assert(kSumFloats * sizeof(float) <= CubeArch::L0C_SIZE, "a sum must fit L0C");
    static_assert(CubeArch::L0A_SIZE == CubeArch::L0B_SIZE, "one slice of k serves both sides");
    static constexpr uint32_t kHalfL0 = CubeArch::L0A_SIZE / 2 / sizeof(Bits16);
    static constexpr uint32_t kFitting = CubeArch::L0C_SIZE / sizeof(float) / kSumFloats;
    static constexpr uint32_t kSums = kFitting < 4 ? kFitting : 4;
    // With room for one sum only, unit flags let it leave, and the next begin, a fractal at a time.
    static constexpr bool kUnitFlags = kSums == 1;
    static constexpr uint8_t kKeepUnits = 2;
    static constexpr uint8_t kPassUnits = 3;

public:
    // `type` is that of all the factors.
    __aicore__ inline TileMultiplier(AscendC::TPipe& pipe, const L1& l1, FloatType type)
        : l1_(l1),
          type_(type),
          halves_(pipe),
          sums_(pipe),
          l0A_(AllocateOnCube<Position::A2, Bits16>(pipe, 2 * kHalfL0)),
          l0B_(AllocateOnCube<Position::B2, Bits16>(pipe, 2 * kHalfL0)),
          l0C_(AllocateOnCube<Position::CO1, float>(pipe, kSums * kSumFloats)) {
        // Fixpipe writes rows, and can follow the unit flags only if the products come row by row too.
        if (kUnitFlags) AscendC::SetMMRowMajor();
    }

    // The factors of later products have this type.
    __aicore__ inline void SetType(FloatType type) { type_ = type; }

    // Adds a b to the sum. The terms of a sum have one shape, and no size of zero. Store must follow the last.
    __aicore__ inline void Multiply(const L1Matrix& a, const L1Matrix& b, TermPlace place = {true, true}) {
        if (place.first) BeginSum(a.rows, b.cols);
        const uint32_t m = RoundUp(m_, kFractalSide), n = RoundUp(n_, kFractalSide);
        const uint32_t slice = kHalfL0 / Greatest(m, n) / kFractalSide * kFractalSide;
        for (uint32_t done = 0; done < a.cols; done += slice) {
            const uint32_t k = Least(slice, a.cols - done);
            const uint32_t side = halves_.BeginFill();
            const Local left = l0A_[side * kHalfL0], right = l0B_[side * kHalfL0];
            LoadLeft(left, a.Part(0, done, m_, k));
            LoadRight(right, b.Part(done, 0, k, n_));
            halves_.EndFill(side);
            halves_.BeginDrain(side);
            const bool clears = place.first && done == 0, ends = place.last && done + k == a.cols;
            const uint8_t unitFlag = !UsesUnits() ? 0 : ends ? kPassUnits : kKeepUnits;
            // With one row the cube would change to another layout. Rows past m hold junk, and are never written out.
            const uint32_t rows = UsesUnits() ? m_ : m;
            type_ == kBFloat16 ? Mmad<bfloat16_t>(left, right, rows, n, k, clears, unitFlag)
                               : Mmad<half>(left, right, rows, n, k, clears, unitFlag);
            halves_.EndDrain(side);
        }
    }

    // The cube writes whole fractals of columns, so rows need room up to the next multiple of 16, and get junk there.
    // `add` adds to what is there, which must be floats. If nothing else adds to them meanwhile, the bits do not vary.
    __aicore__ inline void Store(const Matrix& dst, bool add = false) {
        BeginStore();
        if (add) AscendC::SetAtomicAdd<float>();
        CopyOut(dst, Sum(), m_, n_);
        if (add) AscendC::DisableDmaAtomic();
        EndStore();
    }

    // Stores only the 16 by 16 blocks on the diagonal of a square sum of floats, one below the other.
    __aicore__ inline void StoreDiagonal(const Matrix& dst) {
        static_assert(!kUnitFlags, "unit flags let a sum leave only whole");
        BeginStore();
        for (uint32_t row = 0; row < m_; row += kFractalSide) {
            CopyOutAs<float>(dst.From(row, 0), Sum()[row * (RoundUp(m_, kFractalSide) + kFractalSide)],
                             Least(kFractalSide, m_ - row), kFractalSide);
        }
        EndStore();
    }

    // Rounds the sum into L1, as a factor for later products, and into `also` if that is present. AwaitL1 must come
    // before it is read, and before the next such store. A sum that `goesOn` gets more terms, and another store.
    __aicore__ inline void StoreToL1(const L1Matrix& dst, const Matrix& also = {nullptr, 0, kAbsent},
                                     bool goesOn = false) {
        static_assert(!kUnitFlags, "unit flags let a sum leave only once");
        BeginStore();
        type_ == kBFloat16 ? CopyToL1<bfloat16_t>(dst) : CopyToL1<half>(dst);
        AscendC::SetFlag<Event::FIX_MTE1>(GetTPipePtr()->FetchEventID(Event::FIX_MTE1));
        if (also.Present()) CopyOut(also, Sum(), m_, n_);
        if (goesOn && also.Present()) Order<Event::FIX_M>();
        if (!goesOn) EndStore();
    }

    __aicore__ inline void AwaitL1() const {
        AscendC::WaitFlag<Event::FIX_MTE1>(GetTPipePtr()->FetchEventID(Event::FIX_MTE1));
    }

    __aicore__ inline void Close() {
        halves_.Close();
        sums_.Close();
        if (kUnitFlags) AscendC::SetMMColumnMajor();
    }

private:
    // With unit flags, Fixpipe must take just the rows that were computed, and the cube cannot compute one alone.
    __aicore__ inline bool UsesUnits() const { return kUnitFlags && m_ > 1; }
    __aicore__ inline AscendC::LocalTensor<float> Sum() const { return l0C_[sum_ * kSumFloats]; }

    __aicore__ inline void BeginSum(uint32_t m, uint32_t n) {
        const bool usedUnits = UsesUnits();
        m_ = m;
        n_ = n;
        if (!kUnitFlags) sum_ = sums_.BeginFill();
        if (kUnitFlags && !(usedUnits && UsesUnits())) Order<Event::FIX_M>();
    }

    __aicore__ inline void BeginStore() {
        if (!kUnitFlags) {
            sums_.EndFill(sum_);
            sums_.BeginDrain(sum_);
        } else if (!UsesUnits()) {
            Order<Event::M_FIX>();
        }
    }

    __aicore__ inline void EndStore() {
        if (!kUnitFlags) sums_.EndDrain(sum_);
    }

    template <typename Layout>
    __aicore__ inline static Layout Padded(uint32_t rows, uint32_t cols) {
        return Layout::template MakeLayout<Bits16>(RoundUp(rows, kFractalSide), RoundUp(cols, kFractalSide));
    }

    // CATLASS loads a row of fractals at a time. Each load has a start-up, so a tall slice goes by columns, and one
    // whose fractals are in order already goes at once.
    __aicore__ inline void LoadLeft(const Local& dst, const L1Matrix& a) const {
        using Catlass::Gemm::Tile::CopyL1ToL0A;
        constexpr uint32_t fractal = kFractalSide * kFractalSide;
        const Local src = l1_.Data(a);
        const uint32_t down = RoundUp(a.rows, kFractalSide) / kFractalSide;
        const uint32_t deep = RoundUp(a.cols, kFractalSide) / kFractalSide, strip = a.stripRows / kFractalSide;
        const bool inOrder = a.transposed && strip == deep;
        if (inOrder || down > deep) {
            AscendC::LoadData2DParams column;
            column.repeatTimes = inOrder ? down * deep : down;
            column.srcStride = a.transposed && !inOrder ? strip : 1;
            column.dstGap = inOrder ? 0 : deep - 1;
            column.ifTranspose = a.transposed;
            const uint32_t next = a.transposed ? fractal : strip * fractal;
            for (uint32_t i = 0; i < (inOrder ? 1 : deep); ++i)
                AscendC::LoadData(dst[i * fractal], src[i * next], column);
        } else if (a.transposed) {
            CopyL1ToL0A<CubeArch, Typed<NZ, Position::A1>>()(dst, src, Padded<ZZ>(a.rows, a.cols),
                                                             Padded<NZ>(a.rows, a.stripRows));
        } else {
            CopyL1ToL0A<CubeArch, Typed<ZN, Position::A1>>()(dst, src, Padded<ZZ>(a.rows, a.cols),
                                                             Padded<ZN>(a.stripRows, a.cols));
        }
    }

    __aicore__ inline void LoadRight(const Local& dst, const L1Matrix& b) const {
        using Catlass::Gemm::Tile::CopyL1ToL0B;
        const NZ layout = Padded<NZ>(b.rows, b.cols);
        if (b.transposed) {
            CopyL1ToL0B<CubeArch, Typed<NZ, Position::A1>>()(dst, l1_.Data(b), layout, Padded<NZ>(b.rows, b.stripRows));
        } else {
            CopyL1ToL0B<CubeArch, Typed<ZN, Position::A1>>()(dst, l1_.Data(b), layout, Padded<ZN>(b.stripRows, b.cols));
        }
    }

    template <typename T>
    __aicore__ inline void Mmad(const Local& left, const Local& right, uint32_t m, uint32_t n, uint32_t k, bool clears,
                                uint8_t unitFlag) const {
        using Factors = Typed<RowMajor, Position::GM, T>;
        Catlass::Gemm::Tile::TileMmad<CubeArch, Factors, Factors, void>()(
            Sum(), left.ReinterpretCast<T>(), right.ReinterpretCast<T>(), m, n, k, clears, unitFlag);
    }

    __aicore__ inline void CopyOut(const Matrix& dst, const AscendC::LocalTensor<float>& src, uint32_t m,
                                   uint32_t n) const {
        dst.type == kFloat32    ? CopyOutAs<float>(dst, src, m, n)
        : dst.type == kBFloat16 ? CopyOutAs<bfloat16_t>(dst, src, m, n)
                                : CopyOutAs<half>(dst, src, m, n);
    }

    template <typename T>
    __aicore__ inline void CopyOutAs(const Matrix& dst, const AscendC::LocalTensor<float>& src, uint32_t m,
                                     uint32_t cols) const {
        const uint32_t n = RoundUp(cols, kFractalSide);
        Catlass::Gemm::Tile::CopyL0CToGm<CubeArch, float, Typed<RowMajor, Position::GM, T>>()(
            Global<T>(dst.data), src, RowMajor(m, n, dst.width), ZN::MakeLayoutInL0C(Catlass::MatrixCoord(m, n)),
            UsesUnits() ? kPassUnits : 0);
    }

    template <typename T>
    __aicore__ inline void CopyToL1(const L1Matrix& dst) const {
        AscendC::FixpipeParamsV220 strips;
        strips.nSize = RoundUp(n_, kFractalSide);
        strips.mSize = m_;
        strips.srcStride = RoundUp(m_, kFractalSide);
        strips.dstStride = dst.stripRows;
        strips.quantPre = std::is_same_v<T, half> ? QuantMode_t::F322F16 : QuantMode_t::F322BF16;
        AscendC::Fixpipe<T, float, AscendC::CFG_NZ>(l1_.Data(dst).template ReinterpretCast<T>(), Sum(), strips);
    }

    const L1& l1_;
    FloatType type_;
    PipeRing<Event::MTE1_M, Event::M_MTE1, 2> halves_;
    PipeRing<Event::M_FIX, Event::FIX_M, kSums> sums_;
    Local l0A_;
    Local l0B_;
    AscendC::LocalTensor<float> l0C_;
    uint32_t sum_ = 0;
    // These are the sizes of the current sum. No Fixpipe comes before the first, so that one need not wait.
    uint32_t m_ = kFractalSide;
    uint32_t n_ = 0;
};

}  // namespace mindspeed_ops
