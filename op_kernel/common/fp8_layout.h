// The FP8 format e4m3, and the blocks that share a scale. Kernels, tiling and the binding all include this.
#pragma once

#include <cstdint>

namespace mindspeed_ops {

constexpr uint32_t kFp8Block = 128;
// The kernels work on pieces of up to a block each way, whose rows lie a block apart in the unified buffer.
constexpr uint32_t kFp8PieceElements = kFp8Block * kFp8Block;
// A half with an e4m3's sign, exponent and fraction is this many times smaller than it, subnormal or not.
constexpr float kFp8OverHalf = 256.0f;

}  // namespace mindspeed_ops
