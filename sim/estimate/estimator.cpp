// Records a launch as steps with costs, schedules them, and keeps a report for mindspeed_ops.sim to collect.
#include <mutex>
#include <set>
#include <sstream>
#include <string>

#include "constants.h"
#include "core/footprint.h"
#include "core/observer.h"
#include "cost.h"
#include "schedule.h"
#include "sim/chip.h"

namespace mindspeed_sim {
namespace {

using namespace estimate;
using Kind = Step::Kind;

constexpr uint8_t kAllPipes = 0xF;
constexpr uint8_t kVectorPipe = 1 << static_cast<int>(Pipe::kVector);

std::mutex reportsLock;
std::string reports;

class Estimator final : public Observer {
public:
    explicit Estimator(const Launch& launch)
        : launch_(launch),
          cycleNs_(1000.0 / CurrentChip().megahertz),
          cores_(std::min(launch.blocks, CurrentChip().vectorCores)) {}

    // Blocks beyond the chip's cores run in rounds.
    void BeginCore(const Core& core) override {
        program_ = &cores_[core.block % cores_.size()];
        unifiedBuffer_ = core.unifiedBuffer;
        cachedLines_.clear();
    }

    void See(const VectorInstruction& instruction) override {
        Count(Kind::kWork, Pipe::kVector, VectorCycles(instruction, unifiedBuffer_) * cycleNs_, NameOf(instruction.op));
    }

    void See(const CopyInstruction& copy) override {
        (copy.pipe == Pipe::kMte2 ? readBytes_ : writtenBytes_) += copy.bursts * copy.bytes;
        Count(Kind::kCopy, copy.pipe, CopyLoad(copy, launch_), NameOf(copy));
    }

    void See(const SyncInstruction& sync) override {
        const auto flag = static_cast<uint8_t>(
            (static_cast<int>(sync.from) * kPipes + static_cast<int>(sync.to)) * kEventIds + sync.event);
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
        const bool misses = scalar.global && cachedLines_.insert(line).second;
        if (scalar.global) (scalar.write ? writtenBytes_ : readBytes_) += scalar.bytes;
        Count(Kind::kWork, Pipe::kScalar, misses ? kReadLatencyNs : 0, scalar.write ? "SetValue" : "GetValue");
    }

    void EndCore() override { Add(Kind::kDrain, Pipe::kScalar, kAllPipes); }

    void EndLaunch() override {
        const std::string report = Json(Play(cores_, cycleNs_));
        const std::lock_guard guard(reportsLock);
        reports += report + "\n";
    }

private:
    void Add(Kind kind, Pipe pipe, uint8_t mark) { program_->push_back({kind, pipe, mark, 0, nullptr}); }

    void Count(Kind kind, Pipe pipe, double cost, const char* name) {
        ++instructions_[static_cast<int>(pipe)];
        program_->push_back({kind, pipe, 0, static_cast<float>(cost), name});
    }

    std::string Json(const Schedule& schedule) const {
        std::ostringstream out;
        out.imbue(std::locale::classic());
        out.precision(12);
        const auto byPipe = [&out](const char* key, const auto& values, double scale) {
            out << ", \"" << key << "\": {";
            for (int pipe = 0; pipe < kPipes; ++pipe) {
                out << (pipe ? ", \"" : "\"") << NameOf(static_cast<Pipe>(pipe)) << "\": " << values[pipe] * scale;
            }
            out << "}";
        };
        out << "{\"name\": \"" << launch_.kernel << "\", \"blocks\": " << launch_.blocks
            << ", \"read_bytes\": " << readBytes_ << ", \"written_bytes\": " << writtenBytes_
            << ", \"estimated_us\": " << (kLaunchNs + schedule.endNs) / 1000;
        byPipe("instructions", instructions_, 1);
        byPipe("busy_us", schedule.busyNs, 1e-3);
        out << ", \"timeline\": [";
        for (const Span& span : schedule.timeline) {
            out << (&span == schedule.timeline.data() ? "[\"" : ", [\"") << span.name << "\", \"" << NameOf(span.pipe)
                << "\", " << (kLaunchNs + span.startNs) / 1000 << ", " << (span.endNs - span.startNs) / 1000 << "]";
        }
        out << "]}";
        return out.str();
    }

    const Launch& launch_;
    double cycleNs_;
    std::vector<Program> cores_;
    Program* program_ = nullptr;
    const uint8_t* unifiedBuffer_ = nullptr;
    std::set<uintptr_t> cachedLines_;
    int64_t readBytes_ = 0;
    int64_t writtenBytes_ = 0;
    std::array<int64_t, kPipes> instructions_ = {};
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
