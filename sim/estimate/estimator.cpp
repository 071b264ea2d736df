// Records a launch as steps with costs, schedules them, and keeps a report for mindspeed_ops.sim to collect.
#include <mutex>
#include <set>
#include <sstream>
#include <string>
#include <utility>

#include "constants.h"
#include "core/footprint.h"
#include "core/observer.h"
#include "cost.h"
#include "cube_constants.h"
#include "schedule.h"
#include "sim/chip.h"

namespace mindspeed_sim {
namespace {

using namespace estimate;
using Kind = Step::Kind;

constexpr uint8_t kAllPipes = (1 << kPipes) - 1;
constexpr uint8_t kVectorPipe = 1 << static_cast<int>(Pipe::kVector);

// Numbers that no real flag has.
enum : uint32_t { kUnitsFilled = kPipes * kPipes * kEventIds, kUnitsEmptied };

// Null for a pipe that the core lacks.
constexpr const char* kTrackNames[kTracks] = {"S",      "V",     "MTE2",      "MTE3",  nullptr, nullptr, nullptr,
                                              "cube S", nullptr, "cube MTE2", nullptr, "MTE1",  "M",     "FIX"};

std::mutex reportsLock;
std::string reports;

class Estimator final : public Observer {
public:
    explicit Estimator(const Launch& launch)
        : launch_(launch),
          chip_(CurrentChip()),
          cycleNs_(1000.0 / chip_.megahertz),
          members_(launch.mixed ? kGroupCores : 1) {
        recording_.mixed = launch.mixed;
        recording_.cores.resize(members_ * std::min(launch.blocks, launch.mixed ? chip_.cubeCores : chip_.vectorCores));
        for (const Argument& argument : launch.arguments) {
            addresses_.push_back(recording_.memoryBytes);
            recording_.memoryBytes += (argument.bytes / kLineBytes + 1) * kLineBytes;
        }
    }

    void BeginCore(const Core& core) override { cachedLines_[core.member].clear(); }

    void See(const VectorInstruction& instruction) override {
        Work(Pipe::kVector, VectorCycles(instruction, CurrentCore().unifiedBuffer), NameOf(instruction.op));
    }

    void See(const CopyInstruction& copy) override {
        Copy(copy, NameOf(copy), copy.pipe == Pipe::kMte3 && CurrentCore().atomic.IsOn());
    }

    void See(const FractalCopy& copy) override {
        Copy({Pipe::kMte2, {}, copy.global, copy.rows, copy.cols * 2, 0, copy.globalPitch * 2, copy.site},
             "DataCopy Nd2Nz");
    }

    void See(const ResultCopy& copy) override {
        const int64_t bytes = ElementBytes(copy.type);
        const CopyInstruction rows{
            Pipe::kFix, {}, copy.global, copy.rows, copy.cols * bytes, 0, copy.globalPitch * bytes, copy.site};
        emptying_ = copy.unit != UnitFlag::kOff;
        if (emptying_) Add(Kind::kWaitFlag, Pipe::kFix, kUnitsFilled);
        Copy(rows, "Fixpipe", copy.atomicAdd);
    }

    // No rate is published for this route, so it gets that of a copy to global memory.
    void See(const ResultToL1& copy) override {
        Work(Pipe::kFix, kCopyStartCycles + copy.rows * copy.cols * 2 / kCoreBytesPerCycle, "Fixpipe to L1");
    }

    void See(const FractalLoad& load) override {
        const bool left = load.dst.at < CurrentCore().cubeBuffers + SpanOf(Buffer::kL0B).offset;
        const double rate = left ? kL0ABytesPerCycle : kL0BBytesPerCycle;
        Work(Pipe::kMte1, kLoadStartCycles + load.repeats * kFractalBytes / rate, "LoadData");
    }

    // With unit flags, Fixpipe starts with the last product of its sum, and the next product ends no sooner than it.
    // A cube that goes column by column crosses the rows that Fixpipe writes, so then each waits for all of the other.
    void See(const CubeMultiply& in) override {
        const bool follows = in.unit != UnitFlag::kOff && std::exchange(emptying_, false);
        if (follows) Add(Kind::kSetFlag, Pipe::kFix, kUnitsEmptied);
        const bool overlaps = CurrentCore().rowMajor, passes = in.unit == UnitFlag::kPass;
        const auto pass = [&] {
            if (passes) Add(Kind::kSetFlag, Pipe::kCube, kUnitsFilled);
        };
        const auto await = [&] {
            if (follows) Add(Kind::kWaitFlag, Pipe::kCube, kUnitsEmptied);
        };
        overlaps ? pass() : await();
        Work(Pipe::kCube, kMultiplyStartCycles + Fractals(in.m) * Fractals(in.n) * Fractals(in.k), "Mmad");
        overlaps ? await() : pass();
    }

    void See(const CrossCoreInstruction& flag) override {
        Add(flag.set ? Kind::kSetAcross : Kind::kWaitAcross, flag.pipe, flag.id);
    }

    void See(const BlockSignal& signal) override {
        Add(signal.set ? Kind::kPost : Kind::kTake, Pipe::kScalar, signal.mailbox);
    }

    void See(const SyncInstruction& sync) override {
        const uint32_t flag =
            (static_cast<int>(sync.from) * kPipes + static_cast<int>(sync.to)) * kEventIds + sync.event;
        switch (sync.kind) {
            case SyncInstruction::Kind::kSetFlag:
                return Add(Kind::kSetFlag, sync.from, flag);
            case SyncInstruction::Kind::kWaitFlag:
                return Add(Kind::kWaitFlag, sync.to, flag);
            case SyncInstruction::Kind::kBarrier:
                return sync.from == Pipe::kAll ? Add(Kind::kDrain, Pipe::kScalar, kAllPipes)
                                               : Add(Kind::kBarrier, sync.from, 0);
        }
    }

    // The compiler makes the scalar unit wait for the vector unit before it touches the unified buffer.
    void See(const ScalarInstruction& scalar) override {
        if (!scalar.global) Add(Kind::kDrain, Pipe::kScalar, kVectorPipe);
        const auto line = reinterpret_cast<uintptr_t>(scalar.address.at) / kScalarLineBytes;
        const bool misses =
            scalar.uncached || (scalar.global && cachedLines_[CurrentCore().member].insert(line).second);
        if (scalar.global) (scalar.write ? writtenBytes_ : readBytes_) += scalar.bytes;
        Work(Pipe::kScalar, misses ? kReadLatencyNs / cycleNs_ : 0, scalar.write ? "SetValue" : "GetValue");
    }

    void EndCore() override { Add(Kind::kDrain, Pipe::kScalar, kAllPipes); }

    void EndLaunch() override {
        const std::string report = Json(Play(recording_, cycleNs_, int64_t{chip_.cacheMebibytes} << 20));
        const std::lock_guard guard(reportsLock);
        reports += report + "\n";
    }

private:
    // Blocks beyond the chip's cores run in rounds.
    void Add(Kind kind, Pipe pipe, uint32_t mark, float ns = 0, const char* name = nullptr) {
        const Core& core = CurrentCore();
        instructions_[TrackOf(pipe, core.IsCube())] += name != nullptr;
        recording_.cores[(core.block * members_ + core.member) % recording_.cores.size()].push_back(
            {kind, pipe, mark, ns, name});
    }

    void Work(Pipe pipe, double cycles, const char* name) { Add(Kind::kWork, pipe, 0, cycles * cycleNs_, name); }

    // An atomic add reads what it writes.
    void Copy(CopyInstruction copy, const char* name, bool atomic = false) {
        // The cube's copies always count rows, even those that follow each other without a gap.
        if (CurrentCore().IsCube() && copy.globalPitch == copy.bytes) copy.bytes *= std::exchange(copy.bursts, 1);
        int64_t address = 0;
        for (size_t i = 0; i < addresses_.size(); ++i) {
            const Argument& argument = launch_.arguments[i];
            if (copy.global >= argument.data && copy.global < argument.data + argument.bytes)
                address = addresses_[i] + (copy.global - argument.data);
        }
        const auto load = static_cast<float>(CopyLoad(copy, launch_));
        for (const bool write : {false, true}) {
            if (write != (copy.pipe != Pipe::kMte2) && !atomic) continue;
            (write ? writtenBytes_ : readBytes_) += copy.bursts * copy.bytes;
            Add(Kind::kCopy, copy.pipe, recording_.transfers.size(), 0, name);
            const bool fractal = CurrentCore().IsCube() && copy.pipe == Pipe::kMte2;
            recording_.transfers.push_back({address, copy.bursts, copy.bytes, copy.globalPitch, write, fractal, load});
        }
    }

    std::string Json(const Schedule& schedule) const {
        std::ostringstream out;
        out.imbue(std::locale::classic());
        out.precision(12);
        const auto byPipe = [&](const char* key, const auto& values, double scale) {
            out << ", \"" << key << "\": {";
            for (int track = 0; track < (launch_.mixed ? kTracks : kPipes); ++track) {
                if (kTrackNames[track])
                    out << (track ? ", \"" : "\"") << kTrackNames[track] << "\": " << values[track] * scale;
            }
            out << "}";
        };
        out << "{\"name\": \"" << launch_.kernel << "\", \"blocks\": " << launch_.blocks
            << ", \"read_bytes\": " << readBytes_ << ", \"written_bytes\": " << writtenBytes_
            << ", \"missed_bytes\": " << schedule.missedBytes
            << ", \"estimated_us\": " << (kLaunchNs + schedule.endNs) / 1000;
        byPipe("instructions", instructions_, 1);
        byPipe("busy_us", schedule.busyNs, 1e-3);
        out << ", \"timeline\": [";
        for (const Span& span : schedule.timeline) {
            out << (&span == schedule.timeline.data() ? "[\"" : ", [\"") << span.name << "\", \""
                << kTrackNames[span.track] << "\", " << (kLaunchNs + span.startNs) / 1000 << ", "
                << (span.endNs - span.startNs) / 1000 << "]";
        }
        out << "]}";
        return out.str();
    }

    const Launch& launch_;
    Chip chip_;
    double cycleNs_;
    uint32_t members_;
    Recording recording_ = {};
    // Where each argument starts in the recording.
    std::vector<int64_t> addresses_;
    std::set<uintptr_t> cachedLines_[kGroupCores];
    bool emptying_ = false;
    int64_t readBytes_ = 0;
    int64_t writtenBytes_ = 0;
    std::array<int64_t, kTracks> instructions_ = {};
};

}  // namespace

std::unique_ptr<Observer> MakeEstimator(const Launch& launch) {
    return std::make_unique<Estimator>(launch);
}

// A line of JSON for each launch since the last call. The text lasts until this thread calls again.
extern "C" MINDSPEED_SIM_API const char* mindspeed_sim_take_reports() {
    thread_local std::string taken;
    const std::lock_guard guard(reportsLock);
    taken = std::move(reports);
    reports.clear();
    return taken.c_str();
}

}  // namespace mindspeed_sim
