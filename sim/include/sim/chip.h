// The chip that sim/ stands in for.
#pragma once

#include <cstdint>

#include "sim/api.h"

namespace mindspeed_sim {

constexpr uint32_t kUnifiedBufferBytes = 192 * 1024;
// CANN keeps the start of every workspace, and the last bytes of the unified buffer, for itself.
constexpr uint32_t kSystemWorkspaceBytes = 16 * 1024 * 1024;
constexpr uint32_t kReservedBufferBytes = 256;

// The vector unit's registers that hold results. They lie after the unified buffer, so checked mode follows them too.
enum Register : uint32_t { kCompareBits = kUnifiedBufferBytes, kRepeatSums = kCompareBits + 32 };
constexpr uint32_t kVectorBufferBytes = kUnifiedBufferBytes + 4096;

// A vector core has the first of these. A cube core has the others, which sim/ lays one after another.
enum class Buffer : uint8_t { kUnified, kL1, kL0A, kL0B, kL0C };

struct BufferSpan {
    const char* name;
    uint32_t offset;
    uint32_t bytes;
};

constexpr BufferSpan kBuffers[] = {{"the unified buffer", 0, kUnifiedBufferBytes},
                                   {"L1", 0, 512 * 1024},
                                   {"L0A", 512 * 1024, 64 * 1024},
                                   {"L0B", 576 * 1024, 64 * 1024},
                                   {"L0C", 640 * 1024, 128 * 1024}};
constexpr uint32_t kCubeBufferBytes = 768 * 1024;

constexpr const BufferSpan& SpanOf(Buffer buffer) {
    return kBuffers[static_cast<int>(buffer)];
}

struct Chip {
    uint32_t cubeCores;
    uint32_t vectorCores;
    uint32_t megahertz;
    uint32_t cacheMebibytes;
};

// The core counts never follow the host's thread count, so neither do the results.
MINDSPEED_SIM_API Chip CurrentChip();

}  // namespace mindspeed_sim
