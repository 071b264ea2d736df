// The chip's copies overlap its arithmetic. To get the same from a CPU, each copy guesses the next one of its stream,
// and the vector loops pull that memory into the cache a line at a time.
#pragma once

#include <cstdint>

#include "sim/instruction.h"

namespace mindspeed_sim {

class Prefetcher {
public:
    static constexpr uint32_t kLineBytes = 64;

    // The lines still to fetch of one burst. A loop keeps this in registers.
    struct Burst {
        uintptr_t next = 0;
        uintptr_t end = 0;
    };

    void ExpectAfter(const CopyInstruction& copy) {
        if (copy.bytes < kLineBytes || copy.bursts <= 0) return;
        if (added_ - taken_ == kCapacity) ++taken_;
        const uint64_t pitch = copy.bursts == 1 ? copy.bytes : copy.globalPitch;
        const uintptr_t start = reinterpret_cast<uintptr_t>(copy.global) + copy.bursts * pitch;
        guesses_[added_++ % kCapacity] = {start, pitch, copy.bytes, copy.bursts};
    }

    [[gnu::always_inline]] void Step(Burst& burst) {
        if (burst.next >= burst.end) {
            if (added_ == taken_) return;
            Guess& guess = guesses_[taken_ % kCapacity];
            burst = {guess.start, guess.start + guess.bytes};
            guess.start += guess.pitch;
            if (--guess.bursts == 0) ++taken_;
        }
        // A wrong guess is harmless: a prefetch never faults.
        __builtin_prefetch(reinterpret_cast<const void*>(burst.next), 0, 2);
        burst.next += kLineBytes;
    }

    Burst current;

private:
    static constexpr uint32_t kCapacity = 4;

    struct Guess {
        uintptr_t start;
        uint64_t pitch;
        Field bytes;
        Field bursts;
    };

    Guess guesses_[kCapacity] = {};
    uint32_t added_ = 0;
    uint32_t taken_ = 0;
};

}  // namespace mindspeed_sim
