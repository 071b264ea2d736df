// A student's distribution p and a teacher's q over one row's classes, a strip at a time, from their logits and from
// the statistics that MindspeedLogProbsMerge has left. Their mixture is m = (1 - beta) * p + beta * q.
#pragma once

#include "softmax.h"

namespace mindspeed_ops {

// One model's inputs.
struct Model {
    GM_ADDR logits;
    GM_ADDR bias;
    GM_ADDR stats;
};

class Distribution {
public:
    __aicore__ __inline__ Distribution(AscendC::TPipe& pipe, const RowsTiling& plan, const LogitsForm& form,
                                       const Model& model, const SoftCap* cap)
        : logs(AllocateTile(pipe, plan.tile)),
          values(AllocateTile(pipe, plan.tile)),
          logitsIn(pipe, plan, form, model.logits, model.bias, cap),
          plan_(plan),
          stats_(model.stats) {}

    __aicore__ __inline__ void BeginRow(int64_t row) { softmax = RowSoftmax::In(stats_, row, plan_); }

    // One subtraction of both terms would round a confident row's logSum away.
    __aicore__ __inline__ void Next(const Tile& strip) {
        const int32_t count = strip.cols;
        logitsIn.Next(logs, values, strip);
        AscendC::Adds(logs, logs, -softmax.max, count);
        AscendC::Adds(logs, logs, -softmax.logSum, count);
        AscendC::Exp(values, logs, count);
    }

    const Floats logs, values;
    LogitsReader logitsIn;
    RowSoftmax softmax{};

private:
    const RowsTiling& plan_;
    GM_ADDR stats_;
};

class TwoDistributions {
protected:
    __aicore__ __inline__ TwoDistributions(AscendC::TPipe& pipe, const DivergenceTiling& plan, GM_ADDR labels,
                                           const Model& student, const Model& teacher)
        : plan_(plan),
          labels_(labels, plan.logits),
          p_(pipe, plan.logits, plan.logits.form, student, &cap_),
          result_(AllocateTile(pipe, plan.logits.tile)),
          q_(pipe, plan.logits, plan.teacherForm, teacher, &cap_),
          isPossible_(AllocateBits(pipe, plan.logits.tile.pitch)),
          math_(pipe),
          cap_(pipe, CapShape(plan.logits, plan.logits.form.softcap != 0 || plan.teacherForm.softcap != 0)) {}

    // The two ends of beta are KL(q || p) and KL(p || q), and no limits of the mixture's form.
    __aicore__ __inline__ bool IsForwardKl() const { return plan_.teacherWeight == 0; }
    __aicore__ __inline__ bool IsReverseKl() const { return plan_.studentWeight == 0; }

    __aicore__ __inline__ void Start(const Range& run) {
        q_.logitsIn.Start(run);
        p_.logitsIn.Start(run);
    }

    __aicore__ __inline__ void BeginRow(int64_t row) {
        q_.BeginRow(row);
        p_.BeginRow(row);
    }

    // The student comes last, so that the cap keeps its slope.
    __aicore__ __inline__ void Next(const Tile& strip) {
        q_.Next(strip);
        p_.Next(strip);
    }

    // result = p - q.
    __aicore__ __inline__ void Subtract(const Tile& strip) const {
        AscendC::Sub(result_, p_.values, q_.values, static_cast<int32_t>(strip.cols));
        if (const int32_t top = ConfidentTopIn(strip); top >= 0)
            result_.SetValue(top, q_.softmax.Miss() - p_.softmax.Miss());
    }

    // result = ln(m). It is finite even where m is zero.
    __aicore__ __inline__ void Mix(const Tile& strip) const {
        constexpr float kSmallestNormal = 1.17549435e-38f;
        const int32_t count = strip.cols;
        AscendC::Muls(result_, p_.values, plan_.studentWeight, count);
        AscendC::Axpy(result_, q_.values, plan_.teacherWeight, count);
        AscendC::Maxs(result_, result_, float{kSmallestNormal}, count);
        AscendC::Ln(result_, result_, count);
        if (const int32_t top = ConfidentTopIn(strip); top >= 0) {
            const float miss = plan_.studentWeight * p_.softmax.Miss() + plan_.teacherWeight * q_.softmax.Miss();
            result_.SetValue(top, math_.Log1p(-miss));
        }
    }

    // a.logs = ln(a / b), or zero where a is, so that such a class adds nothing whatever b is.
    __aicore__ __inline__ void ToLogRatio(const Distribution& a, const Floats& logB, const Tile& strip) const {
        const int32_t count = strip.cols;
        AscendC::Sub(a.logs, a.logs, logB, count);
        Where(isPossible_, a.values, AscendC::CMPMODE::GT, 0.0f, count);
        KeepOr(a.logs, isPossible_, 0.0f, count);
    }

    const DivergenceTiling& plan_;
    const Labels labels_;
    Distribution p_;
    const Floats result_;
    Distribution q_;

private:
    // The place of a class that has over half of both distributions, if this strip has one. Its p and q may both
    // round to 1, so what depends on them is taken from 1 - p and 1 - q.
    __aicore__ __inline__ int32_t ConfidentTopIn(const Tile& strip) const {
        const RowSoftmax &p = p_.softmax, &q = q_.softmax;
        return p.topCol == q.topCol && p.rest < 1 && q.rest < 1 ? PlaceIn(strip, p.topCol) : -1;
    }

    const Bits isPossible_;
    const ScalarMath math_;
    const SoftCap cap_;
};

}  // namespace mindspeed_ops
