// One chunk of one value head, and where its matrices lie. The stages' maths uses these names:
//
//   G      the running sum of g in the chunk      gamma = exp(G)      delta = exp(G[last] - G)
//   D      exp(G[i] - G[j]) for j <= i, else 0
//   T      the inverse of I + beta (K K^T) D, with the product taken below the diagonal only
//   S, S'  the state before the chunk, and after it
//   R      beta (V - gamma K S), the residuals                        U = T R, what the tokens write
//
// A vector beside a matrix scales its rows, and two matrices in brackets side by side multiply element by element.
//
// Where q and k are normalised, Q and K stand for the unit vectors. The cube still gets them as they are given, and
// their reciprocal lengths join the float factors: rounding a unit key would blur how it differs from one that is
// nearly alike.
#pragma once

#include "../../common/cube/workspace.h"
#include "../../common/vector/chunks.h"
#include "plan.h"

namespace mindspeed_ops {

// A matrix of floats as the sum of two 16-bit ones, which keeps about twice the bits through the cube.
template <typename T>
struct Parts {
    T high;
    T low;
};

struct Task {
    const DeltaPlan* plan;
    Chunk chunk;
    // The task has this slot in each region of the workspace.
    uint32_t slot;
    // It alternates between 0 and 1 among the tasks of a slot.
    uint32_t parity = 0;

    __aicore__ __inline__ uint32_t Rows() const { return chunk.rows; }
    __aicore__ __inline__ int64_t Group() const { return plan->valueHeads / plan->keyHeads; }
    // A group is the value heads of one key head.
    __aicore__ __inline__ bool OpensGroup() const { return chunk.head % Group() == 0; }
    // These are this head and the later ones of its group.
    __aicore__ __inline__ int64_t HeadsLeft() const { return Group() - chunk.head % Group(); }

    __aicore__ __inline__ Task LaterHead(uint32_t count) const {
        Task later = *this;
        later.chunk.head += count;
        return later;
    }

    __aicore__ __inline__ Matrix OfHead(uint64_t address, uint32_t width, FloatType type) const {
        return ByToken(address, plan->valueHeads * width, chunk.head * width, type);
    }

    __aicore__ __inline__ Matrix LikeK(uint64_t address) const {
        return OfKeyHead(address, plan->keyHeads * plan->keyDim);
    }
    __aicore__ __inline__ Matrix LikeV(uint64_t address) const { return OfHead(address, plan->valueDim, plan->type); }
    __aicore__ __inline__ Matrix LikeG(uint64_t address) const {
        return OfHead(address, plan->gateChannels, plan->gType);
    }
    __aicore__ __inline__ Matrix LikeBeta(uint64_t address) const { return OfHead(address, 1, plan->betaType); }

    __aicore__ __inline__ Matrix Q() const { return OfKeyHead(plan->values.q, plan->strides.q); }
    __aicore__ __inline__ Matrix K() const { return OfKeyHead(plan->values.k, plan->strides.k); }
    __aicore__ __inline__ Matrix V() const {
        return ByToken(plan->values.v, plan->strides.v, chunk.head * plan->valueDim, plan->type);
    }
    __aicore__ __inline__ Matrix DO() const { return LikeV(plan->gradients.o); }
    // It lies in the place of dV = beta dR until the last stage has used it.
    __aicore__ __inline__ Matrix DResiduals() const { return LikeV(plan->gradients.v); }

    // T, in two parts. For KDA, (K K^T) D lies beside it.
    __aicore__ __inline__ Matrix Inverse() const {
        return ByHead(plan->kept.inverses, (plan->gateChannels == 1 ? 2 : 3) * kDeltaChunk);
    }
    __aicore__ __inline__ Parts<Matrix> KeptInverse() const { return {Inverse(), Inverse().From(0, kDeltaChunk)}; }
    // P = scale ((Q K^T) D) T: how each token's residual reaches the chunk's outputs.
    __aicore__ __inline__ Matrix Scores() const { return ByHead(plan->kept.scores, kDeltaChunk); }
    // W = (delta T)^T K: how each token's residual reaches S'.
    __aicore__ __inline__ Matrix Writes() const { return ByHead(plan->kept.writes, plan->keyDim); }
    __aicore__ __inline__ Matrix Residuals() const { return ByHead(plan->kept.residuals, plan->valueDim); }

    // G for each channel, with a row for each token.
    __aicore__ __inline__ Matrix ChannelSums() const {
        return Matrix{HeadGates().data, plan->gateChannels, kFloat32}.From(chunk.token, 0);
    }
    // With one gate channel, G is a row, and the tokens' scalars are the rows after it.
    __aicore__ __inline__ Matrix GateRows() const { return HeadGates().From(0, chunk.token); }
    __aicore__ __inline__ Matrix ScalarRows() const { return HeadGates().From(plan->gateChannels, chunk.token); }

    __aicore__ __inline__ bool StartsFromZero() const { return chunk.first && plan->values.initialState == 0; }
    __aicore__ __inline__ bool EndsUnused() const { return chunk.last && plan->gradients.finalState == 0; }

    // A state between two chunks lies a whole chunk after any other, so its token tells them apart. None has the first
    // place, which holds zeros for all to share.
    __aicore__ __inline__ Matrix Zeros() const { return StateAt(plan->kept.states, 0, plan->type); }
    __aicore__ __inline__ Matrix State() const {
        return StartsFromZero() ? Zeros() : Between(plan->kept.states, chunk.first, chunk.token);
    }

    __aicore__ __inline__ Matrix DNextState() const {
        return EndsUnused() ? Zeros() : Between(plan->kept.dStates, chunk.last, chunk.token + kDeltaChunk);
    }

    __aicore__ __inline__ Matrix SequenceState(uint64_t address) const {
        return StateAt(address, chunk.sequence * plan->valueHeads + chunk.head, address == 0 ? kAbsent : kFloat32);
    }

    // The `index`-th matrix of a chunk's rows in this task's slot: of floats, or rounded for the cube.
    __aicore__ __inline__ Matrix Exact(const Region& region, uint32_t width, uint32_t index = 0) const {
        return SlotOf(region, slot, width, kFloat32).From(index * kDeltaChunk, 0);
    }

    __aicore__ __inline__ Matrix Rounded(const Region& region, uint32_t width, uint32_t index = 0) const {
        return SlotOf(region, slot, width, plan->type).From(index * kDeltaChunk, 0);
    }

    __aicore__ __inline__ Parts<Matrix> InParts(const Region& region, uint32_t width, uint32_t index = 0) const {
        return {Rounded(region, width, 2 * index), Rounded(region, width, 2 * index + 1)};
    }

private:
    __aicore__ __inline__ Matrix ByToken(uint64_t address, int64_t stride, int64_t col, FloatType type) const {
        return Matrix{At(address), stride, address == 0 ? kAbsent : type}.From(chunk.token, col);
    }

    __aicore__ __inline__ Matrix OfKeyHead(uint64_t address, int64_t stride) const {
        return ByToken(address, stride, chunk.head / Group() * plan->keyDim, plan->type);
    }

    __aicore__ __inline__ Matrix ByHead(uint64_t address, uint32_t width) const {
        const Matrix all{At(address), width, address == 0 ? kAbsent : plan->type};
        return all.From(chunk.head * plan->sequences.tokens + chunk.token, 0);
    }

    __aicore__ __inline__ Matrix HeadGates() const {
        const Matrix all{At(plan->kept.gates), plan->sequences.tokens, kFloat32};
        return all.From(chunk.head * (plan->gateChannels + kTokenScalars), 0);
    }

    __aicore__ __inline__ Matrix Between(uint64_t address, bool given, int64_t token) const {
        const int64_t index = given ? plan->sequences.tokens / kDeltaChunk + 1 + chunk.sequence : token / kDeltaChunk;
        return StateAt(address, index * plan->valueHeads + chunk.head, plan->type);
    }

    __aicore__ __inline__ Matrix StateAt(uint64_t address, int64_t index, FloatType type) const {
        return Matrix{At(address), plan->valueDim, type}.From(index * plan->keyDim, 0);
    }
};

}  // namespace mindspeed_ops
