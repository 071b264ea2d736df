#include "ascendc/pipe.h"

#include <exception>
#include <string>

#include "sim/chip.h"

namespace mindspeed_sim {

using AscendC::HardEvent;
using State = QueueBuffer::State;

namespace {

Buffer BufferAt(AscendC::TPosition position, Site site) {
    using AscendC::TPosition;
    if (position == TPosition::GM || position == TPosition::C2) Fault("sim/ has no buffer at this position", site);
    return mindspeed_sim::BufferAt(position);
}

uint8_t* StartOf(Buffer buffer, Site site) {
    uint8_t* const memory = buffer == Buffer::kUnified ? CurrentCore().unifiedBuffer : CurrentCore().cubeBuffers;
    if (memory == nullptr) Fault((std::string("wrong core: this one lacks ") + SpanOf(buffer).name).c_str(), site);
    return memory + SpanOf(buffer).offset;
}

uint64_t InWholeBlocks(uint64_t bytes) {
    return (bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
}

void RequireRoom(const char* who, Buffer buffer, uint64_t needed, Site site) {
    const BufferSpan& span = SpanOf(buffer);
    if (needed <= span.bytes) return;
    const std::string sizes =
        std::string(span.name) + " to " + std::to_string(needed) + " of " + std::to_string(span.bytes);
    Fault(("buffer overflow: " + std::string(who) + " brings " + sizes + " bytes").c_str(), site);
}

}  // namespace

LocalAddress Locate(AscendC::TPosition position, uint64_t offset, uint64_t bytes, Site site) {
    const Buffer buffer = BufferAt(position, site);
    RequireRoom("a LocalTensor", buffer, offset + InWholeBlocks(bytes), site);
    uint8_t* const at = StartOf(buffer, site) + offset;
    return {at, at + InWholeBlocks(bytes)};
}

uint64_t OffsetOf(const uint8_t* at) {
    if (!CurrentCore().IsCube()) return at - CurrentCore().unifiedBuffer;
    const uint64_t offset = at - CurrentCore().cubeBuffers;
    const BufferSpan* span = &SpanOf(Buffer::kL0C);
    while (span->offset > offset) --span;
    return offset - span->offset;
}

// On a cube core CANN's TPipe holds the first three M_MTE1 flags, set, for as long as it lives.
void PipeState::Acquire() {
    for (uint32_t i = 0; i < (CurrentCore().IsCube() ? 3 : 0); ++i)
        Signal(buffers_[bufferCount_++], HardEvent::M_MTE1, Site::Here());
}

void PipeState::Release(Site site) {
    for (uint32_t i = 0; i < bufferCount_; ++i) {
        if (buffers_[i].state == State::kFree) Await(buffers_[i], site);
        buffers_[i] = {};
    }
    bufferCount_ = 0;
    for (uint32_t& bytes : reservedBytes_) bytes = 0;
}

PipeState::~PipeState() {
    if (std::uncaught_exceptions() == 0) Release(Site::Here());
}

QueueBuffer* PipeState::Reserve(AscendC::TPosition position, uint32_t count, uint32_t bytes, Site site) {
    const Buffer buffer = BufferAt(position, site);
    uint8_t* const memory = StartOf(buffer, site);
    uint32_t& reserved = reservedBytes_[static_cast<int>(buffer)];
    const uint64_t aligned = InWholeBlocks(bytes);
    if (count == 0 || bytes == 0) Fault("InitBuffer needs a count and a length above zero", site);
    if (bufferCount_ + count > kMaxBuffers) Fault("a kernel has at most 64 buffers", site);
    RequireRoom("InitBuffer", buffer, reserved + count * aligned, site);
    QueueBuffer* first = &buffers_[bufferCount_];
    for (uint32_t i = 0; i < count; ++i, reserved += aligned) {
        uint8_t* at = memory + reserved;
        buffers_[bufferCount_++].address = {at, at + aligned};
    }
    return first;
}

AscendC::TEventID PipeState::SpareEventId(HardEvent event, Site site) const {
    const uint32_t id = __builtin_ctz(~uint32_t{busyEventIds_[static_cast<int>(event)]});
    if (id >= kEventIds) Fault("queue misuse: all 8 event ids between two pipes are in use", site);
    return static_cast<AscendC::TEventID>(id);
}

AscendC::TEventID PipeState::TakeEventId(HardEvent event, Site site) {
    const AscendC::TEventID id = SpareEventId(event, site);
    busyEventIds_[static_cast<int>(event)] |= 1 << id;
    return id;
}

void PipeState::ReturnEventId(HardEvent event, AscendC::TEventID id, Site site) {
    uint8_t& busy = busyEventIds_[static_cast<int>(event)];
    if (static_cast<uint8_t>(id) >= kEventIds || !(busy >> id & 1))
        Fault("ReleaseEventID: unpaired flag: AllocEventID did not give this id", site);
    busy &= ~(1 << id);
}

void PipeState::Signal(QueueBuffer& buffer, HardEvent event, Site site) {
    buffer.eventId = TakeEventId(event, site);
    buffer.event = event;
    IssueFlag(SyncInstruction::Kind::kSetFlag, event, buffer.eventId, site);
}

void PipeState::Await(QueueBuffer& buffer, Site site) {
    if (buffer.event == HardEvent::MAX) return;
    IssueFlag(SyncInstruction::Kind::kWaitFlag, buffer.event, buffer.eventId, site);
    busyEventIds_[static_cast<int>(buffer.event)] &= ~(1 << buffer.eventId);
    buffer.event = HardEvent::MAX;
}

void QueueState::Attach(PipeState& pipe, uint32_t count, uint32_t bytes, Site site) {
    pipe_ = &pipe;
    buffers_ = pipe.Reserve(AscendC::TPosition::VECIN, count, bytes, site);
    count_ = count;
    nextToAllocate_ = pushed_ = popped_ = 0;
}

LocalAddress QueueState::Allocate(Site site) {
    if (pipe_ == nullptr) Fault("queue misuse: AllocTensor before InitBuffer", site);
    for (uint32_t tried = 0; tried < count_; ++tried) {
        QueueBuffer& buffer = buffers_[nextToAllocate_];
        nextToAllocate_ = nextToAllocate_ + 1 == count_ ? 0 : nextToAllocate_ + 1;
        if (buffer.state != State::kFree) continue;
        pipe_->Await(buffer, site);
        buffer.state = State::kHeld;
        return buffer.address;
    }
    Fault("deadlock: AllocTensor waits for a buffer, and none has been freed", site);
}

void QueueState::Push(LocalAddress address, Site site) {
    QueueBuffer& buffer = Held(address, site);
    if (pushed_ - popped_ == depth_) Fault("queue misuse: EnQue past the queue's depth", site);
    pipe_->Signal(buffer, inbound_ ? HardEvent::MTE2_V : HardEvent::V_MTE3, site);
    buffer.state = State::kQueued;
    queued_[pushed_++ % kEventIds] = &buffer;
}

LocalAddress QueueState::Pop(Site site) {
    if (pushed_ == popped_) Fault("queue misuse: DeQue from an empty queue", site);
    QueueBuffer& buffer = *queued_[popped_++ % kEventIds];
    pipe_->Await(buffer, site);
    buffer.state = State::kHeld;
    return buffer.address;
}

void QueueState::Free(LocalAddress address, Site site) {
    QueueBuffer& buffer = Held(address, site);
    pipe_->Signal(buffer, inbound_ ? HardEvent::V_MTE2 : HardEvent::MTE3_V, site);
    buffer.state = State::kFree;
}

QueueBuffer& QueueState::Held(LocalAddress address, Site site) {
    for (uint32_t i = 0; i < count_; ++i) {
        if (buffers_[i].address.end == address.end && buffers_[i].state == State::kHeld) return buffers_[i];
    }
    Fault("queue misuse: the tensor did not come from this queue's AllocTensor or DeQue", site);
}

}  // namespace mindspeed_sim
