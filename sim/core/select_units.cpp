#include <ATen/Version.h>

#include <string>

#include "cube_unit.h"
#include "vector_unit.h"

namespace mindspeed_sim {
namespace {

std::pair<VectorUnit, CubeUnit> SelectUnits() {
#if defined(__x86_64__)
    const std::string capability = at::get_cpu_capability();
    if (capability == "AVX512") return {AVX512::kUnit, AVX512::kCubeUnit};
    if (capability == "AVX2") return {AVX2::kUnit, AVX2::kCubeUnit};
#endif
    return {DEFAULT::kUnit, DEFAULT::kCubeUnit};
}

}  // namespace

VectorUnit SelectVectorUnit() {
    return SelectUnits().first;
}

const CubeUnit& Cube() {
    static const CubeUnit unit = SelectUnits().second;
    return unit;
}

}  // namespace mindspeed_sim
