#include <ATen/Version.h>

#include <string>

#include "vector_unit.h"

namespace mindspeed_sim {

VectorUnit SelectVectorUnit() {
#if defined(__x86_64__)
    const std::string capability = at::get_cpu_capability();
    if (capability == "AVX512") return AVX512::kUnit;
    if (capability == "AVX2") return AVX2::kUnit;
#endif
    return DEFAULT::kUnit;
}

}  // namespace mindspeed_sim
