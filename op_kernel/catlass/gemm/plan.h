// What the binding tells the GEMM kernel, and the function that launches it.
#pragma once

#include "../../common/layout.h"
#include "../common/region.h"

namespace mindspeed_ops {

constexpr uint32_t kGemmTileRows = 128;
constexpr uint32_t kGemmTileCols = 256;
// A step in k. It copies whole 512-byte lines.
constexpr uint32_t kGemmDepth = 256;
// Each block passes the tiles that the cube cannot finish to the vector cores, through this many buffers.
constexpr uint32_t kGemmHandOvers = 2;

// What `groups` holds, and so which products there are.
enum class Grouping : uint32_t {
    kNone,
    // How many rows of a and d each b has, one group after another. The rows left over are zero.
    kRowCounts,
    // How many steps of k each d has, one group after another.
    kDepthCounts,
    // How many of its own a's and d's rows each group uses.
    kRowLimits,
    // Which b each row has. A row with none is zero.
    kRowIndices,
};

struct GemmOperand {
    uint64_t address;
    // In elements.
    int64_t pitch;
    int64_t groupStride;
    bool transposed;
};

// d [m, n] = c + a [m, k] b [k, n]. c and d are dense, and c may be absent.
struct GemmPlan {
    GemmOperand a;
    GemmOperand b;
    uint64_t c;
    uint64_t d;
    uint64_t groups;
    // The ring of float tiles for the vector cores, if any tile needs it.
    Region products;
    int64_t m;
    int64_t n;
    int64_t k;
    int64_t groupCount;
    int64_t indexBytes;
    Grouping grouping;
    FloatType operandType;
    FloatType cType;
    FloatType dType;
    // Whether all of k fits L1. A block then goes down one column of tiles, and its part of b stays there.
    bool shallow;
    // Adds to a d of floats, with no c.
    bool addToD;
};

}  // namespace mindspeed_ops

extern "C" __attribute__((visibility("default"))) void mindspeed_catlass_gemm(const mindspeed_ops::GemmPlan* plan,
                                                                              uint32_t blocks, void* stream);
