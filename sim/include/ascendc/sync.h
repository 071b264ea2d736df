// Flags and barriers between the pipes of one core.
#pragma once

#include <cstdint>

#include "sim/instruction.h"

enum pipe_t { PIPE_V = 1, PIPE_MTE2, PIPE_MTE3, PIPE_ALL };

namespace AscendC {

using TEventID = int8_t;

// Each value is 4 * source + target, with the pipes numbered as in mindspeed_sim::Pipe.
enum class HardEvent : uint8_t {
    S_V = 1,
    S_MTE2,
    S_MTE3,
    V_S,
    V_MTE2 = 6,
    V_MTE3,
    MTE2_S,
    MTE2_V,
    MTE2_MTE3 = 11,
    MTE3_S,
    MTE3_V,
    MTE3_MTE2,
    MAX,
};

}  // namespace AscendC

namespace mindspeed_sim {

inline void IssueFlag(SyncInstruction::Kind kind, AscendC::HardEvent event, int32_t id, Site site) {
    const auto code = static_cast<uint8_t>(event);
    Issue(SyncInstruction{kind, static_cast<Pipe>(code / 4), static_cast<Pipe>(code % 4), id, site});
}

}  // namespace mindspeed_sim

namespace AscendC {

template <HardEvent event>
void SetFlag(int32_t eventID, mindspeed_sim::Site site = mindspeed_sim::Site::Here()) {
    IssueFlag(mindspeed_sim::SyncInstruction::Kind::kSetFlag, event, eventID, site);
}

template <HardEvent event>
void WaitFlag(int32_t eventID, mindspeed_sim::Site site = mindspeed_sim::Site::Here()) {
    IssueFlag(mindspeed_sim::SyncInstruction::Kind::kWaitFlag, event, eventID, site);
}

template <pipe_t pipe>
void PipeBarrier(mindspeed_sim::Site site = mindspeed_sim::Site::Here()) {
    using mindspeed_sim::SyncInstruction;
    constexpr auto blocked = static_cast<mindspeed_sim::Pipe>(pipe);
    Issue(SyncInstruction{SyncInstruction::Kind::kBarrier, blocked, blocked, 0, site});
}

}  // namespace AscendC
