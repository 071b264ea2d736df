// Checking what an index tensor holds, where that needs no wait for a device.
#pragma once

#include <vector>

#include "operator.h"

namespace mindspeed_ops {

// The entries of a CPU tensor, in row-major order.
inline std::vector<int64_t> EntriesOf(const char* op, const char* name, const at::Tensor& ids) {
    const at::ScalarType type = ids.scalar_type();
    TORCH_CHECK_TYPE(type == at::kInt || type == at::kLong, op, ": ", name, " must be int32 or int64, got ", type);
    const at::Tensor dense = ids.contiguous();
    if (type == at::kInt) return {dense.const_data_ptr<int32_t>(), dense.const_data_ptr<int32_t>() + dense.numel()};
    return {dense.const_data_ptr<int64_t>(), dense.const_data_ptr<int64_t>() + dense.numel()};
}

inline void CheckExpertIds(const char* op, const at::Tensor& ids, int64_t experts) {
    if (!ids.is_cpu()) return;
    for (const int64_t id : EntriesOf(op, "expert_ids", ids)) {
        TORCH_CHECK_VALUE(id >= -1 && id < experts, op, ": expert_ids must be -1 or name one of the ", experts,
                          " experts, got ", id);
    }
}

}  // namespace mindspeed_ops
