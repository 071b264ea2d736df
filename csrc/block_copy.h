// Gathering blocks, of a cache or of experts. The kernel sees only bytes, so a tensor may have any type.
#pragma once

#include "aclnn_mindspeed_block_gather.h"
#include "operator.h"
#include "span.h"

namespace mindspeed_ops {

// A tensor's first dimension counts its blocks.
struct Pool {
    Tensor data;
    int64_t blocks;
    int64_t bytes;
    int64_t stride;
};

inline Tensor BytesOf(const Tensor& dense) {
    return dense.as_strided({dense.numel()}, {1}).view(at::kByte);
}

// Blocks that are dense stay where they are, whatever lies between them.
inline Pool PoolOf(const Tensor& tensor) {
    int64_t bytes = tensor.element_size();
    for (const int64_t size : tensor.sizes().slice(1)) bytes *= size;
    const auto span = SpanOfRows(tensor, 1);
    if (span) return {BytesOf(span->elements), tensor.size(0), bytes, span->stride * tensor.element_size()};
    return {BytesOf(Dense(tensor)), tensor.size(0), bytes, bytes};
}

inline void Gather(const Pool& first, const Pool& second, const Tensor& ids, const OptionalTensor& lengths,
                   int64_t blockTokens, const Tensor& firstOut, const Tensor& secondOut) {
    MINDSPEED_LAUNCH(aclnnMindspeedBlockGather, first.data, second.data, Dense(ids), Dense(lengths), first.blocks,
                     first.bytes, first.stride, second.blocks, second.bytes, second.stride, blockTokens,
                     BytesOf(firstOut), BytesOf(secondOut));
}

}  // namespace mindspeed_ops
