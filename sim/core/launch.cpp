#include "sim/launch.h"

#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>

#include "sim/chip.h"
#include "sim/instruction.h"
#include "threads.h"
#include "vector_unit.h"

namespace mindspeed_sim {
namespace {

thread_local Core* currentCore = nullptr;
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

}  // namespace

Chip CurrentChip() {
    return {24, 48};
}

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
    ParallelFor(launch.blocks, [&](int64_t begin, int64_t end) {
        for (int64_t block = begin; block < end; ++block) {
            Core core{&launch, static_cast<uint32_t>(block), ThreadBuffer(), nullptr};
            currentCore = &core;
            launch.entry(addresses.data());
        }
    });
}

void Issue(const VectorInstruction& instruction) {
    Unit().compute(instruction, prefetcher);
}

void Issue(const CopyInstruction& instruction) {
    Unit().copy(instruction, prefetcher);
}

// Instructions run in program order here, which obeys every flag and barrier.
void Issue(const SyncInstruction&) {}

void Issue(const ScalarInstruction& access) {
    access.write ? std::memcpy(access.at, access.value, access.bytes)
                 : std::memcpy(access.value, access.at, access.bytes);
}

}  // namespace mindspeed_sim
