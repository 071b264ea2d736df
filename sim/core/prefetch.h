// The chip's copies overlap its arithmetic. To get the same from a CPU, each copy guesses the next one of its stream,
// and the vector loops pull that memory into the cache a line at a time.
#pragma once

#include <cstdint>

#include "sim/instruction.h"

namespace mindspeed_sim {

constexpr int64_t kCacheLineBytes = 64;

// A wrong guess is harmless: a prefetch never faults.
[[gnu::always_inline]] inline void Prefetch(uintptr_t address) {
    __builtin_prefetch(reinterpret_cast<const void*>(address));
}

[[gnu::always_inline]] inline void PrefetchToL2(uintptr_t address) {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

class Prefetcher {
public:
    // The lines still to fetch of one burst. A loop keeps this in registers.
    struct Burst {
        uintptr_t next = 0;
        uintptr_t end = 0;
    };

    // Drops what is left of a guess at this copy, and guesses the next.
    void Notice(const CopyInstruction& copy);

    [[gnu::always_inline]] void Step(Burst& burst) {
        if (burst.next >= burst.end) {
            if (added_ == taken_) return;
            Guess& guess = guesses_[taken_ % kGuesses];
            burst = {guess.next, guess.next + guess.bytes};
            guess.next += guess.pitch;
            if (--guess.bursts == 0) ++taken_;
        }
        Prefetch(burst.next);
        burst.next += kCacheLineBytes;
    }

    Burst current;

private:
    static constexpr uint32_t kGuesses = 8;
    static constexpr uint32_t kRemembered = 16;

    struct Guess {
        uintptr_t start;
        uintptr_t next;
        uint64_t pitch;
        Field bytes;
        Field bursts;
    };

    struct Seen {
        uintptr_t start;
        const uint8_t* local;
        // To its stream's next copy, as guessed, and from the last copy that used the same buffer.
        uint64_t stride;
        uint64_t moved;
        bool foreseen;
    };

    Seen Place(const CopyInstruction& copy, uint64_t down, bool& likely) const;

    uint32_t added_ = 0;
    uint32_t taken_ = 0;
    uint32_t copies_ = 0;
    Guess guesses_[kGuesses] = {};
    Seen seen_[kRemembered] = {};
};

}  // namespace mindspeed_sim
