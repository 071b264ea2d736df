// y[r] = bias[g] for the rows r of group g, and zero past the last group. The grouped GEMM adds y before it rounds.
//
// `groups` holds each group's count of rows, or where it ends, and may hold anything. Each vector core takes a slice of
// the rows.
#include "../common/vector/id_list.h"
#include "../common/vector/matrix.h"
#include "group_bias_tiling.h"

extern "C" __global__ __aicore__ void mindspeed_group_bias(GM_ADDR bias, GM_ADDR groups, GM_ADDR y, GM_ADDR workspace,
                                                           GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::GroupBiasTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    const Matrix source{bias, plan.cols, plan.type}, target{y, plan.cols, plan.type};
    const Floats zeros = AllocateFloats(pipe, kBiasStripCols);
    const Bytes loaded = AllocateFloats(pipe, kBiasStripCols).ReinterpretCast<uint8_t>();
    AscendC::Duplicate(zeros, 0.0f, kBiasStripCols);
    Order<AscendC::HardEvent::V_MTE3>();

    const Range own = CoreSlice(plan.rows);
    for (int64_t group = 0, done = 0; done < own.end; ++group) {
        const bool isGroup = group < plan.groups;
        const int64_t start = plan.runningTotals ? done : 0;
        const int64_t entry = isGroup ? IdList{groups, plan.idBytes}.At(group) : plan.rows;
        const int64_t count = Least(Greatest(entry, start) - start, plan.rows - done);
        const Range rows = own.Within({done, done + count});
        done += count;
        if (rows.Empty()) continue;
        const TileShape shape{1, kBiasStripCols, kBiasStripCols, 1};
        for (TileWalk walk(shape, {group, group + 1}, {0, plan.cols}); !walk.Done(); walk.Advance()) {
            const Tile strip = walk.Current();
            Order<AscendC::HardEvent::MTE3_MTE2>();
            if (isGroup) source.CopyIn(loaded, strip);
            Order<AscendC::HardEvent::MTE2_MTE3>();
            for (int64_t row = rows.begin; row < rows.end; ++row)
                target.CopyOut(isGroup ? loaded : zeros.ReinterpretCast<uint8_t>(), strip.WithRows({row, row + 1}));
        }
    }
}
