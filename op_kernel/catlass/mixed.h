// A mixed launch: each block is a cube core and two vector cores, which hand buffers to each other by flags.
#pragma once

#include "../common/matrix.h"

namespace mindspeed_ops {

constexpr uint32_t kVectorsPerCube = 2;

__aicore__ __inline__ int64_t BlockIndex() {
    if ASCEND_IS_AIC {
        return AscendC::GetBlockIdx();
    } else {
        return AscendC::GetBlockIdx() / kVectorsPerCube;
    }
}

// Which of its block's two vector cores this one is.
__aicore__ __inline__ uint32_t VectorIndex() {
    return static_cast<uint32_t>(AscendC::GetBlockIdx() % kVectorsPerCube);
}

// The host passes addresses as integers.
__aicore__ __inline__ GM_ADDR At(uint64_t address) {
    return reinterpret_cast<GM_ADDR>(address);
}

// One of up to four buffers that go back and forth. Both vector cores must take and pass it, even with nothing to do.
struct Baton {
    uint16_t index;

    __aicore__ __inline__ void TakeFromVectors() const { AscendC::CrossCoreWaitFlag(index + kReturnOffset); }
    __aicore__ __inline__ void PassToVectors() const { AscendC::CrossCoreSetFlag<kWithinBlock, PIPE_FIX>(index); }
    __aicore__ __inline__ void TakeFromCube() const { AscendC::CrossCoreWaitFlag(index); }

    // The flag follows one pipe, and must follow the core's reads as well as its writes.
    __aicore__ __inline__ void PassToCube() const {
        Order<AscendC::HardEvent::MTE2_MTE3>();
        AscendC::CrossCoreSetFlag<kWithinBlock, PIPE_MTE3>(index + kReturnOffset);
    }

    static constexpr uint8_t kWithinBlock = 2;
    static constexpr uint16_t kReturnOffset = 4;
};

}  // namespace mindspeed_ops
