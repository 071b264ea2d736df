// A whole mixture of experts: the sort, both grouped products with the SwiGLU between them, and the sum.
//
// The router's weights scale the narrow activations, so the sum and its gradient only move rows.
#include "aclnn_mindspeed_route_rows.h"
#include "aclnn_mindspeed_route_rows_grad.h"
#include "aclnn_mindspeed_slot_sort.h"
#include "aclnn_mindspeed_token_unpermute.h"
#include "aclnn_mindspeed_token_unpermute_grad.h"
#include "gemm/gemm.h"
#include "op_host/moe/slot_chunks.h"
#include "op_kernel/moe/glu/plan.h"

namespace mindspeed_ops::mixture {

using gemm::Gemm;

constexpr const char* kOp = "moe_experts";
// A ring's slot counts its bytes in 32 bits.
constexpr int64_t kMostChannels = 1 << 20;

struct Activation {
    OptionalTensor bias;
    double alpha;
    double limit;
    double upBias;
    bool interleaved;
};

// The slots, sorted by expert into rows. Those with no expert come last, and nothing reads or writes their rows.
struct Routes {
    // Each slot's row, or a negative number if it has no expert.
    Tensor sources;
    Tensor rowTokens;
    Tensor rowWeights;
    Tensor counts;
};

// Tokens as a product takes them: copied to their rows, or else with the list by which it gathers them.
struct SortedTokens {
    Tensor matrix;
    OptionalTensor rows = {};
};

void CheckSizes(const Tensor& w2) {
    for (const c10::SymInt& size : w2.sym_sizes().slice(1)) {
        const c10::SymBool fits = (size % kPitchMultiple).sym_eq(0) & size.sym_gt(0) & size.sym_le(kMostChannels);
        TORCH_CHECK_VALUE(fits.expect_true(__FILE__, __LINE__), kOp, ": the kernel takes H and I in multiples of ",
                          kPitchMultiple, " up to ", kMostChannels, ", got ", size);
    }
}

void Sort(const Tensor& ids, const Tensor& weights, const Routes& routes) {
    // Listing a row takes about as long as copying one of this width.
    constexpr int64_t kListedCols = 512;
    const int64_t slots = ids.numel(), experts = routes.counts.size(0);
    const int64_t count = CountChunks(slots, kListedCols, device::CoresOfStream(ids.device().index()).vector);
    const Tensor chunks = Output(ids, {count, LayOutChunks(slots, count, experts).width}, at::kFloat);
    MINDSPEED_LAUNCH(aclnnMindspeedSlotSort, Dense(ids), OptionalTensor(), count, experts, int64_t{kWholeKey}, chunks,
                     Output(ids, {count}, at::kFloat));
    MINDSPEED_LAUNCH(aclnnMindspeedRouteRows, Dense(weights), chunks, experts, routes.sources, routes.rowTokens,
                     routes.rowWeights, routes.counts);
}

Tensor RowsFor(const Routes& routes, const Tensor& like, const c10::SymInt& cols, bool wanted = true) {
    return Output(like, {routes.rowTokens.sym_size(0), cols}, like.scalar_type(), wanted);
}

// `copy` has a row for each slot, or is empty if the products are to gather.
SortedTokens Spread(const Tensor& tokens, const Routes& routes, const Tensor& copy) {
    if (copy.numel() == 0) return {Dense(tokens), routes.rowTokens};
    MINDSPEED_LAUNCH(aclnnMindspeedTokenUnpermuteGrad, Dense(tokens), routes.sources, OptionalTensor(),
                     OptionalTensor(), copy.size(0), copy, Output(tokens, {}, tokens.scalar_type(), false));
    return {copy};
}

void SumRows(const Tensor& rows, const Routes& routes, const Tensor& tokens) {
    MINDSPEED_LAUNCH(aclnnMindspeedTokenUnpermute, rows, routes.sources, OptionalTensor(), tokens);
}

// Each expert's rows times its matrix.
Gemm ByRows(const SortedTokens& a, const Tensor& matrices, const Tensor& d, const Routes& routes) {
    Gemm product{a.matrix, matrices, d, {}, Grouping::kRowCounts, routes.counts};
    product.aRows = a.rows;
    product.skipsRest = true;
    return product;
}

// d[e] = left^T right, over the rows of expert e. d may be a transposed view, and is empty if it is not wanted.
Gemm ByDepth(const SortedTokens& left, const SortedTokens& right, const Tensor& d, const Routes& routes) {
    if (d.numel() == 0) return {d, d, d};
    if (!d.is_contiguous()) return ByDepth(right, left, d.mT(), routes);
    Gemm product{left.matrix.t(), right.matrix, d, {}, Grouping::kDepthCounts, routes.counts};
    product.aRows = left.rows;
    product.bRows = right.rows;
    return product;
}

// Autograd would copy a gradient whose strides differ from its parameter's.
Tensor GradientFor(const Tensor& matrices, bool wanted) {
    const bool isTransposed = wanted && matrices.sym_stride(1) == 1;
    return isTransposed ? OutputLike(matrices.mT()).mT() : OutputLike(matrices, wanted);
}

ExpertGluPlan PlanGlu(DirectCall& call, const Activation& activation, const Routes& routes) {
    ExpertGluPlan plan{};
    plan.weights = call.Reads("the weights", routes.rowWeights);
    plan.bias = call.Reads("the bias", Dense(activation.bias));
    plan.biasType = call.TypeOf("w13_bias", activation.bias);
    plan.constants = {static_cast<float>(activation.alpha), static_cast<float>(activation.limit),
                      static_cast<float>(activation.upBias)};
    plan.interleaved = activation.interleaved;
    return plan;
}

void Activate(const Gemm& gateUp, const Activation& activation, const Routes& routes, const Tensor& activations) {
    DirectCall call(kOp, activations);
    ExpertGluPlan plan = PlanGlu(call, activation, routes);
    const int64_t blocks = gemm::PlanLaunch(call, kOp, {gateUp}, plan.gemms);
    plan.gemms.plans[0].n /= 2;
    plan.gateUp = plan.gemms.plans[0].d.address;
    plan.activations = call.Writes("the activations", activations);
    if (blocks > 0) call.Launch(MINDSPEED_CATLASS(expert_glu), plan, blocks);
}

using Results = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>;

Results Forward(const Tensor& hidden, const Tensor& w13, const Tensor& w2, const Tensor& ids, const Tensor& weights,
                const OptionalTensor& bias, double alpha, double limit, double upBias, bool interleaved, bool gathers) {
    CheckSizes(w2);
    const c10::SymInt slots = ids.sym_numel();
    const Routes routes{Output(ids, ids.sym_sizes(), at::kInt), Output(ids, {slots}, at::kInt),
                        Output(ids, {slots}, at::kFloat), Output(ids, {w2.sym_size(0)}, at::kInt)};
    const Tensor y = OutputLike(hidden), permuted = RowsFor(routes, hidden, gathers ? 0 : hidden.sym_size(1));
    const Tensor gateUp = RowsFor(routes, hidden, w13.sym_size(1)),
                 activations = RowsFor(routes, hidden, w2.sym_size(2));
    if (!y.is_meta()) {
        Sort(ids, weights, routes);
        Activate(ByRows(Spread(hidden, routes, permuted), w13.mT(), gateUp, routes),
                 {bias, alpha, limit, upBias, interleaved}, routes, activations);
        const Tensor rows = RowsFor(routes, hidden, hidden.size(1));
        gemm::Run(kOp, {ByRows({activations}, w2.mT(), rows, routes)});
        SumRows(rows, routes, y);
    }
    return {y, permuted, gateUp, activations, routes.sources, routes.rowTokens, routes.rowWeights, routes.counts};
}

// Returns the gradient of gate_up, and fills those of w2 and of the router's weights that are not empty.
Tensor ThroughActivation(const SortedTokens& dy, const Tensor& w2, const Tensor& gateUp, const Tensor& activations,
                         const Activation& activation, const Routes& routes, const Tensor& dw2,
                         const Tensor& dweights) {
    const Tensor dgateUp = OutputLike(gateUp);
    const Tensor partials = Output(gateUp, {gateUp.size(0), CeilDiv(w2.size(2), kPartialChannels)}, at::kFloat);
    DirectCall call(kOp, gateUp);
    ExpertGluPlan plan = PlanGlu(call, activation, routes);
    // The first product goes to the vector cores, so its d gives only a shape.
    const int64_t blocks = gemm::PlanLaunch(
        call, kOp, {ByRows(dy, w2, dgateUp.narrow(1, 0, w2.size(2)), routes), ByDepth(dy, {activations}, dw2, routes)},
        plan.gemms);
    Workspace(blocks).Add(plan.gemms.products, kGluBacklog, gemm::kHandOverBytes).Allocate(call, gateUp);
    plan.gateUp = call.Reads("gate_up", Dense(gateUp));
    plan.dgateUp = call.Writes("the gradient of gate_up", dgateUp);
    plan.partials = dweights.numel() == 0 ? 0 : call.Writes("the partial gradients", partials);
    plan.isBackward = true;
    call.Launch(MINDSPEED_CATLASS(expert_glu), plan, blocks);
    if (dweights.numel() > 0) MINDSPEED_LAUNCH(aclnnMindspeedRouteRowsGrad, routes.sources, partials, dweights);
    return dgateUp;
}

// A gradient is wanted if what only it reads is given: `hidden` or `permuted` for w13, `activations` for w2, and
// `weights` for themselves.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> Gradients(
    const Tensor& dy, const OptionalTensor& hidden, const OptionalTensor& permuted, const Tensor& w13, const Tensor& w2,
    const OptionalTensor& weights, const OptionalTensor& bias, const Tensor& gateUp, const OptionalTensor& activations,
    const Tensor& sources, const Tensor& rowTokens, const Tensor& rowWeights, const Tensor& counts, double alpha,
    double limit, double upBias, bool interleaved, bool gathers, bool forHidden, bool forBias) {
    CheckSizes(w2);
    TORCH_CHECK_VALUE(!forBias || bias, "moe_experts_backward: for_bias needs w13_bias");
    const Tensor dhidden = OutputLike(dy, forHidden), dweights = OutputLike(weights.value_or(dy), weights.has_value());
    const Tensor dw13 = GradientFor(w13, hidden || permuted), dw2 = GradientFor(w2, activations.has_value());
    const Tensor dbias = OutputLike(bias.value_or(dy), forBias);
    if (dy.is_meta()) return {dhidden, dw13, dw2, dweights, dbias};
    if (sources.numel() == 0) return {dhidden.zero_(), dw13.zero_(), dw2.zero_(), dweights, dbias.zero_()};

    const Routes routes{Dense(sources), Dense(rowTokens), Dense(rowWeights), Dense(counts)};
    const Tensor dgateUp = ThroughActivation(Spread(dy, routes, RowsFor(routes, dy, gathers ? 0 : dy.size(1))), w2,
                                             gateUp, activations.value_or(gateUp),
                                             {bias, alpha, limit, upBias, interleaved}, routes, dw2, dweights);
    const SortedTokens x =
        hidden ? SortedTokens{Dense(*hidden), routes.rowTokens} : SortedTokens{permuted.value_or(dy)};
    const Tensor rows = RowsFor(routes, dy, dy.size(1), forHidden);
    gemm::Run(kOp, {ByRows({dgateUp}, w13, rows, routes), ByDepth({dgateUp}, x, dw13, routes)});
    if (forHidden) SumRows(rows, routes, dhidden);
    // A column of ones sums each expert's rows.
    if (forBias) gemm::Run(kOp, {ByDepth({dy.new_ones({gateUp.size(0), 1})}, {dgateUp}, dbias.unsqueeze(1), routes)});
    return {dhidden, dw13, dw2, dweights, dbias};
}

void Record(Recording& call) {
    call.Track(call.Result(0));
    call.Keep({"w13", "w2", "w13_bias", "gate_up", "sources", "row_tokens", "row_weights", "counts"});
    if (call.RequiresGrad("w13")) call.Keep({call["gathers"].toBool() ? "hidden" : "permuted"});
    if (call.RequiresGrad("w2")) call.Keep({"activations"});
    if (call.RequiresGrad("weights")) call.Keep({"weights"});
    call.KeepDependence();
}

void Differentiate(Backward& call) {
    const auto givenFor = [&](const char* wanted, const char* name) {
        return std::pair<std::string_view, c10::IValue>(name, call.Needs(wanted) ? call[name] : c10::IValue());
    };
    call.Give({"hidden", "w13", "w2", "weights", "w13_bias"},
              call.Run("moe_experts_backward", {{"dy", call.Upstream(0)},
                                                givenFor("w13", "hidden"),
                                                givenFor("w13", "permuted"),
                                                givenFor("w2", "activations"),
                                                givenFor("weights", "weights"),
                                                {"for_hidden", call.Needs("hidden")},
                                                {"for_bias", call.Needs("w13_bias")}}));
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<Forward>(
        library, kOp,
        "moe_experts_forward(Tensor hidden, Tensor w13, Tensor w2, Tensor expert_ids, Tensor weights, "
        "Tensor? w13_bias, float alpha, float limit, float up_bias, bool interleaved, bool gathers) -> "
        "(Tensor y, Tensor permuted, Tensor gate_up, Tensor activations, Tensor sources, Tensor row_tokens, "
        "Tensor row_weights, Tensor counts)")
        .Limits({{"H", 1, kMostChannels}, {"I", 1, kMostChannels}, {"T*K", 0, kMaxSlots}, {"E", 0, kMaxCountedExperts}})
        .Differentiated({Record, Differentiate});
    DefineBackward<Gradients>(
        library,
        "moe_experts_backward(Tensor dy, Tensor? hidden, Tensor? permuted, Tensor w13, Tensor w2, Tensor? weights, "
        "Tensor? w13_bias, Tensor gate_up, Tensor? activations, Tensor sources, Tensor row_tokens, Tensor row_weights, "
        "Tensor counts, float alpha, float limit, float up_bias, bool interleaved, bool gathers, bool for_hidden, "
        "bool for_bias) -> (Tensor, Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace mindspeed_ops::mixture
