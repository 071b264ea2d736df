// loss = the mean over the queries of KL(y || softmax(I)) on each one's listed keys, where
//
//   I[t, j] = the sum over h of w[t, h] * relu(q[t, h] . k[j]),    y = target / its sum over those keys
//
// q is [T, H, D] and k [Tk, D]. One launch gathers the keys and writes I, on the schedule of steps.h. The next takes
// the loss row by row, and leaves softmax(I) - y in the place of I. The backward scores the keys again, and gives dw,
// dq and a row of gradients for each slot, which key_lists.cpp then adds to its key's.
#include "gather_cube.h"
#include "gather_vector.h"

namespace mindspeed_ops::dsa {
namespace {

__aicore__ __inline__ Matrix ListScoresOf(const IndexerLossPlan& plan, int64_t query) {
    return Matrix{At(plan.listScores), plan.gather.lists.length, kFloat32}.From(query, 0);
}

// The sum runs over all the heads, so here the two vector cores share the step's columns.
class ListScores {
    static constexpr uint32_t kStripCols = 128;

public:
    __aicore__ __inline__ ListScores(AscendC::TPipe& pipe, GatherVector& core, const IndexerLossPlan& plan)
        : core_(core), plan_(plan), weights_(AllocateFloats(pipe, kMaxHeads * kBlockFloats)) {}

    __aicore__ __inline__ void Begin(const Step& step) {
        const uint32_t heads = plan_.gather.heads;
        core_.io.Read(core_.tile, HeadsOf(plan_.gather, plan_.headWeights, step.query, 1, plan_.headWeightType),
                      RowOf(heads));
        Spread(weights_, core_.tile, {0, 0, heads, 1, 1});
    }

    __aicore__ __inline__ void Weigh(const Step& step) {
        const Range own = EvenSlice(step.rows, VectorIndex(), kVectorsPerCube).Within({0, step.listRows});
        if (own.Empty()) return;
        const Floats& sums = core_.other;
        AscendC::Duplicate(sums, 0.0f, own.Size());
        const TileShape shape{TileIo::kElements / kStripCols, kStripCols, kStripCols, 1};
        for (TileWalk walk(shape, {0, plan_.gather.heads}, own); !walk.Done(); walk.Advance()) {
            const Tile band = walk.Current();
            AddHeads(sums[band.col - own.begin], core_.io.Borrow(ScoresOf(plan_.gather, step), band), weights_, band);
            core_.io.Return();
        }
        core_.io.Write(ListScoresOf(plan_, step.query).From(0, step.first + own.begin), sums, RowOf(own.Size()));
    }

    __aicore__ __inline__ void Finish(const Step&) {}

private:
    GatherVector& core_;
    const IndexerLossPlan& plan_;
    Floats weights_;
};

class Divergence {
public:
    __aicore__ __inline__ Divergence(AscendC::TPipe& pipe, const IndexerLossPlan& plan)
        : plan_(plan),
          lists_(plan.gather.lists),
          row_(RowOf(RoundUp(Greatest(lists_.length, 1u), kRepeatFloats))),
          io_(pipe),
          list_(pipe, lists_, row_.cols),
          scores_(AllocateFloats(pipe, row_.cols + kBankSkewFloats)),
          target_(AllocateFloats(pipe, row_.cols + kBankSkewFloats)),
          scratch_(AllocateFloats(pipe, row_.cols / 2 + 2 * kRepeatFloats)),
          result_(AllocateFloats(pipe, kBlockFloats)) {}

    __aicore__ __inline__ void Run() {
        const Range own = EvenSlice(lists_.endQuery, AscendC::GetBlockIdx(), VectorCores());
        float total = 0;
        for (int64_t query = own.begin; lists_.length > 0 && query < own.end; ++query) total += Compare(query);
        AscendC::Duplicate(result_, total * plan_.overQueries, 1);
        io_.Write(Matrix{At(plan_.partialLosses), 1, kFloat32}.From(AscendC::GetBlockIdx(), 0), result_, RowOf(1));
    }

private:
    template <Arithmetic op>
    __aicore__ __inline__ float Reduce(const Floats& values) const {
        ReduceRows<op>(result_, values, scratch_, row_);
        return result_.GetValue(0);
    }

    __aicore__ __inline__ float Compare(int64_t query) {
        const int32_t lanes = row_.cols;
        const Tile stored = RowOf(lists_.length);
        const Matrix listScores = ListScoresOf(plan_, query);
        list_.Read(query, 0, lists_.length);
        io_.Read(target_, Matrix{At(plan_.target), lists_.length, plan_.targetType}.From(query, 0), stored);
        io_.Read(scores_, listScores, stored);
        KeepOr(target_, list_.listed, 0.0f, lanes);
        const float mass = Reduce<Arithmetic::kAdd>(target_);
        if (mass == 0) {
            AscendC::Duplicate(scores_, 0.0f, lanes);
            io_.Write(listScores, scores_, stored);
            return 0;
        }
        // The indices have served, and their buffer is free.
        const Floats& work = list_.keys;
        AscendC::Duplicate(work, mass, lanes);
        AscendC::Div(target_, target_, work, lanes);
        KeepOr(scores_, list_.listed, kMinusInfinity, lanes);
        AscendC::Adds(scores_, scores_, -Reduce<Arithmetic::kMax>(scores_), lanes);
        AscendC::Exp(work, scores_, lanes);
        AscendC::Muls(work, work, 1.0f / Reduce<Arithmetic::kAdd>(work), lanes);
        AscendC::Sub(work, work, target_, lanes);
        io_.Write(listScores, work, stored);

        // The result still holds the softmax's denominator. Both logarithms stay finite, so y = 0 adds nothing.
        AscendC::Ln(result_, result_, 1);
        AscendC::Adds(scores_, scores_, -result_.GetValue(0), lanes);
        AscendC::Maxs(scores_, scores_, kLowest, lanes);
        AscendC::Maxs(work, target_, kTiny, lanes);
        AscendC::Ln(work, work, lanes);
        AscendC::Sub(work, work, scores_, lanes);
        AscendC::Mul(work, work, target_, lanes);
        return Reduce<Arithmetic::kAdd>(work);
    }

    const IndexerLossPlan& plan_;
    const KeyLists& lists_;
    const Tile row_;
    TileIo io_;
    ListReader list_;
    Floats scores_;
    Floats target_;
    Floats scratch_;
    Floats result_;
};

// dw[h] = the sum over j of dI[j] * relu(S[h, j]), and dS[h, j] = w[h] * dI[j] where S[h, j] > 0.
class LossBackward {
public:
    __aicore__ __inline__ LossBackward(AscendC::TPipe& pipe, GatherVector& core, const IndexerLossPlan& plan)
        : core_(core),
          plan_(plan),
          weights_(AllocateFloats(pipe, kOwnHeads)),
          dweights_(AllocateFloats(pipe, kOwnHeads)),
          stepSums_(AllocateFloats(pipe, kOwnHeads)),
          dscores_(AllocateFloats(pipe, kMaxStepRows)),
          positive_(AllocateBits(pipe, TileIo::kElements)) {
        core_.io.Read(stepSums_, {At(plan.dloss), 1, kFloat32}, RowOf(1));
        factor_ = stepSums_.GetValue(0) * plan.overQueries;
    }

    __aicore__ __inline__ void Begin(const Step& step) {
        core_.ReadHeads(weights_, plan_.headWeights, step.query, plan_.headWeightType);
        AscendC::Duplicate(dweights_, 0.0f, kOwnHeads);
    }

    __aicore__ __inline__ void Weigh(const Step& step) {
        if (core_.heads.Empty()) return;
        AscendC::Duplicate(dscores_, 0.0f, step.rows);
        if (step.listRows > 0) {
            const Matrix saved = ListScoresOf(plan_, step.query).From(0, step.first);
            AscendC::Muls(dscores_, core_.io.Borrow(saved, RowOf(step.listRows)), factor_, step.listRows);
            core_.io.Return();
        }
        const Floats &active = core_.tile, &terms = core_.other;
        for (TileWalk walk = core_.Bands(step.rows); !walk.Done(); walk.Advance()) {
            const Tile band = walk.Current();
            AscendC::Relu(active, core_.io.Borrow(core_.Own(ScoresOf(plan_.gather, step)), band), band.Count());
            core_.io.Return();
            Where(positive_, active, AscendC::CMPMODE::GT, 0.0f, band.Count());
            Elementwise<Arithmetic::kMul>(Full(terms, band), EachRow(dscores_), PerRow(core_.BlocksOf(weights_, band)),
                                          band);
            KeepOr(terms, positive_, 0.0f, band.Count());
            core_.io.Write(core_.Own(WeightsOf(plan_.gather, step)), terms, band);
            Elementwise<Arithmetic::kMul>(Full(terms, band), Full(active, band), EachRow(dscores_), band);
            core_.ReduceHeads<Arithmetic::kAdd>(stepSums_, terms, band);
        }
        AscendC::Add(dweights_, dweights_, stepSums_, static_cast<int32_t>(core_.heads.Size()));
        if (step.IsLast()) core_.WriteHeads(plan_.headWeightGradients, step.query, plan_.headWeightType, dweights_);
    }

    __aicore__ __inline__ void Finish(const Step& last) { core_.RoundQueryGradient(last); }

private:
    GatherVector& core_;
    const IndexerLossPlan& plan_;
    Floats weights_;
    Floats dweights_;
    Floats stepSums_;
    Floats dscores_;
    Bits positive_;
    // The loss's own gradient comes in before dS is rounded, so that a scaled loss does not underflow in float16.
    float factor_;
};

}  // namespace
}  // namespace mindspeed_ops::dsa

template <typename Maths>
__global__ __mix__(1, 2) void MindspeedIndexerLoss(mindspeed_ops::dsa::IndexerLossPlan plan) {
    AscendC::TPipe pipe;
    if ASCEND_IS_AIC {
        mindspeed_ops::dsa::GatherCube(pipe, plan.gather).Run();
    } else {
        mindspeed_ops::dsa::GatherVector core(pipe, plan.gather);
        Maths maths(pipe, core, plan);
        core.Run(maths);
    }
}

__global__ __mix__(1, 2) void MindspeedIndexerDivergence(mindspeed_ops::dsa::IndexerLossPlan plan) {
    AscendC::TPipe pipe;
    if ASCEND_IS_AIV {
        mindspeed_ops::dsa::Divergence(pipe, plan).Run();
    }
}

void mindspeed_catlass_indexer_loss(const mindspeed_ops::dsa::IndexerLossPlan* plan, uint32_t blocks, void* stream) {
    using namespace mindspeed_ops::dsa;
    if (plan->compares) {
        MindspeedIndexerDivergence<<<blocks, nullptr, stream>>>(*plan);
    } else if (plan->gather.backward) {
        MindspeedIndexerLoss<LossBackward><<<blocks, nullptr, stream>>>(*plan);
    } else {
        MindspeedIndexerLoss<ListScores><<<blocks, nullptr, stream>>>(*plan);
    }
}
