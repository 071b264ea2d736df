#pragma once

#include "../../common/layout.h"

namespace mindspeed_ops {

// A slot is one of a token's k choices. Ids and rows are sorted and counted as floats, which are exact up to 2**24.
constexpr int64_t kMaxSlots = 1 << 24;
// The key of a slot that has no expert. Ids lie below it.
constexpr int32_t kNoExpert = (1 << 24) - 1;
// A core sorts the slots a chunk at a time, padded by one at least.
constexpr uint32_t kMaxChunkPitch = 1024;
// How many experts have bins where the caller does not say how many there are, and the most that it may say.
constexpr int64_t kDefaultBinnedExperts = 1024;
constexpr int64_t kMaxCountedExperts = 2048;
// After the experts' bins come one for the ids past them, one for kNoExpert, and the end of that.
constexpr uint32_t kExtraBins = 3;
// With many chunks, ids past the bins are sorted by these digits, the lowest first.
constexpr int32_t kDigitBits = 10;
constexpr int32_t kDigits = 3;
constexpr int32_t kWholeKey = -1;
// Tokens pass through two buffers of this size.
constexpr uint32_t kTokenTileBytes = 16 * 1024;

// The sort's first launch leaves the second one row of floats for each chunk, with these fields. All but the last
// have an entry for each slot.
enum ChunkField : uint32_t {
    kSlotKeys,
    // Where each slot stands once the chunk is sorted.
    kSlotPlaces,
    kSortedKeys,
    // For each bin, how many of the chunk's keys lie below it.
    kKeysBelow,
};

struct ChunkLayout {
    int64_t slots;
    int64_t chunks;
    // A chunk's row has this width.
    int64_t width;
    // Each field has this pitch.
    uint32_t pitch;
    uint32_t binnedExperts;
};

struct SlotSortTiling {
    ChunkLayout layout;
    uint32_t idBytes;
    // An id from this on has no expert.
    float idEnd;
    int32_t digit;
};

struct PermuteTiling {
    ChunkLayout layout;
    int64_t k;
    int64_t cols;
    int64_t keptRows;
    TileShape tile;
    FloatType type;
    uint32_t countedExperts;
    bool isDigitPass;
    bool hasDigitRows;
};

struct RouteTiling {
    ChunkLayout layout;
    int64_t k;
    FloatType weightType;
};

// A row's weight has a partial gradient for each so many channels of its expert.
constexpr int64_t kPartialChannels = kRepeatFloats;

struct RouteGradTiling {
    int64_t slots;
    int64_t partials;
    FloatType weightType;
};

struct UnpermuteTiling {
    int64_t tokens;
    int64_t k;
    int64_t cols;
    // The permuted matrix has this many rows.
    int64_t rows;
    int64_t idBytes;
    // This is a tile of permuted rows.
    TileShape tile;
    FloatType type;
    FloatType probsType;
    // In the backward, kAbsent if that gradient is not wanted.
    FloatType dprobsType;
};

}  // namespace mindspeed_ops
