// logits[i, j] = scale[j] * the sum over h of weights[i, h] * relu(q[i, h] . k[j]), for FP8 q and k, where query i sees
// key j. The rest is -inf. The keys lie in one run, or in pages.
//
// The vector cores decode q and k to halves, exactly. The cube multiplies them, and passes each tile of scores back
// through a ring, so no head's score outlives its tile.
#include "../../common/cube/block_multiplier.h"
#include "vector.h"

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
