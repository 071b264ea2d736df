// What the binding tells a stage of the delta rule or of KDA, and the functions that launch one.
#pragma once

#include "../../common/cube/region.h"
#include "../../common/layout.h"

namespace mindspeed_ops {

constexpr uint32_t kDeltaChunk = 64;
constexpr uint32_t kMaxDeltaDim = 256;
// In the stages that take every chunk at once, each vector core alternates between this many tasks, so that it has work
// while the cube has the others. The turns of the delta rule's Prepare are short beside a hand-over, so it needs more.
constexpr uint32_t kShortTurnWays = 3;
constexpr uint32_t kLongTurnWays = 2;
// The vector cores invert a chunk's triangle in diagonal blocks of this size, and the cube joins those.
constexpr uint32_t kInverseBlock = 32;
// The delta rule's gradients take this many value heads of one key head at once, and add them up on chip.
constexpr uint32_t kHeadsAtOnce = 2;
// A scan keeps the columns of a state that it carries in UB. These are their most elements, and the most columns.
constexpr uint32_t kScanStateFloats = 128 * 128;
constexpr uint32_t kMaxScanCols = 128;
constexpr uint32_t kLeastScanCols = 32;
// A block alternates between up to this many scans.
constexpr uint32_t kMaxScanWays = 4;
// A scan's vector cores write a step's operands before they have heard of the steps that each way has under way, so the
// operands need this many more slots than there are ways.
constexpr uint32_t kScanSlotsAhead = 2;
// A token and head have these floats after their G: beta, and the factors that normalise k and q.
constexpr uint32_t kTokenScalars = 3;
// KDA pairs a chunk's tokens by halving it this many times. See kda/levels.h.
constexpr uint32_t kKdaLevels = 6;
// The cube may write only the blocks on a square's diagonal, which have this many columns.
constexpr uint32_t kDiagonalCols = 16;
// The pairs of KDA's first levels lie in those blocks.
constexpr uint32_t kKdaLowLevels = 4;

enum class DeltaStage : uint32_t { kKeyProducts, kPrepare, kScans, kGradients };

// The tensors that have gradients. An address of 0 is an absent tensor.
struct DeltaTensors {
    // [tokens, heads, K or V]
    uint64_t q;
    uint64_t k;
    uint64_t v;
    uint64_t o;
    // [tokens, value heads], and for KDA's g also K
    uint64_t g;
    uint64_t beta;
    // [sequences, value heads, K, V], floats
    uint64_t initialState;
    uint64_t finalState;
};

// The elements from one token to the next. The three may be columns of one wider tensor.
struct TokenStrides {
    int64_t q;
    int64_t k;
    int64_t v;
};

// What one stage leaves for the next, in the type of q unless it says otherwise. task.h has the symbols.
struct DeltaIntermediates {
    // Each value head has floats here: G [tokens, gate channels], and then [kTokenScalars, tokens]
    uint64_t gates;
    // [value heads, tokens, width]. Only the gradients need the first, and only they need the last in global memory.
    uint64_t inverses;
    uint64_t scores;
    uint64_t writes;
    uint64_t residuals;
    // [tokens / kDeltaChunk + 1, and then one for each sequence that is given one; value heads; K; V]
    uint64_t states;
    uint64_t dStates;
};

// Each is floats, unless it is for the cube to read. KDA has some once for each level.
struct PrepareRegions {
    Region keyPairs;    // K K^T
    Region queryPairs;  // Q K^T
    Region lengths;     // the diagonal blocks of Q Q^T
    // For the cube, each as a high and a low part.
    Region attention;  // scale (Q K^T) D
    Region inverse;    // T
    Region decayed;    // delta T, or for KDA delta K
    // -I, with which the cube finds the low part of a sum of its own.
    Region minusIdentity;
};

struct ScanRegions {
    // The cube reads these.
    Region keys;     // -beta gamma K
    Region queries;  // scale gamma Q
    Region betas;    // diag(beta), as a high and a low part
    Region state;    // where it is not kept
    // A chunk adds this to the state.
    Region increment;
};

struct GradientRegions {
    Region written;        // U, for the cube
    Region outputPairs;    // dO U^T
    Region residualPairs;  // dR U^T
    Region readByQueries;  // dO S^T
    Region readByKeys;     // dR S^T
    Region writtenByKeys;  // U dS'^T
    Region stateOverlaps;  // the diagonal blocks of S dS'^T
    Region pairGradients;  // M and N, for the cube
    Region dQWithin;       // M K
    Region dKWithin;       // M^T Q + (N + N^T) K
    // Sums over the value heads of one key head.
    Region dQSum;
    Region dKSum;
};

struct DeltaPlan {
    DeltaTensors values;
    DeltaTensors gradients;
    DeltaIntermediates kept;
    uint64_t cuSeqlens;
    TokenStrides strides;
    PrepareRegions prepare;
    ScanRegions scan;
    GradientRegions gradient;
    // Q and K for the cube, where it does not take them as they are given: KDA's decayed ones, or unit vectors.
    Region factors;
    SequenceLayout sequences;
    int64_t keyHeads;
    int64_t valueHeads;
    uint32_t keyDim;
    uint32_t valueDim;
    // 1, or K for KDA.
    uint32_t gateChannels;
    // A scan carries at most this many columns of a state.
    uint32_t scanCols;
    // The backward's two scans read nothing of each other's, so one launch may have both.
    bool scansForward;
    bool scansBackward;
    // This tells whether q and k stand for their unit vectors.
    bool normalise;
    uint32_t chunk;
    float scale;
    FloatType type;
    FloatType gType;
    FloatType betaType;
    FloatType oType;
    DeltaStage stage;
};

}  // namespace mindspeed_ops

extern "C" __attribute__((visibility("default"))) void mindspeed_catlass_delta_rule(
    const mindspeed_ops::DeltaPlan* plan, uint32_t blocks, void* stream);
extern "C" __attribute__((visibility("default"))) void mindspeed_catlass_kda(const mindspeed_ops::DeltaPlan* plan,
                                                                             uint32_t blocks, void* stream);
