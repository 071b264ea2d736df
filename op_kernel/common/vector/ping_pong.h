// Two buffers that pass bytes from global memory to global memory, with no work for the vector unit.
#pragma once

#include "matrix.h"

namespace mindspeed_ops {

class PingPong {
public:
    __aicore__ __inline__ PingPong(AscendC::TPipe& pipe, uint32_t bytes) {
        if (bytes == 0) return;
        AscendC::TBuf<AscendC::TPosition::VECIN> buffer;
        pipe.InitBuffer(buffer, 2 * bytes);
        filling_ = buffer.Get<uint8_t>();
        draining_ = filling_[bytes];
    }

    // Copies from global memory go into this buffer.
    __aicore__ __inline__ const Bytes& Filling() const { return filling_; }

    // Swaps the buffers, and returns the filled one. The caller copies it out before the next turn.
    // The two pipes meet here, so one buffer fills while the other drains.
    __aicore__ __inline__ const Bytes& Swap() {
        // In this order, the next copy in waits only for the last copy out, and its latency passes early.
        Order<AscendC::HardEvent::MTE3_MTE2>();
        Order<AscendC::HardEvent::MTE2_MTE3>();
        const Bytes filled = filling_;
        filling_ = draining_;
        draining_ = filled;
        return draining_;
    }

private:
    Bytes filling_;
    Bytes draining_;
};

}  // namespace mindspeed_ops
