// What the cube's instructions compute. Like the vector unit, it is compiled once for each instruction set.
#pragma once

#include "pending_copies.h"

namespace mindspeed_sim {

// A pair is two steps of k in 32 bits.
constexpr int64_t kFractalPairs = kFractalSide / 2;

struct CubeUnit {
    void (*copyIn)(const FractalCopy&, PendingCopies&);
    // Finishes this many of the oldest.
    void (*finishCopies)(PendingCopies&, uint32_t count);
    void (*load)(const FractalLoad&);
    // Only Mmad can read L0B. So a fractal lies there as a CPU wants it: pair by pair, each with all 16 columns.
    void (*loadPairs)(const FractalLoad&);
    void (*multiply)(const CubeMultiply&, PendingCopies&);
    void (*copyOut)(const ResultCopy&);
    void (*copyToL1)(const ResultToL1&);
};

namespace DEFAULT {
extern const CubeUnit kCubeUnit;
}
namespace AVX2 {
extern const CubeUnit kCubeUnit;
}
namespace AVX512 {
extern const CubeUnit kCubeUnit;
}

// The one for this CPU.
const CubeUnit& Cube();

}  // namespace mindspeed_sim
