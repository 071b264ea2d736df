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
        core.IsCube() ? Block().cube.Reset(core.cubeBuffers) : Defined().Reset(core.unifiedBuffer, kVectorBufferBytes);
    }

    void See(const VectorInstruction& instruction) override {
        const Access access = Order().Begin(NameOf(instruction.op), instruction.site, Pipe::kVector);
        const Footprints footprints = CheckRules(instruction, access);
        for (int64_t i = 0; i < (instruction.lists ? kMergedLists : 0); ++i) {
            const Footprint entries = CheckRules(instruction.lists[i], instruction, access);
            Order().Touch(entries, false, access);
            entries.ForEachRun([&](const uint8_t* at, int64_t bytes) { Defined().Require(at, bytes, access); });
        }
        if (instruction.blocks) {
            CheckListedBlocks(instruction, access);
            for (int64_t i = 0; i < 2 * kListedBlocks; ++i)
                Order().Touch(FootprintOfListed(i, instruction), i < kListedBlocks, access);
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
        if (CurrentCore().IsCube()) return Block().cube.Check(copy, access);
        const bool inbound = copy.pipe == Pipe::kMte2;
        Order().Touch(local, inbound, access);
        for (int64_t burst = 0; burst < copy.bursts; ++burst) {
            const uint8_t* global = copy.global + burst * copy.globalPitch;
            inbound ? CopyIn(copy, local.At(burst, 0), local.bytes, global, access)
                    : CopyOut(copy, local.At(burst, 0), global, access);
        }
    }

    void See(const SyncInstruction& sync) override { Order().Apply(sync); }

    void See(const ScalarInstruction& scalar) override {
        const Access access = Order().Begin(scalar.write ? "SetValue" : "GetValue", scalar.site, Pipe::kScalar);
        if (scalar.uncached) return void(global_.Share(scalar.address.at, scalar.bytes, scalar.write, access, Order()));
        if (scalar.global) {
            if (scalar.write) access.Fail("scalar write to global memory: it would stay in this core's cache");
            if (!global_.ReadCached(scalar.address.at, scalar.bytes, access, Order()))
                access.Fail("it reads uninitialised memory");
            return;
        }
        CheckPlacement({scalar.address, 1, 0, scalar.bytes}, "the element", std::min(scalar.bytes & -scalar.bytes, 8u),
                       access);
        if (scalar.write) return Defined().Mark(scalar.address.at, scalar.bytes, true);
        Defined().Require(scalar.address.at, scalar.bytes, access);
    }

    void See(const FractalCopy& copy) override { Block().cube.Check(copy); }
    void See(const FractalLoad& load) override { Block().cube.Check(load); }
    void See(const CubeMultiply& multiply) override { Block().cube.Check(multiply); }
    void See(const ResultCopy& copy) override { Block().cube.Check(copy); }
    void See(const ResultToL1& copy) override { Block().cube.Check(copy); }
    void See(const CrossCoreInstruction& flag) override { Order().Apply(flag, Block().orderings); }
    void See(const BlockSignal& signal) override { global_.Apply(signal, CurrentCore().block); }

    void EndCore() override {
        Order().RequireFlagsPaired();
        if (CurrentCore().atomic.IsOn()) Fault("the kernel ends with its atomic add still on", Site::Here());
        if (CurrentCore().allocatedEventIds > 0)
            Fault("unpaired flag: the kernel ends with no ReleaseEventID for an AllocEventID", Site::Here());
    }

    void EndBlock() override {
        for (const Ordering& ordering : Block().orderings) ordering.RequireCrossCoreFlagsPaired();
        Block().cube.RequireUnitsEmpty();
        spare_ = std::move(unfinished_.extract(CurrentCore().block).mapped());
    }

private:
    struct BlockState {
        explicit BlockState(GlobalMemory& global) : cube(orderings[kCubeMember], global) {}

        Ordering orderings[kGroupCores];
        Definedness definedness[kGroupVectorCores];
        CubeChecker cube;
    };

    void CopyIn(const CopyInstruction& copy, const uint8_t* row, int64_t rowBytes, const uint8_t* global,
                const Access& access) {
        const bool filled = copy.IsPadded() && CurrentCore().padValue;
        const int64_t end = copy.leftPadding + copy.bytes;
        Defined().Mark(row, copy.leftPadding, filled);
        Defined().Mark(row + copy.leftPadding, copy.bytes, global_.Read(global, copy.bytes, access, Order()));
        Defined().Mark(row + end, rowBytes - end, filled);
    }

    void CopyOut(const CopyInstruction& copy, const uint8_t* row, const uint8_t* global, const Access& access) {
        int64_t junk = 0;
        if (!CurrentCore().atomic.IsOn()) {
            global_.Write(global, copy.bytes, access, Order());
            // Junk may fill up DataCopy's last block. It stays junk in global memory.
            if (copy.wholeBlocks) junk = Defined().JunkAtEnd(row + copy.bytes - kBlockBytes + 1, kBlockBytes - 1);
            if (junk > 0) global_.Spoil(global + copy.bytes - junk, junk, access);
        } else if (!global_.Share(global, copy.bytes, true, access, Order())) {
            access.Fail("the atomic copy depends on uninitialised memory");
        }
        Defined().Require(row, copy.bytes - junk, access);
    }

    BlockState& Block() {
        if (const uint32_t block = CurrentCore().block; block != currentBlock_) {
            global_.EndTurn();
            std::unique_ptr<BlockState>& state = unfinished_[currentBlock_ = block];
            if (!state) state = spare_ ? std::move(spare_) : std::make_unique<BlockState>(global_);
            current_ = state.get();
        }
        return *current_;
    }

    Ordering& Order() { return Block().orderings[CurrentCore().member]; }

    Definedness& Defined() { return Block().definedness[CurrentCore().member]; }

    GlobalMemory global_;
    std::map<uint32_t, std::unique_ptr<BlockState>> unfinished_;
    // Of the last block to end, so that the next need not allocate its own.
    std::unique_ptr<BlockState> spare_;
    uint32_t currentBlock_ = UINT32_MAX;
    BlockState* current_ = nullptr;
};

}  // namespace

std::unique_ptr<Observer> MakeChecker(const Launch& launch) {
    return std::make_unique<Checker>(launch);
}

}  // namespace mindspeed_sim
