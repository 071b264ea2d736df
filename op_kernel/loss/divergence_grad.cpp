// The gradient of a divergence by the student's logits [rows, classes]. For a row that counts, with an upstream g:
//
//   beta = 0:  dz = g * (p - q)
//   beta = 1:  dz = g * p * (ln(p / q) - KL(p || q))
//   between:   dz = g * (1 - beta) * p * (ln(p / m) - KL(p || m))
//
// A row that does not count is not read, and gets zeros. Each vector core takes a slice of the rows, each in strips.
#include "divergence.h"

namespace mindspeed_ops {

class DivergenceGrad : TwoDistributions {
public:
    __aicore__ __inline__ DivergenceGrad(AscendC::TPipe& pipe, const DivergenceTiling& plan, GM_ADDR labels,
                                         const Model& student, const Model& teacher, GM_ADDR dlogits)
        : TwoDistributions(pipe, plan, labels, student, teacher), dlogitsOut_(pipe, plan.logits, dlogits) {}

    __aicore__ __inline__ void Process(GM_ADDR sums, GM_ADDR upstream) {
        const float factor = plan_.logits.form.scale * (IsReverseKl() ? 1.0f : plan_.studentWeight);
        for (RunWalk run(labels_, CoreSlice(plan_.logits.rows)); run.Next();) {
            if (!run.Counts()) {
                dlogitsOut_.PutZeros(result_, run.Rows());
                continue;
            }
            Start(run.Rows());
            for (int64_t row = run.Rows().begin; row < run.Rows().end; ++row)
                Differentiate(row, ReadScalar(sums, row * kDivergenceSums + kStudentKl),
                              ReadScalar(upstream, row) * factor);
        }
    }

private:
    __aicore__ __inline__ void Differentiate(int64_t row, float studentKl, float g) {
        BeginRow(row);
        for (TileWalk walk = StripsOf(plan_.logits, row); !walk.Done(); walk.Advance()) {
            const Tile strip = walk.Current();
            const int32_t count = strip.cols;
            Next(strip);
            if (IsForwardKl()) {
                Subtract(strip);
            } else {
                if (!IsReverseKl()) Mix(strip);
                ToLogRatio(p_, IsReverseKl() ? q_.logs : result_, strip);
                AscendC::Adds(p_.logs, p_.logs, -studentKl, count);
                AscendC::Mul(result_, p_.logs, p_.values, count);
            }
            AscendC::Muls(result_, result_, g, count);
            p_.logitsIn.TimesSlope(result_, strip);
            dlogitsOut_.Put(result_, strip);
        }
    }

    GradientWriter dlogitsOut_;
};

}  // namespace mindspeed_ops

extern "C" __global__ __aicore__ void mindspeed_divergence_grad(GM_ADDR logits, GM_ADDR labels, GM_ADDR bias,
                                                                GM_ADDR stats, GM_ADDR teacherLogits,
                                                                GM_ADDR teacherBias, GM_ADDR teacherStats, GM_ADDR sums,
                                                                GM_ADDR upstream, GM_ADDR dlogits, GM_ADDR workspace,
                                                                GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::DivergenceTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    DivergenceGrad(pipe, plan, labels, {logits, bias, stats}, {teacherLogits, teacherBias, teacherStats}, dlogits)
        .Process(sums, upstream);
}
