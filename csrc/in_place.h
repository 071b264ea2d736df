// An argument that a kernel changes.
#pragma once

#include <initializer_list>
#include <utility>

#include "tensors.h"

namespace mindspeed_ops {

// Each element has bytes of its own, which hold its value as it is. Every such argument passes this before its kernel.
void ExpectWritable(const std::string& op, const std::string& name, const Tensor& changed);

// Cores would race if one read from `others` what another writes. Views that only interleave pass. Not for meta
// tensors.
void ExpectApart(const char* op, const char* name, const Tensor& changed,
                 std::initializer_list<std::pair<const char*, OptionalTensor>> others);

// Calls `launch` with a dense tensor of the same values, and leaves its result in `tensor`.
template <typename Launcher>
void ChangeInPlace(const Tensor& tensor, Launcher launch) {
    const Tensor dense = Dense(tensor);
    launch(dense);
    if (!dense.is_same(tensor)) tensor.copy_(dense);
}

}  // namespace mindspeed_ops
