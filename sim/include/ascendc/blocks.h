// What the blocks of a launch on vector cores tell each other. Each call first waits for all of its core's pipes, and
// needs a core for every block.
#pragma once

#include "ascendc/sync.h"
#include "ascendc/tensor.h"

namespace mindspeed_sim {

using AscendC::GlobalTensor;
using AscendC::LocalTensor;

// Waits until every block has come this far.
MINDSPEED_SIM_API void SyncAll(MINDSPEED_SIM_SITE);

// IBWait goes on once an IBSet with the same blockIdx and eventID has come. gmWorkspace must start as zeros.
MINDSPEED_SIM_API void IBSet(const GlobalTensor<int32_t>& gmWorkspace, const LocalTensor<int32_t>& ubWorkspace,
                             int32_t blockIdx, int32_t eventID, MINDSPEED_SIM_SITE);
MINDSPEED_SIM_API void IBWait(const GlobalTensor<int32_t>& gmWorkspace, const LocalTensor<int32_t>& ubWorkspace,
                              int32_t blockIdx, int32_t eventID, MINDSPEED_SIM_SITE);

// Between WaitPreBlock and NotifyNextBlock, the blocks take turns in the order of their numbers, round after round.
MINDSPEED_SIM_API void InitDetermineComputeWorkspace(GlobalTensor<int32_t>& gmWorkspace,
                                                     LocalTensor<int32_t>& ubWorkspace, MINDSPEED_SIM_SITE);
MINDSPEED_SIM_API void WaitPreBlock(GlobalTensor<int32_t>& gmWorkspace, LocalTensor<int32_t>& ubWorkspace,
                                    MINDSPEED_SIM_SITE);
MINDSPEED_SIM_API void NotifyNextBlock(GlobalTensor<int32_t>& gmWorkspace, LocalTensor<int32_t>& ubWorkspace,
                                       MINDSPEED_SIM_SITE);

}  // namespace mindspeed_sim

// The library exports its own namespace only.
namespace AscendC {

using mindspeed_sim::IBSet;
using mindspeed_sim::IBWait;
using mindspeed_sim::InitDetermineComputeWorkspace;
using mindspeed_sim::NotifyNextBlock;
using mindspeed_sim::SyncAll;
using mindspeed_sim::WaitPreBlock;

}  // namespace AscendC
