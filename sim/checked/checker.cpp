// Checked mode: finds what a CPU would hide and a chip would punish.
#include "core/observer.h"
#include "cube_checker.h"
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
        Order().Reset(core);
        core.IsCube() ? cube_.Reset(core.cubeBuffers) : Defined().Reset(core.unifiedBuffer, kUnifiedBufferBytes);
    }

    void See(const VectorInstruction& instruction) override {
        const Access access = Order().Begin(NameOf(instruction.op), instruction.site, Pipe::kVector);
        const Footprints footprints = CheckRules(instruction, access);
        for (int64_t i = 0; i < (instruction.lists ? kMergedLists : 0); ++i) {
            const Footprint entries = CheckRules(instruction.lists[i], instruction, access);
            Order().Touch(entries, false, access);
            entries.ForEachRun([&](const uint8_t* at, int64_t bytes) { Defined().Require(at, bytes, access); });
        }
        Order().Touch(footprints.src0, false, access);
        Order().Touch(footprints.src1, false, access);
        Order().Touch(footprints.bits, false, access);
        Order().Touch(footprints.dst, true, access);
        Defined().Propagate(instruction, footprints, access);
    }

    void See(const CopyInstruction& copy) override {
        const Access access = Order().Begin(NameOf(copy), copy.site, copy.pipe);
        CheckRules(copy, access);
        const Footprint local = FootprintOf(copy);
        if (local.Empty()) return;
        const bool inbound = copy.pipe == Pipe::kMte2;
        Order().Touch(local, inbound, access);
        for (int64_t burst = 0; burst < copy.bursts; ++burst) {
            const uint8_t* global = copy.global + burst * copy.globalPitch;
            if (inbound) {
                Defined().Mark(local.At(burst, 0), copy.bytes, global_.Read(global, copy.bytes, access, Order()));
                Defined().Mark(local.At(burst, copy.bytes), local.bytes - copy.bytes, false);
            } else {
                global_.Write(global, copy.bytes, access, Order());
                Defined().Require(local.At(burst, 0), copy.bytes, access);
            }
        }
    }

    void See(const SyncInstruction& sync) override { Order().Apply(sync); }

    void See(const ScalarInstruction& scalar) override {
        const Access access = Order().Begin(scalar.write ? "SetValue" : "GetValue", scalar.site, Pipe::kScalar);
        if (scalar.global) {
            if (scalar.write) access.Fail("scalar write to global memory: it would stay in this core's cache");
            if (!global_.Read(scalar.address.at, scalar.bytes, access, Order()))
                access.Fail("it reads uninitialised memory");
            return;
        }
        CheckPlacement({scalar.address, 1, 0, scalar.bytes}, "the element", scalar.bytes, access);
        if (scalar.write) return Defined().Mark(scalar.address.at, scalar.bytes, true);
        Defined().Require(scalar.address.at, scalar.bytes, access);
    }

    void See(const FractalCopy& copy) override { cube_.Check(copy); }
    void See(const FractalLoad& load) override { cube_.Check(load); }
    void See(const CubeMultiply& multiply) override { cube_.Check(multiply); }
    void See(const ResultCopy& copy) override { cube_.Check(copy); }
    void See(const ResultToL1& copy) override { cube_.Check(copy); }
    void See(const CrossCoreInstruction& flag) override { Order().Apply(flag, orderings_); }

    void EndCore() override {
        Order().RequireFlagsPaired();
        if (CurrentCore().atomicAdd) Fault("the kernel ends with its atomic add still on", Site::Here());
        if (CurrentCore().allocatedEventIds > 0)
            Fault("unpaired flag: the kernel ends with no ReleaseEventID for an AllocEventID", Site::Here());
    }

    void EndBlock() override {
        for (const Ordering& ordering : orderings_) ordering.RequireCrossCoreFlagsPaired();
        cube_.RequireUnitsEmpty();
        global_.EndBlock();
    }

private:
    Ordering& Order() { return orderings_[CurrentCore().member]; }

    Definedness& Defined() { return definedness_[CurrentCore().member]; }

    Ordering orderings_[kGroupCores];
    Definedness definedness_[kGroupVectorCores];
    GlobalMemory global_;
    CubeChecker cube_{orderings_[kCubeMember], global_};
};

}  // namespace

std::unique_ptr<Observer> MakeChecker(const Launch& launch) {
    return std::make_unique<Checker>(launch);
}

}  // namespace mindspeed_sim
