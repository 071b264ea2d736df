// With P = exp(S - lse) and dS = P (dO v^T - dO . O): dq = scale dS k, dk = scale dS^T q, and dv = P^T dO.
//
// After a launch for each row's statistics, one pass keeps KV tiles resident for dk and dv. If the key heads are enough
// to fill the cores, it adds up dq too, in a few parts that each belong to one block. Otherwise a second pass keeps Q
// tiles resident for dq, and works out S and dS again. Either way no two blocks add to one result, so the bits never
// vary.
//
// The shapes are the forward's. The cube does the five products, and the vector cores P and dS.
#include "cube.h"
#include "gradients.h"
#include "row_io.h"

namespace mindspeed_ops {

// The parts of dq that the pass over KV tiles adds to: cleared before it, and summed in their order after it.
template <bool sums>
class DqParts {
public:
    __aicore__ __inline__ DqParts(AscendC::TPipe& pipe, const AttentionPlan& plan)
        : plan_(plan), io_(pipe, RowIo::kOutFloats), total_(AllocateFloats(pipe, RowIo::kOutFloats)) {}

    __aicore__ __inline__ void Run() {
        const uint32_t channels = plan_.shape.keyDim;
        TaskWalk<false> tasks(plan_.shape, kVectorsPerCube * RowIo::BandRows(channels), 1);
        for (Task task; tasks.Next(task);) {
            const Range rows = HalfOf(task.resident);
            if (rows.Empty()) continue;
            const Tile band = TileOf(0, RoundUp(channels, kPitchMultiple)).WithRows(rows);
            AscendC::Duplicate(total_, 0.0f, band.Count());
            for (int64_t part = 0; part < plan_.parts; ++part)
                sums ? Add(PartOfDq(plan_, task, part), band) : io_.Write(PartOfDq(plan_, task, part), total_, band);
            if (!sums) continue;
            AscendC::Muls(total_, total_, plan_.scale, band.Count());
            io_.Write(plan_.dq, total_, QueryRows(plan_.shape, task, rows), channels);
        }
    }

private:
    __aicore__ __inline__ void Add(const Matrix& part, const Tile& band) {
        io_.Fetch(part, band);
        Floats terms = io_.in.DeQue<float>();
        AscendC::Add(total_, total_, terms, band.Count());
        io_.in.FreeTensor(terms);
    }

    const AttentionPlan& plan_;
    RowIo io_;
    Floats total_;
};

}  // namespace mindspeed_ops

template <typename Kernel>
__global__ __mix__(1, 2) void MindspeedAttentionRows(mindspeed_ops::AttentionPlan plan) {
    AscendC::TPipe pipe;
    if ASCEND_IS_AIV {
        Kernel(pipe, plan).Run();
    }
}

template <typename Source>
__global__ __mix__(1, 2) void MindspeedAttentionGrad(mindspeed_ops::AttentionPlan plan) {
    using namespace mindspeed_ops;
    RunSteps<AttentionCube<Pass::kGradient, Source>, ScoreGradients<Source>>(plan, Source{plan});
}

void mindspeed_catlass_attention_backward(const mindspeed_ops::BackwardPlan* plan, uint32_t blocks, void* stream) {
    using namespace mindspeed_ops;
    using ByRows = AllVisible<false>;
    using ByKeys = AllVisible<true>;
    using ClearDqParts = DqParts<false>;
    using SumDqParts = DqParts<true>;
    switch (plan->stage) {
        case BackwardStage::kStatistics:
            MindspeedAttentionRows<RowStatistics><<<blocks, nullptr, stream>>>(plan->attention);
            break;
        case BackwardStage::kQueryGradient:
            MindspeedAttentionGrad<ByRows><<<blocks, nullptr, stream>>>(plan->attention);
            break;
        case BackwardStage::kKeyGradient:
            MindspeedAttentionGrad<ByKeys><<<blocks, nullptr, stream>>>(plan->attention);
            break;
        case BackwardStage::kClearParts:
            MindspeedAttentionRows<ClearDqParts><<<blocks, nullptr, stream>>>(plan->attention);
            break;
        case BackwardStage::kSumParts:
            MindspeedAttentionRows<SumDqParts><<<blocks, nullptr, stream>>>(plan->attention);
            break;
    }
}
