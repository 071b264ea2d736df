// What the binding tells the kernel of the experts' activation, and the function that launches it.
#pragma once

#include "../../common/swiglu_constants.h"
#include "../../gemm/plan.h"

namespace mindspeed_ops {

// So many tiles may wait for the vector cores.
constexpr uint32_t kGluBacklog = 4;

// The first GEMM has a column for each of an expert's channels. The backward may have a second, for the cube alone.
struct ExpertGluPlan {
    GemmLaunch gemms;
    // These have a row for each slot, sorted by expert. The weights and their partial gradients are floats.
    uint64_t gateUp;
    uint64_t weights;
    uint64_t activations;
    uint64_t dgateUp;
    uint64_t partials;
    // It has a row of gate_up for each expert, or is absent.
    uint64_t bias;
    FloatType biasType;
    SwigluConstants constants;
    // This tells whether the channels of gate and up alternate. Otherwise they are the halves of a row.
    bool interleaved;
    bool isBackward;
};

}  // namespace mindspeed_ops

extern "C" __attribute__((visibility("default"))) void mindspeed_catlass_expert_glu(
    const mindspeed_ops::ExpertGluPlan* plan, uint32_t blocks, void* stream);
