// Flags and barriers between the pipes of one core, and flags between the cores of a mixed block.
#pragma once

#include <cstdint>

#include "sim/instruction.h"

enum pipe_t { PIPE_V = 1, PIPE_MTE2, PIPE_MTE3, PIPE_MTE1, PIPE_M, PIPE_FIX, PIPE_ALL };
enum event_t { EVENT_ID0, EVENT_ID1, EVENT_ID2, EVENT_ID3, EVENT_ID4, EVENT_ID5, EVENT_ID6, EVENT_ID7 };

namespace AscendC {

using TEventID = int8_t;

// The two octal digits are the source and the target, with the pipes numbered as in mindspeed_sim::Pipe.
enum class HardEvent : uint8_t {
    S_V = 001,
    S_MTE2 = 002,
    S_MTE3 = 003,
    V_S = 010,
    V_MTE2 = 012,
    V_MTE3 = 013,
    MTE2_S = 020,
    MTE2_V = 021,
    MTE2_MTE3 = 023,
    MTE2_MTE1 = 024,
    MTE2_M = 025,
    MTE3_S = 030,
    MTE3_V = 031,
    MTE3_MTE2 = 032,
    MTE1_MTE2 = 042,
    MTE1_M = 045,
    MTE2_FIX = 026,
    MTE1_FIX = 046,
    M_MTE2 = 052,
    M_MTE1 = 054,
    M_FIX = 056,
    FIX_MTE2 = 062,
    FIX_MTE1 = 064,
    FIX_M = 065,
    MAX,
};

}  // namespace AscendC

namespace mindspeed_sim {

inline void IssueFlag(SyncInstruction::Kind kind, AscendC::HardEvent event, int32_t id, Site site) {
    const auto code = static_cast<uint8_t>(event);
    Issue(SyncInstruction{kind, static_cast<Pipe>(code / 8), static_cast<Pipe>(code % 8), id, site});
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

template <uint8_t modeId, pipe_t pipe>
void CrossCoreSetFlag(uint16_t flagId, mindspeed_sim::Site site = mindspeed_sim::Site::Here()) {
    static_assert(modeId == 2, "sim/ has the flags between a cube core and its vector cores only");
    static_assert(pipe != PIPE_ALL, "a cross-core flag follows one pipe");
    Issue(mindspeed_sim::CrossCoreInstruction{true, static_cast<mindspeed_sim::Pipe>(pipe), flagId, site});
}

inline void CrossCoreWaitFlag(uint16_t flagId, mindspeed_sim::Site site = mindspeed_sim::Site::Here()) {
    Issue(mindspeed_sim::CrossCoreInstruction{false, mindspeed_sim::Pipe::kScalar, flagId, site});
}

}  // namespace AscendC
