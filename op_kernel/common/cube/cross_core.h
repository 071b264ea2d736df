// Flags between a block's cube core and its two vector cores, and a ring of buffers in global memory that they guard.
#pragma once

#include "block.h"

namespace mindspeed_ops {

// A counter that one side raises and the other lowers. The cube's Set reaches both vector cores, and its Wait needs a
// Set from each, so a vector core with nothing to do must still take part. Ids are 0 to 10, and Set may run 15 ahead.
struct CrossCoreFlag {
    uint16_t id;

    // It stops the scalar unit, so issue first whatever need not wait.
    __aicore__ __inline__ void Wait() const { AscendC::CrossCoreWaitFlag(id); }

    // Each takes effect once this core's earlier copies out, or in, have ended.
    __aicore__ __inline__ void SetAfterWrites() const {
        if ASCEND_IS_AIC {
            AscendC::CrossCoreSetFlag<kWithinBlock, PIPE_FIX>(id);
        } else {
            AscendC::CrossCoreSetFlag<kWithinBlock, PIPE_MTE3>(id);
        }
    }

    __aicore__ __inline__ void SetAfterReads() const { AscendC::CrossCoreSetFlag<kWithinBlock, PIPE_MTE2>(id); }

    static constexpr uint8_t kWithinBlock = 2;
};

// `depth` slots that one side fills and the other drains, in order. Either side may be the producer. All three cores
// make their own copy of the ring, which takes two flags from `firstFlag` on. Its memory is a Region of as many slots.
class CrossCoreRing {
public:
    __aicore__ __inline__ CrossCoreRing(uint16_t firstFlag, uint32_t depth)
        : filled_{firstFlag}, drained_{static_cast<uint16_t>(firstFlag + 1)}, depth_(depth), last_(depth - 1) {}

    // Both sides call this once for each use. It does not wait, so a producer may name a slot well before it writes.
    __aicore__ __inline__ uint32_t NextSlot() { return last_ = last_ + 1 == depth_ ? 0 : last_ + 1; }

    __aicore__ __inline__ void BeginFill() { used_ == depth_ ? drained_.Wait() : void(++used_); }
    __aicore__ __inline__ void EndFill() const { filled_.SetAfterWrites(); }
    __aicore__ __inline__ void BeginDrain() const { filled_.Wait(); }
    __aicore__ __inline__ void EndDrain() const { drained_.SetAfterReads(); }

    // For the producer: a flag that is left set would reach the next kernel.
    __aicore__ __inline__ void Close() {
        for (; used_ > 0; --used_) drained_.Wait();
    }

private:
    CrossCoreFlag filled_;
    CrossCoreFlag drained_;
    uint32_t depth_;
    uint32_t last_;
    uint32_t used_ = 0;
};

}  // namespace mindspeed_ops
