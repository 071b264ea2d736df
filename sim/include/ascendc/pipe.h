// TPipe hands out a core's buffers and event ids. TQue passes buffers between two pipes, with a flag each way.
#pragma once

#include <cstdint>
#include <iterator>

#include "ascendc/kernel.h"
#include "ascendc/sync.h"
#include "ascendc/tensor.h"
#include "sim/chip.h"
#include "sim/launch.h"

namespace mindspeed_sim {

struct QueueBuffer {
    enum class State : uint8_t { kFree, kHeld, kQueued };

    LocalAddress address;
    State state = State::kFree;
    // The flag that was set when the buffer was last queued or freed, and that its next user waits for.
    AscendC::HardEvent event = AscendC::HardEvent::MAX;
    AscendC::TEventID eventId = 0;
};

class MINDSPEED_SIM_API PipeState {
public:
    PipeState() { Acquire(); }
    ~PipeState();
    PipeState(const PipeState&) = delete;
    PipeState& operator=(const PipeState&) = delete;

    // Waits for the buffers that were freed, and forgets all.
    void Release(Site site);
    // What a TPipe holds from its start.
    void Acquire();

    QueueBuffer* Reserve(AscendC::TPosition position, uint32_t count, uint32_t bytes, Site site);
    AscendC::TEventID SpareEventId(AscendC::HardEvent event, Site site) const;
    AscendC::TEventID TakeEventId(AscendC::HardEvent event, Site site);
    void ReturnEventId(AscendC::HardEvent event, AscendC::TEventID id, Site site);
    void Signal(QueueBuffer& buffer, AscendC::HardEvent event, Site site);
    void Await(QueueBuffer& buffer, Site site);

private:
    static constexpr uint32_t kMaxBuffers = 64;

    QueueBuffer buffers_[kMaxBuffers];
    uint32_t bufferCount_ = 0;
    uint32_t reservedBytes_[std::size(kBuffers)] = {};
    uint8_t busyEventIds_[static_cast<int>(AscendC::HardEvent::MAX)] = {};
};

class MINDSPEED_SIM_API QueueState {
public:
    QueueState(bool inbound, uint32_t depth) : inbound_(inbound), depth_(depth) {}

    void Attach(PipeState& pipe, uint32_t count, uint32_t bytes, Site site);
    LocalAddress Allocate(Site site);
    void Push(LocalAddress address, Site site);
    LocalAddress Pop(Site site);
    void Free(LocalAddress address, Site site);

private:
    QueueBuffer& Held(LocalAddress address, Site site);

    bool inbound_;
    uint32_t depth_;
    PipeState* pipe_ = nullptr;
    QueueBuffer* buffers_ = nullptr;
    uint32_t count_ = 0;
    uint32_t nextToAllocate_ = 0;
    QueueBuffer* queued_[kEventIds] = {};
    uint32_t pushed_ = 0;
    uint32_t popped_ = 0;
};

}  // namespace mindspeed_sim

namespace AscendC {

enum class Hardware : uint8_t { UB, L1, L0A, L0B, L0C };

// Hands out one memory from its start, for a kernel with no TPipe.
template <Hardware hard = Hardware::UB>
class LocalMemAllocator {
public:
    template <TPosition position, typename T>
    LocalTensor<T> Alloc(uint32_t tileSize, MINDSPEED_SIM_SITE) {
        static_assert(mindspeed_sim::BufferAt(position) == mindspeed_sim::BufferAt(kPosition),
                      "the position lies in another memory");
        const LocalTensor<T> tensor(position, used_, tileSize, site);
        const mindspeed_sim::LocalAddress address = mindspeed_sim::TensorAccess::Address(tensor);
        used_ += address.end - address.at;
        return tensor;
    }

    template <TPosition position, typename T, uint32_t tileSize>
    LocalTensor<T> Alloc(MINDSPEED_SIM_SITE) {
        return Alloc<position, T>(tileSize, site);
    }

    template <typename T>
    LocalTensor<T> Alloc(uint32_t tileSize, MINDSPEED_SIM_SITE) {
        return Alloc<kPosition, T>(tileSize, site);
    }

    template <typename T, uint32_t tileSize>
    LocalTensor<T> Alloc(MINDSPEED_SIM_SITE) {
        return Alloc<kPosition, T>(tileSize, site);
    }

private:
    static constexpr TPosition kPositions[] = {TPosition::VECCALC, TPosition::A1, TPosition::A2, TPosition::B2,
                                               TPosition::CO1};
    static constexpr TPosition kPosition = kPositions[static_cast<int>(hard)];

    uint32_t used_ = 0;
};

template <TPosition position, int32_t depth>
class TQue {
    static_assert(position == TPosition::VECIN || position == TPosition::VECOUT, "a queue lies at VECIN or VECOUT");
    static_assert(depth >= 1 && depth <= int32_t{mindspeed_sim::kEventIds}, "a queue's depth is 1 to 8");
    using Access = mindspeed_sim::TensorAccess;
    using Site = mindspeed_sim::Site;

public:
    template <typename T>
    LocalTensor<T> AllocTensor(Site site = Site::Here()) {
        return Access::View<T>(state_.Allocate(site));
    }

    template <typename T>
    bool EnQue(const LocalTensor<T>& tensor, Site site = Site::Here()) {
        state_.Push(Access::Address(tensor), site);
        return true;
    }

    template <typename T>
    LocalTensor<T> DeQue(Site site = Site::Here()) {
        return Access::View<T>(state_.Pop(site));
    }

    template <typename T>
    void FreeTensor(LocalTensor<T>& tensor, Site site = Site::Here()) {
        state_.Free(Access::Address(tensor), site);
    }

private:
    friend class TPipe;
    mindspeed_sim::QueueState state_{position == TPosition::VECIN, depth};
};

template <TPosition position = TPosition::VECCALC>
class TBuf {
public:
    template <typename T>
    LocalTensor<T> Get() {
        return mindspeed_sim::TensorAccess::View<T>(address_);
    }

    template <typename T>
    LocalTensor<T> Get(uint32_t len, MINDSPEED_SIM_SITE) {
        return GetWithOffset<T>(len, 0, site);
    }

    // `size` counts elements, and bufOffset bytes.
    template <typename T>
    LocalTensor<T> GetWithOffset(uint32_t size, uint32_t bufOffset, MINDSPEED_SIM_SITE) {
        if (bufOffset % mindspeed_sim::kBlockBytes != 0)
            Fault("misaligned address: bufOffset is no multiple of 32", site);
        if (mindspeed_sim::TensorAccess::Address(Get<T>()[size]).at + bufOffset > address_.end)
            Fault("buffer overflow: the tensor is longer than its TBuf", site);
        return mindspeed_sim::TensorAccess::View<T>({address_.at + bufOffset, address_.end});
    }

private:
    friend class TPipe;
    mindspeed_sim::LocalAddress address_;
};

class TPipe {
    using Site = mindspeed_sim::Site;

public:
    TPipe(Site site = Site::Here()) {
        TPipe*& current = mindspeed_sim::CurrentCore().pipe;
        if (current != nullptr) Fault("a core has one TPipe at a time", site);
        current = this;
        InitSocState();
    }

    ~TPipe() {
        if (TPipe*& current = mindspeed_sim::CurrentCore().pipe; current == this) current = nullptr;
    }

    // Ends its life early, once every pipe is idle.
    void Destroy(Site site = Site::Here()) {
        state_.Release(site);
        PipeBarrier<PIPE_ALL>(site);
        mindspeed_sim::CurrentCore().pipe = nullptr;
    }

    // Starts handing out memory anew. This waits for freed buffers only, and for no pipe as a whole.
    void Reset(Site site = Site::Here()) {
        state_.Release(site);
        state_.Acquire();
        InitSocState();
    }

    template <TPosition position, int32_t depth>
    bool InitBuffer(TQue<position, depth>& queue, uint8_t num, uint32_t len, Site site = Site::Here()) {
        queue.state_.Attach(state_, num, len, site);
        return true;
    }

    template <TPosition position>
    bool InitBuffer(TBuf<position>& buffer, uint32_t len, Site site = Site::Here()) {
        static_assert(position != TPosition::GM && position != TPosition::C2, "sim/ has no buffer at this position");
        buffer.address_ = state_.Reserve(position, 1, len, site)->address;
        return true;
    }

    template <HardEvent event>
    TEventID AllocEventID(Site site = Site::Here()) {
        ++mindspeed_sim::CurrentCore().allocatedEventIds;
        return state_.TakeEventId(event, site);
    }

    template <HardEvent event>
    void ReleaseEventID(TEventID id, Site site = Site::Here()) {
        state_.ReturnEventId(event, id, site);
        --mindspeed_sim::CurrentCore().allocatedEventIds;
    }

    TEventID FetchEventID(HardEvent event, Site site = Site::Here()) { return state_.SpareEventId(event, site); }

private:
    mindspeed_sim::PipeState state_;
};

}  // namespace AscendC

inline AscendC::TPipe* GetTPipePtr() {
    return mindspeed_sim::CurrentCore().pipe;
}
