#pragma once

#include "../layout.h"

namespace mindspeed_ops {

// Each of the copier's two buffers that take turns, and its buffer of zeros.
constexpr uint32_t kCopierBytes = 64 * 1024;
constexpr uint32_t kZeroBytes = 32 * 1024;

// Blocks of `bytes` each, which start `stride` bytes apart.
struct PoolLayout {
    int64_t blocks;
    int64_t bytes;
    int64_t stride;
};

struct BlockGatherTiling {
    PoolLayout first;
    PoolLayout second;
    int64_t ids;
    int64_t idBytes;
    // With lengths, the ids are a table of `tableWidth` for each sequence, and a block holds `blockTokens`.
    int64_t lengthBytes;
    int64_t tableWidth;
    int64_t blockTokens;
};

struct BlockTransferTiling {
    PoolLayout src;
    PoolLayout dst;
    int64_t pairs;
    int64_t idBytes;
    int64_t staged;
};

}  // namespace mindspeed_ops
