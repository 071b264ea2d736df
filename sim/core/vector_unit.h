// The code that touches data is compiled once for each instruction set, and one is chosen at run time.
#pragma once

#include "prefetch.h"
#include "sim/vector_instruction.h"

namespace mindspeed_sim {

struct VectorUnit {
    void (*compute)(const VectorInstruction&, Prefetcher&);
    // A copy that streams may bypass the cache, and then other threads see it only after a fence.
    void (*copy)(const CopyInstruction&, bool streams, Prefetcher&);
};

namespace DEFAULT {
extern const VectorUnit kUnit;
}
namespace AVX2 {
extern const VectorUnit kUnit;
}
namespace AVX512 {
extern const VectorUnit kUnit;
}

// Follows PyTorch's choice, so ATEN_CPU_CAPABILITY governs both.
VectorUnit SelectVectorUnit();

}  // namespace mindspeed_sim
