// What the binding tells the GEMM kernel, and the function that launches it.
#pragma once

#include "../common/cube/region.h"
#include "../common/layout.h"

namespace mindspeed_ops {

// The sides of a tile, which may lie either way.
constexpr uint32_t kGemmNarrowSide = 128;
constexpr uint32_t kGemmWideSide = 256;
// A third shape, for rows that just overflow the other two. L1 then holds only three steps of the narrow factor.
constexpr uint32_t kGemmSquarerRows = 160;
constexpr uint32_t kGemmSquarerCols = 192;
// A step in k. It copies whole 512-byte lines.
constexpr uint32_t kGemmDepth = 256;
// The vector cores fetch a tile's factors in pieces of this depth.
constexpr int64_t kGemmPieceDepth = 2 * kGemmDepth;
// A strip of a group's rows has at most this many.
constexpr int64_t kGemmStripRows = 512;
// A block gathers into at most this many slots for each GEMM.
constexpr uint32_t kGatherSlots = 2;
// L1 holds this many steps of a tile's narrow factor, and two of its wide one.
constexpr uint32_t kGemmStages = 4;
// A tile of the last wave is cut into at most this many parts.
constexpr uint32_t kGemmMostParts = 4;
// Each block passes the tiles that the cube cannot finish to the vector cores, through this many buffers.
constexpr uint32_t kGemmHandOvers = 2;

// A grouping says which products there are. From kRowCounts on, `groups` tells their sizes.
enum class Grouping : uint32_t {
    // Each group has its own a, b and d.
    kBatch,
    // One product whose columns are heads. In d, each has a gap between its left and its right part.
    kSplitHeads,
    // How many rows of a and d each b has, one group after another. The rows left over are zero.
    kRowCounts,
    // How many steps of k each d has, one group after another.
    kDepthCounts,
    // Each group uses only so many rows of its own a and d.
    kRowLimits,
    // Each row names its own b. A row with none is zero.
    kRowIndices,
};

// A sweep says how the blocks share the tiles. In all but waves, a block walks along a strip of tiles that have one
// factor in common.
enum class Sweep : uint32_t {
    kWaves,
    // Each product's strips run the way that suits its shape.
    kStrips,
    // A strip is some rows of d, and shares a.
    kAcross,
    // A strip is some columns of d, and shares b.
    kDown,
};

// The factor that a strip shares may be gathered: its stored row r is then row `rows[r]` of the operand. That serves
// kRowCounts with kAcross, and kDepthCounts with kAcross or kDown.
struct GemmGather {
    // This list of int32 may hold anything. It is absent if nothing is gathered.
    uint64_t rows;
    int64_t sourceRows;
    // A slot holds one strip's factor.
    Region ring;
};

struct GemmOperand {
    uint64_t address;
    // The pitch counts elements.
    int64_t pitch;
    int64_t groupStride;
    bool transposed;
};

struct HeadSplit {
    int64_t left;
    int64_t gap;
    int64_t right;
};

// d [m, n] = c + a [m, k] b [k, n]. c lies as d does, and may be d or absent.
struct GemmPlan {
    GemmOperand a;
    GemmOperand b;
    GemmOperand d;
    uint64_t c;
    uint64_t groups;
    // Two floats, both present or both absent. Their quotient scales d before it is rounded.
    uint64_t multiplier;
    uint64_t divisor;
    int64_t m;
    int64_t n;
    int64_t k;
    int64_t groupCount;
    // Above one, d is the sum of the products of this many of a's and b's groups.
    int64_t terms;
    int64_t indexBytes;
    HeadSplit heads;
    Grouping grouping;
    FloatType operandType;
    FloatType cType;
    FloatType dType;
    // Whether the cube itself adds to a d of floats, which is c.
    bool addsToD;
    // This tells whether `groups` holds where each group ends, in place of its count.
    bool runningTotals;
    // This tells whether the vector cores bring the factors into the L2 cache ahead of the cube.
    bool prefetches;
    // This tells whether tiles may have the third shape.
    bool hasSquarerTiles;
    // This tells whether the rows that kRowCounts leaves over stay unwritten.
    bool skipsRest;
    Sweep sweep;
    GemmGather gather;
};

// GEMMs of one operand type, of which neither reads what the other writes. A plan that is all zeros has no work.
struct GemmLaunch {
    GemmPlan plans[2];
    // The ring of float tiles for the vector cores, if any tile needs it.
    Region products;
};

}  // namespace mindspeed_ops

extern "C" __attribute__((visibility("default"))) void mindspeed_catlass_gemm(const mindspeed_ops::GemmLaunch* launch,
                                                                              uint32_t blocks, void* stream);
