// For each row x of the logits that counts, with m = max(x) and s = sum(exp(x - m)):
//
//   loss = (m - x[label]) + ln(s),    counted = 1,    stats = (m, s)
//   dx   = exp(x - m) * (g / s), less g at the label        if it is wanted, for a constant g
//
// A row that does not count is not read, and its loss, `counted` and dx are zero. Each vector core takes a slice of the
// rows. For a share of the classes, `losses` gets x[label], or zero if another share has it: see MindspeedLossMerge.
#include "long_rows.h"
#include "short_rows.h"

namespace mindspeed_ops {

template <typename Rows>
__aicore__ __inline__ void MeasureRows(Rows& rows, const CrossEntropyTiling& plan, GM_ADDR losses, GM_ADDR counted,
                                       GM_ADDR stats) {
    for (TileWalk walk = Batches(plan.rows, 2); !walk.Done(); walk.Advance()) {
        const Tile batch = walk.Current();
        rows.Begin();
        for (Range left = RowsOf(batch); !left.Empty();) {
            const Range run = rows.labels.Run(left);
            rows.labels.Counts(run.begin) ? rows.Read(run, batch.col) : rows.Skip(run);
            left.begin = run.end;
        }
        rows.End(batch, losses, counted, stats);
    }
}

}  // namespace mindspeed_ops

extern "C" __global__ __aicore__ void mindspeed_cross_entropy(GM_ADDR logits, GM_ADDR labels, GM_ADDR losses,
                                                              GM_ADDR counted, GM_ADDR stats, GM_ADDR dlogits,
                                                              GM_ADDR workspace, GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::CrossEntropyTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    if (plan.classes > kMaxShortRow) {
        LongRows rows(pipe, plan, logits, labels, dlogits);
        MeasureRows(rows, plan, losses, counted, stats);
    } else {
        ShortRows rows(pipe, plan, logits, labels);
        MeasureRows(rows, plan, losses, counted, stats);
    }
}
