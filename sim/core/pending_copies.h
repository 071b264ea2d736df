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

    // Both count the oldest, up to the last one that may still touch these bytes: of L1, or of global memory.
    uint32_t Writing(const uint8_t* begin, int64_t bytes) const {
        return Through([=](const PendingCopy& copy) { return copy.dst < begin + bytes && begin < copy.dstEnd; });
    }

    uint32_t Reading(const uint8_t* begin, int64_t bytes) const {
        return Through([=](const PendingCopy& copy) {
            return copy.src < begin + bytes && begin < copy.src + (copy.rows - 1) * copy.pitch + copy.bytes;
        });
    }

private:
    template <typename Test>
    uint32_t Through(Test test) const {
        uint32_t count = Size();
        while (count > 0 && !test(copies_[(taken_ + count - 1) % kCapacity])) --count;
        return count;
    }

    uint32_t added_ = 0;
    uint32_t taken_ = 0;
    PendingCopy copies_[kCapacity] = {};
};

}  // namespace mindspeed_sim
