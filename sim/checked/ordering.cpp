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

void Ordering::Reset(const Core& core) {
    base_ = core.IsCube() ? core.cubeBuffers : core.unifiedBuffer;
    block_ = core.block;
    member_ = core.member;
    users_ = core.IsCube() ? std::array{Pipe::kMte2, Pipe::kMte1, Pipe::kCube, Pipe::kFix}
                           : std::array{Pipe::kScalar, Pipe::kVector, Pipe::kMte2, Pipe::kMte3};
    known_ = {};
    for (int pipe = 0; pipe < kPipes; ++pipe) {
        earlierStamps_[pipe] += history_[pipe].size();
        history_[pipe].clear();
    }
    const int64_t blocks = (core.IsCube() ? kCubeBufferBytes : kVectorBufferBytes) / kBlockBytes;
    for (int user = 0; user < kUsers; ++user) {
        for (Stamps* stamps : {&reads_[user], &writes_[user]}) {
            stamps->blocks.resize(blocks);
            stamps->pages.resize(blocks / Stamps::kPageBlocks);
        }
    }
}

void Ordering::RequirePipe(Pipe pipe, const Access& access) const {
    if (pipe == Pipe::kMte3 && member_ == kCubeMember)
        access.Fail("wrong core: sim/ lacks the cube's copies out of L1, on MTE3");
    if (pipe != Pipe::kScalar && std::find(users_.begin(), users_.end(), pipe) == users_.end())
        access.Fail(std::string("wrong core: this one has no pipe ") + NameOf(pipe));
}

Access Ordering::Begin(const char* name, Site site, Pipe pipe) {
    auto& accesses = history_[static_cast<int>(pipe)];
    const Access access{name, site, pipe, block_, member_, static_cast<uint32_t>(accesses.size() + 1)};
    RequirePipe(pipe, access);
    return accesses.emplace_back(access);
}

// What is over once `pipe` has finished all that it was given. The scalar unit gave it that, after its own waits.
Ordering::Clock Ordering::Finished(int pipe) const {
    Clock clock = known_[pipe];
    Join(clock, known_[kScalar]);
    clock[Lane(pipe)] = history_[pipe].size();
    return clock;
}

// What an instruction on `pipe` comes after. The compiler orders vector work with itself, and all with scalar work.
Ordering::Clock Ordering::Ordered(Pipe pipe) const {
    Clock clock = known_[static_cast<int>(pipe)];
    Join(clock, known_[kScalar]);
    clock[Lane(kScalar)] = UINT32_MAX;
    if (pipe == Pipe::kVector) clock[Lane(kVector)] = UINT32_MAX;
    if (pipe == Pipe::kScalar && member_ != kCubeMember) std::fill_n(&clock[Lane(0)], kPipes, UINT32_MAX);
    return clock;
}

void Ordering::Imply(Pipe from, Pipe to) {
    Join(known_[static_cast<int>(to)], Finished(static_cast<int>(from)));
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
    for (const Pipe pipe : {sync.from, sync.to}) RequirePipe(pipe, access);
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

void Ordering::Apply(const CrossCoreInstruction& flag, Ordering* group) {
    const Access access{flag.set ? "CrossCoreSetFlag" : "CrossCoreWaitFlag", flag.site, flag.pipe};
    RequirePipe(flag.pipe, access);
    for (uint32_t other = 0; other < kGroupCores; ++other) {
        if ((other == kCubeMember) == (member_ == kCubeMember)) continue;
        if (flag.set) {
            group[other].arrived_[member_][flag.id].push_back({Finished(static_cast<int>(flag.pipe)), access});
        } else {
            Join(known_[kScalar], arrived_[other][flag.id].front().clock);
            arrived_[other][flag.id].pop_front();
        }
    }
}

void Ordering::RequireCrossCoreFlagsPaired() const {
    for (const auto& ids : arrived_) {
        for (const auto& flags : ids) {
            if (!flags.empty())
                flags.front().set.Fail("unpaired flag: the kernel ends with no CrossCoreWaitFlag for it");
        }
    }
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
    if (earlier.order <= Ordered(later.pipe)[earlier.member * kPipes + static_cast<int>(earlier.pipe)]) return;
    const std::string from = NameOf(earlier.pipe);
    const std::string remedy = earlier.member != later.member ? "a cross-core flag that follows " + from
                               : earlier.pipe == later.pipe ? "PipeBarrier<PIPE_" + from + ">"
                                                            : "a queue or the flag " + from + "_" + NameOf(later.pipe);
    later.Fail("missing sync: " + earlier.Describe() + " may still be using the same bytes of " + memory +
               "; order them with " + remedy);
}

void Ordering::Touch(const Footprint& footprint, bool write, const Access& access, const char* memory) {
    if (footprint.Empty()) return;
    const auto blockOf = [this](const uint8_t* at) { return (at - base_) / kBlockBytes; };
    const int64_t firstPage = blockOf(footprint.address.at) / Stamps::kPageBlocks;
    const int64_t endPage = blockOf(footprint.End() - 1) / Stamps::kPageBlocks + 1;
    const Footprint runs = footprint.Joined();
    const Clock clock = Ordered(access.pipe);
    for (int user = 0; user < kUsers; ++user) {
        const int pipe = static_cast<int>(users_[user]);
        if (clock[Lane(pipe)] >= history_[pipe].size()) continue;
        const auto isUnordered = [ordered = earlierStamps_[pipe] + clock[Lane(pipe)]](uint32_t stamp) {
            return stamp > ordered;
        };
        const auto mayRace = [&](const Stamps& stamps) {
            return std::any_of(stamps.pages.data() + firstPage, stamps.pages.data() + endPage, isUnordered);
        };
        if (!mayRace(writes_[user]) && !(write && mayRace(reads_[user]))) continue;
        runs.ForEachRun([&](const uint8_t* at, int64_t bytes) {
            for (int64_t block = blockOf(at); block <= blockOf(at + bytes - 1); ++block) {
                const uint32_t rival = std::max(writes_[user].blocks[block], write ? reads_[user].blocks[block] : 0);
                if (isUnordered(rival)) RequireOrder(history_[pipe][rival - earlierStamps_[pipe] - 1], access, memory);
            }
        });
    }
    Stamps& own = (write ? writes_ : reads_)[std::find(users_.begin(), users_.end(), access.pipe) - users_.begin()];
    const uint32_t stamp = earlierStamps_[static_cast<int>(access.pipe)] + access.order;
    std::fill(own.pages.data() + firstPage, own.pages.data() + endPage, stamp);
    runs.ForEachRun([&](const uint8_t* at, int64_t bytes) {
        std::fill(own.blocks.data() + blockOf(at), own.blocks.data() + blockOf(at + bytes - 1) + 1, stamp);
    });
}

}  // namespace mindspeed_sim
