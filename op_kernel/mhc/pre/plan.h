// What the binding tells the kernels of mhc_pre_sinkhorn and mhc_head, and the function that launches them.
#pragma once

#include "../../common/cube/region.h"
#include "../tiling.h"

namespace mindspeed_ops {

// A float factor goes to the cube as this many 16-bit matrices, one below the other.
constexpr uint32_t kMhcParts = 3;
// A product is at most this tall, which holds all the parts of all the mixes, and this wide.
constexpr uint32_t kMhcTileRows = 256;
constexpr uint32_t kMhcTileCols = 2 * kTokenLanes;
constexpr uint32_t kMhcForwardSlots = 2;
constexpr uint32_t kMhcBackwardSlots = 4;

enum class MhcStage : uint32_t { kSplitPhi, kCollapse, kCoefficients, kGradients };

// The shapes below have T tokens, M mixes, and W = N * D. An address is 0 if the stage, or the call, has no such
// tensor.
struct MhcPlan {
    MhcStage stage;
    uint64_t x;
    uint64_t phi;
    uint64_t alpha;
    uint64_t bias;
    // [T, D]: the result, or in the backward its gradient.
    uint64_t hIn;
    // [T, N], [T, N] and [T, N * N] in floats: pre, post and comb, or in the backward their gradients.
    uint64_t weights[3];
    // [M + 1, T] in floats: the mixes, and the norm's factor.
    uint64_t saved;
    // [3 M, W]: the parts of phi, or in the backward its terms.
    uint64_t phiParts;
    // [3 M, T] each: the parts and the terms of c, the gradient of the product before the norm.
    uint64_t cParts;
    uint64_t cTerms;
    // [N, 2, T] in floats: for each stream, the factors of dh_in and of x in dx.
    uint64_t factors;
    uint64_t dx;
    uint64_t dphi;
    // A row for each vector core.
    uint64_t dalpha;
    uint64_t dbias;
    // The ring of products for the vector cores.
    Region products;
    int64_t tokens;
    int64_t hidden;
    SinkhornLayout sinkhorn;
    TileShape strip;
    float normEps;
    // 1 / W.
    float meanFactor;
    FloatType type;
    FloatType phiType;
};

}  // namespace mindspeed_ops

extern "C" __attribute__((visibility("default"))) void mindspeed_catlass_mhc(const mindspeed_ops::MhcPlan* plan,
                                                                             uint32_t blocks, void* stream);
