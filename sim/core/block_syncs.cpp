// The syncs between blocks, as posts to mailboxes. Those that a chip makes through global memory still read or write
// their workspaces, so that checked mode sees their sizes, and the estimate a copy.
#include "ascendc/blocks.h"
#include "ascendc/copy.h"
#include "ascendc/kernel.h"

namespace mindspeed_sim {
namespace {

using namespace AscendC;

enum Purpose : uint32_t { kAll, kEvent, kTurn };

constexpr uint32_t kWordsPerBlock = ONE_BLK_SIZE / sizeof(int32_t);

void Signal(bool set, Purpose purpose, uint32_t first, uint32_t second, Site site) {
    Issue(BlockSignal{set, purpose << 30 | first << 8 | second, site});
}

void Event(bool set, const GlobalTensor<int32_t>& slots, const LocalTensor<int32_t>& local, int32_t block,
           int32_t event, Site site) {
    if (block < 0 || block >= GetBlockNum() || event < 0)
        Fault("field out of range: IBSet and IBWait name a block of the launch, and an event from 0", site);
    PipeBarrier<PIPE_ALL>(site);
    DataCopy(local, slots[(event * GetBlockNum() + block) * kWordsPerBlock], kWordsPerBlock, site);
    PipeBarrier<PIPE_ALL>(site);
    if (local.GetValue(0, site) != 0) Fault("deadlock: the workspace of IBSet and IBWait must start as zeros", site);
    Signal(set, kEvent, event, block, site);
}

void TouchTurns(GlobalTensor<int32_t>& slots, LocalTensor<int32_t>& local, Site site) {
    PipeBarrier<PIPE_ALL>(site);
    const LocalTensor<int32_t> last = local[GetBlockNum() * kWordsPerBlock];
    for (uint32_t word = 0; word < kWordsPerBlock; ++word) last.SetValue(word, 0, site);
    DataCopy(slots[GetBlockIdx() * kWordsPerBlock], last, kWordsPerBlock, site);
    PipeBarrier<PIPE_ALL>(site);
}

}  // namespace

void SyncAll(Site site) {
    PipeBarrier<PIPE_ALL>(site);
    for (int64_t other = 0; other < GetBlockNum(); ++other) Signal(true, kAll, GetBlockIdx(), other, site);
    for (int64_t other = 0; other < GetBlockNum(); ++other) Signal(false, kAll, other, GetBlockIdx(), site);
}

void IBSet(const GlobalTensor<int32_t>& gmWorkspace, const LocalTensor<int32_t>& ubWorkspace, int32_t blockIdx,
           int32_t eventID, Site site) {
    Event(true, gmWorkspace, ubWorkspace, blockIdx, eventID, site);
}

void IBWait(const GlobalTensor<int32_t>& gmWorkspace, const LocalTensor<int32_t>& ubWorkspace, int32_t blockIdx,
            int32_t eventID, Site site) {
    Event(false, gmWorkspace, ubWorkspace, blockIdx, eventID, site);
}

void InitDetermineComputeWorkspace(GlobalTensor<int32_t>& gmWorkspace, LocalTensor<int32_t>& ubWorkspace, Site site) {
    TouchTurns(gmWorkspace, ubWorkspace, site);
    if (GetBlockIdx() == 0) Signal(true, kTurn, 0, 0, site);
}

void WaitPreBlock(GlobalTensor<int32_t>&, LocalTensor<int32_t>&, Site site) {
    PipeBarrier<PIPE_ALL>(site);
    Signal(false, kTurn, 0, GetBlockIdx(), site);
}

void NotifyNextBlock(GlobalTensor<int32_t>& gmWorkspace, LocalTensor<int32_t>& ubWorkspace, Site site) {
    TouchTurns(gmWorkspace, ubWorkspace, site);
    Signal(true, kTurn, 0, (GetBlockIdx() + 1) % GetBlockNum(), site);
}

}  // namespace mindspeed_sim
