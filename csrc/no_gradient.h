// An operator for inference.
#pragma once

#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include "operator.h"

namespace mindspeed_ops {

// A backward through its results raises, and names it. PyTorch's default would only warn.
template <auto function>
void ImplementWithoutGradient(torch::Library& library, const char* name) {
    Implement<function>(library, name);
    library.impl(name, torch::dispatch(c10::DispatchKey::Autograd, torch::autograd::autogradNotImplementedFallback()));
}

}  // namespace mindspeed_ops
