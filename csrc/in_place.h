// An argument that a kernel changes.
#pragma once

#include <ATen/MemoryOverlap.h>

#include "operator.h"

namespace mindspeed_ops {

// Cores would race if one read from `other` what another writes. Not for meta tensors.
inline void ExpectApart(const char* op, const char* name, const at::Tensor& changed, const char* otherName,
                        const at::Tensor& other) {
    const at::MemOverlapStatus overlap = at::get_overlap_status(changed, other);
    TORCH_CHECK_VALUE(overlap != at::MemOverlapStatus::Full && overlap != at::MemOverlapStatus::Partial, op, ": ", name,
                      " changes in place, and must share no memory with ", otherName);
}

// Calls `launch` with a dense tensor of the same values, and leaves its result in `tensor`. Not for meta tensors.
template <typename Launcher>
void ChangeInPlace(const char* op, const char* name, const at::Tensor& tensor, Launcher launch) {
    TORCH_CHECK_VALUE(at::has_internal_overlap(tensor) != at::MemOverlap::Yes, op, ": ", name,
                      " changes in place, and its elements must not share memory; got strides ", tensor.strides());
    // Autograd notices a change to a tensor that it has saved by this count.
    tensor.unsafeGetTensorImpl()->bump_version();
    const at::Tensor dense = Dense(tensor);
    launch(dense);
    if (!dense.is_same(tensor)) tensor.copy_(dense);
}

}  // namespace mindspeed_ops
