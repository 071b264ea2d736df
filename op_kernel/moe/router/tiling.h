#pragma once

#include "../../common/layout.h"

namespace mindspeed_ops {

constexpr uint32_t kMaxTopK = kSortLength;
constexpr uint32_t kMaxExperts = 1024;
constexpr uint32_t kMaxExpertGroups = kSortLength;

// ExpertChoice follows this plan to find each token's k best experts. A pitch is kSortLength times a power of two.
struct ChoicePlan {
    uint32_t k;
    // It first keeps the best of these groups of consecutive experts, unless there is just one.
    uint32_t groups;
    uint32_t groupPitch;
    uint32_t groupSize;
    uint32_t keptGroups;
    // The experts that are left then.
    uint32_t candidates;
    uint32_t candidatePitch;
    // The floats that a token takes in the longest sort, and in the longest list that goes into a sort or a merge.
    uint32_t sortFloats;
    uint32_t listFloats;
};

struct TopKTiling {
    int64_t tokens;
    // This is a tile of the logits.
    TileShape tile;
    FloatType type;
    uint32_t renormalize;
    // The backward needs only its k.
    ChoicePlan choice;
};

struct TopKSoftmaxTiling {
    TopKTiling router;
    // kFloat32 if token_expert_indices is wanted. Integers stream as floats do, bit for bit.
    FloatType positionsType;
};

// These follow the order of SCORES in mindspeed_ops/ops/moe/topk.py.
enum RouterScore : uint32_t { kSigmoidScore, kSoftmaxScore, kSqrtSoftplusScore, kRouterScores };

struct BiasedTopKTiling {
    TopKTiling router;
    RouterScore score;
    FloatType biasType;
    // What a group is padded to, to find its two best.
    uint32_t memberPitch;
    float scale;
};

}  // namespace mindspeed_ops
