// Happens-before between the pipes of one core, as vector clocks that flags and barriers pass on.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "access.h"

namespace mindspeed_sim {

class Ordering {
public:
    void Reset(const uint8_t* unifiedBuffer, uint32_t core);

    // Gives the next instruction its place on its pipe.
    Access Begin(const char* name, Site site, Pipe pipe);
    void Apply(const SyncInstruction& sync);
    void RequireFlagsPaired() const;

    // For two instructions that touch the same bytes, at least one of them writing.
    void RequireOrder(const Access& earlier, const Access& later, const char* memory) const;
    void Touch(const Footprint& footprint, bool write, const Access& access);

private:
    static constexpr int kPipes = 4;
    // For each pipe, how many of its instructions are known to have finished.
    using Clock = std::array<uint32_t, kPipes>;

    struct Flag {
        Clock clock;
        Access set;
    };

    // The latest instruction of each pipe to touch a block of the unified buffer.
    struct Block {
        Clock reads;
        Clock writes;
    };

    Clock Finished(int pipe) const;
    Clock Ordered(Pipe pipe) const;

    const uint8_t* base_ = nullptr;
    uint32_t core_ = 0;
    std::array<std::vector<Access>, kPipes> history_;
    std::array<Clock, kPipes> known_;
    std::optional<Flag> flags_[kPipes][kPipes][kEventIds];
    std::vector<Block> blocks_;
};

}  // namespace mindspeed_sim
