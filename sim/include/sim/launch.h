// Running a kernel on the simulated cores, and what a running kernel can ask of its core.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "sim/chip.h"
#include "sim/instruction.h"

namespace AscendC {
class TPipe;
}

namespace mindspeed_sim {

using KernelEntry = void (*)(uint8_t* const* arguments);

struct Argument {
    const char* name;
    uint8_t* data;
    uint64_t bytes;
    bool writable;
    // Bytes at the start that are not the kernel's to use.
    uint64_t reserved = 0;
};

struct Launch {
    const char* kernel;
    std::function<void(uint8_t* const*)> entry;
    std::vector<Argument> arguments;
    uint32_t blocks;
    uint64_t tilingKey;
    // Whether a block is a cube core with its two vector cores, and not one vector core.
    bool mixed = false;
};

// Runs every block and returns when all are done. Throws std::runtime_error if a core faults.
MINDSPEED_SIM_API void Run(const Launch& launch);

// What a non-null aclrtStream points at. With a null stream, a launch runs before its call returns.
class Stream {
public:
    virtual ~Stream() = default;
    virtual void Enqueue(std::function<void()> work) = 0;
};

constexpr uint32_t kGroupVectorCores = 2;
constexpr uint32_t kCubeMember = kGroupVectorCores;
constexpr uint32_t kGroupCores = kGroupVectorCores + 1;

class Blocks;
class Group;

struct Atomic {
    enum class Op : uint8_t { kNone, kAdd, kMax, kMin } op = Op::kNone;
    Element type = Element::kFloat32;

    bool IsOn() const { return op != Op::kNone; }
};

struct MaskRegister {
    int64_t lanes = 128;
    // Whether `lanes` are those of a whole instruction, and not of each repeat.
    bool counts = false;
};

// All of a core's state lies here and none in its thread, so that cores can take turns on one thread.
struct Core {
    const Launch* launch;
    uint32_t block;
    // In a mixed block, the vector cores are 0 and 1.
    uint32_t member;
    // A core has one of the two.
    uint8_t* unifiedBuffer;
    uint8_t* cubeBuffers;
    Blocks* blocks = nullptr;
    Group* group = nullptr;
    AscendC::TPipe* pipe = nullptr;
    Atomic atomic = {};
    // Whether the cube finishes a product row by row, and not column by column.
    bool rowMajor = false;
    int32_t allocatedEventIds = 0;
    MaskRegister mask = {};
    std::optional<uint32_t> padValue = {};
    // Of the last ReduceSum by count.
    float sum = 0;
    uint32_t uncachedReads = 0;

    bool IsCube() const { return member == kCubeMember; }
};

MINDSPEED_SIM_API Core& CurrentCore();

inline LocalAddress RegisterAddress(Register offset) {
    uint8_t* const memory = CurrentCore().unifiedBuffer;
    return {memory + offset, memory + kVectorBufferBytes};
}

}  // namespace mindspeed_sim
