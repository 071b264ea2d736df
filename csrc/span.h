// Passing a kernel a view whose rows are dense and evenly spaced, with no copy.
#pragma once

#include <optional>

#include "tensors.h"

namespace mindspeed_ops {

// The memory from the start of the first row to the end of the last, as one dimension.
struct RowSpan {
    at::Tensor elements;
    int64_t stride;
};

// The first `rowDims` dimensions count the rows. None if the tensor does not lie so. Not for meta tensors.
inline std::optional<RowSpan> SpanOfRows(const at::Tensor& tensor, int64_t rowDims) {
    int64_t width = 1;
    int64_t rows = 1;
    int64_t stride = 0;
    for (int64_t dim = tensor.dim() - 1; dim >= 0; --dim) {
        if (tensor.size(dim) == 1) continue;
        if (dim < rowDims && rows == 1) stride = tensor.stride(dim);
        if (tensor.stride(dim) != (dim < rowDims ? rows * stride : width)) return std::nullopt;
        (dim < rowDims ? rows : width) *= tensor.size(dim);
    }
    if (rows == 1) stride = width;
    if (tensor.numel() == 0 || stride < width) return std::nullopt;
    const at::Tensor elements = tensor.as_strided({(rows - 1) * stride + width}, {1});
    // An NPU tensor in a private format does not lie as its strides say.
    if (!elements.is_alias_of(tensor) || !Dense(elements).is_same(elements)) return std::nullopt;
    return RowSpan{elements, stride};
}

}  // namespace mindspeed_ops
