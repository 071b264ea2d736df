// A direct launch. g++ has no kernel<<<blocks, control, stream>>>(argument), so the build rewrites it to this.
#pragma once

#include <cstdint>
#include <vector>

#include "sim/launch.h"

namespace mindspeed_sim {

// A direct launch passes bare addresses. This tells checked mode and the estimate which tensors the launches that this
// thread makes next may use.
MINDSPEED_SIM_API void DeclareArguments(std::vector<Argument> arguments);

// As on a chip, it says nothing if the stream refuses the launch.
MINDSPEED_SIM_API void Submit(Launch launch, void* stream);

// Every directly launched kernel of ours is __mix__(1, 2), which the rewrite makes sure of.
template <typename Parameter>
auto Direct(const char* name, void (*kernel)(Parameter), uint32_t blocks, std::nullptr_t, void* stream) {
    return [=](const Parameter& argument) {
        Submit({name, [=](uint8_t* const*) { kernel(argument); }, {}, blocks, 0, true}, stream);
    };
}

}  // namespace mindspeed_sim
