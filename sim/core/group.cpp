#include "group.h"

#include <algorithm>
#include <memory>

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_UNPOISON_MEMORY_REGION(at, bytes)
#endif

namespace mindspeed_sim {
namespace {

constexpr uint32_t kMaxLead = 15;

struct Stacks {
    alignas(64) char bytes[kGroupCores][512 * 1024];
};

thread_local Group* currentGroup = nullptr;

// The vector cores that a flag of this core's concerns.
std::pair<uint32_t, uint32_t> Sides(uint32_t member, const CrossCoreInstruction& flag) {
    if (flag.id >= kCrossCoreFlags) Fault("field out of range: cross-core flags are 0 to 15", flag.site);
    return member == kCubeMember ? std::pair(0u, kGroupVectorCores) : std::pair(member, member + 1);
}

}  // namespace

void Group::Enter() {
    Group& group = *currentGroup;
    const uint32_t member = group.running_;
    try {
        (*group.body_)(member);
    } catch (...) {
        group.error_ = std::current_exception();
    }
    group.finished_[member] = true;
}

// A fault leaves the other cores where they stand. Kernels own nothing that would need unwinding.
void Group::Run(const std::function<void(uint32_t)>& body) {
    thread_local const std::unique_ptr<Stacks> stacks(new Stacks);
    ASAN_UNPOISON_MEMORY_REGION(stacks.get(), sizeof(Stacks));
    body_ = &body;
    currentGroup = this;
    for (running_ = 0; running_ < kGroupCores; ++running_) {
        getcontext(&contexts_[running_]);
        contexts_[running_].uc_stack = {stacks->bytes[running_], 0, sizeof(stacks->bytes[running_])};
        contexts_[running_].uc_link = &scheduler_;
        makecontext(&contexts_[running_], Enter, 0);
    }
    for (; !std::all_of(finished_, finished_ + kGroupCores, [](bool done) { return done; }); stuck_ = !progressed_) {
        progressed_ = false;
        for (running_ = 0; running_ < kGroupCores; ++running_) {
            if (!finished_[running_]) swapcontext(&scheduler_, &contexts_[running_]);
            if (error_) std::rethrow_exception(error_);
        }
    }
}

// A core runs as far ahead as it can, so a count that could overflow on a chip does here.
void Group::Set(uint32_t member, const CrossCoreInstruction& flag) {
    for (auto [side, end] = Sides(member, flag); side < end; ++side) {
        if (++pending_[member != kCubeMember][side][flag.id] > kMaxLead)
            Fault("doubled flag: a cross-core flag may be at most 15 sets ahead of its waits", flag.site);
    }
    progressed_ = true;
}

bool Group::HasArrived(uint32_t member, const CrossCoreInstruction& flag) const {
    for (auto [side, end] = Sides(member, flag); side < end; ++side) {
        if (pending_[member == kCubeMember][side][flag.id] == 0) return false;
    }
    return true;
}

bool Group::Wait(uint32_t member, const CrossCoreInstruction& flag) {
    for (auto [side, end] = Sides(member, flag); side < end; ++side) {
        uint8_t& count = pending_[member == kCubeMember][side][flag.id];
        while (count == 0) {
            if (stuck_) return false;
            swapcontext(&contexts_[member], &scheduler_);
        }
        --count;
    }
    return true;
}

}  // namespace mindspeed_sim
