// A mixed launch: each block is a cube core (AIC) and two vector cores (AIV). They share only global memory.
#pragma once

#include "../vector/matrix.h"

namespace mindspeed_ops {

__aicore__ __inline__ int64_t BlockIndex() {
    if ASCEND_IS_AIC {
        return AscendC::GetBlockIdx();
    } else {
        return AscendC::GetBlockIdx() / kVectorsPerCube;
    }
}

// This tells which of its block's two vector cores this one is.
__aicore__ __inline__ uint32_t VectorIndex() {
    return static_cast<uint32_t>(AscendC::GetBlockIdx() % kVectorsPerCube);
}

// The host passes addresses as integers.
__aicore__ __inline__ GM_ADDR At(uint64_t address) {
    return reinterpret_cast<GM_ADDR>(address);
}

}  // namespace mindspeed_ops
