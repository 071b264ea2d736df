#include "sim/launch.h"

#include <atomic>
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

// In a shared library each thread-local variable costs a call to find, so what an instruction needs lies together.
struct Thread {
    Core* core = nullptr;
    const Observers* observers = nullptr;
    const StreamedOutputs* streamed = nullptr;
    Prefetcher prefetcher;
    // Empty unless a cube core is running.
    PendingCopies pending;

    template <typename Instruction>
    void Show(const Instruction& instruction) const {
        if (__builtin_expect(observers == nullptr, true)) return;
        for (const auto& observer : *observers) observer->See(instruction);
    }

    void FinishCopies(uint32_t count) {
        if (count > 0) Cube().finishCopies(pending, count);
    }

    void FinishCopies() { FinishCopies(pending.Size()); }
};

inline Thread& ThisThread() {
    static thread_local Thread thread;
    Thread* address = &thread;
    // The compiler would otherwise make that call again for each use.
    asm("" : "+r"(address));
    return *address;
}

// Until a launch has had observers, a flag need not even find its thread.
std::atomic<bool> anyObserved = false;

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

// Spreads the vector over the first rows of fractals. A second row changes no size.
void MultiplyVector(CubeMultiply in, PendingCopies& pending) {
    struct alignas(kFractalBytes) Fractal {
        uint8_t bytes[kFractalBytes];
    };
    std::vector<Fractal> fractals(Fractals(in.k));
    for (size_t step = 0; step < fractals.size(); ++step)
        std::memcpy(&fractals[step], in.a.at + step * kBlockBytes, kBlockBytes);
    in.a.at = reinterpret_cast<uint8_t*>(fractals.data());
    in.m = 2;
    Cube().multiply(in, pending);
}

inline void Execute(const VectorInstruction& instruction, Thread& thread) {
    thread.Show(instruction);
    Unit().compute(instruction, thread.prefetcher);
}

}  // namespace

Core& CurrentCore() {
    return *ThisThread().core;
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
    if (!observers.empty()) anyObserved = true;
    const StreamedOutputs streamed(launch);
    Blocks blocks(launch.blocks, !observers.empty());
    blocks.Run([&](uint32_t block) {
        Thread& thread = ThisThread();
        Core cores[kGroupCores];
        const auto runCore = [&](uint32_t member, Group* group) {
            thread.core = &(cores[member] = MakeCore(launch, block, member));
            thread.core->blocks = &blocks;
            thread.core->group = group;
            for (const auto& observer : observers) observer->BeginCore(cores[member]);
            launch.entry(addresses.data());
            thread.pending.Clear();
            for (const auto& observer : observers) observer->EndCore();
        };
        thread.observers = observers.empty() ? nullptr : &observers;
        thread.streamed = &streamed;
        // A fault may have left some.
        thread.pending.Clear();
        if (launch.mixed) {
            Group group;
            group.Run([&](uint32_t member) { runCore(member, &group); });
        } else {
            runCore(0, nullptr);
        }
        FinishStreaming();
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
    Thread& thread = ThisThread();
    if (TakesMask(instruction.op)) {
        MaskRegister& mask = thread.core->mask;
        if (__builtin_expect(!instruction.counted && (mask.counts || instruction.lanes == kLanesOfRegister), false))
            return ApplyMask(instruction, mask, [](const VectorInstruction& part) { Execute(part, ThisThread()); });
        mask = instruction.counted ? MaskRegister{} : MaskRegister{instruction.lanes};
    }
    Execute(instruction, thread);
}

void Issue(const CopyInstruction& instruction) {
    Thread& thread = ThisThread();
    thread.Show(instruction);
    thread.FinishCopies();
    if (instruction.IsPadded()) return CopyWithPadding(instruction, *thread.core);
    if (instruction.pipe == Pipe::kMte3 && thread.core->atomic.IsOn())
        return CopyAtomically(instruction, thread.core->atomic);
    Unit().copy(instruction, thread.streamed->Take(instruction), thread.prefetcher);
}

// Instructions take effect in program order here, which obeys every flag and barrier.
void Issue(const SyncInstruction& instruction) {
    if (anyObserved.load(std::memory_order_relaxed)) ThisThread().Show(instruction);
}

void Issue(const FractalCopy& instruction) {
    Thread& thread = ThisThread();
    thread.Show(instruction);
    Cube().copyIn(instruction, thread.pending);
}

void Issue(const FractalLoad& instruction) {
    Thread& thread = ThisThread();
    thread.Show(instruction);
    const int64_t fractals = (instruction.repeats - 1) * instruction.srcStride + 1;
    thread.FinishCopies(thread.pending.Writing(instruction.src.at, fractals * kFractalBytes));
    const bool right = instruction.dst.at >= thread.core->cubeBuffers + SpanOf(Buffer::kL0B).offset;
    right ? Cube().loadPairs(instruction) : Cube().load(instruction);
}

void Issue(const CubeMultiply& instruction) {
    Thread& thread = ThisThread();
    thread.Show(instruction);
    instruction.m == 1 ? MultiplyVector(instruction, thread.pending) : Cube().multiply(instruction, thread.pending);
}

void Issue(const ResultCopy& instruction) {
    Thread& thread = ThisThread();
    thread.Show(instruction);
    const int64_t elements = (instruction.rows - 1) * instruction.globalPitch + instruction.cols;
    thread.FinishCopies(thread.pending.Reading(instruction.global, elements * ElementBytes(instruction.type)));
    Cube().copyOut(instruction);
}

void Issue(const ResultToL1& instruction) {
    Thread& thread = ThisThread();
    thread.Show(instruction);
    thread.FinishCopies();
    Cube().copyToL1(instruction);
}

void Issue(const CrossCoreInstruction& flag) {
    Thread& thread = ThisThread();
    Core& core = *thread.core;
    if (core.group == nullptr) Fault("wrong core: a cross-core flag needs a mixed launch", flag.site);
    if (flag.set) {
        core.group->Set(core.member, flag);
    } else {
        // Another core runs only if this one has to wait.
        if (!core.group->HasArrived(core.member, flag)) thread.FinishCopies();
        const bool arrived = core.group->Wait(core.member, flag);
        thread.core = &core;
        if (!arrived) Fault(("deadlock: no core sets cross-core flag " + std::to_string(flag.id)).c_str(), flag.site);
    }
    thread.Show(flag);
}

void Issue(const BlockSignal& signal) {
    const Core& core = CurrentCore();
    if (core.launch->mixed) Fault("sim/ syncs blocks in a launch on vector cores only", signal.site);
    if (core.launch->blocks > CurrentChip().vectorCores)
        Fault("deadlock: blocks that wait for each other need a core each", signal.site);
    if (signal.set) {
        FinishStreaming();
        core.blocks->Post(signal.mailbox);
    } else if (!core.blocks->Take(signal.mailbox)) {
        Fault("deadlock: no block gives what this one waits for", signal.site);
    }
    ThisThread().Show(signal);
}

void Issue(const ScalarInstruction& access) {
    if (access.uncached) {
        FinishStreaming();
        std::atomic_thread_fence(std::memory_order_seq_cst);
        // So many reads may be a loop that waits for another block.
        constexpr uint32_t kPatience = 256;
        Core& core = CurrentCore();
        if (!access.write && ++core.uncachedReads % kPatience == 0 && !core.blocks->Yield())
            Fault("another block has failed", access.site);
    }
    Thread& thread = ThisThread();
    thread.Show(access);
    if (access.write || !access.global) thread.FinishCopies();
    access.write ? std::memcpy(access.address.at, access.value, access.bytes)
                 : std::memcpy(access.value, access.address.at, access.bytes);
}

}  // namespace mindspeed_sim
