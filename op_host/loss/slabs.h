// How the LM head lays out its logits' 16-bit gradient. The binding needs this too: it multiplies the slabs.
#pragma once

#include "../../op_kernel/loss/tiling.h"
#include "../common/ceil_div.h"

namespace mindspeed_ops::loss {

// The cube loads rows that lie 65536 elements or more apart one at a time, four times slower, so a wide vocabulary is
// cut into slabs. Those also split the one long sum of hidden's gradient, whose few tiles would leave cubes idle. With
// a multiple of three, a chunk of 1024 tokens makes whole waves on 24 cubes.
inline Slabs SlabsOf(int64_t classes) {
    constexpr int64_t kLeastCut = 32768, kMostInSlab = 61440, kLine = kCacheLineBytes / 2;
    const int64_t count = classes < kLeastCut ? 1 : 3 * CeilDiv(classes, 3 * kMostInSlab);
    const int64_t each = count == 1 ? classes : classes / count / kLine * kLine;
    return {count, each, CeilDiv(classes - (count - 1) * each, kLine) * kLine};
}

}  // namespace mindspeed_ops::loss
