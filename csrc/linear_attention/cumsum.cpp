#include "aclnn_mindspeed_chunk_local_cumsum.h"
#include "op_kernel/common/layout.h"
#include "operator.h"

namespace mindspeed_ops::cumsum {

// g is [B, T, H, D]. With `headFirst` it is a view of [B, H, T, D], and the result has that shape.
Tensor Cumsum(const Tensor& g, int64_t chunkSize, const OptionalTensor& cuSeqlens, bool reverse, double scale,
              bool headFirst, at::ScalarType type) {
    const Tensor x = headFirst ? g.transpose(1, 2) : g;
    const Tensor y = Output(x, x.sym_sizes(), type);
    if (x.is_meta() || x.numel() == 0) return y;

    // The kernel takes [planes, batch, length, cols].
    const std::vector<int64_t> shape = headFirst ? std::vector<int64_t>{x.size(0) * x.size(1), 1, x.size(2), -1}
                                                 : std::vector<int64_t>{1, x.size(0), x.size(1), -1};
    MINDSPEED_LAUNCH(aclnnMindspeedChunkLocalCumsum, Dense(x).view(shape), Dense(cuSeqlens), chunkSize, reverse, scale,
                     y.view(shape));
    return y;
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<Cumsum>(library, "chunk_local_cumsum",
                   "chunk_local_cumsum_kernel(Tensor g, int chunk_size, Tensor? cu_seqlens, bool reverse, float scale, "
                   "bool head_first, ScalarType dtype) -> Tensor")
        .Limits({{"H*D", 0, kMaxMatrixCols}});
}

}  // namespace mindspeed_ops::cumsum
