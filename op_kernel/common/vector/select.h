// Choosing lane by lane. A kernel that includes this must leave the end of the unified buffer to Select: its tiling
// adds `.Floats(kSelectScratchFloats)` to its BufferPlan.
#pragma once

#include "../layout.h"
#include "tile.h"

namespace mindspeed_ops {

// One bit for each float.
using Bits = AscendC::LocalTensor<uint8_t>;

__aicore__ __inline__ Bits AllocateBits(AscendC::TPipe& pipe, uint32_t floats) {
    return AllocateFloats(pipe, RoundUp(floats, kRepeatFloats) / 32).ReinterpretCast<uint8_t>();
}

// A comparison reads whole repeats, so `values` needs room for up to 63 more floats. AllocateTile leaves that room.
// Every comparison with NaN is false.
__aicore__ __inline__ void Where(const Bits& bits, const Floats& values, AscendC::CMPMODE mode, float bound,
                                 int32_t count) {
    AscendC::Compares(bits, values, bound, mode, RoundUp(count, kRepeatFloats));
}

// Replaces the values whose bit is clear.
__aicore__ __inline__ void KeepOr(const Floats& values, const Bits& bits, float otherwise, int32_t count) {
    AscendC::Select(values, bits, values, otherwise, AscendC::SELMODE::VSEL_TENSOR_SCALAR_MODE,
                    static_cast<uint32_t>(count));
}

}  // namespace mindspeed_ops
