// d = c + a b for scaled FP8 factors a [m, k] and b [n, k], on the tiles of the 16-bit GEMM.
//
// For each step of a tile's k, the vector cores decode both factors to bfloat16, a block of k each, into a ring. The
// cube multiplies from there.
#include "../epilogue.h"
#include "../scheduler.h"
#include "decoder.h"

namespace mindspeed_ops {
namespace {

// It takes the two cross-core flags after the hand-over's.
__aicore__ __inline__ CrossCoreRing StepRing() {
    return CrossCoreRing(2, kFp8Steps);
}

// Factor 0 is a, and 1 is b.
__aicore__ __inline__ Matrix DecodedStep(const Fp8GemmPlan& plan, uint32_t slot, uint32_t factor) {
    return SlotOf(plan.steps, slot, kFp8StepSide, kBFloat16).From(factor * kFp8StepSide, 0);
}

__aicore__ __inline__ void Multiply(AscendC::TPipe& pipe, const Fp8GemmPlan& plan) {
    BlockMultiplier<kGemmNarrowSide, kGemmWideSide, kGemmDepth> cube(pipe, kBFloat16);
    HandOver handOver(plan.products);
    CrossCoreRing steps = StepRing();
    GemmScheduler scheduler(plan.gemm);
    for (GemmTile tile; scheduler.Next(tile);) {
        if (tile.depth.Empty()) continue;
        const Destination result = handOver.DestinationOf(plan.gemm, tile);
        for (int64_t front = 0; front < tile.depth.end; front += kGemmDepth) {
            const int64_t k = Least<int64_t>(kGemmDepth, tile.depth.end - front);
            const uint32_t slot = steps.NextSlot();
            const Factor a{DecodedStep(plan, slot, 0).data, kFp8StepSide, plan.a.values.transposed};
            const Factor b{DecodedStep(plan, slot, 1).data, kFp8StepSide, !plan.b.values.transposed};
            steps.BeginDrain();
            cube.AddTerm(result, tile.M(), tile.N(), {a, b, k}, {front == 0, front + k == tile.depth.end});
            steps.EndDrain();
            // The slot is about to change, and the vector cores may be waiting for the tile.
            cube.Flush();
        }
    }
    cube.Close();
    handOver.Close();
}

__aicore__ __inline__ void DecodeAndFinish(AscendC::TPipe& pipe, const Fp8GemmPlan& plan) {
    Fp8Decoder decoder(pipe);
    RowScales rowScales[2] = {RowScales(pipe), RowScales(pipe)};
    Epilogue<Fp8Io> epilogue(plan.products, decoder.Io(), decoder.Scratch());
    CrossCoreRing steps = StepRing();
    GemmScheduler scheduler(plan.gemm);
    // A tile is finished after the next one is decoded, when the cube has long been done with it.
    GemmTile tile{}, unfinished{};
    for (bool more = true; more; unfinished = tile) {
        more = scheduler.Next(tile);
        for (int64_t front = 0; more && front < tile.depth.end; front += kGemmDepth) {
            const uint32_t slot = steps.NextSlot(), own = VectorIndex() * kFp8Block;
            steps.BeginFill();
            for (uint32_t factor = 0; factor < 2 && front + own < tile.depth.end; ++factor) {
                const Fp8Operand& operand = factor == 0 ? plan.a : plan.b;
                const Matrix step = DecodedStep(plan, slot, factor);
                decoder.Decode(operand.values.transposed ? step.From(own, 0) : step.From(0, own), operand,
                               rowScales[factor], factor == 0 ? tile.aGroup : tile.bGroup,
                               factor == 0 ? tile.rows : tile.cols, (front + own) / kFp8Block, tile.depth.end);
            }
            steps.EndFill();
        }
        if (!unfinished.rows.Empty()) epilogue.Finish(plan.gemm, unfinished);
    }
    steps.Close();
}

}  // namespace
}  // namespace mindspeed_ops

__global__ __mix__(1, 2) void MindspeedFp8Gemm(mindspeed_ops::Fp8GemmPlan plan) {
    AscendC::TPipe pipe;
    if ASCEND_IS_AIC {
        mindspeed_ops::Multiply(pipe, plan);
    } else {
        mindspeed_ops::DecodeAndFinish(pipe, plan);
    }
}

void mindspeed_catlass_fp8_gemm(const mindspeed_ops::Fp8GemmPlan* plan, uint32_t blocks, void* stream) {
    MindspeedFp8Gemm<<<blocks, nullptr, stream>>>(*plan);
}
