// A vector core's buffers for the delta rule, and the steps that its stages share.
#pragma once

#include "../../common/tile_io.h"
#include "../../common/triangle.h"
#include "task.h"

namespace mindspeed_ops {

// What a task keeps from one phase to the next: a float for each token of its chunk.
struct TokenValues {
    __aicore__ __inline__ explicit TokenValues(AscendC::TPipe& pipe)
        : sum(AllocateFloats(pipe, kDeltaGateRows * kDeltaChunk)),
          beta(sum[kDeltaChunk]),
          dg(sum[2 * kDeltaChunk]),
          gamma(AllocateFloats(pipe, kDeltaChunk)),
          delta(AllocateFloats(pipe, kDeltaChunk)),
          dSum(AllocateFloats(pipe, kDeltaChunk)),
          dBeta(AllocateFloats(pipe, kDeltaChunk)) {}

    // The first three lie as the rows of Task::Gates do.
    Floats sum, beta, dg, gamma, delta, dSum, dBeta;
};

// A factor for each row of a chunk.
class RowFactors {
public:
    __aicore__ __inline__ explicit RowFactors(AscendC::TPipe& pipe)
        : blocks_(AllocateFloats(pipe, kDeltaChunk * kBlockFloats)) {}

    __aicore__ __inline__ void Set(const Floats& values, float times = 1.0f) {
        Spread(blocks_, values, Square(kDeltaChunk));
        if (times != 1.0f) AscendC::Muls(blocks_, blocks_, times, kDeltaChunk * kBlockFloats);
    }

    __aicore__ __inline__ Operand Of(const Tile& band) const { return PerRow(blocks_[band.row * kBlockFloats]); }

private:
    Floats blocks_;
};

class Workbench {
public:
    __aicore__ __inline__ explicit Workbench(AscendC::TPipe& pipe)
        : io(pipe),
          triangle(pipe),
          a(AllocateSquare(pipe)),
          b(AllocateSquare(pipe)),
          c(AllocateSquare(pipe)),
          scratch(AllocateSquare(pipe)),
          first(pipe),
          second(pipe),
          third(pipe),
          row(AllocateFloats(pipe, kDeltaChunk)) {}

    __aicore__ __inline__ static TileWalk Bands(int64_t rows, uint32_t cols) { return TileIo::Bands({0, rows}, cols); }

    __aicore__ __inline__ static Tile GateRows(const Task& task, uint32_t from, uint32_t count) {
        return {from, 0, count, task.Rows(), kDeltaChunk};
    }

    // g and beta have a token's heads side by side, so each value travels in a block of its own.
    __aicore__ __inline__ void ReadColumn(const Floats& dst, const Matrix& src, uint32_t rows, float ifAbsent) {
        if (!src.Present()) return AscendC::Duplicate(dst, ifAbsent, kDeltaChunk);
        io.Read(scratch, src, {0, 0, rows, 1, kPitchMultiple});
        AscendC::WholeReduceSum(dst, scratch, 1, static_cast<int32_t>(rows), 1, 1, kPitchMultiple / kBlockFloats);
    }

    __aicore__ __inline__ void WriteColumn(const Matrix& dst, const Floats& src, uint32_t rows) {
        constexpr uint32_t blocks = kPitchMultiple / kBlockFloats;
        AscendC::Brcb(scratch, src, (rows + 7) / 8, AscendC::BrcbRepeatParams(blocks, 8 * blocks));
        io.Write(dst, scratch, {0, 0, rows, 1, kPitchMultiple});
    }

    // What the first stage has left, and gamma.
    __aicore__ __inline__ void ReadGates(const Task& task, const TokenValues& tokens, uint32_t rows = 2) {
        io.Read(tokens.sum, task.Gates(), GateRows(task, 0, rows));
        AscendC::Exp(tokens.gamma, tokens.sum, kDeltaChunk);
    }

    __aicore__ __inline__ static void SetDelta(const Task& task, const TokenValues& tokens) {
        const float last = tokens.sum.GetValue(task.Rows() - 1);
        AscendC::Muls(tokens.delta, tokens.sum, -1.0f, kDeltaChunk);
        AscendC::Adds(tokens.delta, tokens.delta, last, kDeltaChunk);
        AscendC::Exp(tokens.delta, tokens.delta, kDeltaChunk);
    }

    // D. Above the diagonal the differences are large and positive, so the mask comes before exp as well as after.
    __aicore__ __inline__ void Decay(const Floats& dst, const Floats& sum, const Tile& square) {
        AscendC::Muls(row, sum, -1.0f, kDeltaChunk);
        first.Set(sum);
        Sweep<Arithmetic::kAdd>(Full(dst, square), EachRow(row), first.Of(square), square);
        Times(dst, triangle.Lower(), square);
        AscendC::Exp(dst, dst, square.Count());
        Times(dst, triangle.Lower(), square);
    }

    __aicore__ __inline__ static void Times(const Floats& data, const Floats& factor, const Tile& tile) {
        AscendC::Mul(data, data, factor, tile.Count());
    }

    __aicore__ __inline__ static void Plus(const Floats& data, const Floats& term, const Tile& tile) {
        AscendC::Add(data, data, term, tile.Count());
    }

    __aicore__ __inline__ void Copy(const Matrix& dst, const Matrix& src, int64_t rows, uint32_t cols) {
        for (TileWalk walk = Bands(rows, cols); !walk.Done(); walk.Advance()) {
            io.ReadOrZero(a, src, walk.Current());
            io.Write(dst, a, walk.Current());
        }
    }

    TileIo io;
    Triangle triangle;
    // Tiles and factors for a phase's own use. The steps above change only `scratch`, `row`, `first`, and Copy `a`.
    Floats a, b, c, scratch;
    RowFactors first, second, third;
    Floats row;
};

}  // namespace mindspeed_ops
