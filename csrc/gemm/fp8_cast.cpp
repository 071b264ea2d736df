#include "aclnn_mindspeed_fp8_cast.h"
#include "op_kernel/common/fp8_layout.h"
#include "op_kernel/common/layout.h"
#include "operator.h"

namespace mindspeed_ops::fp8_cast {

// A tile of `tileRows` by `tileCols` shares a scale. With no columns, it is a whole row.
std::tuple<Tensor, Tensor> Cast(const Tensor& x, int64_t tileRows, int64_t tileCols, bool powersOfTwo) {
    constexpr int64_t block = kFp8Block;
    TORCH_CHECK_VALUE((tileRows == 1 || tileRows == block) && (tileCols == block || tileCols == (tileRows != 1)),
                      "fp8_cast: a tile must be 1x128, 128x128, 128x1, or 1x0 for a row, got ", tileRows, "x",
                      tileCols);
    const auto count = [](const c10::SymInt& size, int64_t tile) { return (size + tile - 1) / tile; };
    const c10::SymInt across = tileCols == 0 ? x.sym_size(1).min(1) : count(x.sym_size(1), tileCols);
    const Tensor values = Output(x, x.sym_sizes(), at::kByte);
    const Tensor scales = Output(x, {count(x.sym_size(0), tileRows), across}, at::kFloat);
    if (x.is_meta() || x.numel() == 0) return {values, scales};

    if (tileCols == 0) tileCols = x.size(1);
    // With each tile as a row of its own, all copies are contiguous.
    const bool reshapes = tileRows == 1 && x.size(1) % tileCols == 0;
    const int64_t cols = reshapes ? tileCols : x.size(1);
    MINDSPEED_LAUNCH(aclnnMindspeedFp8Cast, Dense(x).view({-1, cols}), tileRows, tileCols, powersOfTwo,
                     values.view({-1, cols}), reshapes ? scales.view({-1, 1}) : scales);
    return {values, scales};
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<Cast>(library, "fp8_cast",
                 "fp8_cast(Tensor x, int tile_rows, int tile_cols, bool use_ue8m0) -> (Tensor, Tensor)")
        .Limits({{"K", 0, kMaxMatrixCols}});
}

}  // namespace mindspeed_ops::fp8_cast
