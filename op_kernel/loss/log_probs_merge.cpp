// The log-probabilities and the statistics of each row, from the moments [ranks, rows, kPicked + picks] of each share
// of the vocabulary:
//
//   logSum = ln(1 + rest),    log_probs = (z[label] - max) - logSum,    entropy = logSum - weighted / (1 + rest)
//
// The shares are joined in order, so every rank gets the same bits. What does not count gets zeros. Each vector core
// takes a slice of the rows.
#include "softmax.h"

namespace mindspeed_ops {

class ShareMerger {
public:
    __aicore__ __inline__ ShareMerger(AscendC::TPipe& pipe, const LogProbsTiling& plan, GM_ADDR moments, GM_ADDR labels,
                                      GM_ADDR logProbs, GM_ADDR stats)
        : plan_(plan.logits),
          ranks_(plan.ranks),
          picks_(static_cast<int32_t>(plan_.picks)),
          moments_{moments, kPicked + picks_, kFloat32},
          pitch_(RoundUp(kPicked + picks_, kPitchMultiple)),
          labels_(labels, plan_),
          sharesIn_(pipe, pitch_ * sizeof(float)),
          share_(AllocateFloats(pipe, pitch_)),
          math_(pipe),
          logProbs_(pipe, logProbs, picks_),
          stats_(pipe, stats, kStatistics) {}

    __aicore__ __inline__ void Process() {
        const Range rows = CoreSlice(plan_.rows);
        if (!rows.Empty()) sharesIn_.Fetch(moments_, ShareOf(0, rows.begin));
        for (int64_t row = rows.begin; row < rows.end; ++row) {
            logProbs_.Clear();
            const Moments moments = Join(row, rows.end);
            if (labels_.Counts(row)) {
                Finish(row, moments);
            } else {
                stats_.Clear();
            }
            logProbs_.Put(row);
            stats_.Put(row);
        }
    }

private:
    __aicore__ __inline__ Tile ShareOf(int64_t rank, int64_t row) const {
        return {rank * plan_.rows + row, 0, 1, static_cast<uint32_t>(moments_.width), pitch_};
    }

    // A label's logit is in one share, and the others have zero for it.
    __aicore__ __inline__ Moments Join(int64_t row, int64_t endRow) {
        Moments moments{};
        for (int64_t rank = 0; rank < ranks_; ++rank) {
            sharesIn_.Take(share_, moments_, ShareOf(rank, row));
            const bool isLast = rank + 1 == ranks_;
            if (!isLast || row + 1 < endRow) sharesIn_.Fetch(moments_, ShareOf(isLast ? 0 : rank + 1, row + isLast));
            if (picks_ > 0) AscendC::Add(logProbs_.values, logProbs_.values, share_[kPicked], picks_);
            rank == 0 ? void(moments = Moments::In(share_)) : moments.Join(Moments::In(share_), math_);
        }
        return moments;
    }

    __aicore__ __inline__ void Finish(int64_t row, const Moments& moments) {
        // A maximum that is infinite leaves no softmax, and makes this NaN.
        const float rest = moments.rest + (moments.max - moments.max);
        const float logSum = math_.Log1p(rest), expected = moments.weighted / (1 + rest);
        const Floats &stats = stats_.values, &logProbs = logProbs_.values;
        stats.SetValue(kRowMax, moments.max);
        stats.SetValue(kRowTop, moments.top);
        stats.SetValue(kRowRest, rest);
        stats.SetValue(kRowLogSum, logSum);
        stats.SetValue(kRowExpected, expected);
        stats.SetValue(kRowEntropy, logSum - expected);
        stats.SetValue(kRowMean, moments.total / static_cast<float>(plan_.allClasses));
        stats.SetValue(kRowLogSquares, math_.Log1p(moments.squares) - 2 * logSum);
        if (picks_ == 0) return;
        AscendC::Adds(logProbs, logProbs, -moments.max, picks_);
        AscendC::Adds(logProbs, logProbs, -logSum, picks_);
        for (int32_t pick = 0; pick < picks_; ++pick) {
            if (labels_.ClassOf(row, pick) < 0) logProbs.SetValue(pick, 0.0f);
        }
    }

    const RowsTiling& plan_;
    const int64_t ranks_;
    const int32_t picks_;
    const Matrix moments_;
    const uint32_t pitch_;
    const Labels labels_;
    SharedReader sharesIn_;
    const Floats share_;
    const ScalarMath math_;
    RecordWriter logProbs_, stats_;
};

}  // namespace mindspeed_ops

extern "C" __global__ __aicore__ void mindspeed_log_probs_merge(GM_ADDR moments, GM_ADDR labels, GM_ADDR logProbs,
                                                                GM_ADDR stats, GM_ADDR workspace, GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::LogProbsTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    ShareMerger(pipe, plan, moments, labels, logProbs, stats).Process();
}
