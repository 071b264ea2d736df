// The gates of a chunk that has one for each token, and the decays that follow from them.
#pragma once

#include "chunk_io.h"

namespace mindspeed_ops {

// G and the tokens' scalars, which lie as the rows of Task::GateRows do.
struct TokenGates : TokenScalars {
    static constexpr uint32_t kRows = 1 + kTokenScalars;

    Floats sum;

    __aicore__ __inline__ explicit TokenGates(const Floats& rows) : TokenScalars(rows[kDeltaChunk]), sum(rows) {}

    __aicore__ __inline__ void Delta(const Floats& dst, const PerToken& tokens, const Task& task) const {
        tokens.Broadcast(dst, sum, task.Rows() - 1);
        AscendC::Sub(dst, dst, sum, kDeltaChunk);
        AscendC::Exp(dst, dst, kDeltaChunk);
    }

    // D, where `mask` has a bit, and zero elsewhere. Above the diagonal exp may overflow, and the mask drops that.
    __aicore__ __inline__ void Decay(const Floats& dst, const Bits& mask, const RowFactors& down,
                                     const Floats& spareRow, const Tile& square) const {
        AscendC::Muls(spareRow, sum, -1.0f, kDeltaChunk);
        Elementwise<Arithmetic::kAdd>(Full(dst, square), EachRow(spareRow), down.Set(sum).Of(square), square);
        AscendC::Exp(dst, dst, square.Count());
        PickRows(dst, Full(dst, square), mask, square.rows);
    }
};

}  // namespace mindspeed_ops
