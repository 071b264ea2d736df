// The part of Prepare that is the same for any decay: T, and P = scale ((Q K^T) D) T.
//
// With repeated keys, T has large entries that cancel in its products. So it and its partners enter them as two 16-bit
// parts each, and the forward never rounds T R, as the usual form of the rule does.
//
// The vector core substitutes within T's diagonal blocks only. That leaves N = T[b, b] A[b, :b] to the left of block b,
// where A = -beta (K K^T) D, and the cube finishes T[b, :b] = N T[:b, :b].
#pragma once

#include "chunk_io.h"
#include "pipeline.h"

namespace mindspeed_ops {

class InverseStage : public ChunkStage {
public:
    __aicore__ __inline__ static uint32_t SecondBatches(const Task&) { return 1; }

protected:
    // An instruction runs fastest if its sources lie in opposite halves of the bank groups, as neighbours here do, and
    // one of them in another 64 KiB than its result, as scratch_ does. KDA's slabs take the two between them.
    __aicore__ __inline__ InverseStage(AscendC::TPipe& pipe, const DeltaPlan& plan)
        : io_(pipe),
          keyPairs_(AllocateSquare(pipe)),
          sums_(AllocateSquare(pipe)),
          queryPairs_(AllocateSquare(pipe)),
          spare_(AllocateFloats(pipe, kSquareFloats + 2 * kBankSkewFloats)),
          scratch_(AllocateSquare(pipe)),
          tokens_(pipe, io_),
          triangle_(pipe),
          rows_(pipe) {
        const Tile block{0, 0, kInverseBlock, kInverseBlock, kSquareSide};
        AscendC::Duplicate(scratch_, 0.0f, block.Count());
        PickRows(scratch_, Full(scratch_, block), triangle_.OffDiagonal(), block.rows, -1.0f);
        io_.Write(MinusIdentity(plan, VectorIndex()), scratch_, block);
    }

    // From scale (Q K^T) D in queryPairs_ and A in keyPairs_, where it leaves the vector core's share of T.
    __aicore__ __inline__ void Invert(const Task& task) {
        const Tile square = Square(task.Rows());
        io_.WriteInParts(task.InParts(task.plan->prepare.attention, kDeltaChunk), queryPairs_, scratch_, square);
        triangle_.Substitute(keyPairs_, square, kInverseBlock, queryPairs_, scratch_);
        io_.WriteInParts(InverseParts(task), keyPairs_, scratch_, square);
        if (task.plan->kept.states != 0 && task.chunk.token == 0 && task.chunk.head == 0) WriteZeros(task);
    }

    struct Inverse {
        Parts<L1Matrix> parts;
        L1Matrix minusIdentity;
    };

    __aicore__ __inline__ static Inverse LoadInverse(ChunkCube& cube, const Task& task) {
        return {cube.Load(InverseParts(task), task.Rows(), task.Rows()),
                cube.Load(MinusIdentity(*task.plan, task.slot % kVectorsPerCube), kInverseBlock, kInverseBlock)};
    }

    // Finishes x, which is T or T with its rows scaled, in L1 and in `also`.
    __aicore__ __inline__ static void JoinBlocks(ChunkCube& cube, const Parts<L1Matrix>& x, const Inverse& inverse,
                                                 const Parts<Matrix>& also = {}) {
        const Parts<L1Matrix>& t = inverse.parts;
        for (uint32_t row = kInverseBlock; row < x.high.rows; row += kInverseBlock) {
            const uint32_t rows = Least(kInverseBlock, x.high.rows - row);
            const Parts<L1Matrix> left{x.high.Part(row, 0, rows, row), x.low.Part(row, 0, rows, row)};
            cube.Add(left, {t.high.Part(0, 0, row, row), t.low.Part(0, 0, row, row)});
            cube.StoreInParts(left, inverse.minusIdentity.Transposed(),
                              {also.high.From(row, 0), also.low.From(row, 0)});
        }
    }

    // Finishes T, and writes P.
    __aicore__ __inline__ static void MultiplyScores(ChunkCube& cube, const Task& task, const Inverse& inverse) {
        JoinBlocks(cube, inverse.parts, inverse, task.KeptInverse());
        cube.Add(cube.Load(task.InParts(task.plan->prepare.attention, kDeltaChunk), task.Rows(), task.Rows()),
                 inverse.parts);
        cube.Store(task.Scores());
    }

    ChunkIo io_;
    Floats keyPairs_, sums_, queryPairs_, spare_, scratch_;
    PerToken tokens_;
    Triangle triangle_;
    RowFactors rows_;

private:
    __aicore__ __inline__ static Matrix MinusIdentity(const DeltaPlan& plan, uint32_t vectorIndex) {
        return SlotOf(plan.prepare.minusIdentity, vectorIndex, kInverseBlock, plan.type);
    }

    __aicore__ __inline__ static Parts<Matrix> InverseParts(const Task& task) {
        return task.Inverse().Present() ? task.KeptInverse() : task.InParts(task.plan->prepare.inverse, kDeltaChunk);
    }

    __aicore__ __inline__ void WriteZeros(const Task& task) {
        AscendC::Duplicate(scratch_, 0.0f, kSquareFloats);
        for (TileWalk walk = Bands(task.plan->keyDim, task.plan->valueDim); !walk.Done(); walk.Advance())
            io_.Write(task.Zeros(), scratch_, walk.Current());
    }
};

}  // namespace mindspeed_ops
