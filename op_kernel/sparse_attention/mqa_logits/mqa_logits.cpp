// logits[i, j] = scale[j] * the sum over h of weights[i, h] * relu(q[i, h] . k[j]), for FP8 q [S, H, D] and k [T, D],
// where query i sees key j. The rest is -inf. The keys lie in one run, or in pages.
//
// The vector cores decode q and k to halves, exactly. The cube multiplies them, and passes each tile of scores back
// through a ring, so no head's score outlives its tile.
#include "../../common/cube/block_multiplier.h"
#include "../../common/cube/fp8_io.h"
#include "../../common/vector/broadcast.h"
#include "schedule.h"

namespace mindspeed_ops {

// The vector cores' side of the MQA logits. Each takes half of a step's keys: it decodes them, and a few steps later
// sums their scores over the heads.
class MqaVector {
public:
    __aicore__ __inline__ MqaVector(AscendC::TPipe& pipe, const MqaLogitsPlan& plan) : plan_(plan), io_(pipe) {
        pipe.InitBuffer(scoresIn_, 2, kBandHeads * kFp8Block * sizeof(float));
        pipe.InitBuffer(scalesIn_, 1, kFp8Block * sizeof(float));
        pipe.InitBuffer(logitsOut_, 2, kFp8Block * sizeof(float));
        weights_ = AllocateFloats(pipe, kWeightFloats);
        scratch_ = AllocateFloats(pipe, kWeightFloats);
        unseen_ = AllocateFloats(pipe, kMqaTaskKeys / kVectorsPerCube);
        sums_ = AllocateFloats(pipe, kFp8Block);
        offsets_ = AllocateFloats(pipe, kFp8Block).ReinterpretCast<int32_t>();
        AscendC::CreateVecIndex(offsets_, 0, kFp8Block);
        AscendC::Muls(offsets_, offsets_, static_cast<int32_t>(sizeof(float)), kFp8Block);
        AscendC::Duplicate(unseen_.ReinterpretCast<uint32_t>(), kMinusInfinityBits, kMqaTaskKeys / kVectorsPerCube);
        Order<AscendC::HardEvent::V_MTE3>();
    }

    __aicore__ __inline__ void Run() {
        MqaSteps ahead(plan_), behind(plan_);
        for (int64_t turn = 1;; ++turn) {
            if (ahead.Next()) Decode(ahead.Task(), ahead.Keys().begin);
            if (turn < kMqaSlots) continue;
            if (!behind.Next()) break;
            SumHeads(behind.Task(), behind.Keys().begin);
        }
        MqaScheduler scheduler(plan_);
        for (MqaTask task; scheduler.Next(task);) FillUnseen(task);
        rings_.keys.Close();
    }

private:
    static constexpr uint32_t kBandHeads = 64;
    static constexpr uint32_t kWeightFloats = kMqaTaskHeads + kMqaTaskQueries * kPitchMultiple;
    static constexpr uint32_t kMinusInfinityBits = 0xFF800000;

    __aicore__ __inline__ static Range OwnKeys(const MqaTask& task, int64_t front) {
        const int64_t first = front + VectorIndex() * kFp8Block;
        return task.keys.Within({first, first + kFp8Block});
    }

    // The keys that lie together from the first of these on: a page's, or all.
    __aicore__ __inline__ Range FirstRun(const Range& keys) const {
        return plan_.table.bytes == 0 ? keys : FirstBlockOf(keys, kMqaPageKeys);
    }

    // For the values or the scales, which take `bytes` for each key. A page that does not exist counts as the nearest.
    __aicore__ __inline__ GM_ADDR PlaceOf(uint64_t start, int64_t bytes, const MqaTask& task, int64_t key) const {
        if (plan_.table.bytes == 0) return At(start) + key * bytes;
        const int64_t entry = (task.queries.begin / plan_.taskQueries * plan_.keyCount + key) / kMqaPageKeys;
        return At(start) +
               Least(Greatest<int64_t>(EntryOf(plan_.table, entry), 0), plan_.pageCount - 1) * plan_.pageBytes;
    }

    __aicore__ __inline__ void Write(const Floats& src, int64_t query, const Range& cols) {
        const uint32_t count = cols.Size();
        Matrix{At(plan_.logits), plan_.width, kFloat32}.CopyOut(src.ReinterpretCast<uint8_t>(),
                                                                {query, cols.begin, 1, count, count});
    }

    __aicore__ __inline__ void FillUnseen(const MqaTask& task) {
        const Range half = EvenSlice(kMqaTaskKeys, VectorIndex(), kVectorsPerCube);
        const Range own = Range{task.span.begin + half.begin, task.span.begin + half.end}.Within({0, plan_.width});
        for (int64_t query = task.queries.begin; query < task.queries.end; ++query) {
            const Range seen = SeenBy(plan_, query);
            const int64_t shift = plan_.compressed ? seen.begin : 0;
            const Range before = own.Within({0, seen.begin - shift}), after = own.Within({seen.end - shift, own.end});
            if (!before.Empty()) Write(unseen_, query, before);
            if (!after.Empty()) Write(unseen_, query, after);
        }
    }

    // This takes at most a block of rows. Every e4m3 is a normal half, so the cube sees no subnormal.
    __aicore__ __inline__ void DecodeRows(const Matrix& dst, GM_ADDR src, int64_t rows) {
        for (uint32_t col = 0; col < plan_.dim; col += kFp8Block) {
            const Tile piece = Fp8Piece(rows, Least(kFp8Block, plan_.dim - col));
            const Bytes raw = io_.Widen(src + col, plan_.dim, piece);
            AscendC::Muls(raw.ReinterpretCast<half>(), raw.ReinterpretCast<half>(), half(kFp8OverHalf), piece.Count());
            io_.Put(dst.From(0, col), raw, piece);
        }
    }

    __aicore__ __inline__ void Decode(const MqaTask& task, int64_t front) {
        const Matrix keys = rings_.NextKeys(plan_);
        rings_.keys.BeginFill();
        if (front == task.keys.begin) {
            const Range rows = EvenSlice(task.queries.Size() * plan_.heads, VectorIndex(), kVectorsPerCube);
            for (int64_t row = rows.begin; row < rows.end; row += kFp8Block) {
                DecodeRows(QueriesOf(plan_, task).From(row, 0),
                           At(plan_.q) + (task.queries.begin * plan_.heads + row) * plan_.dim,
                           Least<int64_t>(kFp8Block, rows.end - row));
            }
        }
        for (Range rest = OwnKeys(task, front); !rest.Empty(); rest.begin = FirstRun(rest).end) {
            DecodeRows(keys.From(rest.begin - front, 0), PlaceOf(plan_.keys, plan_.dim, task, rest.begin),
                       FirstRun(rest).Size());
        }
        rings_.keys.EndFill();
    }

    __aicore__ __inline__ Floats FetchScales(const MqaTask& task, const Range& keys) {
        const Bytes raw = scalesIn_.AllocTensor<uint8_t>();
        for (Range rest = keys; !rest.Empty(); rest.begin = FirstRun(rest).end) {
            const uint32_t count = FirstRun(rest).Size();
            Matrix{PlaceOf(plan_.keyScales, sizeof(float), task, rest.begin), count, kFloat32}.CopyIn(
                raw[(rest.begin - keys.begin) * sizeof(float)], {0, 0, 1, count, count});
        }
        scalesIn_.EnQue(raw);
        return scalesIn_.DeQue<float>();
    }

    __aicore__ __inline__ void SumHeads(const MqaTask& task, int64_t front) {
        const uint32_t weightPitch = RoundUp(plan_.heads, kPitchMultiple), perProduct = kMqaProductRows / plan_.heads;
        const uint32_t queries = task.queries.Size();
        if (front == task.keys.begin) {
            Load(weights_, {At(plan_.weights), plan_.heads, plan_.weightType},
                 {task.queries.begin, 0, queries, plan_.heads, weightPitch}, scratch_);
        }
        const Range keys = OwnKeys(task, front);
        Floats scales = FetchScales(task, keys);
        for (uint32_t first = 0; first < queries; first += perProduct) {
            const Matrix scores = rings_.NextScores(plan_).From(0, VectorIndex() * kFp8Block);
            rings_.scores.BeginDrain();
            for (uint32_t i = first; i < Least(first + perProduct, queries); ++i) {
                const Range seen = SeenBy(plan_, task.queries.begin + i), wanted = seen.Within(keys);
                if (wanted.Empty()) continue;
                const uint32_t count = wanted.end - keys.begin;
                SumRows(scores.From((i - first) * plan_.heads, 0), weights_[i * weightPitch], count);
                Floats logits = logitsOut_.AllocTensor<float>();
                // A copy starts on a block of the buffer, and the first key that is seen may not.
                const uint32_t skipped = wanted.begin - keys.begin;
                AscendC::Mul(skipped > 0 ? sums_ : logits, sums_, scales, count);
                if (skipped > 0) {
                    AscendC::Gather(logits, sums_, offsets_.ReinterpretCast<uint32_t>(), skipped * sizeof(float),
                                    count - skipped);
                }
                logitsOut_.EnQue(logits);
                logits = logitsOut_.DeQue<float>();
                const int64_t shift = plan_.compressed ? seen.begin : 0;
                Write(logits, task.queries.begin + i, {wanted.begin - shift, wanted.end - shift});
                logitsOut_.FreeTensor(logits);
            }
            rings_.scores.EndDrain();
        }
        scalesIn_.FreeTensor(scales);
    }

    // sums_ = the sum over one query's heads of weight * relu(score).
    __aicore__ __inline__ void SumRows(const Matrix& scores, const Floats& weights, uint32_t count) {
        AscendC::Duplicate(sums_, 0.0f, count);
        for (uint32_t head = 0; head < plan_.heads; head += kBandHeads) {
            const Tile band{head, 0, Least(kBandHeads, plan_.heads - head), count, kFp8Block};
            const Bytes raw = scoresIn_.AllocTensor<uint8_t>();
            scores.CopyIn(raw, band);
            scoresIn_.EnQue(raw);
            Floats values = scoresIn_.DeQue<float>();
            AscendC::Relu(values, values, band.Count());
            Spread(scratch_, weights[head], band);
            Scale(values, PerRow(scratch_), band);
            AccumulateRows(sums_, values, band);
            scoresIn_.FreeTensor(values);
        }
    }

    const MqaLogitsPlan& plan_;
    MqaRings rings_;
    Fp8Io io_;
    AscendC::TQue<AscendC::TPosition::VECIN, 1> scoresIn_;
    AscendC::TQue<AscendC::TPosition::VECIN, 1> scalesIn_;
    AscendC::TQue<AscendC::TPosition::VECOUT, 1> logitsOut_;
    Floats weights_;
    Floats scratch_;
    Floats unseen_;
    Floats sums_;
    // These are the offsets of each float in a row, in bytes.
    AscendC::LocalTensor<int32_t> offsets_;
};

}  // namespace mindspeed_ops

namespace mindspeed_ops {
namespace {

__aicore__ __inline__ void Score(AscendC::TPipe& pipe, const MqaLogitsPlan& plan) {
    BlockMultiplier<kMqaProductRows, kMqaStepKeys, kMqaMostDim> cube(pipe, kFloat16);
    MqaRings rings;
    const int64_t productRows = kMqaProductRows / plan.heads * plan.heads;
    for (MqaSteps steps(plan); steps.Next();) {
        const int64_t rows = steps.Task().queries.Size() * plan.heads;
        const Factor queries = Plain(QueriesOf(plan, steps.Task())), keys = Transposed(rings.NextKeys(plan));
        rings.keys.BeginDrain();
        for (int64_t row = 0; row < rows; row += productRows) {
            cube.AddTerm({rings.NextScores(plan), false, &rings.scores}, Least(productRows, rows - row),
                         steps.Keys().Size(), {queries.From(row, 0), keys, plan.dim}, {true, true});
        }
        rings.keys.EndDrain();
        cube.Flush();
    }
    cube.Close();
    rings.scores.Close();
}

}  // namespace
}  // namespace mindspeed_ops

__global__ __mix__(1, 2) void MindspeedMqaLogits(mindspeed_ops::MqaLogitsPlan plan) {
    AscendC::TPipe pipe;
    if ASCEND_IS_AIC {
        mindspeed_ops::Score(pipe, plan);
    } else {
        mindspeed_ops::MqaVector(pipe, plan).Run();
    }
}

void mindspeed_catlass_mqa_logits(const mindspeed_ops::MqaLogitsPlan* plan, uint32_t blocks, void* stream) {
    MindspeedMqaLogits<<<blocks, nullptr, stream>>>(*plan);
}
