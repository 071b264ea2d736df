// The experts of a few tokens. moe_weight_gather is a block copy, and lies in paged.cpp.
#include "aclnn_mindspeed_expert_product.h"
#include "aclnn_mindspeed_expert_reduce.h"
#include "id_list.h"
#include "no_gradient.h"

namespace mindspeed_ops {
namespace {

using at::Tensor;

Tensor Product(const char* op, const Tensor& x, const Tensor& matrix, const Tensor& ids, const OptionalTensor& weights,
               c10::SymIntArrayRef shape) {
    const Tensor y = Output(x, shape, x.scalar_type());
    if (x.is_meta()) return y;
    CheckExpertIds(op, ids, matrix.size(0));
    MINDSPEED_LAUNCH(aclnnMindspeedExpertProduct, Dense(x), Dense(matrix), Dense(ids), Dense(weights), y);
    return y;
}

Tensor W13(const Tensor& hidden, const Tensor& w13, const Tensor& ids) {
    constexpr const char* op = "moe_w13";
    ExpectDims(op, "w13", w13, 3);
    ExpectDims(op, "expert_ids", ids, 2);
    ExpectShape(op, "hidden", hidden, {ids.sym_size(0), w13.sym_size(2)});
    return Product(op, hidden, w13, ids, std::nullopt, {ids.sym_size(0), ids.sym_size(1), w13.sym_size(1)});
}

Tensor W2Reduce(const Tensor& act, const Tensor& w2, const Tensor& ids, const Tensor& weights) {
    constexpr const char* op = "moe_w2_reduce";
    ExpectDims(op, "w2", w2, 3);
    ExpectDims(op, "expert_ids", ids, 2);
    ExpectShape(op, "act", act, {ids.sym_size(0), ids.sym_size(1), w2.sym_size(2)});
    ExpectShape(op, "weights", weights, ids.sym_sizes());
    return Product(op, act, w2, ids, weights, {ids.sym_size(0), w2.sym_size(1)});
}

Tensor ExactReduce(const Tensor& x, const Tensor& weights) {
    constexpr const char* op = "moe_exact_reduce";
    ExpectDims(op, "expert_out", x, 3);
    ExpectShape(op, "weights", weights, {x.sym_size(0), x.sym_size(1)});
    const Tensor y = Output(x, {x.sym_size(0), x.sym_size(2)}, x.scalar_type());
    if (!x.is_meta()) MINDSPEED_LAUNCH(aclnnMindspeedExpertReduce, Dense(x), Dense(weights), y);
    return y;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    library.def("moe_w13(Tensor hidden, Tensor w13, Tensor expert_ids) -> Tensor");
    library.def("moe_w2_reduce(Tensor act, Tensor w2, Tensor expert_ids, Tensor weights) -> Tensor");
    library.def("moe_exact_reduce(Tensor expert_out, Tensor weights) -> Tensor");
    ImplementWithoutGradient<W13>(library, "moe_w13");
    ImplementWithoutGradient<W2Reduce>(library, "moe_w2_reduce");
    ImplementWithoutGradient<ExactReduce>(library, "moe_exact_reduce");
}

}  // namespace mindspeed_ops
