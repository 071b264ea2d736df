#include "aclnn_mindspeed_expert_product.h"
#include "aclnn_mindspeed_expert_reduce.h"
#include "block_copy.h"
#include "op_kernel/common/layout.h"

namespace mindspeed_ops::experts {

void CheckExpertIds(const char* op, const Tensor& ids, int64_t experts) {
    for (const int64_t id : EntriesOf(ids)) {
        TORCH_CHECK_VALUE(id >= -1 && id < experts, op, ": expert_ids must be -1 or name one of the ", experts,
                          " experts, got ", id);
    }
}

Tensor Product(const char* op, const Tensor& x, const Tensor& matrix, const Tensor& ids, const OptionalTensor& weights,
               c10::SymIntArrayRef shape) {
    const Tensor y = Output(x, shape, x.scalar_type());
    if (x.is_meta()) return y;
    CheckExpertIds(op, ids, matrix.size(0));
    MINDSPEED_LAUNCH(aclnnMindspeedExpertProduct, Dense(x), Dense(matrix), Dense(ids), Dense(weights), y);
    return y;
}

Tensor W13(const Tensor& hidden, const Tensor& w13, const Tensor& ids) {
    return Product("moe_w13", hidden, w13, ids, std::nullopt, {ids.sym_size(0), ids.sym_size(1), w13.sym_size(1)});
}

Tensor W2Reduce(const Tensor& act, const Tensor& w2, const Tensor& ids, const Tensor& weights) {
    return Product("moe_w2_reduce", act, w2, ids, weights, {ids.sym_size(0), w2.sym_size(1)});
}

Tensor ExactReduce(const Tensor& x, const Tensor& weights) {
    const Tensor y = Output(x, {x.sym_size(0), x.sym_size(2)}, x.scalar_type());
    if (!x.is_meta()) MINDSPEED_LAUNCH(aclnnMindspeedExpertReduce, Dense(x), Dense(weights), y);
    return y;
}

std::tuple<Tensor, Tensor> WeightGather(const Tensor& w13, const Tensor& w2, const Tensor& ids) {
    const auto outputFor = [&](const Tensor& weight) {
        std::vector<c10::SymInt> shape = ids.sym_sizes().vec();
        shape.insert(shape.end(), {weight.sym_size(1), weight.sym_size(2)});
        return Output(weight, shape, weight.scalar_type());
    };
    const Tensor first = outputFor(w13);
    const Tensor second = outputFor(w2);
    if (w13.is_meta()) return {first, second};

    CheckExpertIds("moe_weight_gather", ids, w13.size(0));
    Gather(PoolOf(w13), PoolOf(w2), Dense(ids).view({1, ids.numel()}), std::nullopt, 1, first, second);
    return {first, second};
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<W13>(library, "moe_w13", "moe_w13_kernel(Tensor hidden, Tensor w13, Tensor expert_ids) -> Tensor")
        .Limits({{"H", 0, kMaxMatrixCols}});
    Define<W2Reduce>(library, "moe_w2_reduce",
                     "moe_w2_reduce_kernel(Tensor act, Tensor w2, Tensor expert_ids, Tensor weights) -> Tensor")
        .Limits({{"I", 0, kMaxMatrixCols}});
    Define<ExactReduce>(library, "moe_exact_reduce",
                        "moe_exact_reduce_kernel(Tensor expert_out, Tensor weights) -> Tensor")
        .Limits({{"H", 0, kMaxMatrixCols}});
    Define<WeightGather>(library, "moe_weight_gather",
                         "moe_weight_gather_kernel(Tensor w13, Tensor w2, Tensor expert_ids) -> (Tensor, Tensor)");
}

}  // namespace mindspeed_ops::experts
