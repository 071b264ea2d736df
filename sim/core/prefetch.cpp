#include "prefetch.h"

namespace mindspeed_sim {

// A stream goes down a matrix, or along it, or by any stride that its buffer shows twice. One that has jumped most
// likely goes on as before, but one that jumps every time gathers rows, and guesses would only waste the bandwidth.
Prefetcher::Seen Prefetcher::Place(const CopyInstruction& copy, uint64_t down, bool& likely) const {
    const auto start = reinterpret_cast<uintptr_t>(copy.global);
    const Seen* sameBuffer = nullptr;
    for (uint32_t age = 1; age <= kRemembered; ++age) {
        const Seen& earlier = seen_[(copies_ - age) % kRemembered];
        const uint64_t moved = start - earlier.start;
        if (moved != 0 && (moved == earlier.stride || moved == down || moved == static_cast<uint64_t>(copy.bytes)))
            return {start, copy.local.at, moved, moved, true};
        if (earlier.local == copy.local.at && sameBuffer == nullptr) sameBuffer = &earlier;
    }
    if (sameBuffer == nullptr) return {start, copy.local.at, down, 0, false};
    const uint64_t moved = start - sameBuffer->start;
    likely = moved != 0 && (sameBuffer->foreseen || moved == sameBuffer->moved);
    return {start, copy.local.at, moved == sameBuffer->moved ? moved : sameBuffer->stride, moved, false};
}

void Prefetcher::Notice(const CopyInstruction& copy) {
    if (copy.bytes < kCacheLineBytes || copy.bursts <= 0) return;
    const uint64_t pitch = copy.bursts == 1 ? copy.bytes : copy.globalPitch, down = copy.bursts * pitch;
    bool likely = true;
    const Seen seen = Place(copy, down, likely);
    seen_[copies_++ % kRemembered] = seen;
    if (current.next - seen.start < down) current = {};
    for (uint32_t i = taken_; i != added_; ++i) {
        Guess& guess = guesses_[i % kGuesses];
        if (guess.start == seen.start) guess.bursts = 1, guess.bytes = 0;
    }
    if (likely) {
        if (added_ - taken_ == kGuesses) ++taken_;
        const uintptr_t next = seen.start + seen.stride;
        guesses_[added_++ % kGuesses] = {next, next, pitch, copy.bytes, copy.bursts};
    }
}

}  // namespace mindspeed_sim
