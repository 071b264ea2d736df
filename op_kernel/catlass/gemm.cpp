// d = c + a b, for one product or a group of them, with 16-bit a and b and sums in float.
//
// The cube writes d itself, or adds to a d of floats. It hands a tile of floats to the vector cores, which take half
// the rows each, if another c must be added before the one rounding, or if the tile ends inside a fractal. They also
// write what has no product.
#include "../common/port.h"
#include "gemm/scheduler.h"

namespace mindspeed_ops {
namespace {

// This block's buffers between the cube and the vector cores, in turn.
class HandOver {
public:
    __aicore__ __inline__ explicit HandOver(const GemmPlan& plan)
        : first_{At(plan.workspace), kGemmTileCols, kFloat32},
          count_(plan.workspace == 0 ? 0 : kGemmHandOvers),
          always_(plan.cType != kAbsent) {}

    __aicore__ __inline__ uint16_t Count() const { return count_; }
    __aicore__ __inline__ bool Takes(const GemmTile& tile) const { return always_ || tile.n % kPitchMultiple != 0; }

    __aicore__ __inline__ Baton Next() {
        last_ = (last_ + 1) % kGemmHandOvers;
        return {last_};
    }

    __aicore__ __inline__ Matrix Buffer(Baton baton) const {
        return first_.From((BlockIndex() * kGemmHandOvers + baton.index) * kGemmTileRows, 0);
    }

private:
    Matrix first_;
    uint16_t count_;
    bool always_;
    uint16_t last_ = 0;
};

template <typename Element>
class CubeWorker {
public:
    __aicore__ __inline__ CubeWorker(AscendC::TPipe& pipe, const GemmPlan& plan)
        : plan_(plan), handOver_(plan), cube_(pipe) {}

    __aicore__ __inline__ void Run() {
        GemmScheduler<CubeWorker>(plan_, *this).Run();
        cube_.Close();
        for (uint16_t i = 0; i < handOver_.Count(); ++i) Baton{i}.TakeFromVectors();
    }

    __aicore__ __inline__ void Visit(const GemmTile& tile) {
        if (tile.term.k == 0) return;
        Destination result{Matrix{At(plan_.d), plan_.n, plan_.dType}.From(tile.row, tile.col), plan_.addToD};
        if (handOver_.Takes(tile)) {
            const Baton baton = handOver_.Next();
            result = {handOver_.Buffer(baton), false, true, baton};
        }
        cube_.Multiply(result, tile.m, tile.n, tile.term);
    }

private:
    const GemmPlan& plan_;
    HandOver handOver_;
    Multiplier<Element, kGemmTileRows, kGemmTileCols, kGemmDepth, 64> cube_;
};

class VectorWorker {
public:
    __aicore__ __inline__ VectorWorker(AscendC::TPipe& pipe, const GemmPlan& plan)
        : plan_(plan),
          handOver_(plan),
          port_(pipe),
          sum_(AllocateFloats(pipe, Port::kElements + kBankSkewFloats)),
          product_(AllocateFloats(pipe, Port::kElements)) {}

    __aicore__ __inline__ void Run() {
        for (uint16_t i = 0; i < handOver_.Count(); ++i) Baton{i}.PassToCube();
        if (!plan_.addToD || handOver_.Count() > 0) GemmScheduler<VectorWorker>(plan_, *this).Run();
    }

    __aicore__ __inline__ void Visit(const GemmTile& tile) {
        if (tile.term.k == 0 && !plan_.addToD) Finish(tile, {nullptr, 0, kAbsent});
        if (tile.term.k == 0 || !handOver_.Takes(tile)) return;
        const Baton baton = handOver_.Next();
        baton.TakeFromCube();
        Finish(tile, handOver_.Buffer(baton));
        baton.PassToCube();
    }

private:
    __aicore__ __inline__ void Finish(const GemmTile& tile, const Matrix& product) {
        const Matrix c = Matrix{At(plan_.c), plan_.n, plan_.cType}.From(tile.row, tile.col);
        const Matrix d = Matrix{At(plan_.d), plan_.n, plan_.dType}.From(tile.row, tile.col);
        const Range rows = EvenSlice(tile.m, VectorIndex(), kVectorsPerCube);
        for (TileWalk walk = Port::Bands(rows, tile.n); !walk.Done(); walk.Advance()) {
            const Tile band = walk.Current();
            port_.ReadOrZero(sum_, plan_.addToD ? d : c, band);
            if (product.Present()) {
                port_.Read(product_, product, band);
                AscendC::Add(sum_, sum_, product_, band.Count());
            }
            port_.Write(d, sum_, band);
        }
    }

    const GemmPlan& plan_;
    HandOver handOver_;
    Port port_;
    Floats sum_;
    Floats product_;
};

}  // namespace
}  // namespace mindspeed_ops

template <typename Element>
__global__ __mix__(1, 2) void MindspeedGemm(mindspeed_ops::GemmPlan plan) {
    AscendC::TPipe pipe;
    if ASCEND_IS_AIC {
        mindspeed_ops::CubeWorker<Element>(pipe, plan).Run();
    } else {
        mindspeed_ops::VectorWorker(pipe, plan).Run();
    }
}

void mindspeed_catlass_gemm(const mindspeed_ops::GemmPlan* plan, uint32_t blocks, void* stream) {
    if (plan->operandType == mindspeed_ops::kBFloat16) {
        MindspeedGemm<bfloat16_t><<<blocks, nullptr, stream>>>(*plan);
    } else {
        MindspeedGemm<half><<<blocks, nullptr, stream>>>(*plan);
    }
}
