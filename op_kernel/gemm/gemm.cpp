// d = c + a b, for one product or a group of them, with 16-bit a [m, k] and b [k, n], and sums in float.
//
// The cube reads a and b without a copy. The vector cores finish the tiles that it cannot, or else fetch ahead of it.
#include "epilogue.h"
#include "feed.h"

namespace mindspeed_ops {
namespace {

__aicore__ __inline__ void Multiply(AscendC::TPipe& pipe, const GemmLaunch& launch) {
    FedMultiplier cube(pipe, launch);
    HandOver handOver(launch.products);
    LaunchScheduler scheduler(launch);
    for (GemmTask task; scheduler.Next(task);) {
        if (!task.tile.depth.Empty()) cube.Multiply(task, handOver.DestinationOf(*task.plan, task.tile));
    }
    cube.Close();
    handOver.Close();
}

__aicore__ __inline__ void FeedAndFinish(AscendC::TPipe& pipe, const GemmLaunch& launch) {
    constexpr uint32_t kFeederElements = 16384;
    TileIo io(pipe);
    Epilogue<TileIo> epilogue(launch.products, io, AllocateFloats(pipe, Epilogue<TileIo>::kScratchFloats));
    Feeder feeder(pipe, launch, kFeederElements);
    LaunchScheduler scheduler(launch);
    for (GemmTask task; scheduler.Next(task);) {
        const GemmTile& tile = task.tile;
        for (int64_t front = tile.depth.begin; front < tile.depth.end; front += kGemmPieceDepth)
            feeder.Fetch(task, PieceFrom(front, tile));
        epilogue.Finish(*task.plan, tile);
    }
    feeder.Close();
}

}  // namespace
}  // namespace mindspeed_ops

__global__ __mix__(1, 2) void MindspeedGemm(mindspeed_ops::GemmLaunch launch) {
    AscendC::TPipe pipe;
    if ASCEND_IS_AIC {
        mindspeed_ops::Multiply(pipe, launch);
    } else {
        mindspeed_ops::FeedAndFinish(pipe, launch);
    }
}

void mindspeed_catlass_gemm(const mindspeed_ops::GemmLaunch* launch, uint32_t blocks, void* stream) {
    MindspeedGemm<<<blocks, nullptr, stream>>>(*launch);
}
