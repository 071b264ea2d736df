// The cube's two stages of a step. Operand 0 is q with k, and operand 1 is dO with v.
//
//   pass              Score                Sum
//   forward           S = q k^T            P v, for the vector cores to rescale and add
//   query gradient    S, dP = dO v^T       dq += dS k
//   key gradient      S, dP                dk += dS^T q, dv += P^T dO
//
// The resident tile stays in L1, and the inner tiles go through a ring of stages there.
#pragma once

#include "../common/cube/tile_multiplier.h"
#include "rows.h"

namespace mindspeed_ops {

// A run, to the rows of dst that it names.
__aicore__ inline void LoadRun(const L1& l1, const L1Matrix& dst, const Run& run) {
    // The pitch has a field of 16 bits. Past it, the rows go one by one.
    const bool atOnce = run.pitch > 0 && run.pitch <= UINT16_MAX;
    AscendC::Nd2NzParams copy;
    copy.ndNum = 1;
    copy.nValue = atOnce ? run.count : 1;
    copy.dValue = dst.cols;
    copy.srcNdMatrixStride = 0;
    copy.srcDValue = atOnce ? run.pitch : dst.cols;
    copy.dstNzC0Stride = dst.stripRows;
    copy.dstNzNStride = run.step;
    copy.dstNzMatrixStride = 0;
    for (uint32_t row = 0; row < (atOnce ? 1 : run.count); ++row) {
        AscendC::DataCopy(l1.Data(dst)[(run.first + row * run.step) * kFractalSide],
                          Global<Bits16>(run.data + row * run.pitch * sizeof(Bits16)), copy);
    }
}

__aicore__ inline void LoadHeadRows(const L1& l1, const L1Matrix& dst, const HeadTensor& src, const HeadRows& rows) {
    const Runs runs(src, rows);
    for (uint32_t i = 0; i < runs.Count(); ++i) LoadRun(l1, dst, runs[i]);
}

__aicore__ inline const HeadTensor& RowOperand(const AttentionPlan& plan, uint32_t) {
    return plan.q;
}

__aicore__ inline const HeadTensor& RowOperand(const BackwardPlan& plan, uint32_t operand) {
    return operand == 0 ? plan.q : plan.dOut;
}

// Brings tensors whose channels are dense to L1, as [rows or keys, channels].
template <typename Source, typename Plan = AttentionPlan>
struct RowLoader {
    const Plan& plan;
    const Source& source;
    const L1& l1;

    __aicore__ inline uint32_t Channels(uint32_t operand) const {
        return operand == 0 ? plan.shape.keyDim : plan.shape.valueDim;
    }

    __aicore__ inline void LoadResident(const L1Matrix& dst, uint32_t operand, const Task& task) const {
        Source::kKeysResident ? LoadKeys(dst, operand, task, task.resident)
                              : LoadRows(dst, operand, task, task.resident);
    }

    __aicore__ inline L1Matrix LoadInnerTile(L1Buffer buffer, uint32_t operand, const Task& task, Range places) const {
        const L1Matrix dst = buffer.As(places.Size(), Channels(operand));
        while (!places.Empty()) {
            const Range piece = source.Piece(task, places);
            const L1Matrix part = dst.Part(dst.rows - places.Size(), 0, piece.Size(), dst.cols);
            Source::kKeysResident ? LoadRows(part, operand, task, piece) : LoadKeys(part, operand, task, piece);
            places.begin += piece.Size();
        }
        return dst;
    }

private:
    __aicore__ inline void LoadRows(const L1Matrix& dst, uint32_t operand, const Task& task, const Range& rows) const {
        LoadHeadRows(l1, dst, RowOperand(plan, operand), QueryRows(plan.shape, task, rows));
    }

    __aicore__ inline void LoadKeys(const L1Matrix& dst, uint32_t operand, const Task& task, const Range& keys) const {
        const HeadTensor& tensor = operand == 0 ? plan.k : plan.v;
        const CacheLayout& cache = plan.shape.cache;
        for (uint32_t done = 0, count; done < dst.rows; done += count) {
            int64_t outer = task.sequence.keyRow, token = task.sequence.keys.begin + keys.begin + done;
            count = dst.rows - done;
            if (cache.pages.bytes != 0) {
                outer = Greatest<int64_t>(PageOf(cache, task.sequence.index, token), 0);
                token %= cache.pageTokens;
                count = Least<int64_t>(count, cache.pageTokens - token);
            }
            LoadRun(l1, dst, {AddressOf(tensor, outer, token, task.keyHead), tensor.tokenStride, done, 1, count});
        }
    }
};

enum class Pass { kScoresOnly, kForward, kGradient };

template <Pass pass>
using PlanOf = std::conditional_t<pass == Pass::kGradient, BackwardPlan, AttentionPlan>;

template <Pass pass, typename Source, typename Loader = RowLoader<Source, PlanOf<pass>>>
class AttentionCube {
    static constexpr uint32_t kOperands = pass == Pass::kGradient ? 2 : 1;
    static constexpr uint32_t kStages = 4;
    static constexpr uint32_t kStageElements = (L1::kElements - 2 * kAttentionSumFloats) / kStages;

public:
    static constexpr bool kOnCube = true;

    __aicore__ inline AttentionCube(AscendC::TPipe& pipe, const PlanOf<pass>& plan, const Source& source)
        : plan_(plan),
          l1_(pipe, L1::kElements),
          loader_{plan, source, l1_},
          resident_(pipe),
          stages_(pipe),
          tiles_(pipe, l1_, plan.q.type) {}

    __aicore__ inline void Score(const Step& step) {
        if (step.first) {
            resident_.BeginFill();
            for (uint32_t operand = 0; operand < kOperands; ++operand)
                loader_.LoadResident(Resident(step, operand), operand, step);
            resident_.EndFill(0);
            resident_.BeginDrain(0);
        }
        for (uint32_t operand = 0; operand < kOperands; ++operand) {
            const L1Matrix resident = Resident(step, operand);
            const Matrix scores = Scores(step, operand);
            // Long rows leave the cube fastest, so where a tile of scores cannot hold all, it takes fewer rows.
            const uint32_t fitting = Fitting(kStageElements, RoundUp(resident.cols, kFractalSide));
            const uint32_t most =
                Source::kKeysResident ? Least(fitting, Fitting(kAttentionSumFloats, resident.stripRows)) : fitting;
            const uint32_t mostResident = Source::kKeysResident ? resident.rows : Fitting(kAttentionSumFloats, most);
            for (int64_t done = 0; done < step.innerTile.Size(); done += most) {
                const uint32_t stage = stages_.BeginFill();
                const L1Matrix innerTile = loader_.LoadInnerTile(Stage(stage), operand, step, Part(step, done, most));
                stages_.EndFill(stage);
                stages_.BeginDrain(stage);
                for (uint32_t first = 0; first < resident.rows; first += mostResident) {
                    const L1Matrix part =
                        resident.Part(first, 0, Least(mostResident, resident.rows - first), resident.cols);
                    tiles_.Multiply(Source::kKeysResident ? innerTile : part,
                                    (Source::kKeysResident ? part : innerTile).Transposed());
                    tiles_.Store(Source::kKeysResident ? scores.From(done, first) : scores.From(first, done));
                }
                stages_.EndDrain(stage);
            }
        }
        if (step.last) resident_.EndDrain(0);
    }

    __aicore__ inline void ProductPv(const Step& step) {
        if constexpr (pass == Pass::kForward) {
            Multiply(step, Scores(step, 0), 1);
            tiles_.Store(SumsOf(plan_, step.slot, plan_.shape.valueDim));
        } else if constexpr (pass == Pass::kGradient) {
            // The step before has added to the same floats.
            AscendC::PipeBarrier<PIPE_FIX>();
            for (uint32_t operand = 0; operand < (Source::kKeysResident ? 2 : 1); ++operand) {
                Multiply(step, Scores(step, 1 - operand), operand);
                tiles_.Store(SumsOf(plan_, 2 * step.taskSlot + operand, loader_.Channels(operand)), !step.first);
            }
        }
    }

    __aicore__ inline void Close() {
        resident_.Close();
        stages_.Close();
        tiles_.Close();
    }

private:
    // So much of an inner tile fits at once, if each place takes `each` of the capacity.
    __aicore__ inline static uint32_t Fitting(uint32_t capacity, uint32_t each) {
        return Least(capacity / each / kRepeatFloats * kRepeatFloats, kMaxResident);
    }

    __aicore__ inline static Range Part(const Step& step, int64_t done, int64_t most) {
        return {step.innerTile.begin + done, Least(step.innerTile.begin + done + most, step.innerTile.end)};
    }

    __aicore__ inline static L1Buffer Stage(uint32_t stage) {
        return {2 * kAttentionSumFloats + stage * kStageElements};
    }

    __aicore__ inline L1Matrix Resident(const Step& step, uint32_t operand) const {
        return L1Buffer{operand * kAttentionSumFloats}.As(step.resident.Size(), loader_.Channels(operand));
    }

    __aicore__ inline Matrix Scores(const Step& step, uint32_t operand) const {
        return ScoresOf(plan_, kOperands * step.slot + operand,
                        (Source::kKeysResident ? step.resident : step.innerTile).Size());
    }

    // This multiplies the weights that have replaced these scores by an operand of the inner tile.
    __aicore__ inline void Multiply(const Step& step, const Matrix& scores, uint32_t operand) {
        const Matrix weights = WeightsOver(scores, plan_.q.type);
        const uint32_t resident = step.resident.Size(), capacity = RoundUp(resident, kFractalSide);
        const uint32_t most = Fitting(kStageElements, capacity + RoundUp(loader_.Channels(operand), kFractalSide));
        for (int64_t done = 0; done < step.innerTile.Size(); done += most) {
            const Range places = Part(step, done, most);
            const uint32_t stage = stages_.BeginFill();
            const L1Buffer buffer = Stage(stage);
            const L1Matrix left = Source::kKeysResident ? buffer.As(places.Size(), resident).Transposed()
                                                        : buffer.As(resident, places.Size());
            const L1Matrix right = loader_.LoadInnerTile({buffer.offset + capacity * most}, operand, step, places);
            l1_.Load(left, Source::kKeysResident ? weights.From(done, 0) : weights.From(0, done));
            stages_.EndFill(stage);
            stages_.BeginDrain(stage);
            tiles_.Multiply(left, right, {done == 0, places.end == step.innerTile.end});
            stages_.EndDrain(stage);
        }
    }

    const AttentionPlan& plan_;
    L1 l1_;
    const Loader loader_;
    L1Ring<1> resident_;
    L1Ring<kStages> stages_;
    TileMultiplier<kAttentionSumFloats> tiles_;
};

}  // namespace mindspeed_ops
