// The simulated core's instructions. The AscendC headers lower each call to one of them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "sim/api.h"

namespace mindspeed_sim {

constexpr uint32_t kBlockBytes = 32;
constexpr uint32_t kBlocksPerRepeat = 8;
constexpr uint32_t kEventIds = 8;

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

enum class Pipe : uint8_t { kScalar, kVector, kMte2, kMte3, kAll };

enum class Element : uint8_t { kFloat32, kFloat16, kBFloat16, kInt32 };

constexpr uint32_t ElementBytes(Element type) {
    return type == Element::kFloat16 || type == Element::kBFloat16 ? 2 : 4;
}

// An address in the unified buffer, and the end of the buffer that it came from.
struct LocalAddress {
    uint8_t* at = nullptr;
    uint8_t* end = nullptr;
};

// Strides count 32-byte blocks.
struct VectorOperand {
    LocalAddress address;
    Element type = Element::kFloat32;
    Field blockStride = 1;
    Field repeatStride = kBlocksPerRepeat;
};

enum class VectorOp : uint8_t {
    kAdd,
    kSub,
    kMul,
    kDiv,
    kMulAddDst,
    kAdds,
    kMuls,
    kExp,
    kSqrt,
    kRsqrt,
    kReciprocal,
    kDuplicate,
    kCast,
    kCopy,
    kBrcb,
    kWholeReduceSum,
    kGather,
};

constexpr bool IsBinary(VectorOp op) {
    return op <= VectorOp::kMulAddDst;
}

union Immediate {
    float real;
    int32_t integer;
};

// A counted instruction covers `lanes` adjacent elements. Any other covers the first `lanes` of each repeat.
struct VectorInstruction {
    VectorOp op;
    bool counted;
    Field lanes;
    Field repeats;
    VectorOperand dst;
    VectorOperand src0;
    VectorOperand src1;
    Immediate immediate;
    Site site;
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
};

struct SyncInstruction {
    enum class Kind : uint8_t { kSetFlag, kWaitFlag, kBarrier } kind;
    Pipe from;
    Pipe to;
    int32_t event;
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
};

MINDSPEED_SIM_API void Issue(const VectorInstruction& instruction);
MINDSPEED_SIM_API void Issue(const CopyInstruction& instruction);
MINDSPEED_SIM_API void Issue(const SyncInstruction& instruction);
MINDSPEED_SIM_API void Issue(const ScalarInstruction& instruction);

// Stops the launch. The message gains the kernel, the core and the site.
[[noreturn]] MINDSPEED_SIM_API void Fault(const char* what, Site site);

}  // namespace mindspeed_sim
