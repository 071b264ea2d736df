// Decodes panels of FP8 operands into global memory: for dequantize_fp8, and ahead of a GEMM that uses them many times.
//
// Each vector core takes a slice of the pieces, along k and then down. The cube has nothing to do.
#include "decoder.h"

namespace mindspeed_ops {
namespace {

__aicore__ __inline__ void DecodePanels(const Fp8DecodePlan& plan) {
    AscendC::TPipe pipe;
    Fp8Decoder decoder(pipe);
    RowScales rowScales[2] = {RowScales(pipe), RowScales(pipe)};
    const int64_t blocks = (plan.k - 1) / kFp8Block + 1, cores = AscendC::GetBlockNum() * kVectorsPerCube;
    for (uint32_t i = 0; i < plan.count; ++i) {
        const Fp8Panel& panel = plan.panels[i];
        const Range outer{panel.outerBegin, panel.outerEnd};
        const int64_t strips = (outer.Size() - 1) / kFp8Block + 1;
        const Range own = EvenSlice(plan.groupCount * strips * blocks, AscendC::GetBlockIdx(), cores);
        for (int64_t piece = own.begin; piece < own.end; ++piece) {
            const int64_t group = piece / blocks / strips, top = piece / blocks % strips * kFp8Block;
            const int64_t block = piece % blocks;
            const Matrix whole{At(panel.address), panel.pitch, plan.type};
            const Matrix dst = panel.source.values.transposed
                                   ? whole.From(group * plan.k + block * kFp8Block, top)
                                   : whole.From(group * outer.Size() + top, block * kFp8Block);
            const Range strip = outer.Within({outer.begin + top, outer.begin + top + kFp8Block});
            decoder.Decode(dst, panel.source, rowScales[i], group, strip, block, plan.k);
        }
    }
}

}  // namespace
}  // namespace mindspeed_ops

__global__ __mix__(1, 2) void MindspeedFp8Decode(mindspeed_ops::Fp8DecodePlan plan) {
    if ASCEND_IS_AIV {
        mindspeed_ops::DecodePanels(plan);
    }
}

void mindspeed_catlass_fp8_decode(const mindspeed_ops::Fp8DecodePlan* plan, uint32_t blocks, void* stream) {
    MindspeedFp8Decode<<<blocks, nullptr, stream>>>(*plan);
}
