// For each row that counts, the divergence of a student's p and a teacher's q, summed over this share's classes:
//
//   beta = 0:  KL(q || p)        beta = 1:  KL(p || q)        between:  beta * KL(q || m) + (1 - beta) * KL(p || m)
//
// The logits are [rows, classes], and the sums [rows, kDivergenceSums]. A row that does not count is not read, and gets
// zeros. Each vector core takes a slice of the rows, each in strips.
#include "divergence.h"

namespace mindspeed_ops {

class Divergence : TwoDistributions {
public:
    __aicore__ __inline__ Divergence(AscendC::TPipe& pipe, const DivergenceTiling& plan, GM_ADDR labels,
                                     const Model& student, const Model& teacher, GM_ADDR sums)
        : TwoDistributions(pipe, plan, labels, student, teacher),
          reducer_(pipe),
          record_(pipe, sums, kDivergenceSums) {}

    __aicore__ __inline__ void Process() {
        for (RunWalk run(labels_, CoreSlice(plan_.logits.rows)); run.Next();) {
            if (!run.Counts()) {
                record_.PutZeros(run.Rows());
                continue;
            }
            Start(run.Rows());
            for (int64_t row = run.Rows().begin; row < run.Rows().end; ++row) Measure(row);
        }
    }

private:
    __aicore__ __inline__ void Measure(int64_t row) {
        BeginRow(row);
        const bool mixes = !IsForwardKl() && !IsReverseKl();
        float ofStudent = 0, ofTeacher = 0;
        for (TileWalk walk = StripsOf(plan_.logits, row); !walk.Done(); walk.Advance()) {
            const Tile strip = walk.Current();
            Next(strip);
            mixes ? Mix(strip) : Subtract(strip);
            if (!IsForwardKl()) ofStudent += Kl(p_, mixes ? result_ : q_.logs, mixes ? 0.0f : -1.0f, strip);
            if (!IsReverseKl()) ofTeacher += Kl(q_, mixes ? result_ : p_.logs, mixes ? 0.0f : 1.0f, strip);
        }
        const float mixed = plan_.studentWeight * ofStudent + plan_.teacherWeight * ofTeacher;
        record_.values.SetValue(kDivergence, mixes ? mixed : ofStudent + ofTeacher);
        record_.values.SetValue(kStudentKl, ofStudent);
        record_.Put(row);
    }

    // The sum of a * ln(a / b), and of so many times p - q. That term makes each class's part b - a + a * ln(a / b).
    // It sums to nothing but the two normalisers' rounding, and so takes that out of a small KL.
    __aicore__ __inline__ float Kl(const Distribution& a, const Floats& logB, float differences, const Tile& strip) {
        const int32_t count = strip.cols;
        ToLogRatio(a, logB, strip);
        AscendC::Mul(a.logs, a.logs, a.values, count);
        if (differences != 0) AscendC::Axpy(a.logs, result_, differences, count);
        return reducer_.Sum(a.logs, count);
    }

    StripReducer reducer_;
    RecordWriter record_;
};

}  // namespace mindspeed_ops

extern "C" __global__ __aicore__ void mindspeed_divergence(GM_ADDR logits, GM_ADDR labels, GM_ADDR bias, GM_ADDR stats,
                                                           GM_ADDR teacherLogits, GM_ADDR teacherBias,
                                                           GM_ADDR teacherStats, GM_ADDR sums, GM_ADDR workspace,
                                                           GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::DivergenceTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    Divergence(pipe, plan, labels, {logits, bias, stats}, {teacherLogits, teacherBias, teacherStats}, sums).Process();
}
