#pragma once

#include "../common/layout.h"

namespace mindspeed_ops {

constexpr uint32_t kMaxStreams = 8;
constexpr uint32_t kMaxMixes = (2 + kMaxStreams) * kMaxStreams;
// The weights are computed for this many tokens at once, one in each lane of a repeat.
constexpr uint32_t kTokenLanes = kRepeatFloats;

struct SinkhornLayout {
    uint32_t streams;
    // 2N + N^2, or N for the model's head, which has only `pre` and no iterations.
    uint32_t mixes;
    int64_t iterations;
    float eps;
    FloatType alphaType;
    FloatType biasType;
};

// Serves both directions of hc_split_sinkhorn.
struct SinkhornTiling {
    int64_t tokens;
    SinkhornLayout sinkhorn;
    FloatType type;
    // These are the types of pre, post and comb, or of their gradients, which may be absent.
    FloatType weightTypes[3];
};

// Serves both directions of mhc_post.
struct MhcPostTiling {
    int64_t tokens;
    int64_t hidden;
    // A strip of all the streams of one token.
    TileShape tile;
    FloatType type;
    uint32_t hasRes;
    uint32_t hasPost;
};

}  // namespace mindspeed_ops
