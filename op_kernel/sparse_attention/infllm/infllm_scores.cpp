// InfLLM's stage 1: out[g, i, j] = sum over the heads h of group g of exp(scale q[i, h] . k1[j] - lse[i, h]).
//
// A first launch finds lse over the coarser keys k2. Both run on the attention body, with no product of values: the
// cube multiplies q [tokens, Hq, D] by the keys [windows, Hk, D], and the vector cores do the rest.
#include "../../attention/cube.h"
#include "../../attention/softmax.h"
#include "sources.h"

namespace mindspeed_ops {

// A task has whole tokens. Its scores are cut into bands of whole tokens too, which the two cores take in turn.
class GroupScores {
    static constexpr uint32_t kBandFloats = 8192;
    static constexpr float kLargestHalf = 65504.0f, kLargestBFloat16 = 3.3895313892515355e38f;

public:
    static constexpr bool kOnCube = false;

    __aicore__ __inline__ GroupScores(AscendC::TPipe& pipe, const ForwardPlan& plan, const VisibleWindows& source)
        : plan_(plan),
          source_(source),
          io_(pipe, kBandFloats),
          zeros_(AllocateFloats(pipe, RowIo::kOutFloats)),
          lse_(AllocateFloats(pipe, kMaxResident * kBlockFloats)),
          scratch_(AllocateFloats(pipe, Logits::kScratchFloats)),
          logits_(pipe, plan, scratch_) {
        AscendC::Duplicate(zeros_, 0.0f, RowIo::kOutFloats);
    }

    __aicore__ __inline__ void Softmax(const Step& step) {
        if (step.innerTile.Empty()) return;
        if (step.first) ReadLse(step);
        const uint32_t group = plan_.shape.group, rows = step.resident.Size(), cols = step.innerTile.Size();
        const uint32_t pitch = Least(Least(kBandFloats / group / kRepeatFloats * kRepeatFloats, kNarrowCols),
                                     RoundUp(cols, kRepeatFloats));
        const uint32_t bandRows = Least(kBandFloats / pitch, kMaxCoreRows) / group * group;
        const uint32_t across = CeilDiv(cols, pitch), bands = across * CeilDiv(rows, bandRows);
        const Matrix slot = ScoresOf(plan_, step.slot, cols);
        const Visibility visibility = source_.VisibilityOf(step);
        Tile band{};
        // The first turn only fetches.
        for (uint32_t next = VectorIndex(); next < bands + kVectorsPerCube; next += kVectorsPerCube) {
            const Tile fetched = band;
            if (next < bands) {
                const uint32_t row = next / across * bandRows, col = next % across * pitch;
                band = {row, col, Least(bandRows, rows - row), Least(pitch, cols - col), pitch};
                io_.Fetch(slot, band);
            }
            if (next >= kVectorsPerCube) SoftmaxOfBand(step, fetched, visibility);
        }
    }

    // Clears the columns that none of the task's tokens sees.
    __aicore__ __inline__ void Collect(const Step& step) {
        if (!step.last || step.split != 0) return;
        const int64_t group = plan_.shape.group, seen = source_.InnerLoop(step).end;
        // The layer's pooling reads no further than a sequence's own windows.
        const int64_t width = Least(source_.windows.width,
                                    source_.windows.keyOffsets.bytes != 0 ? step.sequence.keys.Size() : kUnbounded);
        const Range tokens = HalfOf({step.resident.begin / group, step.resident.end / group});
        for (int64_t token = tokens.begin; token < tokens.end; ++token) {
            for (int64_t col = seen; col < width; col += RowIo::kOutFloats)
                Write(step, token, col, zeros_, Least<int64_t>(width - col, RowIo::kOutFloats));
        }
    }

private:
    __aicore__ __inline__ void ReadLse(const Step& step) {
        for (int64_t row = step.resident.begin; row < step.resident.end; row += kMaxCoreRows) {
            const Range rows = step.resident.Within({row, row + kMaxCoreRows});
            io_.ReadEach(scratch_, plan_.lse, QueryRows(plan_.shape, step, rows));
            Spread(lse_[(row - step.resident.begin) * kBlockFloats], scratch_, TileOf(rows.Size(), 1));
        }
    }

    __aicore__ __inline__ void SoftmaxOfBand(const Step& step, const Tile& band, const Visibility& visibility) {
        const uint32_t group = plan_.shape.group;
        const int64_t row = step.resident.begin + band.row, window = step.innerTile.begin + band.col;
        Floats scores = io_.in.DeQue<float>();
        logits_.ScaleAndCap(scores, band);
        logits_.Mask(scores, band, visibility, row, window);
        ExpBelow(scores, lse_[band.row * kBlockFloats], band);
        for (uint32_t first = 0; first < band.rows; first += group) {
            const Floats heads = scores[first * band.pitch];
            for (uint32_t left = group; left > 1; left -= left / 2)
                AscendC::Add(heads, heads, heads[(left - left / 2) * band.pitch], left / 2 * band.pitch);
            // The blocks that a token must have get +inf later on, and no score may tie with that.
            AscendC::Mins(heads, heads, plan_.out.type == kFloat16 ? kLargestHalf : kLargestBFloat16, band.cols);
            Write(step, (row + first) / group, window, heads, band.cols);
        }
        io_.in.FreeTensor(scores);
    }

    __aicore__ __inline__ void Write(const Task& task, int64_t token, int64_t col, const Floats& sums, uint32_t count) {
        const Matrix row{AddressOf(plan_.out, 0, task.sequence.firstToken + token, task.keyHead), 0, plan_.out.type};
        io_.Write(row.From(0, col), sums, TileOf(1, count));
    }

    const ForwardPlan& plan_;
    const VisibleWindows& source_;
    RowIo io_;
    Floats zeros_;
    // A block for each row of the task.
    Floats lse_;
    Floats scratch_;
    Logits logits_;
};

}  // namespace mindspeed_ops

template <typename Vector>
__global__ __mix__(1, 2) void MindspeedInfllmScores(mindspeed_ops::ScoresPlan plan) {
    using namespace mindspeed_ops;
    RunSteps<AttentionCube<Pass::kScoresOnly, VisibleWindows>, Vector>(plan.attention,
                                                                       VisibleWindows{plan.attention, plan.windows});
}

void mindspeed_catlass_infllm_scores(const mindspeed_ops::ScoresPlan* plan, uint32_t blocks, void* stream) {
    using namespace mindspeed_ops;
    using Denominators = OnlineSoftmax<VisibleWindows, false>;
    switch (plan->stage) {
        case ScoresStage::kDenominators:
            MindspeedInfllmScores<Denominators><<<blocks, nullptr, stream>>>(*plan);
            break;
        case ScoresStage::kGroupScores:
            MindspeedInfllmScores<GroupScores><<<blocks, nullptr, stream>>>(*plan);
            break;
    }
}
