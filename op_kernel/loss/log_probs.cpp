// The first step of log-probabilities: for each row z of logits [rows, classes] that counts, its moments, and the
// logits of its labels. tiling.h lists them, and MindspeedLogProbsMerge finishes them. A row that does not count is not
// read.
//
// Each vector core takes a slice of the rows, and reads each once, in strips, with a running maximum. The strips depend
// on the vocabulary and on the form of z alone, so a row gets the same bits in any batch.
#include "softmax.h"

namespace mindspeed_ops {

class RowMoments {
public:
    __aicore__ __inline__ RowMoments(AscendC::TPipe& pipe, const LogProbsTiling& plan, GM_ADDR logits, GM_ADDR labels,
                                     GM_ADDR bias, GM_ADDR moments)
        : plan_(plan.logits),
          allMoments_(plan.allMoments),
          labels_(labels, plan_),
          z_(AllocateTile(pipe, plan_.tile)),
          powers_(AllocateTile(pipe, plan_.tile)),
          logitsIn_(pipe, plan_, plan_.form, logits, bias, &cap_),
          reducer_(pipe),
          math_(pipe),
          record_(pipe, moments, static_cast<uint32_t>(kPicked + plan_.picks)),
          cap_(pipe, CapShape(plan_, plan_.form.softcap != 0)) {}

    __aicore__ __inline__ void Process() {
        for (RunWalk run(labels_, CoreSlice(plan_.rows)); run.Next();) {
            if (!run.Counts()) {
                record_.PutZeros(run.Rows());
                continue;
            }
            logitsIn_.Start(run.Rows());
            for (int64_t row = run.Rows().begin; row < run.Rows().end; ++row) Measure(row);
        }
    }

private:
    __aicore__ __inline__ void Measure(int64_t row) {
        const LabelsByStrip labels(labels_, plan_, row);
        record_.Clear();
        Moments moments{kMinusInfinity, 0, 0, 0, 0, 0};
        for (TileWalk walk = StripsOf(plan_, row); !walk.Done(); walk.Advance()) {
            const Tile strip = walk.Current();
            logitsIn_.Next(z_, powers_, strip);
            for (int32_t pick = labels.First(strip); pick != labels.kNone; pick = labels.After(pick, strip))
                record_.values.SetValue(kPicked + pick, z_.GetValue(labels.PlaceOf(pick, strip)));
            Add(strip, moments);
        }
        moments.WriteTo(record_.values);
        record_.Put(row);
    }

    __aicore__ __inline__ void Add(const Tile& strip, Moments& moments) {
        const int32_t count = strip.cols;
        if (allMoments_) moments.total += reducer_.Sum(z_, count);
        const float maximum = reducer_.Max(z_, count);
        const bool hasTop = maximum > moments.max;
        const uint32_t place = hasTop ? reducer_.PlaceOf(maximum) : 0;
        if (hasTop) moments.GiveWayTo(maximum, static_cast<float>(plan_.firstClass + strip.col + place), math_);

        AscendC::Adds(z_, z_, -Greatest(moments.max, kLowestLogit), count);
        AscendC::Exp(powers_, z_, count);
        if (hasTop) powers_.SetValue(place, 0.0f);
        moments.rest += reducer_.Sum(powers_, count);
        AscendC::Maxs(z_, z_, float{kNoProbability}, count);
        AscendC::Mul(z_, z_, powers_, count);
        moments.weighted += reducer_.Sum(z_, count);
        if (!allMoments_) return;
        AscendC::Mul(powers_, powers_, powers_, count);
        moments.squares += reducer_.Sum(powers_, count);
    }

    const RowsTiling& plan_;
    const bool allMoments_;
    const Labels labels_;
    const Floats z_, powers_;
    LogitsReader logitsIn_;
    StripReducer reducer_;
    const ScalarMath math_;
    RecordWriter record_;
    const SoftCap cap_;
};

}  // namespace mindspeed_ops

extern "C" __global__ __aicore__ void mindspeed_log_probs(GM_ADDR logits, GM_ADDR labels, GM_ADDR bias, GM_ADDR moments,
                                                          GM_ADDR workspace, GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::LogProbsTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    RowMoments(pipe, plan, logits, labels, bias, moments).Process();
}
