#include "ordering.h"

#include "sim/chip.h"

namespace mindspeed_sim {
namespace {

constexpr int kScalar = static_cast<int>(Pipe::kScalar);
constexpr int kVector = static_cast<int>(Pipe::kVector);

template <typename Clock>
void Join(Clock& clock, const Clock& other) {
    for (size_t pipe = 0; pipe < clock.size(); ++pipe) clock[pipe] = std::max(clock[pipe], other[pipe]);
}

}  // namespace

void Ordering::Reset(const uint8_t* unifiedBuffer, uint32_t core) {
    base_ = unifiedBuffer;
    core_ = core;
    known_ = {};
    for (auto& accesses : history_) accesses.clear();
    blocks_.assign(kUnifiedBufferBytes / kBlockBytes, {});
}

Access Ordering::Begin(const char* name, Site site, Pipe pipe) {
    auto& accesses = history_[static_cast<int>(pipe)];
    return accesses.emplace_back(Access{name, site, pipe, core_, static_cast<uint32_t>(accesses.size() + 1)});
}

// What is over once `pipe` has finished all that it was given. The scalar unit gave it that, after its own waits.
Ordering::Clock Ordering::Finished(int pipe) const {
    Clock clock = known_[pipe];
    Join(clock, known_[kScalar]);
    clock[pipe] = history_[pipe].size();
    return clock;
}

// What an instruction on `pipe` comes after. The compiler orders vector work with itself, and all with scalar work.
Ordering::Clock Ordering::Ordered(Pipe pipe) const {
    Clock clock = known_[static_cast<int>(pipe)];
    Join(clock, known_[kScalar]);
    clock[kScalar] = UINT32_MAX;
    if (pipe == Pipe::kVector) clock[kVector] = UINT32_MAX;
    if (pipe == Pipe::kScalar) clock.fill(UINT32_MAX);
    return clock;
}

void Ordering::Apply(const SyncInstruction& sync) {
    const int from = static_cast<int>(sync.from);
    if (sync.kind == SyncInstruction::Kind::kBarrier) {
        if (sync.from != Pipe::kAll) return Join(known_[from], Finished(from));
        for (int pipe = 0; pipe < kPipes; ++pipe) Join(known_[kScalar], Finished(pipe));
        return;
    }
    const bool set = sync.kind == SyncInstruction::Kind::kSetFlag;
    const Access access{set ? "SetFlag" : "WaitFlag", sync.site, set ? sync.from : sync.to};
    const auto name = [&sync] {
        return std::string(NameOf(sync.from)) + "_" + NameOf(sync.to) + " " + std::to_string(sync.event);
    };
    if (sync.event < 0 || sync.event >= int32_t{kEventIds})
        access.Fail("field out of range: event ids are 0 to 7, got " + name());
    std::optional<Flag>& flag = flags_[from][static_cast<int>(sync.to)][sync.event];
    if (set) {
        if (flag) access.Fail("doubled flag: " + name() + " is still set by " + flag->set.Describe());
        flag = Flag{Finished(from), access};
        return;
    }
    if (!flag) access.Fail("deadlock: nothing has set " + name());
    Join(known_[static_cast<int>(sync.to)], flag->clock);
    flag.reset();
}

void Ordering::RequireFlagsPaired() const {
    for (const auto& targets : flags_) {
        for (const auto& ids : targets) {
            for (const auto& flag : ids) {
                if (flag) flag->set.Fail("unpaired flag: the kernel ends with no WaitFlag for it");
            }
        }
    }
}

void Ordering::RequireOrder(const Access& earlier, const Access& later, const char* memory) const {
    if (earlier.order <= Ordered(later.pipe)[static_cast<int>(earlier.pipe)]) return;
    const std::string from = NameOf(earlier.pipe);
    const std::string remedy = earlier.pipe == later.pipe ? "PipeBarrier<PIPE_" + from + ">"
                                                          : "a queue or the flag " + from + "_" + NameOf(later.pipe);
    later.Fail("missing sync: " + earlier.Describe() + " may still be using the same bytes of " + memory +
               "; order them with " + remedy);
}

void Ordering::Touch(const Footprint& footprint, bool write, const Access& access) {
    const int own = static_cast<int>(access.pipe);
    const Clock ordered = Ordered(access.pipe);
    footprint.ForEachRun([&](const uint8_t* at, int64_t bytes) {
        Block* const last = &blocks_[(at + bytes - 1 - base_) / kBlockBytes];
        for (Block* block = &blocks_[(at - base_) / kBlockBytes]; block <= last; ++block) {
            for (int pipe = 0; pipe < kPipes; ++pipe) {
                const uint32_t rival = write ? std::max(block->writes[pipe], block->reads[pipe]) : block->writes[pipe];
                if (rival > ordered[pipe]) RequireOrder(history_[pipe][rival - 1], access, "the unified buffer");
            }
            (write ? block->writes : block->reads)[own] = access.order;
        }
    });
}

}  // namespace mindspeed_sim
