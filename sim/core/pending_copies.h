// The chip copies to L1 while its cube multiplies. To get the same from a CPU, a copy waits here, and the products that
// follow it move a piece between their steps. The rest moves before any instruction that could tell the difference.
#pragma once

#include "sim/cube_instruction.h"

namespace mindspeed_sim {

// What is left of an Nd2Nz: an even number of rows of whole cache lines, which lie a block apart in L1. All but `rows`
// count bytes.
struct PendingCopy {
    const uint8_t* src;
    uint8_t* dst;
    const uint8_t* dstEnd;
    int64_t rows;
    int64_t bytes;
    int64_t pitch;
    int64_t blockStep;
    // How much of the first rows has moved.
    int64_t done;
};

class PendingCopies {
public:
    static constexpr uint32_t kCapacity = 32;

    uint32_t Size() const { return added_ - taken_; }
    PendingCopy& Oldest() { return copies_[taken_ % kCapacity]; }
    void Push(const PendingCopy& copy) { copies_[added_++ % kCapacity] = copy; }
    void Pop() { ++taken_; }
    void Clear() { taken_ = added_; }

    // How many of the oldest must finish before this load.
    uint32_t Before(const FractalLoad& load) const {
        const uint8_t* end = load.src.at + ((load.repeats - 1) * load.srcStride + 1) * kFractalBytes;
        for (uint32_t count = Size(); count > 0; --count) {
            const PendingCopy& copy = copies_[(taken_ + count - 1) % kCapacity];
            if (copy.dst < end && load.src.at < copy.dstEnd) return count;
        }
        return 0;
    }

private:
    uint32_t added_ = 0;
    uint32_t taken_ = 0;
    PendingCopy copies_[kCapacity] = {};
};

}  // namespace mindspeed_sim
