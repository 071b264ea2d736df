#include "sim/launch.h"

#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>

#include "blocks.h"
#include "copies.h"
#include "cube_unit.h"
#include "group.h"
#include "masks.h"
#include "observer.h"
#include "sim/chip.h"
#include "sim/direct.h"
#include "sim/vector_instruction.h"
#include "vector_unit.h"

namespace mindspeed_sim {
namespace {

using Observers = std::vector<std::unique_ptr<Observer>>;

thread_local Core* currentCore = nullptr;
thread_local const Observers* currentObservers = nullptr;
thread_local Prefetcher prefetcher;
thread_local std::vector<Argument> declaredArguments;

// Blocks that run one after another share their buffers, which then stay in the thread's cache.
template <uint32_t size, uint32_t member>
uint8_t* ThreadBuffer() {
    struct alignas(1024) Bytes {
        uint8_t bytes[size];
    };
    thread_local const auto buffer = std::make_unique<Bytes>();
    return buffer->bytes;
}

Core MakeCore(const Launch& launch, uint32_t block, uint32_t member) {
    if (member == kCubeMember) return {&launch, block, member, nullptr, ThreadBuffer<kCubeBufferBytes, kCubeMember>()};
    uint8_t* buffer = member == 0 ? ThreadBuffer<kVectorBufferBytes, 0>() : ThreadBuffer<kVectorBufferBytes, 1>();
    return {&launch, block, member, buffer, nullptr};
}

const VectorUnit& Unit() {
    static const VectorUnit unit = SelectVectorUnit();
    return unit;
}

template <typename Instruction>
void Show(const Instruction& instruction) {
    if (__builtin_expect(currentObservers == nullptr, true)) return;
    for (const auto& observer : *currentObservers) observer->See(instruction);
}

// Spreads the vector over the first rows of fractals. A second row changes no size.
void MultiplyVector(CubeMultiply in) {
    struct alignas(kFractalBytes) Fractal {
        uint8_t bytes[kFractalBytes];
    };
    std::vector<Fractal> fractals(Fractals(in.k));
    for (size_t step = 0; step < fractals.size(); ++step)
        std::memcpy(&fractals[step], in.a.at + step * kBlockBytes, kBlockBytes);
    in.a.at = reinterpret_cast<uint8_t*>(fractals.data());
    in.m = 2;
    Cube().multiply(in);
}

inline void Execute(const VectorInstruction& instruction) {
    Show(instruction);
    Unit().compute(instruction, prefetcher);
}

}  // namespace

Core& CurrentCore() {
    return *currentCore;
}

void Fault(const char* what, Site site) {
    constexpr const char* kMembers[] = {" (vector 0)", " (vector 1)", " (cube)"};
    const Core& core = CurrentCore();
    throw std::runtime_error(std::string(core.launch->kernel) + ", core " + std::to_string(core.block) +
                             (core.launch->mixed ? kMembers[core.member] : "") + ", " + site.file + ":" +
                             std::to_string(site.line) + ": " + what);
}

void Run(const Launch& launch) {
    std::vector<uint8_t*> addresses;
    for (const Argument& argument : launch.arguments) addresses.push_back(argument.data);
    const Observers observers = MakeObservers(launch);
    Blocks blocks(launch.blocks, !observers.empty());
    blocks.Run([&](uint32_t block) {
        Core cores[kGroupCores];
        const auto runCore = [&](uint32_t member, Group* group) {
            currentCore = &(cores[member] = MakeCore(launch, block, member));
            currentCore->blocks = &blocks;
            currentCore->group = group;
            for (const auto& observer : observers) observer->BeginCore(cores[member]);
            launch.entry(addresses.data());
            for (const auto& observer : observers) observer->EndCore();
        };
        currentObservers = observers.empty() ? nullptr : &observers;
        if (launch.mixed) {
            Group group;
            group.Run([&](uint32_t member) { runCore(member, &group); });
        } else {
            runCore(0, nullptr);
        }
        for (const auto& observer : observers) observer->EndBlock();
    });
    for (const auto& observer : observers) observer->EndLaunch();
}

void DeclareArguments(std::vector<Argument> arguments) {
    declaredArguments = std::move(arguments);
}

void Submit(Launch launch, void* stream) {
    launch.arguments = declaredArguments;
    if (stream == nullptr) return Run(launch);
    try {
        static_cast<Stream*>(stream)->Enqueue([launch] { Run(launch); });
    } catch (const std::runtime_error&) {
        // The stream has noted it for aclrtGetLastError.
    }
}

void Issue(const VectorInstruction& instruction) {
    if (TakesMask(instruction.op)) {
        MaskRegister& mask = currentCore->mask;
        if (__builtin_expect(!instruction.counted && (mask.counts || instruction.lanes == kLanesOfRegister), false))
            return ApplyMask(instruction, mask, Execute);
        mask = instruction.counted ? MaskRegister{} : MaskRegister{instruction.lanes};
    }
    Execute(instruction);
}

void Issue(const CopyInstruction& instruction) {
    Show(instruction);
    if (instruction.IsPadded()) return CopyWithPadding(instruction, *currentCore);
    if (instruction.pipe == Pipe::kMte3 && currentCore->atomic.IsOn())
        return CopyAtomically(instruction, currentCore->atomic);
    Unit().copy(instruction, prefetcher);
}

// Instructions run in program order here, which obeys every flag and barrier.
void Issue(const SyncInstruction& instruction) {
    Show(instruction);
}

void Issue(const FractalCopy& instruction) {
    Show(instruction);
    Cube().copyIn(instruction);
}

void Issue(const FractalLoad& instruction) {
    Show(instruction);
    Cube().load(instruction);
}

void Issue(const CubeMultiply& instruction) {
    Show(instruction);
    instruction.m == 1 ? MultiplyVector(instruction) : Cube().multiply(instruction);
}

void Issue(const ResultCopy& instruction) {
    Show(instruction);
    Cube().copyOut(instruction);
}

void Issue(const ResultToL1& instruction) {
    Show(instruction);
    Cube().copyToL1(instruction);
}

void Issue(const CrossCoreInstruction& flag) {
    Core& core = CurrentCore();
    if (core.group == nullptr) Fault("wrong core: a cross-core flag needs a mixed launch", flag.site);
    if (flag.set) {
        core.group->Set(core.member, flag);
    } else {
        const bool arrived = core.group->Wait(core.member, flag);
        currentCore = &core;
        if (!arrived) Fault(("deadlock: no core sets cross-core flag " + std::to_string(flag.id)).c_str(), flag.site);
    }
    Show(flag);
}

void Issue(const BlockSignal& signal) {
    const Core& core = CurrentCore();
    if (core.launch->mixed) Fault("sim/ syncs blocks in a launch on vector cores only", signal.site);
    if (core.launch->blocks > CurrentChip().vectorCores)
        Fault("deadlock: blocks that wait for each other need a core each", signal.site);
    if (signal.set) {
        core.blocks->Post(signal.mailbox);
    } else if (!core.blocks->Take(signal.mailbox)) {
        Fault("deadlock: no block gives what this one waits for", signal.site);
    }
    Show(signal);
}

void Issue(const ScalarInstruction& access) {
    if (access.uncached) {
        std::atomic_thread_fence(std::memory_order_seq_cst);
        // So many reads may be a loop that waits for another block.
        constexpr uint32_t kPatience = 256;
        Core& core = CurrentCore();
        if (!access.write && ++core.uncachedReads % kPatience == 0 && !core.blocks->Yield())
            Fault("another block has failed", access.site);
    }
    Show(access);
    access.write ? std::memcpy(access.address.at, access.value, access.bytes)
                 : std::memcpy(access.value, access.address.at, access.bytes);
}

}  // namespace mindspeed_sim
