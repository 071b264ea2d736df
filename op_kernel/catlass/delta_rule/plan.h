// What the binding tells a stage of the delta rule, and the function that launches one.
#pragma once

#include "../../common/layout.h"

namespace mindspeed_ops {

constexpr uint32_t kDeltaChunk = 64;
constexpr uint32_t kMaxDeltaDim = 256;
// A block works on this many tasks at once: two for each vector core, which alternate with the cube.
constexpr uint32_t kDeltaSlots = 4;
// A slot's workspace is panels and squares of floats. A panel has a chunk's rows of the largest of the chunk, K and V.
constexpr uint32_t kDeltaPanels = 9;
constexpr uint32_t kDeltaSquares = 8;
// The squares start after this many panels. Only the scans use more panels, and they use no squares.
constexpr uint32_t kPanelsBesideSquares = 6;
// For each head, rows over all tokens: G, beta, and the share of dg that comes through the state's decay.
constexpr uint32_t kDeltaGateRows = 3;

enum class DeltaStage : uint32_t { kKeyProducts, kPrepare, kScan, kOutput, kReverseScan, kGradients };

// The tensors that have gradients. An address of 0 is an absent tensor.
struct DeltaTensors {
    // [tokens, heads, K or V]
    uint64_t q;
    uint64_t k;
    uint64_t v;
    uint64_t o;
    // [tokens, value heads]
    uint64_t g;
    uint64_t beta;
    // [sequences, value heads, K, V], floats
    uint64_t initialState;
    uint64_t finalState;
};

struct DeltaPlan {
    DeltaTensors values;
    DeltaTensors gradients;
    uint64_t cuSeqlens;
    // Between the stages: [value heads, kDeltaGateRows, tokens], floats
    uint64_t gates;
    // [value heads, tokens, width], in the type of q. See task.h.
    uint64_t inverse;
    uint64_t scores;
    uint64_t writes;
    uint64_t residuals;
    uint64_t dResiduals;
    // [tokens / kDeltaChunk + 1, and then one for each initial state; value heads; K; V], in the type of q
    uint64_t states;
    uint64_t workspace;
    SequenceLayout sequences;
    int64_t keyHeads;
    int64_t valueHeads;
    uint32_t keyDim;
    uint32_t valueDim;
    uint32_t chunk;
    uint32_t panelFloats;
    uint32_t slotFloats;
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
