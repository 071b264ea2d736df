// out[t, h] = the sum over the rows r in query t's list of softmax(scale * q[t, h] . r) * r[:valueDim].
//
// q is [T, H, D], and the rows come from kv [Tk, D]. The vector cores gather a step's rows into a ring, from which the
// cube takes both products, with the query's heads as its rows. steps.h has the schedule.
//
// In the forward each step has its own softmax, and the steps' outputs are weighted and added when the query ends. The
// backward gives dq, and a row of gradients for each slot, which key_lists.cpp then adds to its key's.
#include "gather_cube.h"
#include "gather_vector.h"

namespace mindspeed_ops::dsa {
namespace {

// An absent sink is one of -inf.
__aicore__ __inline__ Floats LoadSinks(AscendC::TPipe& pipe, GatherVector& core, const MlaPlan& plan) {
    const Floats sinks = AllocateFloats(pipe, kOwnHeads);
    AscendC::Duplicate(sinks, kMinusInfinity, kOwnHeads);
    if (plan.sinks != 0) core.ReadHeads(sinks, plan.sinks, 0, plan.sinkType);
    return sinks;
}

class MlaForward {
    // A query's steps keep their statistics until it ends, when one step of the next has its own too.
    static constexpr uint32_t kStatisticSlots = (kMaxListLength - 1) / kMaxStepRows + 2;

    // Each has a value for each head. The output divides by the sum of P as it was rounded, which keeps what the
    // values share out of the gradients' error. lse takes the exact sum.
    struct Statistics {
        Floats max;
        Floats sum;
        Floats roundedSum;
    };

public:
    __aicore__ __inline__ MlaForward(AscendC::TPipe& pipe, GatherVector& core, const MlaPlan& plan)
        : core_(core),
          plan_(plan),
          gather_(plan.gather),
          heads_(core.heads.Size()),
          sinks_(LoadSinks(pipe, core, plan)),
          statistics_(AllocateFloats(pipe, (kStatisticSlots + 1) * 3 * kOwnHeads)),
          lse_(AllocateFloats(pipe, kOwnHeads)) {}

    // Both vector cores add their heads' share to probs, and two terms give the same bits in either order. The flags
    // of this step put the zeros before them.
    __aicore__ __inline__ void Begin(const Step& step) {
        const Range own = EvenSlice(gather_.lists.length, VectorIndex(), kVectorsPerCube);
        if (plan_.probs == 0 || own.Empty()) return;
        AscendC::Duplicate(core_.tile, 0.0f, own.Size());
        core_.io.Write(ProbsOf(step).From(0, own.begin), core_.tile, RowOf(own.Size()));
    }

    __aicore__ __inline__ void Weigh(const Step& step) {
        const Statistics statistics = StatisticsOf(step);
        const Floats& probs = core_.tile;
        core_.ReadPadding(step);
        for (TileWalk walk = core_.Bands(step.rows); !walk.Done(); walk.Advance()) {
            const Tile band = walk.Current();
            core_.Logits(step, band, plan_.scale);
            core_.ReduceHeads<Arithmetic::kMax>(statistics.max, probs, band);
            const Floats max = core_.BlocksOf(statistics.max, band);
            if (step.HasPadding()) AscendC::Maxs(max, max, kLowest, band.rows * kBlockFloats);
            ExpBelow(probs, max, band);
            core_.io.Write(core_.Own(WeightsOf(gather_, step)), probs, band, &core_.other);
            core_.ReduceHeads<Arithmetic::kAdd>(statistics.sum, probs, band);
            core_.ReduceHeads<Arithmetic::kAdd>(statistics.roundedSum, core_.other, band);
        }
    }

    __aicore__ __inline__ void Finish(const Step& last) {
        if (heads_ == 0) return;
        JoinStatistics(last);
        core_.WriteHeads(plan_.lse, last.query, kFloat32, lse_);
        WriteOutput(last);
        if (plan_.probs == 0 || last.extent == 0) return;
        for (uint32_t i = 0; i < last.count; ++i) AddProbs(last.Sibling(gather_, i));
    }

private:
    __aicore__ __inline__ Statistics StatisticsAt(uint32_t slot) const {
        const Floats first = statistics_[slot * 3 * kOwnHeads];
        return {first, first[kOwnHeads], first[2 * kOwnHeads]};
    }

    __aicore__ __inline__ Statistics StatisticsOf(const Step& step) const {
        return StatisticsAt(step.turn % kStatisticSlots);
    }

    __aicore__ __inline__ Matrix ProbsOf(const Step& step) const {
        return Matrix{At(plan_.probs), gather_.lists.length, kFloat32}.From(step.query, step.first);
    }

    // Leaves lse, and in the place of each step's maximum the weight of that step's output.
    __aicore__ __inline__ void JoinStatistics(const Step& last) {
        const Statistics all = StatisticsAt(kStatisticSlots);
        AscendC::Maxs(all.max, sinks_, kLowest, heads_);
        for (uint32_t i = 0; i < last.count; ++i)
            AscendC::Max(all.max, all.max, StatisticsOf(last.Sibling(gather_, i)).max, heads_);
        AscendC::Sub(all.sum, sinks_, all.max, heads_);
        AscendC::Exp(all.sum, all.sum, heads_);
        CopyFloats(all.roundedSum, all.sum, heads_);
        for (uint32_t i = 0; i < last.count; ++i) {
            const Statistics step = StatisticsOf(last.Sibling(gather_, i));
            AscendC::Sub(step.max, step.max, all.max, heads_);
            AscendC::Exp(step.max, step.max, heads_);
            AscendC::MulAddDst(all.sum, step.max, step.sum, heads_);
            AscendC::MulAddDst(all.roundedSum, step.max, step.roundedSum, heads_);
        }
        AscendC::Ln(lse_, all.sum, heads_);
        AscendC::Add(lse_, lse_, all.max, heads_);
        AscendC::Maxs(all.roundedSum, all.roundedSum, kTiny, heads_);
        for (uint32_t i = 0; i < last.count; ++i) {
            const Floats weight = StatisticsOf(last.Sibling(gather_, i)).max;
            AscendC::Div(weight, weight, all.roundedSum, heads_);
        }
    }

    __aicore__ __inline__ void WriteOutput(const Step& last) {
        const Floats &out = core_.tile, &rounded = core_.other;
        const uint32_t width = gather_.valueDim;
        for (TileWalk walk = core_.Bands(width); !walk.Done(); walk.Advance()) {
            const Tile band = walk.Current();
            for (uint32_t i = 0; i < last.count; ++i) {
                const Step step = last.Sibling(gather_, i);
                const Operand weight = PerRow(core_.BlocksOf(StatisticsOf(step).max, band));
                const Operand part = Full(core_.io.Borrow(core_.Own(SumsOf(gather_, step)), band), band);
                i == 0 ? Elementwise<Arithmetic::kMul>(Full(out, band), part, weight, band)
                       : Elementwise<Arithmetic::kMulAdd>(Full(out, band), part, weight, band);
                core_.io.Return();
            }
            core_.io.Write(core_.Own(plan_.out, last.query, width), out, band,
                           plan_.residual != 0 ? &rounded : nullptr);
            if (plan_.residual == 0) continue;
            AscendC::Sub(out, out, rounded, band.Count());
            core_.io.Write(core_.Own(plan_.residual, last.query, width), out, band);
        }
    }

    __aicore__ __inline__ void AddProbs(const Step& step) {
        const Floats& sums = core_.other;
        AscendC::Duplicate(sums, 0.0f, step.rows);
        core_.ReadPadding(step);
        for (TileWalk walk = core_.Bands(step.rows); !walk.Done(); walk.Advance()) {
            const Tile band = walk.Current();
            core_.Logits(step, band, plan_.scale);
            ExpBelow(core_.tile, core_.BlocksOf(lse_, band), band);
            AccumulateRows(sums, core_.tile, band);
        }
        AscendC::SetAtomicAdd<float>();
        core_.io.Write(ProbsOf(step), sums, RowOf(step.listRows));
        AscendC::DisableDmaAtomic();
    }

    GatherVector& core_;
    const MlaPlan& plan_;
    const GatherPlan& gather_;
    const int32_t heads_;
    Floats sinks_;
    Floats statistics_;
    Floats lse_;
};

// P = exp(scale * S - lse), and dS = scale * P * (dP - delta), where delta = dO . O.
class MlaBackward {
public:
    __aicore__ __inline__ MlaBackward(AscendC::TPipe& pipe, GatherVector& core, const MlaPlan& plan)
        : core_(core),
          plan_(plan),
          gather_(plan.gather),
          heads_(core.heads.Size()),
          sinks_(LoadSinks(pipe, core, plan)),
          lse_(AllocateFloats(pipe, kOwnHeads)),
          delta_(AllocateFloats(pipe, kOwnHeads)) {}

    __aicore__ __inline__ void Begin(const Step& step) {
        if (heads_ == 0) return;
        const Floats &out = core_.tile, &other = core_.other;
        const uint32_t width = gather_.valueDim;
        for (TileWalk walk = core_.Bands(width); !walk.Done(); walk.Advance()) {
            const Tile band = walk.Current();
            core_.io.Read(out, core_.Own(plan_.out, step.query, width), band);
            if (plan_.residual != 0) {
                core_.io.Read(other, core_.Own(plan_.residual, step.query, width), band);
                AscendC::Add(out, out, other, band.Count());
            }
            core_.io.Read(other, core_.Own(gather_.dout, step.query, width), band);
            AscendC::Mul(out, out, other, band.Count());
            ReduceRows<Arithmetic::kAdd>(delta_[band.row], out, other, band);
        }
        core_.ReadHeads(lse_, plan_.lse, step.query, kFloat32);
        AscendC::Maxs(lse_, lse_, kLowest, heads_);
        if (plan_.sinks == 0) return;
        AscendC::Sub(other, sinks_, lse_, heads_);
        AscendC::Exp(other, other, heads_);
        AscendC::Mul(other, other, delta_, heads_);
        AscendC::Muls(other, other, -1.0f, heads_);
        core_.WriteHeads(plan_.sinkTerms, step.query, kFloat32, other);
    }

    __aicore__ __inline__ void Weigh(const Step& step) {
        const Floats &probs = core_.tile, &dscores = core_.other;
        core_.ReadPadding(step);
        for (TileWalk walk = core_.Bands(step.rows); !walk.Done(); walk.Advance()) {
            const Tile band = walk.Current();
            core_.Logits(step, band, plan_.scale);
            const Operand dprobs = Full(core_.io.Borrow(core_.Own(ScoresOf(gather_, step, 1)), band), band);
            Elementwise<Arithmetic::kSub>(Full(dscores, band), dprobs, PerRow(core_.BlocksOf(delta_, band)), band);
            core_.io.Return();
            ExpBelow(probs, core_.BlocksOf(lse_, band), band);
            core_.io.Write(core_.Own(WeightsOf(gather_, step, 1)), probs, band);
            AscendC::Mul(dscores, dscores, probs, band.Count());
            AscendC::Muls(dscores, dscores, plan_.scale, band.Count());
            core_.io.Write(core_.Own(WeightsOf(gather_, step)), dscores, band);
        }
    }

    __aicore__ __inline__ void Finish(const Step& last) { core_.RoundQueryGradient(last); }

private:
    GatherVector& core_;
    const MlaPlan& plan_;
    const GatherPlan& gather_;
    const int32_t heads_;
    Floats sinks_;
    Floats lse_;
    Floats delta_;
};

}  // namespace
}  // namespace mindspeed_ops::dsa

template <typename Maths>
__global__ __mix__(1, 2) void MindspeedSparseMla(mindspeed_ops::dsa::MlaPlan plan) {
    AscendC::TPipe pipe;
    if ASCEND_IS_AIC {
        mindspeed_ops::dsa::GatherCube(pipe, plan.gather).Run();
    } else {
        mindspeed_ops::dsa::GatherVector core(pipe, plan.gather);
        Maths maths(pipe, core, plan);
        core.Run(maths);
    }
}

void mindspeed_catlass_sparse_mla(const mindspeed_ops::dsa::MlaPlan* plan, uint32_t blocks, void* stream) {
    using namespace mindspeed_ops::dsa;
    if (plan->gather.backward) {
        MindspeedSparseMla<MlaBackward><<<blocks, nullptr, stream>>>(*plan);
    } else {
        MindspeedSparseMla<MlaForward><<<blocks, nullptr, stream>>>(*plan);
    }
}
