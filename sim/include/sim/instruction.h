// The simulated core's instructions. The AscendC headers lower each call to one of them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "sim/api.h"

namespace mindspeed_sim {

constexpr uint32_t kBlockBytes = 32;
constexpr uint32_t kBlocksPerRepeat = 8;
constexpr uint32_t kRepeatBytes = kBlockBytes * kBlocksPerRepeat;
constexpr uint32_t kEventIds = 8;
constexpr uint32_t kCrossCoreFlags = 16;

// A count or a stride. The chip's fields are narrower and would drop the high bits; checked mode needs to see them.
using Field = int64_t;

// Where a kernel made a call. As a default argument, Here() names the caller.
struct Site {
    const char* file;
    int line;

    static constexpr Site Here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
        return {file, line};
    }
};

enum class Pipe : uint8_t { kScalar, kVector, kMte2, kMte3, kMte1, kCube, kFix, kAll };
constexpr int kPipes = static_cast<int>(Pipe::kAll);

constexpr const char* NameOf(Pipe pipe) {
    constexpr const char* kNames[] = {"S", "V", "MTE2", "MTE3", "MTE1", "M", "FIX", "ALL"};
    return kNames[static_cast<int>(pipe)];
}

enum class Element : uint8_t {
    kFloat32,
    kFloat16,
    kBFloat16,
    kInt32,
    kUInt32,
    kInt16,
    kUInt16,
    kInt8,
    kUInt8,
    kInt64,
    kInt4
};

inline constexpr uint8_t kElementBits[] = {32, 16, 16, 32, 32, 16, 16, 8, 8, 64, 4};

constexpr uint32_t ElementBits(Element type) {
    return kElementBits[static_cast<int>(type)];
}

constexpr uint32_t ElementBytes(Element type) {
    return ElementBits(type) / 8;
}

constexpr bool IsInteger(Element type) {
    return type >= Element::kInt32;
}

constexpr bool IsUnsigned(Element type) {
    return type == Element::kUInt32 || type == Element::kUInt16 || type == Element::kUInt8;
}

// An address in a core's own memory, and the end of the buffer that it came from.
struct LocalAddress {
    uint8_t* at = nullptr;
    uint8_t* end = nullptr;
};

// Moves `bursts` runs of `bytes` between global memory and the unified buffer. Pitches count bytes, start to start.
struct CopyInstruction {
    Pipe pipe;
    LocalAddress local;
    uint8_t* global;
    Field bursts;
    Field bytes;
    Field localPitch;
    Field globalPitch;
    Site site;
    // DataCopy's, which cannot stop inside a block.
    bool wholeBlocks = false;
    // Bytes on each side of a run in the buffer.
    uint8_t leftPadding = 0;
    uint8_t rightPadding = 0;

    bool IsPadded() const { return (leftPadding | rightPadding) != 0; }
};

struct SyncInstruction {
    enum class Kind : uint8_t { kSetFlag, kWaitFlag, kBarrier } kind;
    Pipe from;
    Pipe to;
    int32_t event;
    Site site;
};

// Between a cube core and both of its vector cores. A set follows what `pipe` was given; a wait holds the whole core.
struct CrossCoreInstruction {
    bool set;
    Pipe pipe;
    uint32_t id;
    Site site;
};

// Between blocks, from the scalar unit. A wait takes one of the posts that sets have left in its mailbox.
struct BlockSignal {
    bool set;
    uint32_t mailbox;
    Site site;
};

// One element read or written by the scalar unit.
struct ScalarInstruction {
    bool write;
    bool global;
    LocalAddress address;
    void* value;
    uint32_t bytes;
    Site site;
    bool uncached = false;
};

MINDSPEED_SIM_API void Issue(const CopyInstruction& instruction);
MINDSPEED_SIM_API void Issue(const SyncInstruction& instruction);
MINDSPEED_SIM_API void Issue(const CrossCoreInstruction& instruction);
MINDSPEED_SIM_API void Issue(const BlockSignal& instruction);
MINDSPEED_SIM_API void Issue(const ScalarInstruction& instruction);

// Stops the launch. The message gains the kernel, the core and the site.
[[noreturn]] MINDSPEED_SIM_API void Fault(const char* what, Site site);

}  // namespace mindspeed_sim
