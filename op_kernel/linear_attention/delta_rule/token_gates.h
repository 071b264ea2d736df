// The gates of a chunk that has one for each token, and the decays that follow from them.
#pragma once

#include "chunk_io.h"

namespace mindspeed_ops {

class TokenGates {
public:
    __aicore__ __inline__ explicit TokenGates(AscendC::TPipe& pipe)
        : sum(AllocateFloats(pipe, 2 * kDeltaChunk)),
          beta(sum[kDeltaChunk]),
          last(AllocatePerToken(pipe)),
          delta(AllocatePerToken(pipe)),
          triangle(pipe),
          negated_(AllocatePerToken(pipe)),
          down_(pipe) {}

    __aicore__ __inline__ void SetDelta(const ChunkIo& io, const Task& task) const {
        io.Broadcast(last, sum, task.Rows() - 1);
        AscendC::Sub(delta, last, sum, kDeltaChunk);
        AscendC::Exp(delta, delta, kDeltaChunk);
    }

    // D. Above the diagonal the differences are large and positive, so the mask comes before exp as well as after.
    __aicore__ __inline__ void Decay(const Floats& dst, const Tile& square) const {
        AscendC::Muls(negated_, sum, -1.0f, kDeltaChunk);
        down_.Set(sum);
        Elementwise<Arithmetic::kAdd>(Full(dst, square), EachRow(negated_), down_.Of(square), square);
        AscendC::Mul(dst, dst, triangle.Lower(), square.Count());
        AscendC::Exp(dst, dst, square.Count());
        AscendC::Mul(dst, dst, triangle.Lower(), square.Count());
    }

    // G and beta lie as the rows of Task::GateRows do. `last` is G[last] in every place.
    Floats sum, beta, last, delta;
    Triangle triangle;

private:
    Floats negated_;
    RowFactors down_;
};

}  // namespace mindspeed_ops
