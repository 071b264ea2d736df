// How the sort by expert cuts its slots into chunks. The binding needs this too: it allocates a row for each chunk.
#pragma once

#include <algorithm>

#include "../../op_kernel/moe/permute/tiling.h"
#include "../common/ceil_div.h"
#include "../common/sort.h"

namespace mindspeed_ops {

// The core that places a chunk also copies its rows, of `cols` elements.
inline int64_t CountChunks(int64_t slots, int64_t cols, int64_t cores) {
    constexpr int64_t kMinChunkElements = 16384, kMostSlots = kMaxChunkPitch - 1;
    const int64_t fewest = CeilDiv(slots, kMostSlots);
    if (fewest > cores) return CeilDiv(fewest, cores) * cores;
    return std::max({int64_t{1}, fewest, std::min({slots, slots * cols / kMinChunkElements, cores})});
}

// `experts` is negative if the caller has not said how many there are.
inline ChunkLayout LayOutChunks(int64_t slots, int64_t chunks, int64_t experts) {
    constexpr int64_t kLineFloats = kCacheLineBytes / sizeof(float);
    const uint32_t pitch = SortPitch(CeilDiv(slots, chunks) + 1);
    const int64_t binned = experts < 0 ? kDefaultBinnedExperts : experts;
    const int64_t width = CeilDiv(kKeysBelow * pitch + binned + kExtraBins, kLineFloats) * kLineFloats;
    return {slots, chunks, width, pitch, static_cast<uint32_t>(binned)};
}

}  // namespace mindspeed_ops
