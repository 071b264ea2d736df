// MindSpeed's forms of the grouped GEMM: weights of [G, K, N], a bias, and groups given by their ends.
#include "aclnn_mindspeed_group_bias.h"
#include "gemm.h"
#include "in_place.h"

namespace mindspeed_ops::gmm {

constexpr const char* kAdd = "npu_groupmatmul_add_fp32";

const char* NameOf(bool totals) {
    return totals ? "npu_gmm" : "npu_gmm_v2";
}

void CheckGroups(const char* op, const char* name, const Tensor& groups, bool totals, const Tensor& x) {
    int64_t done = 0;
    for (const int64_t entry : EntriesOf(groups)) {
        const int64_t start = totals ? done : 0;
        TORCH_CHECK_VALUE(
            entry >= start && entry - start <= x.size(0) - done, op, ": ", name,
            totals ? " must hold running totals, which do not decrease," : " must hold counts, none negative,",
            " of at most the ", x.size(0), " rows of x, got ", entry, " after ", done, " rows");
        done += entry - start;
    }
}

void CheckProduct(const Tensor& x, const Tensor& weight, const Tensor& groups, bool totals) {
    TORCH_CHECK_TYPE(weight.dtype() == x.dtype(), NameOf(totals), ": the kernel takes a weight in the type of x, got ",
                     TypeName(weight.scalar_type()));
    CheckGroups(NameOf(totals), "group_list", groups, totals, x);
}

Tensor Forward(const Tensor& x, const Tensor& weight, const OptionalTensor& bias, const Tensor& groups, bool totals) {
    CheckProduct(x, weight, groups, totals);
    const Tensor y = Output(x, {x.sym_size(0), weight.sym_size(2)}, x.scalar_type());
    if (x.is_meta()) return y;
    OptionalTensor biasRows;
    if (bias) {
        biasRows = Output(x, y.sym_sizes(), bias->scalar_type());
        MINDSPEED_LAUNCH(aclnnMindspeedGroupBias, Dense(*bias), Dense(groups), y.size(0), totals, *biasRows);
    }
    gemm::Run(NameOf(totals), {{x, weight, y, biasRows, Grouping::kRowCounts, groups, totals}});
    return y;
}

// The gradient of the bias is wanted if it is given.
std::tuple<Tensor, Tensor, Tensor> Gradients(const Tensor& dy, const Tensor& x, const Tensor& weight,
                                             const OptionalTensor& bias, const Tensor& groups, bool totals, bool forX,
                                             bool forWeight) {
    CheckProduct(x, weight, groups, totals);
    const Tensor dx = OutputLike(x, forX), dweight = OutputLike(weight, forWeight);
    const Tensor dbias = OutputLike(bias.value_or(x), bias.has_value());
    if (x.is_meta()) return {dx, dweight, dbias};
    gemm::Run(NameOf(totals), {{dy, weight.transpose(1, 2), dx, {}, Grouping::kRowCounts, groups, totals},
                               {x.t(), dy, dweight, {}, Grouping::kDepthCounts, groups, totals}});
    if (bias) {
        // A row of ones sums each group's rows.
        const Tensor ones = dy.new_ones({1, dy.size(0)});
        gemm::Run(NameOf(totals), {{ones, dy, dbias.unsqueeze(1), {}, Grouping::kDepthCounts, groups, totals}});
    }
    return {dx, dweight, dbias};
}

void AddProducts(const Tensor& x, const Tensor& dy, const Tensor& groups, const Tensor& grad, bool totals) {
    if (grad.is_meta()) return;
    CheckGroups(kAdd, "grouplist", groups, totals, x);
    ExpectApart(kAdd, "grad", grad, {{"x", x}, {"dy", dy}, {"grouplist", groups}});
    gemm::RunInPlace(kAdd, {x.t(), dy, grad, grad, Grouping::kDepthCounts, groups, totals});
}

void Record(Recording& call) {
    call.Track(call.Result(0));
    call.Keep({"x", "weight", "group_list"});
    if (call.RequiresGrad("bias")) call.Keep({"bias"});
}

void Differentiate(Backward& call) {
    call.Give({"x", "weight", "bias"},
              call.Run("npu_gmm_backward",
                       {{"dy", call.Upstream(0)}, {"for_x", call.Needs("x")}, {"for_weight", call.Needs("weight")}}));
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    const std::vector<Limit> limits{{"N", 0, kMaxMatrixCols}, {"K", 0, kMaxMatrixCols}};
    Define<Forward>(
        library, "npu_gmm",
        "npu_gmm_forward(Tensor x, Tensor weight, Tensor? bias, Tensor group_list, bool running_totals) -> Tensor")
        .Limits(limits)
        .Differentiated({Record, Differentiate});
    DefineBackward<Gradients>(library,
                              "npu_gmm_backward(Tensor dy, Tensor x, Tensor weight, Tensor? bias, Tensor group_list, "
                              "bool running_totals, bool for_x, bool for_weight) -> (Tensor, Tensor, Tensor)");
    Define<AddProducts>(
        library, kAdd,
        "npu_groupmatmul_add(Tensor x, Tensor dy, Tensor grouplist, Tensor(a!) grad, bool running_totals) -> ()")
        .Limits(limits);
}

}  // namespace mindspeed_ops::gmm
