// Streams and events. Each stream has a thread, and starts late, so that work that is not ordered runs out of order.
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <deque>
#include <memory>
#include <mutex>
#include <set>
#include <stdexcept>
#include <thread>
#include <utility>

#include "runtime.h"
#include "sim/launch.h"

using namespace host_acl;

namespace {

constexpr auto kLateStart = std::chrono::microseconds(300);

constexpr Status kWrongContext = 107003;
thread_local Status lastError = kOk;

class Stream;

// One lock for all. Never destroyed: the streams' threads outlive main.
struct Shared {
    std::mutex lock;
    std::condition_variable changed;
    std::set<Stream*> streams;
    bool held = false;
    std::atomic<bool> refusing = false;
};
Shared& shared = *new Shared;

template <typename Condition>
void WaitUntil(Condition condition) {
    std::unique_lock guard(shared.lock);
    shared.changed.wait(guard, condition);
}

template <typename Change>
void Publish(Change change) {
    const std::lock_guard guard(shared.lock);
    change();
    shared.changed.notify_all();
}

class Stream final : public mindspeed_sim::Stream {
public:
    const int32_t device = currentDevice;
    // The cube and vector cores that it may use.
    std::atomic<uint32_t> limits[2] = {kCubeCores, 2 * kCubeCores};

    // CANN too refuses a launch from a thread whose device is not the stream's.
    void Enqueue(std::function<void()> work) override {
        if (currentDevice != device || shared.refusing) {
            lastError = kWrongContext;
            throw std::runtime_error("the stream is not in the current context");
        }
        ++counters[kTasksOnDevice0 + device];
        Append(std::move(work));
    }

    void Append(std::function<void()> work) {
        Publish([&] { tasks_.push_back(std::move(work)); });
        // torch_npu makes a pool of streams, and uses few of them.
        std::call_once(started_, [this] { std::thread(&Stream::Serve, this).detach(); });
    }

    Status Drain() {
        WaitUntil([this] { return tasks_.empty(); });
        return faulted_.exchange(false) ? kDeviceFault : kOk;
    }

private:
    void Serve() {
        for (bool idle = true;;) {
            WaitUntil([this] { return !tasks_.empty(); });
            if (idle) std::this_thread::sleep_for(kLateStart);
            std::function<void()> work;
            WaitUntil([&] { return !shared.held && (work = std::move(tasks_.front()), true); });
            try {
                work();
            } catch (const std::exception& error) {
                std::fprintf(stderr, "device fault: %s\n", error.what());
                faulted_ = true;
            }
            Publish([&] { tasks_.pop_front(), idle = tasks_.empty(); });
        }
    }

    std::deque<std::function<void()>> tasks_;
    std::once_flag started_;
    std::atomic<bool> faulted_ = false;
};

// Each recording has its own flag, so that a wait refers to the recording before it.
struct Event {
    std::shared_ptr<std::atomic<bool>> reached = std::make_shared<std::atomic<bool>>(true);
};

}  // namespace

ACL_API Status aclrtSynchronizeDeviceWithTimeout(int32_t) {
    ++counters[kHostWaits];
    std::set<Stream*> streams;
    Publish([&] { streams = shared.streams; });
    Status result = kOk;
    for (Stream* stream : streams) {
        if (stream->device == currentDevice && stream->Drain() != kOk) result = kDeviceFault;
    }
    return result;
}

// While they are held, no stream starts a task.
ACL_API void HostAclHoldStreams(int32_t held) {
    Publish([held] { shared.held = held != 0; });
}

ACL_API Status aclrtCreateStream(Stream** stream) {
    if (currentDevice < 0) return kNoContext;
    Publish([stream] { shared.streams.insert(*stream = new Stream); });
    return kOk;
}

ACL_API Status aclrtCreateStreamWithConfig(Stream** stream, uint32_t, uint32_t) {
    return aclrtCreateStream(stream);
}

ACL_API Status aclrtSetStreamResLimit(Stream* stream, int32_t kind, uint32_t cores) {
    stream->limits[kind] = cores;
    return kOk;
}

ACL_API Status aclrtGetStreamResLimit(Stream* stream, int32_t kind, uint32_t* cores) {
    *cores = stream->limits[kind];
    return kOk;
}

// Tiling here always sees the whole chip.
ACL_API Status aclrtUseStreamResInCurrentThread(Stream*) {
    return kOk;
}

ACL_API Status aclrtSynchronizeStream(Stream* stream) {
    ++counters[kHostWaits];
    return stream->Drain();
}

ACL_API Status aclrtSynchronizeStreamWithTimeout(Stream* stream, int32_t) {
    return aclrtSynchronizeStream(stream);
}

ACL_API Status aclrtDestroyStream(Stream* stream) {
    return stream->Drain();
}

ACL_API Status aclrtDestroyStreamForce(Stream* stream) {
    return stream->Drain();
}

ACL_API Status aclrtCreateEventExWithFlag(Event** event, uint32_t) {
    *event = new Event;
    return kOk;
}

ACL_API Status aclrtCreateEventWithFlag(Event** event, uint32_t flag) {
    return aclrtCreateEventExWithFlag(event, flag);
}

ACL_API Status aclrtDestroyEvent(Event* event) {
    delete event;
    return kOk;
}

ACL_API Status aclrtRecordEvent(Event* event, Stream* stream) {
    const auto reached = std::make_shared<std::atomic<bool>>(false);
    std::atomic_store(&event->reached, reached);
    stream->Append([reached] { *reached = true; });
    return kOk;
}

ACL_API Status aclrtStreamWaitEvent(Stream* stream, Event* event) {
    stream->Append([reached = std::atomic_load(&event->reached)] { WaitUntil([&] { return reached->load(); }); });
    return kOk;
}

ACL_API Status aclrtSynchronizeEvent(Event* event) {
    ++counters[kHostWaits];
    WaitUntil([reached = std::atomic_load(&event->reached)] { return reached->load(); });
    return kOk;
}

ACL_API Status aclrtQueryEventStatus(Event* event, int32_t* done) {
    *done = *std::atomic_load(&event->reached);
    return kOk;
}

ACL_API void HostAclRefuseLaunches(int32_t refusing) {
    shared.refusing = refusing;
}

ACL_API Status aclrtGetLastError(int32_t) {
    return std::exchange(lastError, kOk);
}
