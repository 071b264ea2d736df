// Counting a batch's sequences, and checking cu_seqlens where that needs no wait for a device.
#pragma once

#include "operator.h"

namespace mindspeed_ops {

inline void CheckOffsets(const char* op, const at::Tensor& cuSeqlens, int64_t tokens) {
    const at::Tensor wide = cuSeqlens.to(at::kLong).contiguous();
    const c10::IntArrayRef offsets(wide.const_data_ptr<int64_t>(), wide.numel());
    TORCH_CHECK_VALUE(offsets.front() == 0 && offsets.back() == tokens, op, ": cu_seqlens must run from 0 to the ",
                      tokens, " tokens, got ", offsets.front(), " to ", offsets.back());
    const auto drop = std::is_sorted_until(offsets.begin(), offsets.end());
    TORCH_CHECK_VALUE(drop == offsets.end(), op, ": cu_seqlens must not decrease, got ", drop[-1], " then ", *drop);
}

// For x of [B, T, ...].
inline c10::SymInt CountSequences(const char* op, const at::Tensor& x, const OptionalTensor& cuSeqlens) {
    if (!cuSeqlens) return x.sym_size(0);
    ExpectDims(op, "cu_seqlens", *cuSeqlens, 1);
    TORCH_CHECK_VALUE(cuSeqlens->sym_size(0) > 0, op, ": cu_seqlens must have at least one entry, got none");
    TORCH_CHECK_VALUE(x.sym_size(0) == 1, op, ": with cu_seqlens, the batch must be 1, got shape ", x.sym_sizes());
    if (x.is_cpu() && cuSeqlens->is_cpu()) CheckOffsets(op, *cuSeqlens, x.size(1));
    return cuSeqlens->sym_size(0) - 1;
}

}  // namespace mindspeed_ops
