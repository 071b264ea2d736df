// What an operator's binding is made of.
//
// One function serves as the kernel and as its fake: it checks the arguments and allocates the outputs with symbolic
// sizes, and launches unless the tensors are meta. The checks here keep direct callers of torch.ops inside their
// buffers; the Python functions check first, in the user's terms.
#pragma once

#include <torch/library.h>

#include "device.h"
#include "launch.h"

namespace mindspeed_ops {

template <auto function>
void Implement(torch::Library& library, const char* name) {
    using Function = c10::CompileTimeFunctionPointer<std::remove_pointer_t<decltype(function)>, function>;
    library.impl(name, torch::dispatch(device::DispatchKey(), Function()));
    library.impl(name, torch::dispatch(c10::DispatchKey::Meta, Function()));
}

inline void ExpectShape(const char* op, const char* name, const OptionalTensor& tensor, c10::SymIntArrayRef shape) {
    if (!tensor) return;
    TORCH_CHECK_VALUE(tensor->sym_sizes() == shape, op, ": ", name, " must have shape ", shape, ", got ",
                      tensor->sym_sizes());
}

inline void ExpectDims(const char* op, const char* name, const at::Tensor& tensor, int64_t dims) {
    TORCH_CHECK_VALUE(tensor.dim() == dims, op, ": ", name, " must have ", dims, " dimensions, got ",
                      tensor.sym_sizes());
}

// An output on the device of `like`. One that is not wanted has the shape [0].
inline at::Tensor Output(const at::Tensor& like, c10::SymIntArrayRef shape, at::ScalarType type, bool wanted = true) {
    const c10::SymInt none = 0;
    return device::Empty(wanted ? shape : c10::SymIntArrayRef(none), like.options().dtype(type));
}

inline at::Tensor Dense(const at::Tensor& tensor) {
    return device::Plain(tensor).contiguous();
}

inline OptionalTensor Dense(const OptionalTensor& tensor) {
    return tensor ? OptionalTensor(Dense(*tensor)) : std::nullopt;
}

}  // namespace mindspeed_ops
