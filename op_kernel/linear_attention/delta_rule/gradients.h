// The gradients of q, k, v, g and beta, for every chunk at once:
//
//   M = scale (dO U^T) D            N = -beta (dR U^T) D, below the diagonal
//   dQ = scale gamma dO S^T + M K
//   dK = delta U dS'^T - beta gamma dR S^T + M^T Q + (N + N^T) K
//
// g[t] gets each term whose decay spans token t. Summing just those, and not differences of q.dq and k.dk, keeps dg
// right when strong decay makes it tiny.
//
// A step takes kHeadsAtOnce heads of a group. The cube's first products give their M and N, which add up and are
// multiplied once. Its second products give all the terms of dQ and dK, so those add up a band at a time in UB.
#pragma once

#include "gradient_stage.h"
#include "prepare.h"

namespace mindspeed_ops {

class ChunkGradients : public GradientStage {
public:
    __aicore__ __inline__ ChunkGradients(AscendC::TPipe& pipe, const DeltaPlan&)
        : GradientStage(pipe),
          triangle_(pipe),
          carried_(AllocateFloats(pipe, kWays * kHeadsAtOnce * kCarriedRows * kDeltaChunk)),
          terms_(AllocateFloats(pipe, kHeadsAtOnce * 2 * kTerms * kDeltaChunk)),
          row_(AllocatePerToken(pipe)),
          dg_(AllocatePerToken(pipe)) {}

    __aicore__ __inline__ static ChunkOrder Order(const DeltaPlan& plan) {
        return {ChunkOrder::kAny, kDeltaChunk, plan.valueHeads, plan.valueHeads / plan.keyHeads, kHeadsAtOnce};
    }

    __aicore__ __inline__ static uint32_t FirstBatches(const Task& task) { return Heads(task) + task.OpensGroup(); }

    __aicore__ __inline__ static void FirstProducts(ChunkCube& cube, const Task& task, uint32_t batch) {
        batch < Heads(task) ? MultiplyTokenPairs(cube, task.LaterHead(batch), batch)
                            : void(Prepare::MultiplyKeyPairs(cube, task));
    }

    __aicore__ __inline__ void BetweenProducts(const Task& task) {
        const Tile square = Square(task.Rows());
        const Floats &m = tiles_[0], &n = tiles_[2];
        for (uint32_t head = 0; head < Heads(task); ++head) WithinChunk(task.LaterHead(head), head, m, n);
        const TokenGates gates = CarriedBy(task, 0).gates;
        FitRange(task, gates, m, n, tiles_[4]);
        io_.Write(M(task), m, square);
        io_.Write(N(task), n, square);
        for (uint32_t side = kQueries; side <= kKeys && RoundsUnitVectors(task); ++side) {
            for (TileWalk walk = Bands(task.Rows(), task.plan->keyDim); !walk.Done(); walk.Advance()) {
                ReadFactor(m, task, gates, static_cast<Side>(side), walk.Current());
                io_.Write(Factor(task, static_cast<Side>(side)), m, walk.Current());
            }
        }
    }

    __aicore__ __inline__ static uint32_t SecondBatches(const Task& task) { return 1 + Heads(task); }

    // The first batch finds its operands in the cache, so the cube starts soon.
    __aicore__ __inline__ static void SecondProducts(ChunkCube& cube, const Task& task, uint32_t batch) {
        batch == 0 ? MultiplyWithin(cube, task, Factor(task, kQueries), task.Rows(), Factor(task, kKeys))
                   : MultiplyStates(cube, task.LaterHead(batch - 1), batch - 1);
    }

    __aicore__ __inline__ void End(const Task& task) {
        for (uint32_t head = 0; head < Heads(task); ++head) SetFactors(task, head);
        for (uint32_t side = kQueries; side <= kKeys; ++side) SumTerms(task, static_cast<Side>(side));
        for (uint32_t head = 0; head < Heads(task); ++head) WriteGates(task.LaterHead(head), head);
    }

private:
    // From BetweenProducts to End, a head has its gates, and then the gradients of G and of beta so far.
    static constexpr uint32_t kCarriedRows = TokenGates::kRows + 2;

    struct Carried {
        TokenGates gates;
        Floats dSum;
        Floats dBeta;
    };

    // These are the cube's products with the states: dO S^T, dR S^T and U dS'^T.
    enum Term : uint32_t { kReadByQueries, kReadByKeys, kWrittenByKeys, kTerms };

    __aicore__ __inline__ static uint32_t Heads(const Task& task) {
        return static_cast<uint32_t>(Least<int64_t>(kHeadsAtOnce, task.HeadsLeft()));
    }

    // This is Q or K for the products with M and N.
    __aicore__ __inline__ static Matrix Factor(const Task& task, Side side) {
        return RoundsUnitVectors(task) ? task.Rounded(task.plan->factors, task.plan->keyDim, side) : Given(task, side);
    }

    __aicore__ __inline__ Carried CarriedBy(const Task& task, uint32_t head) const {
        const Floats rows = carried_[(WayOf(task) * kHeadsAtOnce + head) * kCarriedRows * kDeltaChunk];
        return {TokenGates(rows), rows[TokenGates::kRows * kDeltaChunk], rows[(TokenGates::kRows + 1) * kDeltaChunk]};
    }

    // For each token: a term's factor in dQ or dK, and the term's dot product with q or k.
    __aicore__ __inline__ Floats Factors(uint32_t head, uint32_t term) const {
        return terms_[(head * 2 * kTerms + term) * kDeltaChunk];
    }

    __aicore__ __inline__ Floats Dots(uint32_t head, uint32_t term) const { return Factors(head, kTerms + term); }

    // Adds a head's M and N to those before it. A pair j < i adds to the gradient of G[i] and takes the same from that
    // of G[j].
    __aicore__ __inline__ void WithinChunk(const Task& task, uint32_t head, const Floats& mSum, const Floats& nSum) {
        const DeltaPlan& plan = *task.plan;
        const Tile square = Square(task.Rows());
        const Carried own = CarriedBy(task, head);
        const TokenGates& gates = own.gates;
        const Floats &decay = tiles_[5], &term = tiles_[1], &pairs = tiles_[4], &keyPairs = tiles_[3];
        io_.Read(gates.sum, task.GateRows(), TokenRows(task, TokenGates::kRows));
        gates.Decay(decay, triangle_.Lower(), rows_, row_, square);
        if (plan.normalise) Scale(decay, EachRow(gates.keyRstd), square);

        const Floats& m = head == 0 ? mSum : term;
        io_.ReadTimes(m, task.Exact(plan.gradient.outputPairs, kDeltaChunk, head), Full(decay, square), square);
        Scale(m, rows_.Set(plan.scale, gates.queryRstd).Of(square), square);
        io_.ReadTimes(pairs, task.Exact(plan.prepare.queryPairs, kDeltaChunk), Full(m, square), square);
        PickRows(pairs, Full(pairs, square), triangle_.Below(), square.rows);
        if (head > 0) AscendC::Add(mSum, mSum, m, square.Count());

        const Floats& n = term;
        io_.ReadTimes(n, task.Exact(plan.gradient.residualPairs, kDeltaChunk, head), Full(decay, square), square);
        PickRows(n, Full(n, square), triangle_.Below(), square.rows);
        io_.ReadTimes(keyPairs, task.Exact(plan.prepare.keyPairs, kDeltaChunk), Full(n, square), square);
        tokens_.SumRows(own.dBeta, keyPairs, square);
        AscendC::Muls(row_, gates.keyRstd, -1.0f, kDeltaChunk);
        AscendC::Mul(own.dBeta, own.dBeta, row_, kDeltaChunk);
        const Operand factors = rows_.Set(1.0f, gates.beta, &row_).Of(square);
        head == 0 ? Elementwise<Arithmetic::kMul>(Full(nSum, square), Full(n, square), factors, square)
                  : Elementwise<Arithmetic::kMulAdd>(Full(nSum, square), Full(n, square), factors, square);
        Elementwise<Arithmetic::kMulAdd>(Full(pairs, square), Full(keyPairs, square), factors, square);

        tokens_.SumRows(own.dSum, pairs, square);
        AscendC::Duplicate(dots_, 0.0f, kDeltaChunk);
        AccumulateRows(dots_, pairs, square);
        AscendC::Sub(own.dSum, own.dSum, dots_, kDeltaChunk);
    }

    __aicore__ __inline__ void SetFactors(const Task& task, uint32_t head) {
        const TokenGates gates = CarriedBy(task, head).gates;
        const Floats &gamma = row_, ofQueries = Factors(head, kReadByQueries), ofReads = Factors(head, kReadByKeys),
                     ofWrites = Factors(head, kWrittenByKeys);
        AscendC::Exp(gamma, gates.sum, kDeltaChunk);
        AscendC::Mul(ofQueries, gamma, gates.queryRstd, kDeltaChunk);
        AscendC::Muls(ofQueries, ofQueries, task.plan->scale, kDeltaChunk);
        // This one lacks its beta, as the gradient of beta does.
        AscendC::Mul(ofReads, gamma, gates.keyRstd, kDeltaChunk);
        AscendC::Muls(ofReads, ofReads, -1.0f, kDeltaChunk);
        gates.Delta(ofWrites, tokens_, task);
        AscendC::Mul(ofWrites, ofWrites, gates.keyRstd, kDeltaChunk);
    }

    // dQ or dK.
    __aicore__ __inline__ void SumTerms(const Task& task, Side side) {
        const DeltaPlan& plan = *task.plan;
        const Floats &sum = tiles_[0], &given = tiles_[1], &scratch = tiles_[4];
        const Region& within = side == kKeys ? plan.gradient.dKWithin : plan.gradient.dQWithin;
        const TokenGates gates = CarriedBy(task, 0).gates;
        const bool closes = task.HeadsLeft() <= kHeadsAtOnce;
        for (TileWalk walk = Bands(task.Rows(), plan.keyDim); !walk.Done(); walk.Advance()) {
            const Tile band = walk.Current();
            io_.Read(given, Given(task, side), band);
            io_.ReadTimes(sum, task.Exact(within, plan.keyDim), WithinFactors(task, gates, side, band), band);
            for (uint32_t head = 0; head < Heads(task); ++head) {
                for (uint32_t term = side == kKeys ? kReadByKeys : kReadByQueries;
                     term < (side == kKeys ? kTerms : kReadByKeys); ++term)
                    AddTerm(task, head, term, band);
            }
            if (!task.OpensGroup()) io_.ReadOnto(sum, GroupSum(task, side), band);
            if (closes && plan.normalise) ThroughNorm(sum, given, gates, side, scratch, band);
            io_.WriteAnyType(closes ? Gradient(task, side) : GroupSum(task, side), sum, band);
        }
    }

    __aicore__ __inline__ void AddTerm(const Task& task, uint32_t head, uint32_t term, const Tile& band) {
        const GradientRegions& regions = task.plan->gradient;
        const Floats &sum = tiles_[0], &given = tiles_[1], &scratch = tiles_[4];
        const Region& region = term == kReadByQueries ? regions.readByQueries
                               : term == kReadByKeys  ? regions.readByKeys
                                                      : regions.writtenByKeys;
        const Floats factors = Factors(head, term);
        term == kReadByKeys ? rows_.Set(1.0f, CarriedBy(task, head).gates.beta, &factors) : rows_.Set(factors);
        const Floats product = io_.Borrow(task.Exact(region, task.plan->keyDim, head), band);
        Elementwise<Arithmetic::kMulAdd>(Full(sum, band), Full(product, band), rows_.Of(band), band);
        tokens_.DotRows(Dots(head, term)[band.row], product, given, scratch, band);
        io_.Return();
    }

    // Writes dV too.
    __aicore__ __inline__ void WriteGates(const Task& task, uint32_t head) {
        const Tile square = Square(task.Rows());
        const Carried own = CarriedBy(task, head);
        const Floats& scratch = tiles_[2];
        AscendC::Mul(Dots(head, 0), Dots(head, 0), Factors(head, 0), kTerms * kDeltaChunk);
        AscendC::Add(own.dSum, own.dSum, Dots(head, kReadByQueries), kDeltaChunk);
        AscendC::MulAddDst(own.dSum, Dots(head, kReadByKeys), own.gates.beta, kDeltaChunk);
        AscendC::Add(own.dBeta, own.dBeta, Dots(head, kReadByKeys), kDeltaChunk);
        ThroughValues(task, own.gates.beta, own.dBeta);

        // What token j writes to S' decays by every g after it, and g[t] is in every G from t on.
        tokens_.SumUpTo(dg_, Dots(head, kWrittenByKeys), triangle_.Below(), scratch, square);
        PickRows(scratch, rows_.Set(own.dSum).Of(square), triangle_.Lower(), square.rows);
        AccumulateRows(dg_, scratch, square);
        if (DecaysState(task)) ThroughStateDecay(task, head, own.gates);
        tokens_.WriteColumn(task.LikeG(task.plan->gradients.g), dg_, task.Rows());
        tokens_.WriteColumn(task.LikeBeta(task.plan->gradients.beta), own.dBeta, task.Rows());
    }

    // Every g of the chunk gets gamma[last] sum(S dS').
    __aicore__ __inline__ void ThroughStateDecay(const Task& task, uint32_t head, const TokenGates& gates) {
        const uint32_t keyDim = task.plan->keyDim;
        for (uint32_t channel = 0; channel < keyDim; channel += kDeltaChunk) {
            const uint32_t count = Least(kDeltaChunk, keyDim - channel);
            tokens_.ReadDiagonal(channel == 0 ? dots_ : row_, StateOverlaps(task, channel, head), count);
            if (channel > 0) AscendC::Add(dots_, dots_, row_, static_cast<int32_t>(count));
        }
        AscendC::WholeReduceSum(row_, dots_, static_cast<int32_t>(Least(kDeltaChunk, keyDim)), 1, 1, 1, 0);
        tokens_.Broadcast(dots_, row_, 0);
        tokens_.Broadcast(row_, gates.sum, task.Rows() - 1);
        AscendC::Exp(row_, row_, kDeltaChunk);
        AscendC::MulAddDst(dg_, dots_, row_, kDeltaChunk);
    }

    Triangle triangle_;
    Floats carried_, terms_;
    // A float for each token.
    Floats row_, dg_;
};

}  // namespace mindspeed_ops
