// d = c + a b, for one product or a group of them, with 16-bit a [m, k] and b [k, n], and sums in float.
//
// The cube reads a and b without a copy. The vector cores finish the tiles that it cannot, or else fetch ahead of it.
#include "../common/cube/cross_core.h"
#include "epilogue.h"
#include "products.h"
#include "scheduler.h"

namespace mindspeed_ops {

// Brings the factors of a grouped GEMM into the L2 cache, a little ahead of the cube.
//
// Each expert's matrix is used by only a few tiles, so much of what the cube loads would come from HBM, in bursts that
// its L1 is too small to even out. The vector cores are idle, and read it first.

// A tile's k is fetched in pieces of this depth.
constexpr int64_t kPrefetchDepth = 2 * kGemmDepth;

// Keeps the vector cores within three pieces of the cube: further ahead, they would take HBM from what it needs now.
// It guards no memory, and takes cross-core flags 2 and 3.
__aicore__ __inline__ CrossCoreRing PrefetchPace() {
    return CrossCoreRing(2, 3);
}

class Prefetcher {
public:
    __aicore__ __inline__ explicit Prefetcher(AscendC::TPipe& pipe)
        : pace_(PrefetchPace()), sink_(AllocateFloats(pipe, kElements / 2).ReinterpretCast<uint8_t>()) {}

    // The first tile of a row of tiles fetches a for them all, and the first of a column b.
    __aicore__ __inline__ void Fetch(const GemmPlan& plan, const GemmTile& tile, const GemmTile& product) {
        for (int64_t front = tile.depth.begin; front < tile.depth.end; front += kPrefetchDepth) {
            const Range depth = tile.depth.Within({front, front + kPrefetchDepth});
            pace_.BeginFill();
            if (started_ && tile.cols.begin == product.cols.begin) Read(plan.a, tile.aGroup, tile.rows, depth);
            if (started_ && tile.rows.begin == product.rows.begin) Read(plan.b, tile.bGroup, depth, tile.cols);
            pace_.EndFill();
            started_ = true;
        }
    }

    __aicore__ __inline__ void Close() { pace_.Close(); }

private:
    static constexpr uint32_t kElements = 16384;

    __aicore__ __inline__ void Read(const GemmOperand& factor, int64_t group, const Range& down, const Range& across) {
        const Range &rows = factor.transposed ? across : down, &cols = factor.transposed ? down : across;
        const Matrix stored{At(factor.address) + 2 * group * factor.groupStride, factor.pitch, kFloat16};
        const Range half = EvenSlice(rows.Size(), VectorIndex(), kVectorsPerCube);
        const uint32_t pitch = RoundUp(static_cast<uint32_t>(cols.Size()), kPitchMultiple);
        TileWalk walk({kElements / pitch, pitch, pitch, 1}, {rows.begin + half.begin, rows.begin + half.end}, cols);
        for (; !walk.Done(); walk.Advance()) {
            stored.CopyIn(sink_, walk.Current());
            AscendC::PipeBarrier<PIPE_MTE2>();
        }
    }

    CrossCoreRing pace_;
    Bytes sink_;
    // The cube is already loading the first piece.
    bool started_ = false;
};

}  // namespace mindspeed_ops

namespace mindspeed_ops {
namespace {

__aicore__ __inline__ Factor FactorOf(const GemmOperand& operand, int64_t group) {
    return {At(operand.address) + 2 * group * operand.groupStride, operand.pitch, operand.transposed};
}

class CubeWorker {
public:
    __aicore__ __inline__ CubeWorker(AscendC::TPipe& pipe, const GemmLaunch& launch)
        : cube_(pipe, launch.plans[0].operandType), handOver_(launch.products), pace_(PrefetchPace()) {}

    __aicore__ __inline__ void Visit(const GemmPlan& plan, const GemmTile& tile, const GemmTile&) {
        if (tile.depth.Empty()) return;
        const Destination result = handOver_.DestinationOf(plan, tile);
        for (int64_t i = 0; i < plan.terms; ++i) {
            const Factor a = FactorOf(plan.a, tile.aGroup + i).From(tile.rows.begin, 0);
            const Factor b = FactorOf(plan.b, tile.bGroup + i).From(0, tile.cols.begin);
            for (int64_t front = tile.depth.begin; front < tile.depth.end; front += kPrefetchDepth) {
                const int64_t k = Least(kPrefetchDepth, tile.depth.end - front);
                const TermPlace place{i == 0 && front == tile.depth.begin,
                                      i == plan.terms - 1 && front + k == tile.depth.end};
                if (plan.prefetches) pace_.BeginDrain();
                cube_.AddTerm(result, tile.M(), tile.N(), {a.From(0, front), b.From(front, 0), k}, place);
                if (plan.prefetches) pace_.EndDrain();
            }
        }
    }

    __aicore__ __inline__ void Close() {
        cube_.Close();
        handOver_.Close();
    }

private:
    BlockMultiplier<kGemmNarrowSide, kGemmWideSide, kGemmDepth, kGemmStages> cube_;
    HandOver handOver_;
    CrossCoreRing pace_;
};

class VectorWorker {
public:
    __aicore__ __inline__ VectorWorker(AscendC::TPipe& pipe, const GemmLaunch& launch)
        : io_(pipe),
          epilogue_(launch.products, io_, AllocateFloats(pipe, Epilogue<TileIo>::kScratchFloats)),
          prefetcher_(pipe) {}

    __aicore__ __inline__ void Visit(const GemmPlan& plan, const GemmTile& tile, const GemmTile& product) {
        if (plan.prefetches) prefetcher_.Fetch(plan, tile, product);
        epilogue_.Finish(plan, tile);
    }

    __aicore__ __inline__ void Close() { prefetcher_.Close(); }

private:
    TileIo io_;
    Epilogue<TileIo> epilogue_;
    Prefetcher prefetcher_;
};

template <typename Worker>
__aicore__ __inline__ void Run(AscendC::TPipe& pipe, const GemmLaunch& launch) {
    Worker worker(pipe, launch);
    for (uint32_t i = 0; i < launch.count; ++i) {
        GemmScheduler scheduler(launch.plans[i]);
        for (GemmTile tile; scheduler.Next(tile);) worker.Visit(launch.plans[i], tile, scheduler.Product());
    }
    worker.Close();
}

}  // namespace
}  // namespace mindspeed_ops

__global__ __mix__(1, 2) void MindspeedGemm(mindspeed_ops::GemmLaunch launch) {
    AscendC::TPipe pipe;
    if ASCEND_IS_AIC {
        mindspeed_ops::Run<mindspeed_ops::CubeWorker>(pipe, launch);
    } else {
        mindspeed_ops::Run<mindspeed_ops::VectorWorker>(pipe, launch);
    }
}

void mindspeed_catlass_gemm(const mindspeed_ops::GemmLaunch* launch, uint32_t blocks, void* stream) {
    MindspeedGemm<<<blocks, nullptr, stream>>>(*launch);
}
