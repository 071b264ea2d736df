// A cube core and its two vector cores. They take turns on one thread: each runs until it waits for another's flag.
#pragma once

#include <ucontext.h>

#include <exception>
#include <functional>

#include "sim/instruction.h"
#include "sim/launch.h"

namespace mindspeed_sim {

class Group {
public:
    // Runs body(member) for each core of the group, and passes on the first exception.
    void Run(const std::function<void(uint32_t)>& body);

    void Set(uint32_t member, const CrossCoreInstruction& flag);
    bool HasArrived(uint32_t member, const CrossCoreInstruction& flag) const;
    // The other cores run meanwhile. False if none of them will ever set the flag.
    bool Wait(uint32_t member, const CrossCoreInstruction& flag);

private:
    static void Enter();

    const std::function<void(uint32_t)>* body_ = nullptr;
    ucontext_t scheduler_;
    ucontext_t contexts_[kGroupCores];
    bool finished_[kGroupCores] = {};
    uint32_t running_ = 0;
    // Whether any core has set a flag in this round of turns, and whether none did in the last.
    bool progressed_ = false;
    bool stuck_ = false;
    std::exception_ptr error_;
    // How often each flag is set and not yet awaited: towards the cube or not, and for which vector core.
    uint8_t pending_[2][kGroupVectorCores][kCrossCoreFlags] = {};
};

}  // namespace mindspeed_sim
