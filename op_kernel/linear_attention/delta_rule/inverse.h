// The part of Prepare that is the same for any decay: T, and P = scale ((Q K^T) D) T.
//
// With repeated keys, T has large entries that cancel in its products. So it and its partners enter them as two 16-bit
// parts each, and the forward never rounds T R, as the usual form of the rule does.
#pragma once

#include "chunk_io.h"
#include "pipeline.h"

namespace mindspeed_ops {

class InverseStage : public ChunkStage {
protected:
    __aicore__ __inline__ explicit InverseStage(AscendC::TPipe& pipe)
        : io_(pipe),
          minusBetas_(pipe),
          keyPairs_(AllocateSquare(pipe)),
          queryPairs_(AllocateSquare(pipe)),
          inverse_(AllocateSquare(pipe)),
          scratch_(AllocateSquare(pipe)) {}

    // From (K K^T) D in keyPairs_ and (Q K^T) D in queryPairs_, which it spoils. It leaves T^T in inverse_.
    __aicore__ __inline__ void Invert(const Task& task, const Triangle& triangle, const Floats& beta) {
        const Tile square = Square(task.Rows());
        AscendC::Muls(queryPairs_, queryPairs_, task.plan->scale, square.Count());
        io_.WriteInParts(task.InParts(task.plan->prepare.attention, kDeltaChunk), queryPairs_, scratch_, square);
        minusBetas_.Set(beta, -1.0f);
        Scale(keyPairs_, minusBetas_.Of(square), square);
        triangle.InvertTransposed(inverse_, keyPairs_, scratch_, square);
        io_.WriteInParts(InverseParts(task), inverse_, scratch_, square);
        if (task.plan->kept.states != 0 && task.chunk.token == 0 && task.chunk.head == 0) WriteZeros(task);
    }

    // Writes P, and returns T^T.
    __aicore__ __inline__ static Parts<L1Matrix> MultiplyScores(ChunkCube& cube, const Task& task) {
        const uint32_t n = task.Rows();
        const Parts<L1Matrix> attention = cube.Load(task.InParts(task.plan->prepare.attention, kDeltaChunk), n, n);
        const Parts<L1Matrix> inverse = cube.Load(InverseParts(task), n, n);
        cube.Add(attention.high, inverse.high.Transposed());
        cube.Add(attention.high, inverse.low.Transposed());
        cube.Multiply(task.Scores(), attention.low, inverse.high.Transposed());
        return inverse;
    }

    ChunkIo io_;
    RowFactors minusBetas_;
    Floats keyPairs_, queryPairs_, inverse_, scratch_;

private:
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
