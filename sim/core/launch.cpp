#include "sim/launch.h"

#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>

#include "observer.h"
#include "sim/chip.h"
#include "sim/vector_instruction.h"
#include "threads.h"
#include "vector_unit.h"

namespace mindspeed_sim {
namespace {

using Observers = std::vector<std::unique_ptr<Observer>>;

thread_local Core* currentCore = nullptr;
thread_local const Observers* currentObservers = nullptr;
thread_local Prefetcher prefetcher;

struct alignas(512) UnifiedBuffer {
    uint8_t bytes[kUnifiedBufferBytes];
};

// Cores that run one after another share a buffer, which then stays in the thread's cache.
uint8_t* ThreadBuffer() {
    thread_local const auto buffer = std::make_unique<UnifiedBuffer>();
    return buffer->bytes;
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

}  // namespace

Core& CurrentCore() {
    return *currentCore;
}

void Fault(const char* what, Site site) {
    const Core& core = CurrentCore();
    throw std::runtime_error(std::string(core.launch->kernel) + ", core " + std::to_string(core.block) + ", " +
                             site.file + ":" + std::to_string(site.line) + ": " + what);
}

void Run(const Launch& launch) {
    std::vector<uint8_t*> addresses;
    for (const Argument& argument : launch.arguments) addresses.push_back(argument.data);
    const Observers observers = MakeObservers(launch);
    const auto runBlock = [&](int64_t block) {
        Core core{&launch, static_cast<uint32_t>(block), ThreadBuffer(), nullptr};
        currentCore = &core;
        currentObservers = observers.empty() ? nullptr : &observers;
        for (const auto& observer : observers) observer->BeginCore(core);
        launch.entry(addresses.data());
        for (const auto& observer : observers) observer->EndCore();
    };
    if (observers.empty()) return ParallelFor(launch.blocks, runBlock);
    for (uint32_t block = 0; block < launch.blocks; ++block) runBlock(block);
    for (const auto& observer : observers) observer->EndLaunch();
}

void Issue(const VectorInstruction& instruction) {
    Show(instruction);
    Unit().compute(instruction, prefetcher);
}

void Issue(const CopyInstruction& instruction) {
    Show(instruction);
    Unit().copy(instruction, prefetcher);
}

// Instructions run in program order here, which obeys every flag and barrier.
void Issue(const SyncInstruction& instruction) {
    Show(instruction);
}

void Issue(const ScalarInstruction& access) {
    Show(access);
    access.write ? std::memcpy(access.address.at, access.value, access.bytes)
                 : std::memcpy(access.value, access.address.at, access.bytes);
}

}  // namespace mindspeed_sim
