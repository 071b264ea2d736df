#include "schedule.h"

#include <algorithm>
#include <deque>
#include <limits>
#include <map>
#include <queue>
#include <stdexcept>

#include "constants.h"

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
    std::array<double, kQueueDepth> leftQueueAt = {};
    uint64_t issued = 0;
    uint64_t retired = 0;

    void Retire(double at) {
        leftQueueAt[retired++ % kQueueDepth] = at;
        queue.pop_front();
    }
};

// Copies that are under way share the bandwidth equally, so one count of bytes served tells how far each has got.
class Memory {
public:
    struct Copy {
        double key;
        double load;
        size_t core;
        int pipe;

        bool operator>(const Copy& other) const { return key > other.key; }
    };

    explicit Memory(double coreBytesPerNs) : coreBytesPerNs_(coreBytesPerNs) {}

    double Now() const { return now_; }
    bool Idle() const { return waiting_.empty() && moving_.empty(); }
    void Request(double startNs, double load, size_t core, int pipe) { waiting_.push({startNs, load, core, pipe}); }

    // Moves on to the time when the next copy ends.
    Copy NextFinished() {
        for (;;) {
            const double rate = std::min(coreBytesPerNs_, kMemoryBytesPerNs / std::max<size_t>(moving_.size(), 1));
            const double end =
                moving_.empty() ? std::numeric_limits<double>::infinity() : now_ + (moving_.top().key - served_) / rate;
            const bool starts = !waiting_.empty() && waiting_.top().key < end;
            const double next = std::max(now_, starts ? waiting_.top().key : end);
            served_ += (next - now_) * rate;
            now_ = next;
            Heap& heap = starts ? waiting_ : moving_;
            const Copy copy = heap.top();
            heap.pop();
            if (!starts) return copy;
            moving_.push({served_ + copy.load, copy.load, copy.core, copy.pipe});
        }
    }

private:
    using Heap = std::priority_queue<Copy, std::vector<Copy>, std::greater<>>;

    double coreBytesPerNs_;
    double now_ = 0;
    double served_ = 0;
    // By start time, and by the count of bytes served at which each ends.
    Heap waiting_;
    Heap moving_;
};

// Everything but the end of a copy can be worked out ahead, so a core runs until all its pipes wait for one.
class CorePlayer {
public:
    CorePlayer(const Program& program, size_t index, double issueNs, Memory& memory, std::vector<Span>* timeline)
        : program_(program), index_(index), issueNs_(issueNs), memory_(memory), timeline_(timeline) {}

    void Advance() {
        for (bool moved = true; moved;) {
            moved = false;
            while (next_ < program_.size() && Issue(program_[next_])) ++next_, moved = true;
            for (int pipe = 1; pipe < kPipes; ++pipe) {
                while (RunQueued(pipe)) moved = true;
            }
        }
    }

    void FinishCopy(int index) {
        PipeClock& pipe = pipes_[index];
        Occupy(pipe, *pipe.queue.front().step, std::max(pipe.front, pipe.finished), memory_.Now());
        pipe.copying = false;
        pipe.Retire(memory_.Now());
        Advance();
    }

    void Report(Schedule& schedule) const {
        if (next_ < program_.size()) throw std::runtime_error("deadlock: a pipe waits for a flag that is never set");
        schedule.endNs = std::max(schedule.endNs, pipes_[0].front);
        for (int pipe = 0; pipe < kPipes; ++pipe)
            schedule.busyNs[pipe] = std::max(schedule.busyNs[pipe], pipes_[pipe].busy);
    }

private:
    void Occupy(PipeClock& pipe, const Step& step, double start, double end) {
        pipe.busy += end - start;
        pipe.finished = end;
        if (timeline_ != nullptr && timeline_->size() < kMaxSpans)
            timeline_->push_back({step.name, step.pipe, start, end});
    }

    bool Issue(const Step& step) {
        PipeClock& scalar = pipes_[0];
        PipeClock& pipe = pipes_[static_cast<int>(step.pipe)];
        if (step.pipe == Pipe::kScalar ? !Run(step, 0) : pipe.queue.size() == kQueueDepth) return false;
        if (step.pipe != Pipe::kScalar) {
            scalar.front = std::max(scalar.front, pipe.leftQueueAt[pipe.issued++ % kQueueDepth]);
            pipe.queue.push_back({&step, scalar.front + issueNs_});
        }
        scalar.front += issueNs_;
        scalar.busy += issueNs_;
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
                Occupy(pipe, step, pipe.front, pipe.front + step.cost);
                [[fallthrough]];
            case Kind::kBarrier:
                pipe.front = std::max(pipe.front, pipe.finished);
                return true;
            case Kind::kCopy: {
                const double latency = step.pipe == Pipe::kMte2 ? kReadLatencyNs : kWriteLatencyNs;
                memory_.Request(std::max(pipe.front + latency, pipe.finished), step.cost, index_, index);
                pipe.copying = true;
                return false;
            }
            case Kind::kSetFlag:
                flags_[step.mark].push_back(std::max(pipe.front, pipe.finished));
                return true;
            case Kind::kWaitFlag: {
                std::deque<double>& setAt = flags_[step.mark];
                if (setAt.empty()) return false;
                pipe.front = std::max(pipe.front, setAt.front());
                setAt.pop_front();
                return true;
            }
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

    const Program& program_;
    size_t index_;
    double issueNs_;
    Memory& memory_;
    std::vector<Span>* timeline_;
    size_t next_ = 0;
    std::array<PipeClock, kPipes> pipes_;
    std::map<uint8_t, std::deque<double>> flags_;
};

}  // namespace

Schedule Play(const std::vector<Program>& programs, double cycleNs) {
    Schedule schedule;
    Memory memory(kCoreBytesPerCycle / cycleNs);
    std::deque<CorePlayer> cores;
    for (const Program& program : programs) {
        cores.emplace_back(program, cores.size(), kIssueCycles * cycleNs, memory,
                           cores.empty() ? &schedule.timeline : nullptr);
        cores.back().Advance();
    }
    while (!memory.Idle()) {
        const Memory::Copy copy = memory.NextFinished();
        cores[copy.core].FinishCopy(copy.pipe);
    }
    for (const CorePlayer& core : cores) core.Report(schedule);
    return schedule;
}

}  // namespace mindspeed_sim::estimate
