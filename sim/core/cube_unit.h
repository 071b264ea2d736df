// What the cube's instructions compute. Like the vector unit, it is compiled once for each instruction set.
#pragma once

#include "sim/cube_instruction.h"

namespace mindspeed_sim {

struct CubeUnit {
    void (*copyIn)(const FractalCopy&);
    void (*load)(const FractalLoad&);
    void (*multiply)(const CubeMultiply&);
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
