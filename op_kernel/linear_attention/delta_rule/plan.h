// What the binding tells a stage of the delta rule or of KDA, and the functions that launch one.
#pragma once

#include "../../common/cube/region.h"
#include "../../common/layout.h"

namespace mindspeed_ops {

constexpr uint32_t kDeltaChunk = 64;
constexpr uint32_t kMaxDeltaDim = 256;
// A core alternates between this many tasks, so that it has work while its partner has the other.
constexpr uint32_t kDeltaWays = 2;
// In the stages that take every chunk at once, each vector core has its own tasks.
constexpr uint32_t kChunkSlots = 2 * kDeltaWays;
// A scan keeps the columns of a state that it carries in UB. These are their most elements, and the most columns.
constexpr uint32_t kScanStateFloats = 128 * 128;
constexpr uint32_t kMaxScanCols = 128;
// A scan's vector cores write a step's operands before they have heard of the steps that each way has under way.
constexpr uint32_t kScanOperandSlots = kDeltaWays + 2;
// KDA pairs a chunk's tokens by halving it this many times. See kda/levels.h.
constexpr uint32_t kKdaLevels = 6;

enum class DeltaStage : uint32_t { kKeyProducts, kPrepare, kScan, kReverseScan, kGradients };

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

// What one stage leaves for the next, in the type of q unless it says otherwise. task.h has the symbols.
struct DeltaIntermediates {
    // Each value head has floats here: G [tokens, gate channels], and then beta [tokens]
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
    // For the cube, each as a high and a low part.
    Region attention;  // scale (Q K^T) D
    Region inverse;    // T^T
    Region decayed;    // (delta T)^T, or for KDA delta K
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
    Region outputPairs;    // dO U^T
    Region residualPairs;  // dR U^T
    Region readByQueries;  // dO S^T
    Region readByKeys;     // dR S^T
    Region writtenByKeys;  // U dS'^T
    Region pairGradients;  // M and N, for the cube
    Region dQWithin;       // M K
    Region dKWithin;       // M^T Q + (N + N^T) K
    // Sums over the value heads of one key head.
    Region pairGradientSums;
    Region dQSum;
    Region dKSum;
};

struct DeltaPlan {
    DeltaTensors values;
    DeltaTensors gradients;
    DeltaIntermediates kept;
    uint64_t cuSeqlens;
    // [tokens, key heads], floats. If present, q and k were normalised by these, and the gradients go through that.
    uint64_t qRstd;
    uint64_t kRstd;
    PrepareRegions prepare;
    ScanRegions scan;
    GradientRegions gradient;
    // KDA's decayed Q and K, for the cube.
    Region levelFactors;
    SequenceLayout sequences;
    int64_t keyHeads;
    int64_t valueHeads;
    uint32_t keyDim;
    uint32_t valueDim;
    // 1, or K for KDA.
    uint32_t gateChannels;
    // A scan carries this many columns of a state. The columns do not mix, so few heads can still fill the blocks.
    uint32_t scanCols;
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
