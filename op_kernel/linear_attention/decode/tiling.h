#pragma once

#include "../../common/layout.h"
#include "../convolution/tiling.h"
#include "../gates/tiling.h"

namespace mindspeed_ops {

constexpr uint32_t kMaxKeyDim = 256;
// A strip of a state fills at most a third of the unified buffer, which holds two.
constexpr uint32_t kMaxStateStripFloats = 16384;
// DeltaState adds up products this many rows at a time.
constexpr uint32_t kStateBandRows = 32;
constexpr uint32_t kMaxMappedKeyDim = 4096;
// The convolution's update holds five rows of a strip for each input that a state keeps.
constexpr uint32_t kMaxConvStateLength = 32;

// A pool of states, and the size of an entry of state_indices: 0 if there are none.
struct SlotLayout {
    int64_t slots;
    // Elements from one slot to the next.
    int64_t stride;
    int64_t indexBytes;
};

struct ConvUpdateTiling {
    ConvTiling conv;
    SlotLayout pool;
    // The window has room for this many tokens after the state.
    uint32_t spareRows;
};

// Serves the recurrent form, and the packed step as its case of one token a sequence.
struct RecurrenceTiling {
    SequenceLayout sequences;
    SlotLayout pool;
    int64_t valueHeads;
    // Value heads for each key head.
    int64_t group;
    int64_t valueDim;
    // A token's row of q or k, and of v, and the columns where its k and its v start.
    int64_t keyWidth;
    int64_t valueWidth;
    int64_t keyStart;
    int64_t valueStart;
    // The same tokens of one head: a whole q or k, a strip of v, and a gate.
    TileShape keyTile;
    TileShape valueTile;
    TileShape gateTile;
    float scale;
    uint32_t normalise;
    FloatType type;
    FloatType gType;
    FloatType betaType;
    FloatType aLogType;
    FloatType dtBiasType;
    FloatType initialType;
    FloatType finalType;
    // Only for KDA, whose g has a value for each channel of k. Unless `betaTop` is 0, it scales the sigmoid of beta.
    ChannelGateLayout channelGate;
    float betaTop;
};

struct QkMapTiling {
    // One for each token and key head.
    int64_t rows;
    int64_t group;
    TileShape tile;
    // So many of a row's `group` copies lie side by side in the buffer.
    uint32_t copies;
    FloatType type;
};

}  // namespace mindspeed_ops
