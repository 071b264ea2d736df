#pragma once

#include "../../common/layout.h"

namespace mindspeed_ops {

struct CumsumTiling {
    SequenceLayout sequences;
    // Matrices of [tokens, cols] that follow each other, and have the same sequences.
    int64_t planes;
    int64_t cols;
    int64_t chunkSize;
    TileShape tile;
    // The tile as it lies in global memory.
    TileShape storedTile;
    // This tells whether global memory holds one matrix of [cols, tokens] instead.
    uint32_t transposed;
    uint32_t reverse;
    float scale;
    FloatType inType;
    FloatType outType;
};

}  // namespace mindspeed_ops
