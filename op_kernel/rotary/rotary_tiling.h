#pragma once

#include "../common/layout.h"

namespace mindspeed_ops {

constexpr int64_t kMaxRotaryChannels = 2048;

// In elements, of a [B, S, H, D] tensor whose channels are adjacent.
struct HeadStrides {
    int64_t batch;
    int64_t token;
    int64_t head;
};

// Serves apply_rotary, its gradient, and the gradients of its tables.
struct RotaryTiling {
    int64_t batches;
    int64_t length;
    int64_t heads;
    uint32_t channels;
    uint32_t rotary;
    // The tables' gradients read dy too.
    HeadStrides x;
    HeadStrides dy;
    // Rows of the tables for each batch: none if all share them.
    int64_t tableLength;
    // A tile has all the heads of some tokens, or some heads of one token.
    uint32_t tileTokens;
    uint32_t tileHeads;
    uint32_t pitch;
    FloatType xType;
    FloatType tableType;
    bool interleaved;
    // Whether a channel's partner lies whole blocks away, where an instruction can read it without a Gather.
    bool alignedHalves;
    bool transposed;
};

}  // namespace mindspeed_ops
