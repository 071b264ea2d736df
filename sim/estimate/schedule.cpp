#include "schedule.h"

#include <algorithm>
#include <deque>
#include <map>
#include <stdexcept>

#include "constants.h"
#include "cube_constants.h"
#include "sim/launch.h"

namespace mindspeed_sim::estimate {
namespace {

using Kind = Step::Kind;

constexpr size_t kMaxSpans = 20000;

struct PipeClock {
    struct Issued {
        const Step* step;
        double at;
    };

    std::deque<Issued> queue;
    // When the pipe takes its next instruction. A copy's latency passes while the copy before it still moves.
    double front = 0;
    double finished = 0;
    double busy = 0;
    bool copying = false;
    // Of the copy under way: its load on the cache, which comes after that on HBM, and the soonest that it can end.
    double cacheLoad = 0;
    double soonestEnd = 0;
    std::array<double, kQueueDepth> leftQueueAt = {};
    uint64_t issued = 0;
    uint64_t retired = 0;

    void Retire(double at) {
        leftQueueAt[retired++ % kQueueDepth] = at;
        queue.pop_front();
    }
};

class CorePlayer;

// What the cores have in common.
struct Stage {
    const Recording& recording;
    double cycleNs;
    Cache cache;
    Channel hbm{kMemoryBytesPerNs, kCoreBytesPerCycle / cycleNs};
    Channel l2{kCacheBytesPerNs, kCubeCacheBytesPerCycle / cycleNs};
    std::vector<CorePlayer*> cores = {};
    Schedule schedule = {};
    std::map<uint32_t, std::deque<double>> mailboxes = {};
    // Whether a block may have been woken.
    bool posted = false;
};

// Everything but the end of a copy can be worked out ahead, so a core runs until all its pipes wait for one.
class CorePlayer {
public:
    CorePlayer(Stage& stage, size_t index)
        : stage_(stage),
          program_(stage.recording.cores[index]),
          index_(index),
          member_(stage.recording.mixed ? index % kGroupCores : 0) {}

    // Runs this core, and those that it wakes, as far as they get.
    void Advance() {
        for (bool moved = true; moved;) {
            moved = false;
            for (uint32_t member = 0; member < (stage_.recording.mixed ? kGroupCores : 1); ++member)
                moved |= Peer(member).AdvanceAlone();
        }
    }

    void LeaveChannel(int index, const Channel& channel, double now) {
        PipeClock& pipe = pipes_[index];
        if (&channel == &stage_.hbm && pipe.cacheLoad > 0) return stage_.l2.Request(now, pipe.cacheLoad, index_, index);
        const double end = std::max(now, pipe.soonestEnd);
        Occupy(pipe, *pipe.queue.front().step, std::max(pipe.front, pipe.finished), end);
        pipe.copying = false;
        pipe.Retire(end);
        Advance();
    }

    void Report() const {
        if (next_ < program_.size()) throw std::runtime_error("deadlock: a pipe waits for a flag that is never set");
        Schedule& schedule = stage_.schedule;
        schedule.endNs = std::max(schedule.endNs, pipes_[0].front);
        for (int pipe = 0; pipe < kPipes; ++pipe) {
            double& busiest = schedule.busyNs[TrackOf(static_cast<Pipe>(pipe), IsCube())];
            busiest = std::max(busiest, pipes_[pipe].busy);
        }
    }

private:
    bool IsCube() const { return member_ == kCubeMember; }
    bool Faces(uint32_t member) const { return (member == kCubeMember) != IsCube(); }
    CorePlayer& Peer(uint32_t member) const { return *stage_.cores[index_ - member_ + member]; }

    bool AdvanceAlone() {
        bool moved = false;
        while (next_ < program_.size() && Issue(program_[next_])) ++next_, moved = true;
        for (int pipe = 1; pipe < kPipes; ++pipe) {
            while (RunQueued(pipe)) moved = true;
        }
        return moved;
    }

    void Occupy(PipeClock& pipe, const Step& step, double start, double end) {
        pipe.busy += end - start;
        pipe.finished = end;
        std::vector<Span>& timeline = stage_.schedule.timeline;
        if (index_ == (IsCube() ? kCubeMember : 0) && timeline.size() < kMaxSpans)
            timeline.push_back({step.name, TrackOf(step.pipe, IsCube()), start, end});
    }

    void StartCopy(const Transfer& transfer, int index) {
        PipeClock& pipe = pipes_[index];
        const double start = std::max(pipe.front + (transfer.write ? kWriteLatencyNs : kReadLatencyNs), pipe.finished);
        const int64_t missed = stage_.cache.Touch(transfer);
        const int64_t bytes = transfer.bursts * transfer.bytes;
        const double missLoad = bytes == 0 ? transfer.load : double{transfer.load} * missed / bytes;
        stage_.schedule.missedBytes += missed;
        pipe.copying = true;
        pipe.cacheLoad = (transfer.load - missLoad) * (transfer.fractal ? kFractalCopyCost : 1);
        const double moving = transfer.fractal ? 0 : transfer.load / kCoreBytesPerCycle;
        pipe.soonestEnd = start + (kCopyStartCycles + moving) * stage_.cycleNs;
        missLoad > 0 ? stage_.hbm.Request(start, missLoad * (transfer.fractal ? kFractalMissCost : 1), index_, index)
                     : stage_.l2.Request(start, pipe.cacheLoad, index_, index);
    }

    // Takes one arrival of a flag, and holds the pipe until then.
    static void Await(PipeClock& pipe, std::deque<double>& setAt) {
        pipe.front = std::max(pipe.front, setAt.front());
        setAt.pop_front();
    }

    bool Issue(const Step& step) {
        // Many posts stand for one sync, which its barrier has paid for.
        const double issueNs = step.kind >= Kind::kPost ? 0 : kIssueCycles * stage_.cycleNs;
        PipeClock& scalar = pipes_[0];
        PipeClock& pipe = pipes_[static_cast<int>(step.pipe)];
        if (step.pipe == Pipe::kScalar ? !Run(step, 0) : pipe.queue.size() == kQueueDepth) return false;
        if (step.pipe != Pipe::kScalar) {
            scalar.front = std::max(scalar.front, pipe.leftQueueAt[pipe.issued++ % kQueueDepth]);
            pipe.queue.push_back({&step, scalar.front + issueNs});
        }
        scalar.front += issueNs;
        scalar.busy += issueNs;
        return true;
    }

    bool RunQueued(int index) {
        PipeClock& pipe = pipes_[index];
        if (pipe.copying || pipe.queue.empty()) return false;
        pipe.front = std::max(pipe.front, pipe.queue.front().at);
        if (!Run(*pipe.queue.front().step, index)) return false;
        pipe.Retire(pipe.front);
        return true;
    }

    // False if the step has to wait.
    bool Run(const Step& step, int index) {
        PipeClock& pipe = pipes_[index];
        switch (step.kind) {
            case Kind::kWork:
                Occupy(pipe, step, pipe.front, pipe.front + step.ns);
                [[fallthrough]];
            case Kind::kBarrier:
                pipe.front = std::max(pipe.front, pipe.finished);
                return true;
            case Kind::kCopy:
                StartCopy(stage_.recording.transfers[step.mark], index);
                return false;
            case Kind::kSetFlag:
                flags_[step.mark].push_back(std::max(pipe.front, pipe.finished));
                return true;
            case Kind::kWaitFlag:
                if (flags_[step.mark].empty()) return false;
                Await(pipe, flags_[step.mark]);
                return true;
            case Kind::kSetAcross:
                for (uint32_t member = 0; member < kGroupCores; ++member) {
                    if (Faces(member))
                        Peer(member).arrived_[member_][step.mark].push_back(std::max(pipe.front, pipe.finished) +
                                                                            kCrossCoreNs);
                }
                return true;
            case Kind::kWaitAcross:
                for (uint32_t member = 0; member < kGroupCores; ++member) {
                    if (Faces(member) && arrived_[member][step.mark].empty()) return false;
                }
                for (uint32_t member = 0; member < kGroupCores; ++member) {
                    if (Faces(member)) Await(pipe, arrived_[member][step.mark]);
                }
                return true;
            case Kind::kPost:
                stage_.mailboxes[step.mark].push_back(pipe.front + kCrossCoreNs);
                return stage_.posted = true;
            case Kind::kTake:
                if (stage_.mailboxes[step.mark].empty()) return false;
                Await(pipe, stage_.mailboxes[step.mark]);
                return true;
            case Kind::kDrain:
                for (int other = 1; other < kPipes; ++other) {
                    if (!(step.mark >> other & 1)) continue;
                    if (!pipes_[other].queue.empty()) return false;
                    pipe.front = std::max({pipe.front, pipes_[other].front, pipes_[other].finished});
                }
                return true;
        }
        return true;
    }

    Stage& stage_;
    const Program& program_;
    size_t index_;
    uint32_t member_;
    size_t next_ = 0;
    std::array<PipeClock, kPipes> pipes_;
    std::map<uint32_t, std::deque<double>> flags_;
    std::map<uint32_t, std::deque<double>> arrived_[kGroupCores];
};

}  // namespace

Schedule Play(const Recording& recording, double cycleNs, int64_t cacheBytes) {
    Stage stage{recording, cycleNs, Cache(recording.memoryBytes, cacheBytes)};
    std::deque<CorePlayer> cores;
    for (size_t index = 0; index < recording.cores.size(); ++index)
        stage.cores.push_back(&cores.emplace_back(stage, index));
    const auto advanceAll = [&] {
        do {
            stage.posted = false;
            for (CorePlayer& core : cores) core.Advance();
        } while (stage.posted);
    };
    advanceAll();
    while (!stage.hbm.Idle() || !stage.l2.Idle()) {
        Channel& channel = stage.hbm.NextEventNs() <= stage.l2.NextEventNs() ? stage.hbm : stage.l2;
        const double now = channel.NextEventNs();
        if (Channel::Copy copy; channel.Step(copy)) cores[copy.core].LeaveChannel(copy.pipe, channel, now);
        if (stage.posted) advanceAll();
    }
    for (const CorePlayer& core : cores) core.Report();
    return stage.schedule;
}

}  // namespace mindspeed_sim::estimate
