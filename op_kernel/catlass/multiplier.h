// Matrix products on a cube core: the block loop over CATLASS's tile layer.
//
// A product goes through the core in steps of k. A step is copied to L1 while the one before it is multiplied, even if
// that belongs to another product, and L1 feeds the two halves of L0A and L0B in turn. A part of b that is still in L1
// from two steps before is not copied again, so between two calls of Flush no factor may change.
//
// The compiler inserts no syncs on a cube core, so nothing here is inlined by force, and products can share their code.
#pragma once

#include "mixed.h"
// CATLASS needs AscendC first.
#include "catlass/gemm/tile/copy_gm_to_l1.hpp"
#include "catlass/gemm/tile/copy_l0c_to_gm.hpp"
#include "catlass/gemm/tile/copy_l1_to_l0a.hpp"
#include "catlass/gemm/tile/copy_l1_to_l0b.hpp"
#include "catlass/gemm/tile/tile_mmad.hpp"

namespace mindspeed_ops {

// A 16-bit matrix in global memory, read where it lies.
struct Factor {
    GM_ADDR data;
    int64_t pitch;
    bool transposed;

    __aicore__ inline Factor From(int64_t row, int64_t col) const {
        return {data + 2 * (transposed ? col * pitch + row : row * pitch + col), pitch, transposed};
    }
};

__aicore__ inline Factor Plain(const Matrix& matrix) {
    return {matrix.data, matrix.width, false};
}

__aicore__ inline Factor Transposed(const Matrix& matrix) {
    return {matrix.data, matrix.width, true};
}

// a [m, k] times b [k, n].
struct Term {
    Factor a;
    Factor b;
    int64_t k;
};

// The cube writes whole fractals of columns, so its rows need room up to the next multiple of 16, and get junk there.
struct Destination {
    Matrix matrix;
    // Adds to what is there, which must be floats. Nothing else adds to them meanwhile, so the bits do not vary.
    bool add = false;
    // Whether to take the baton before the result is written, and pass it on after.
    bool handOver = false;
    Baton baton = {};
};

// Buffers that one pipe fills and another drains.
template <AscendC::HardEvent filled, AscendC::HardEvent drained, uint32_t count>
class Ring {
public:
    // TPipe keeps some of a cube's event ids for itself, so these cannot be constants.
    __aicore__ inline explicit Ring(AscendC::TPipe& pipe) {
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

// Results have tiles of up to kRows by kCols. L1 takes kDepth of k at a time, and L0 kSlice.
template <typename Element, uint32_t kRows, uint32_t kCols, uint32_t kDepth, uint32_t kSlice>
class Multiplier {
    using Arch = Catlass::Arch::AtlasA2;
    using Event = AscendC::HardEvent;
    using Position = AscendC::TPosition;
    using Local = AscendC::LocalTensor<Element>;
    using RowMajor = Catlass::layout::RowMajor;
    using ColumnMajor = Catlass::layout::ColumnMajor;
    // Fractal layouts: zN is what a row-major matrix becomes in L1, and nZ what a column-major one does.
    using ZN = Catlass::layout::zN;
    using NZ = Catlass::layout::nZ;
    using ZZ = Catlass::layout::zZ;
    template <typename Layout, Position position = Position::GM, typename T = Element>
    using Typed = Catlass::Gemm::GemmType<T, Layout, position>;

    static constexpr uint32_t kSide = Catlass::C0_NUM_PER_FRACTAL;
    static constexpr uint32_t kSums = 2 * kRows * kCols * sizeof(float) <= Arch::L0C_SIZE ? 2 : 1;
    // With room for one sum only, unit flags let it leave, and the next begin, a fractal at a time.
    static constexpr bool kUnitFlags = kSums == 1;
    static constexpr uint8_t kKeepUnits = 2;
    static constexpr uint8_t kPassUnits = 3;
    static_assert(2 * (kRows + kCols) * kDepth * sizeof(Element) <= Arch::L1_SIZE, "two steps must fit L1");
    static_assert(2 * kRows * kSlice * sizeof(Element) <= Arch::L0A_SIZE, "two slices of a must fit L0A");
    static_assert(2 * kCols * kSlice * sizeof(Element) <= Arch::L0B_SIZE, "two slices of b must fit L0B");
    static_assert(kRows * kCols * sizeof(float) <= Arch::L0C_SIZE, "a tile must fit L0C");

public:
    __aicore__ inline explicit Multiplier(AscendC::TPipe& pipe) : l1_(pipe), l0_(pipe), sums_(pipe) {
        for (uint32_t i = 0; i < 2; ++i) {
            l1A_[i] = Allocate<Position::A1, Element>(pipe, kRows * kDepth);
            l1B_[i] = Allocate<Position::A1, Element>(pipe, kDepth * kCols);
            l0A_[i] = Allocate<Position::A2, Element>(pipe, kRows * kSlice);
            l0B_[i] = Allocate<Position::B2, Element>(pipe, kSlice * kCols);
            if (i < kSums) l0C_[i] = Allocate<Position::CO1, float>(pipe, kRows * kCols);
        }
        // Fixpipe writes rows, and can follow the unit flags only if the products come row by row too.
        if (kUnitFlags) AscendC::SetMMRowMajor();
    }

    // result [m, n] = the sum of the terms, each with k above zero. Its end is held back until the next call or Flush.
    template <uint32_t count>
    __aicore__ inline void Multiply(const Destination& result, int64_t m, int64_t n, const Term (&terms)[count]) {
        for (int64_t row = 0; row < m; row += kRows) {
            for (int64_t col = 0; col < n; col += kCols) {
                Step step{};
                step.result = result;
                step.result.matrix = result.matrix.From(row, col);
                step.m = static_cast<uint32_t>(Least<int64_t>(kRows, m - row));
                step.n = static_cast<uint32_t>(Least<int64_t>(kCols, n - col));
                for (uint32_t i = 0; i < count; ++i) {
                    for (int64_t done = 0; done < terms[i].k; done += kDepth) {
                        step.a = terms[i].a.From(row, done);
                        step.b = terms[i].b.From(done, col);
                        step.k = static_cast<uint32_t>(Least<int64_t>(kDepth, terms[i].k - done));
                        step.first = i == 0 && done == 0;
                        step.last = i == count - 1 && done + kDepth >= terms[i].k;
                        Push(step);
                    }
                }
            }
        }
    }

    __aicore__ inline void Multiply(const Destination& result, int64_t m, int64_t n, const Term& term) {
        const Term terms[] = {term};
        Multiply(result, m, n, terms);
    }

    __aicore__ inline void Flush() {
        if (held_.k > 0) Compute(held_);
        held_.k = before_.k = 0;
    }

    __aicore__ inline void Close() {
        Flush();
        l1_.Close();
        l0_.Close();
        sums_.Close();
        if (kUnitFlags) AscendC::SetMMColumnMajor();
    }

private:
    struct Step {
        Factor a;
        Factor b;
        Destination result;
        uint32_t m;
        uint32_t n;
        uint32_t k;
        uint32_t stage;
        bool first;
        bool last;

        // With unit flags, Fixpipe must take just the rows that were computed, and the cube cannot compute one alone.
        __aicore__ inline bool UsesUnits() const { return kUnitFlags && m > 1; }

        __aicore__ inline bool SharesB(const Step& other) const {
            return k == other.k && n == other.n && b.data == other.b.data && b.pitch == other.b.pitch &&
                   b.transposed == other.b.transposed;
        }
    };

    template <Position position, typename T>
    __aicore__ inline static AscendC::LocalTensor<T> Allocate(AscendC::TPipe& pipe, uint32_t count) {
        AscendC::TBuf<position> buffer;
        pipe.InitBuffer(buffer, count * sizeof(T));
        return buffer.template Get<T>();
    }

    template <typename T>
    __aicore__ inline static AscendC::GlobalTensor<T> Global(GM_ADDR data) {
        AscendC::GlobalTensor<T> tensor;
        tensor.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(data));
        return tensor;
    }

    template <typename Layout>
    __aicore__ inline static Layout Padded(uint32_t rows, uint32_t cols) {
        return Layout::template MakeLayout<Element>(RoundUp(rows, kSide), RoundUp(cols, kSide));
    }

    __aicore__ inline static void CopyIn(const Local& dst, const Factor& src, uint32_t rows, uint32_t cols) {
        using Catlass::Gemm::Tile::CopyGmToL1;
        const AscendC::GlobalTensor<Element> data = Global<Element>(src.data);
        if (src.transposed) {
            CopyGmToL1<Arch, Typed<ColumnMajor>>()(dst, data, Padded<NZ>(rows, cols),
                                                   ColumnMajor(rows, cols, src.pitch));
        } else {
            CopyGmToL1<Arch, Typed<RowMajor>>()(dst, data, Padded<ZN>(rows, cols), RowMajor(rows, cols, src.pitch));
        }
    }

    __aicore__ inline void Push(Step step) {
        step.stage = l1_.BeginFill();
        CopyIn(l1A_[step.stage], step.a, step.m, step.k);
        if (!step.SharesB(before_)) CopyIn(l1B_[step.stage], step.b, step.k, step.n);
        l1_.EndFill(step.stage);
        if (held_.k > 0) Compute(held_);
        before_ = held_;
        held_ = step;
    }

    // CATLASS loads a row of fractals at a time. Each load has a start-up, so a tall slice goes by columns.
    __aicore__ inline static void LoadColumnsOfA(const Local& dst, const Local& src, const Step& step, uint32_t down,
                                                 uint32_t deep) {
        AscendC::LoadData2DParams column;
        column.repeatTimes = down;
        column.srcStride = step.a.transposed ? RoundUp(step.k, kSide) / kSide : 1;
        column.dstGap = deep - 1;
        column.ifTranspose = step.a.transposed;
        const uint32_t fractal = kSide * kSide, next = step.a.transposed ? fractal : down * fractal;
        for (uint32_t i = 0; i < deep; ++i) AscendC::LoadData(dst[i * fractal], src[i * next], column);
    }

    template <typename Layout>
    __aicore__ inline void LoadA(uint32_t half, const Step& step, uint32_t done, uint32_t k) {
        const Layout layout = Padded<Layout>(step.m, step.k);
        const Local src = l1A_[step.stage][layout.GetOffset(Catlass::MatrixCoord(0u, done))];
        const uint32_t down = RoundUp(step.m, kSide) / kSide, deep = RoundUp(k, kSide) / kSide;
        if (down > deep) return LoadColumnsOfA(l0A_[half], src, step, down, deep);
        Catlass::Gemm::Tile::CopyL1ToL0A<Arch, Typed<Layout, Position::A1>>()(l0A_[half], src, Padded<ZZ>(step.m, k),
                                                                              layout);
    }

    template <typename Layout>
    __aicore__ inline void LoadB(uint32_t half, const Step& step, uint32_t done, uint32_t k) {
        const Layout layout = Padded<Layout>(step.k, step.n);
        const Local src = l1B_[step.stage][layout.GetOffset(Catlass::MatrixCoord(done, 0u))];
        Catlass::Gemm::Tile::CopyL1ToL0B<Arch, Typed<Layout, Position::A1>>()(l0B_[half], src, Padded<NZ>(k, step.n),
                                                                              layout);
    }

    __aicore__ inline void Compute(const Step& step) {
        const bool units = step.UsesUnits();
        if (step.first && !kUnitFlags) sum_ = sums_.BeginFill();
        if (step.first && kUnitFlags && !(units && usedUnits_)) Order<Event::FIX_M>();
        usedUnits_ = units;
        l1_.BeginDrain(step.stage);
        for (uint32_t done = 0; done < step.k; done += kSlice) {
            const uint32_t k = Least(kSlice, step.k - done);
            const uint32_t half = l0_.BeginFill();
            step.a.transposed ? LoadA<NZ>(half, step, done, k) : LoadA<ZN>(half, step, done, k);
            step.b.transposed ? LoadB<NZ>(half, step, done, k) : LoadB<ZN>(half, step, done, k);
            l0_.EndFill(half);
            l0_.BeginDrain(half);
            // With one row the cube would change to another layout. Rows past m hold junk, and are never written out.
            const uint8_t unitFlag = !units ? 0 : step.last && done + k == step.k ? kPassUnits : kKeepUnits;
            Catlass::Gemm::Tile::TileMmad<Arch, Typed<RowMajor>, Typed<RowMajor>, void>()(
                l0C_[sum_], l0A_[half], l0B_[half], units ? step.m : RoundUp(step.m, kSide), RoundUp(step.n, kSide), k,
                step.first && done == 0, unitFlag);
            l0_.EndDrain(half);
        }
        l1_.EndDrain(step.stage);
        if (step.last) Store(step);
    }

    template <typename T>
    __aicore__ inline void CopyOut(const Step& step) {
        const Matrix& matrix = step.result.matrix;
        const uint32_t n = RoundUp(step.n, kSide);
        Catlass::Gemm::Tile::CopyL0CToGm<Arch, float, Typed<RowMajor, Position::GM, T>>()(
            Global<T>(matrix.data), l0C_[sum_], RowMajor(step.m, n, matrix.width),
            ZN::MakeLayoutInL0C(Catlass::MatrixCoord(step.m, n)), step.UsesUnits() ? kPassUnits : 0);
    }

    __aicore__ inline void Store(const Step& step) {
        const Destination& result = step.result;
        if (result.handOver) result.baton.TakeFromVectors();
        if (!kUnitFlags) {
            sums_.EndFill(sum_);
            sums_.BeginDrain(sum_);
        } else if (!step.UsesUnits()) {
            Order<Event::M_FIX>();
        }
        if (result.add) AscendC::SetAtomicAdd<float>();
        result.matrix.type == kFloat32 ? CopyOut<float>(step) : CopyOut<Element>(step);
        if (result.add) AscendC::DisableDmaAtomic();
        if (!kUnitFlags) sums_.EndDrain(sum_);
        if (result.handOver) result.baton.PassToVectors();
    }

    Ring<Event::MTE2_MTE1, Event::MTE1_MTE2, 2> l1_;
    Ring<Event::MTE1_M, Event::M_MTE1, 2> l0_;
    Ring<Event::M_FIX, Event::FIX_M, kSums> sums_;
    Local l1A_[2];
    Local l1B_[2];
    Local l0A_[2];
    Local l0B_[2];
    AscendC::LocalTensor<float> l0C_[kSums];
    uint32_t sum_ = 0;
    bool usedUnits_ = true;
    Step held_{};
    // The last to use the stage that is filled next.
    Step before_{};
};

}  // namespace mindspeed_ops
