#include "aclnn_mindspeed_chunk_local_cumsum.h"
#include "no_gradient.h"
#include "sequences.h"

namespace mindspeed_ops {
namespace {

using at::Tensor;

Tensor Cumsum(const Tensor& g, int64_t chunkSize, const OptionalTensor& cuSeqlens, bool reverse, double scale,
              bool headFirst, std::optional<at::ScalarType> outputType) {
    constexpr const char* op = "chunk_local_cumsum";
    TORCH_CHECK_VALUE(g.dim() == 3 || g.dim() == 4, op, ": g must have 3 or 4 dimensions, got ", g.sym_sizes());
    TORCH_CHECK_VALUE(chunkSize > 0, op, ": chunk_size must be above zero, got ", chunkSize);
    CountSequences(op, headFirst ? g.transpose(1, 2) : g, cuSeqlens);
    const Tensor y = Output(g, g.sym_sizes(), outputType.value_or(g.scalar_type()));
    if (g.is_meta() || g.numel() == 0) return y;

    // The kernel takes [planes, batch, length, cols].
    const std::vector<int64_t> shape = headFirst ? std::vector<int64_t>{g.size(0) * g.size(1), 1, g.size(2), -1}
                                                 : std::vector<int64_t>{1, g.size(0), g.size(1), -1};
    MINDSPEED_LAUNCH(aclnnMindspeedChunkLocalCumsum, Dense(g).view(shape), Dense(cuSeqlens), chunkSize, reverse, scale,
                     y.view(shape));
    return y;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    library.def(
        "chunk_local_cumsum(Tensor g, int chunk_size, Tensor? cu_seqlens=None, bool reverse=False, float scale=1.0, "
        "bool head_first=False, ScalarType? output_dtype=None) -> Tensor");
    ImplementWithoutGradient<Cumsum>(library, "chunk_local_cumsum");
}

}  // namespace mindspeed_ops
