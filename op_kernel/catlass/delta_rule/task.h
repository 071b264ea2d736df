// One chunk of one value head, and where its matrices lie. The stages' maths uses these names:
//
//   G      the running sum of g in the chunk      gamma = exp(G)      delta = exp(G[last] - G)
//   D      exp(G[i] - G[j]) for j <= i, else 0
//   T      the inverse of I + beta (K K^T) D, with the product taken below the diagonal only
//   S, S'  the state before the chunk, and after it
//
// A vector beside a matrix scales its rows, and two matrices in brackets side by side multiply element by element.
#pragma once

#include "../../common/chunks.h"
#include "../common/block.h"
#include "plan.h"

namespace mindspeed_ops {

struct Task {
    const DeltaPlan& plan;
    Chunk chunk;
    int64_t slot;

    __aicore__ __inline__ uint32_t Rows() const { return chunk.rows; }
    __aicore__ __inline__ int64_t Group() const { return plan.valueHeads / plan.keyHeads; }
    // Among the value heads of one key head.
    __aicore__ __inline__ bool OpensGroup() const { return chunk.head % Group() == 0; }
    __aicore__ __inline__ bool ClosesGroup() const { return (chunk.head + 1) % Group() == 0; }

    __aicore__ __inline__ Matrix Keyed(uint64_t address) const {
        return ByToken(address, plan.keyHeads, chunk.head / Group(), plan.keyDim, plan.type);
    }

    __aicore__ __inline__ Matrix Valued(uint64_t address) const { return OfHead(address, plan.valueDim, plan.type); }

    __aicore__ __inline__ Matrix OfHead(uint64_t address, uint32_t width, FloatType type) const {
        return ByToken(address, plan.valueHeads, chunk.head, width, type);
    }

    __aicore__ __inline__ Matrix Q() const { return Keyed(plan.values.q); }
    __aicore__ __inline__ Matrix K() const { return Keyed(plan.values.k); }
    __aicore__ __inline__ Matrix V() const { return Valued(plan.values.v); }
    __aicore__ __inline__ Matrix DO() const { return Valued(plan.gradients.o); }

    // T^T.
    __aicore__ __inline__ Matrix Inverse() const { return ByHead(plan.inverse, kDeltaChunk); }
    // P = scale ((Q K^T) D) T: how each token's residual reaches the chunk's outputs.
    __aicore__ __inline__ Matrix Scores() const { return ByHead(plan.scores, kDeltaChunk); }
    // W = (delta T)^T K: how each token's residual reaches S'. The reverse scan leaves R dS'^T in its place.
    __aicore__ __inline__ Matrix Writes() const { return ByHead(plan.writes, plan.keyDim); }
    // R = beta (V - gamma K S), and its gradient.
    __aicore__ __inline__ Matrix Residuals() const { return ByHead(plan.residuals, plan.valueDim); }
    __aicore__ __inline__ Matrix DResiduals() const { return ByHead(plan.dResiduals, plan.valueDim); }

    __aicore__ __inline__ Matrix Gates() const {
        return Matrix{At(plan.gates), plan.sequences.tokens, kFloat32}.From(chunk.head * kDeltaGateRows, chunk.token);
    }

    // A chunk that is not a sequence's first starts a whole chunk after any other, so its token tells them apart. No
    // such chunk has the first place, which holds the zeros that all sequences without an initial state share.
    __aicore__ __inline__ Matrix State() const {
        if (StartsFromZero()) return StateAt(plan.states, 0, plan.type);
        const int64_t index =
            chunk.first ? plan.sequences.tokens / kDeltaChunk + 1 + chunk.sequence : chunk.token / kDeltaChunk;
        return StateAt(plan.states, index * plan.valueHeads + chunk.head, plan.type);
    }

    __aicore__ __inline__ bool StartsFromZero() const { return chunk.first && plan.values.initialState == 0; }

    __aicore__ __inline__ Matrix SequenceState(uint64_t address) const {
        return StateAt(address, chunk.sequence * plan.valueHeads + chunk.head, address == 0 ? kAbsent : kFloat32);
    }

    __aicore__ __inline__ Matrix Panel(uint32_t index, uint32_t width, FloatType type = kFloat32) const {
        return {Scratch(index * plan.panelFloats), width, type};
    }

    __aicore__ __inline__ Matrix Square(uint32_t index) const {
        return {Scratch(kPanelsBesideSquares * plan.panelFloats + index * kDeltaChunk * kDeltaChunk), kDeltaChunk,
                kFloat32};
    }
    __aicore__ __inline__ Matrix NarrowSquare(uint32_t index) const {
        return {Square(index).data, kDeltaChunk, plan.type};
    }

private:
    __aicore__ __inline__ GM_ADDR Scratch(uint32_t floats) const {
        return At(plan.workspace) + (slot * plan.slotFloats + floats) * sizeof(float);
    }

    __aicore__ __inline__ Matrix ByToken(uint64_t address, int64_t heads, int64_t head, uint32_t width,
                                         FloatType type) const {
        return Matrix{At(address), heads * width, type}.From(chunk.token, head * width);
    }

    __aicore__ __inline__ Matrix ByHead(uint64_t address, uint32_t width) const {
        return Matrix{At(address), width, plan.type}.From(chunk.head * plan.sequences.tokens + chunk.token, 0);
    }

    __aicore__ __inline__ Matrix StateAt(uint64_t address, int64_t index, FloatType type) const {
        return Matrix{At(address), plan.valueDim, type}.From(index * plan.keyDim, 0);
    }
};

}  // namespace mindspeed_ops
