// The gradient of log-probabilities and of the entropy E by the logits [rows, classes]. For a row z that counts, with
// p = softmax(z) from the forward's statistics, an upstream g for each label, and h for the entropy:
//
//   dz = -p * (sum(g) + h * (ln(p) + E)), and g more at each label
//
// The top class of a confident row would cancel in that form, so the scalar unit works it out from 1 - p. A row that
// does not count is not read, and gets zeros. Each vector core takes a slice of the rows, each in strips.
#include "softmax.h"

namespace mindspeed_ops {

class LogProbsGrad {
public:
    __aicore__ __inline__ LogProbsGrad(AscendC::TPipe& pipe, const LogProbsTiling& plan, GM_ADDR logits, GM_ADDR labels,
                                       GM_ADDR bias, GM_ADDR stats, GM_ADDR dlogProbs, GM_ADDR dentropy,
                                       GM_ADDR dlogits)
        : plan_(plan.logits),
          labels_(labels, plan_),
          stats_(stats),
          dlogProbs_(dlogProbs),
          dentropy_(dentropy),
          hasDlogProbs_(plan.dlogProbsType != kAbsent),
          hasDentropy_(plan.dentropyType != kAbsent),
          dz_(AllocateTile(pipe, plan_.tile)),
          factors_(AllocateTile(pipe, plan_.tile)),
          logitsIn_(pipe, plan_, plan_.form, logits, bias, &cap_),
          dlogitsOut_(pipe, plan_, dlogits),
          cap_(pipe, CapShape(plan_, plan_.form.softcap != 0)) {}

    __aicore__ __inline__ void Process() {
        for (RunWalk run(labels_, CoreSlice(plan_.rows)); run.Next();) {
            if (!run.Counts()) {
                dlogitsOut_.PutZeros(dz_, run.Rows());
                continue;
            }
            logitsIn_.Start(run.Rows());
            for (int64_t row = run.Rows().begin; row < run.Rows().end; ++row) Differentiate(row);
        }
    }

private:
    // With y = z - max, dz = exp(y) * (constant + slope * y), but for the labels and the top class.
    struct Coefficients {
        float constant;
        float slope;
        float atTop;
    };

    __aicore__ __inline__ float Upstream(int64_t row, int64_t pick) const {
        return hasDlogProbs_ ? ReadScalar(dlogProbs_, row * plan_.picks + pick) * plan_.form.scale : 0.0f;
    }

    __aicore__ __inline__ Coefficients CoefficientsOf(int64_t row, const RowSoftmax& softmax) const {
        float ofTop = 0, ofOthers = 0;
        for (int64_t pick = 0; pick < plan_.picks; ++pick) {
            const int64_t label = labels_.ClassOf(row, pick);
            if (label >= 0) (label == plan_.firstClass + softmax.topCol ? ofTop : ofOthers) += Upstream(row, pick);
        }
        const float h = hasDentropy_ ? ReadScalar(dentropy_, row) * plan_.form.scale : 0.0f;
        // ln(p) + E is y - expected.
        const float pOfTop = 1 / (1 + softmax.rest), common = h * softmax.expected - ofOthers;
        return {(common - ofTop) * pOfTop, -h * pOfTop, common * pOfTop + ofTop * softmax.Miss()};
    }

    __aicore__ __inline__ void Differentiate(int64_t row) {
        const LabelsByStrip labels(labels_, plan_, row);
        const RowSoftmax softmax = RowSoftmax::In(stats_, row, plan_);
        const Coefficients coefficients = CoefficientsOf(row, softmax);
        for (TileWalk walk = StripsOf(plan_, row); !walk.Done(); walk.Advance()) {
            const Tile strip = walk.Current();
            logitsIn_.Next(dz_, factors_, strip);
            ToGradient(softmax.max, coefficients, strip.cols);
            for (int32_t pick = labels.First(strip); pick != labels.kNone; pick = labels.After(pick, strip)) {
                const int32_t place = labels.PlaceOf(pick, strip);
                dz_.SetValue(place, dz_.GetValue(place) + Upstream(row, pick));
            }
            if (const int32_t top = PlaceIn(strip, softmax.topCol); top >= 0) dz_.SetValue(top, coefficients.atTop);
            logitsIn_.TimesSlope(dz_, strip);
            dlogitsOut_.Put(dz_, strip);
        }
    }

    __aicore__ __inline__ void ToGradient(float maximum, const Coefficients& coefficients, int32_t count) const {
        AscendC::Adds(dz_, dz_, -maximum, count);
        if (!hasDentropy_) {
            AscendC::Exp(dz_, dz_, count);
            return AscendC::Muls(dz_, dz_, coefficients.constant, count);
        }
        AscendC::Maxs(factors_, dz_, float{kNoProbability}, count);
        AscendC::Muls(factors_, factors_, coefficients.slope, count);
        AscendC::Adds(factors_, factors_, coefficients.constant, count);
        AscendC::Exp(dz_, dz_, count);
        AscendC::Mul(dz_, dz_, factors_, count);
    }

    const RowsTiling& plan_;
    const Labels labels_;
    GM_ADDR stats_;
    GM_ADDR dlogProbs_;
    GM_ADDR dentropy_;
    const bool hasDlogProbs_, hasDentropy_;
    const Floats dz_, factors_;
    LogitsReader logitsIn_;
    GradientWriter dlogitsOut_;
    const SoftCap cap_;
};

}  // namespace mindspeed_ops

extern "C" __global__ __aicore__ void mindspeed_log_probs_grad(GM_ADDR logits, GM_ADDR labels, GM_ADDR bias,
                                                               GM_ADDR stats, GM_ADDR dlogProbs, GM_ADDR dentropy,
                                                               GM_ADDR dlogits, GM_ADDR workspace, GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::LogProbsTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    LogProbsGrad(pipe, plan, logits, labels, bias, stats, dlogProbs, dentropy, dlogits).Process();
}
