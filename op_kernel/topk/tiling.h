#pragma once

#include "../common/layout.h"

namespace mindspeed_ops {

constexpr uint32_t kSortLength = 32;
constexpr uint32_t kMaxTopK = kSortLength;
constexpr uint32_t kMaxExperts = 1024;

struct TopKTiling {
    int64_t tokens;
    // Of the logits. In the forward its pitch is kSortLength times a power of two.
    TileShape tile;
    FloatType type;
    uint32_t k;
    uint32_t renormalize;
    // kFloat32 if token_expert_indices is wanted. Integers stream as floats do, bit for bit.
    FloatType positionsType;
};

}  // namespace mindspeed_ops
