// d = c + a b, for one product or a group of them, with 16-bit a and b and sums in float.
//
// The cube writes d itself, or adds to a d of floats. It hands a tile of floats to the vector cores, which take half
// the rows each, if another c must be added before the one rounding, or if the tile ends inside a fractal. They also
// write what has no product.
#include "../common/tile_io.h"
#include "common/workspace.h"
#include "gemm/scheduler.h"

namespace mindspeed_ops {
namespace {

// The tiles that the cube cannot finish go to the vector cores through a ring.
class HandOver : public CrossCoreRing {
public:
    __aicore__ __inline__ explicit HandOver(const GemmPlan& plan) : CrossCoreRing(0, kGemmHandOvers), plan_(plan) {}

    __aicore__ __inline__ bool Takes(const GemmTile& tile) const {
        return plan_.cType != kAbsent || tile.n % kPitchMultiple != 0;
    }

    __aicore__ __inline__ Matrix Next() { return SlotOf(plan_.products, NextSlot(), kGemmTileCols, kFloat32); }

private:
    const GemmPlan& plan_;
};

class CubeWorker {
public:
    __aicore__ __inline__ CubeWorker(AscendC::TPipe& pipe, const GemmPlan& plan)
        : plan_(plan), handOver_(plan), cube_(pipe, plan.operandType) {}

    __aicore__ __inline__ void Run() {
        GemmScheduler<CubeWorker>(plan_, *this).Run();
        cube_.Close();
        handOver_.Close();
    }

    __aicore__ __inline__ void Visit(const GemmTile& tile) {
        if (tile.term.k == 0) return;
        Destination result{Matrix{At(plan_.d), plan_.n, plan_.dType}.From(tile.row, tile.col), plan_.addToD};
        if (handOver_.Takes(tile)) result = {handOver_.Next(), false, &handOver_};
        cube_.Multiply(result, tile.m, tile.n, tile.term);
    }

private:
    const GemmPlan& plan_;
    HandOver handOver_;
    BlockMultiplier<kGemmTileRows, kGemmTileCols, kGemmDepth> cube_;
};

class VectorWorker {
public:
    __aicore__ __inline__ VectorWorker(AscendC::TPipe& pipe, const GemmPlan& plan)
        : plan_(plan),
          handOver_(plan),
          io_(pipe),
          sum_(AllocateFloats(pipe, TileIo::kElements + kBankSkewFloats)),
          product_(AllocateFloats(pipe, TileIo::kElements)) {}

    __aicore__ __inline__ void Run() {
        if (!plan_.addToD || plan_.products.address != 0) GemmScheduler<VectorWorker>(plan_, *this).Run();
    }

    __aicore__ __inline__ void Visit(const GemmTile& tile) {
        if (tile.term.k == 0 && !plan_.addToD) Finish(tile, {nullptr, 0, kAbsent});
        if (tile.term.k == 0 || !handOver_.Takes(tile)) return;
        handOver_.BeginDrain();
        Finish(tile, handOver_.Next());
        handOver_.EndDrain();
    }

private:
    __aicore__ __inline__ void Finish(const GemmTile& tile, const Matrix& product) {
        const Matrix c = Matrix{At(plan_.c), plan_.n, plan_.cType}.From(tile.row, tile.col);
        const Matrix d = Matrix{At(plan_.d), plan_.n, plan_.dType}.From(tile.row, tile.col);
        const Range rows = EvenSlice(tile.m, VectorIndex(), kVectorsPerCube);
        for (TileWalk walk = TileIo::Bands(rows, tile.n); !walk.Done(); walk.Advance()) {
            const Tile band = walk.Current();
            io_.ReadOrZero(sum_, plan_.addToD ? d : c, band);
            if (product.Present()) {
                io_.Read(product_, product, band);
                AscendC::Add(sum_, sum_, product_, band.Count());
            }
            io_.Write(d, sum_, band);
        }
    }

    const GemmPlan& plan_;
    HandOver handOver_;
    TileIo io_;
    Floats sum_;
    Floats product_;
};

}  // namespace
}  // namespace mindspeed_ops

__global__ __mix__(1, 2) void MindspeedGemm(mindspeed_ops::GemmPlan plan) {
    AscendC::TPipe pipe;
    if ASCEND_IS_AIC {
        mindspeed_ops::CubeWorker(pipe, plan).Run();
    } else {
        mindspeed_ops::VectorWorker(pipe, plan).Run();
    }
}

void mindspeed_catlass_gemm(const mindspeed_ops::GemmPlan* plan, uint32_t blocks, void* stream) {
    MindspeedGemm<<<blocks, nullptr, stream>>>(*plan);
}
