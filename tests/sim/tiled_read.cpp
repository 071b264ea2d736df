// Reads a matrix of halves tile by tile and does nothing with it, in the patterns whose timings Huawei publishes.
#include "kernel_operator.h"

using namespace AscendC;

struct Plan {
    half* x;
    int64_t rows;
    int64_t cols;
    int64_t tileRows;
    int64_t tileCols;
    // The columns are cut into parts, and each is read `passes` times before the next.
    int64_t parts;
    int64_t passes;
    // By the cube cores, or else by the vector cores into their unified buffers.
    int64_t toL1;
    // Each core reads its own share of the rows (0), or all the shares, from the first (1) or from its own (2).
    int64_t sharing;
};

template <TPosition position>
LocalTensor<half> Allocate(TPipe& pipe, uint32_t count) {
    TBuf<position> buffer;
    pipe.InitBuffer(buffer, count * sizeof(half));
    return buffer.template Get<half>();
}

__global__ __mix__(1, 2) void TiledRead(Plan plan) {
    if (ASCEND_IS_AIC != bool(plan.toL1)) return;
    TPipe pipe;
    const uint32_t count = plan.tileRows * plan.tileCols;
    const auto tile = plan.toL1 ? Allocate<TPosition::A1>(pipe, count) : Allocate<TPosition::VECCALC>(pipe, count);
    GlobalTensor<half> x;
    x.SetGlobalBuffer(plan.x);
    const int64_t cores = GetBlockNum() * (plan.toL1 ? 1 : 2), share = plan.rows / cores,
                  width = plan.cols / plan.parts;
    const int64_t top = plan.sharing == 1 ? 0 : GetBlockIdx() * share, height = plan.sharing ? plan.rows : share;
    for (int64_t round = 0; round < plan.parts * plan.passes; ++round) {
        const int64_t left = round / plan.passes * width, right = left + width;
        for (int64_t row = top; row < top + height; row += plan.tileRows) {
            for (int64_t col = left; col < right; col += plan.tileCols) {
                const int64_t cols = right - col < plan.tileCols ? right - col : plan.tileCols;
                const GlobalTensor<half> start = x[row % plan.rows * plan.cols + col];
                if (plan.toL1) {
                    DataCopy(tile, start, Nd2NzParams{1, plan.tileRows, cols, 0, plan.cols, plan.tileRows, 1, 0});
                } else {
                    const DataCopyExtParams rows(plan.tileRows, 2 * cols, 2 * (plan.cols - cols), 0, 0);
                    DataCopyPad(tile, start, rows, DataCopyPadExtParams<half>());
                }
            }
        }
    }
}

extern "C" MINDSPEED_SIM_API void mindspeed_sim_tiled_read(const Plan* plan) {
    const uint64_t bytes = plan->rows * plan->cols * sizeof(half);
    mindspeed_sim::DeclareArguments({{"x", reinterpret_cast<uint8_t*>(plan->x), bytes, false}});
    TiledRead<<<24, nullptr, nullptr>>>(*plan);
}
