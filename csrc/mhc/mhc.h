// What the bindings of the hyper-connections share.
#pragma once

#include "op_kernel/mhc/tiling.h"
#include "operator.h"

namespace mindspeed_ops::mhc {

// The sizes of `tensor` without its last `dropped`, and then `added`.
inline std::vector<c10::SymInt> TokenShape(const Tensor& tensor, int64_t dropped, c10::SymIntArrayRef added = {}) {
    std::vector<c10::SymInt> shape = tensor.sym_sizes().slice(0, tensor.dim() - dropped).vec();
    shape.insert(shape.end(), added.begin(), added.end());
    return shape;
}

// [..., A, B] as a dense [tokens, A, B]. An output that is not wanted stays as it is.
inline Tensor Matrices(const Tensor& tensor, bool wanted = true) {
    if (!wanted) return tensor;
    return Dense(tensor).view(
        {c10::multiply_integers(tensor.sizes().slice(0, tensor.dim() - 2)), tensor.size(-2), tensor.size(-1)});
}

inline OptionalTensor Matrices(const OptionalTensor& tensor) {
    return tensor ? OptionalTensor(Matrices(*tensor)) : std::nullopt;
}

inline void CheckIterations(const char* op, int64_t iterations) {
    TORCH_CHECK_VALUE(iterations > 0, op, ": the number of iterations must be above zero, got ", iterations);
}

}  // namespace mindspeed_ops::mhc
