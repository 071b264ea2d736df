// Checked mode: finds what a CPU would hide and a chip would punish.
#include "core/observer.h"
#include "definedness.h"
#include "global_memory.h"
#include "ordering.h"
#include "rules.h"
#include "sim/chip.h"

namespace mindspeed_sim {
namespace {

class Checker final : public Observer {
public:
    explicit Checker(const Launch& launch) : global_(launch) {}

    void BeginCore(const Core& core) override {
        ordering_.Reset(core.unifiedBuffer, core.block);
        definedness_.Reset(core.unifiedBuffer, kUnifiedBufferBytes);
    }

    void See(const VectorInstruction& instruction) override {
        const Access access = ordering_.Begin(NameOf(instruction.op), instruction.site, Pipe::kVector);
        const Footprints footprints = CheckRules(instruction, access);
        ordering_.Touch(footprints.src0, false, access);
        ordering_.Touch(footprints.src1, false, access);
        ordering_.Touch(footprints.dst, true, access);
        definedness_.Propagate(instruction, footprints, access);
    }

    void See(const CopyInstruction& copy) override {
        const Access access = ordering_.Begin(NameOf(copy), copy.site, copy.pipe);
        CheckRules(copy, access);
        const Footprint local = FootprintOf(copy);
        if (local.Empty()) return;
        const bool inbound = copy.pipe == Pipe::kMte2;
        ordering_.Touch(local, inbound, access);
        for (int64_t burst = 0; burst < copy.bursts; ++burst) {
            const uint8_t* global = copy.global + burst * copy.globalPitch;
            if (inbound) {
                definedness_.Mark(local.At(burst, 0), copy.bytes, global_.Read(global, copy.bytes, access, ordering_));
                definedness_.Mark(local.At(burst, copy.bytes), local.bytes - copy.bytes, false);
            } else {
                global_.Write(global, copy.bytes, access, ordering_);
                definedness_.Require(local.At(burst, 0), copy.bytes, access);
            }
        }
    }

    void See(const SyncInstruction& sync) override { ordering_.Apply(sync); }

    void See(const ScalarInstruction& scalar) override {
        const Access access = ordering_.Begin(scalar.write ? "SetValue" : "GetValue", scalar.site, Pipe::kScalar);
        if (scalar.global) {
            if (scalar.write) access.Fail("scalar write to global memory: it would stay in this core's cache");
            if (!global_.Read(scalar.address.at, scalar.bytes, access, ordering_))
                access.Fail("it reads uninitialised memory");
            return;
        }
        CheckPlacement({scalar.address, 1, 0, scalar.bytes}, "the element", scalar.bytes, access);
        if (scalar.write) return definedness_.Mark(scalar.address.at, scalar.bytes, true);
        definedness_.Require(scalar.address.at, scalar.bytes, access);
    }

    void EndCore() override { ordering_.RequireFlagsPaired(); }

private:
    Ordering ordering_;
    Definedness definedness_;
    GlobalMemory global_;
};

}  // namespace

std::unique_ptr<Observer> MakeChecker(const Launch& launch) {
    return std::make_unique<Checker>(launch);
}

}  // namespace mindspeed_sim
