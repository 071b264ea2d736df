// Happens-before between the pipes of a block's cores, as vector clocks that flags and barriers pass on.
#pragma once

#include <array>
#include <deque>
#include <optional>
#include <vector>

#include "access.h"
#include "sim/launch.h"

namespace mindspeed_sim {

// One core's view.
class Ordering {
public:
    void Reset(const Core& core);

    // Gives the next instruction its place on its pipe.
    Access Begin(const char* name, Site site, Pipe pipe);
    void Apply(const SyncInstruction& sync);
    // `group` is the orderings of the block's cores, by member.
    void Apply(const CrossCoreInstruction& flag, Ordering* group);
    // What `from` has been given is over before `to` goes on, with no flag.
    void Imply(Pipe from, Pipe to);
    void RequireFlagsPaired() const;
    // Once all the block's cores have ended.
    void RequireCrossCoreFlagsPaired() const;

    // For two instructions of this block that touch the same bytes, at least one of them writing.
    void RequireOrder(const Access& earlier, const Access& later, const char* memory) const;
    void Touch(const Footprint& footprint, bool write, const Access& access, const char* memory = "the unified buffer");

private:
    // For each pipe of each core, how many of its instructions are known to have finished.
    using Clock = std::array<uint32_t, kGroupCores * kPipes>;

    struct Flag {
        Clock clock;
        Access set;
    };

    // On either kind of core, four pipes touch the buffers.
    static constexpr int kUsers = 4;

    // The latest instruction of one pipe to read each block, or to write it. Its stamp is its order plus those of
    // earlier cores, so nothing needs clearing between them.
    struct Stamps {
        static constexpr int64_t kPageBlocks = 32;

        std::vector<uint32_t> blocks;
        // No block of a page has a later one.
        std::vector<uint32_t> pages;
    };

    int Lane(int pipe) const { return member_ * kPipes + pipe; }
    void RequirePipe(Pipe pipe, const Access& access) const;
    Clock Finished(int pipe) const;
    Clock Ordered(Pipe pipe) const;

    const uint8_t* base_ = nullptr;
    uint32_t block_ = 0;
    uint32_t member_ = 0;
    std::array<Pipe, kUsers> users_;
    std::array<std::vector<Access>, kPipes> history_;
    std::array<Clock, kPipes> known_;
    std::optional<Flag> flags_[kPipes][kPipes][kEventIds];
    // The cross-core flags that this core has yet to wait for, by the core that set them.
    std::deque<Flag> arrived_[kGroupCores][kCrossCoreFlags];
    Stamps reads_[kUsers];
    Stamps writes_[kUsers];
    std::array<uint32_t, kPipes> earlierStamps_ = {};
};

}  // namespace mindspeed_sim
