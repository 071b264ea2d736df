// mhc_pre_sinkhorn, and mhc_head as its case with only `pre` and no iterations.
#include "aclnn_mindspeed_mhc_post_grad.h"
#include "mhc.h"
#include "op_host/mhc/mhc_strips.h"
#include "op_kernel/mhc/pre/plan.h"
#include "partials.h"
#include "workspace.h"

namespace mindspeed_ops::mhc::pre {

constexpr const char* kPre = "mhc_pre_sinkhorn";
constexpr const char* kHead = "mhc_head";

// One call's dense inputs and sizes, for each of its launches.
struct Connection {
    const char* op;
    Tensor x;
    Tensor phi;
    Tensor alpha;
    Tensor bias;
    int64_t iterations;
    double hcEps;
    double normEps;

    int64_t Tokens() const { return x.size(0); }
    int64_t Streams() const { return x.size(1); }
    int64_t Mixes() const { return phi.size(0); }
    Tensor Parts(int64_t cols, at::ScalarType type) const { return Output(x, {kMhcParts * Mixes(), cols}, type); }

    // As wide as fits, given what Collapse allocates for its lanes and for each column.
    TileShape Strip() const {
        const int64_t laneBytes = 4 * (4 * Mixes() + 2 * kMaxStreams + 6) * kTokenLanes + 8 * kMaxMixes * kBlockFloats;
        const int64_t colBytes = (2 * 2 + 4) * Streams() + 2 + 4;
        return StripOfStreams(Streams(), x.size(2), (kUnifiedBufferBytes - laneBytes) / colBytes, 2);
    }

    MhcPlan Plan(DirectCall& call, MhcStage stage) const {
        TORCH_CHECK_VALUE(Streams() <= kMaxStreams && std::max(phi.size(1), Tokens()) <= kMaxMatrixCols, op,
                          ": the kernels take up to ", kMaxStreams, " streams and sizes below 2**30, got x of ",
                          x.sizes());
        MhcPlan plan{};
        plan.stage = stage;
        plan.x = call.Reads("x", x);
        plan.phi = call.Reads("phi", phi);
        plan.alpha = call.Reads("alpha", alpha);
        plan.bias = call.Reads("bias", bias);
        plan.tokens = Tokens();
        plan.hidden = x.size(2);
        const auto streams = static_cast<uint32_t>(Streams());
        plan.sinkhorn = {streams,
                         static_cast<uint32_t>(Mixes()),
                         iterations,
                         static_cast<float>(hcEps),
                         call.TypeOf("alpha", alpha),
                         call.TypeOf("bias", bias)};
        plan.strip = Strip();
        plan.normEps = static_cast<float>(normEps);
        plan.meanFactor = static_cast<float>(1.0 / phi.size(1));
        plan.type = call.TypeOf("x", x);
        plan.phiType = call.TypeOf("phi", phi);
        return plan;
    }

    // As many blocks as have a strip of phi's columns, or a few tokens.
    int64_t BlocksForColumns(const DirectCall& call) const {
        return call.Blocks(Streams() * CeilDiv(x.size(2), kMhcTileCols));
    }
    int64_t BlocksForTokens(const DirectCall& call) const { return call.Blocks(CeilDiv(Tokens(), kBlockTokens)); }

    void LaunchWithRing(DirectCall& call, MhcPlan& plan, int64_t blocks, int64_t slots) const {
        Workspace(blocks).Add(plan.products, slots, kMhcTileRows * kMhcTileCols * sizeof(float)).Allocate(call, x);
        call.Launch(MINDSPEED_CATLASS(mhc), plan, blocks);
    }

    // Each block reads all of phi, and the cube takes no fewer tokens in less time.
    static constexpr int64_t kBlockTokens = 16;
};

Tensor SavedFor(const Tensor& x, const Tensor& phi) {
    std::vector<c10::SymInt> shape = TokenShape(x, 2);
    shape.insert(shape.begin(), phi.sym_size(0) + 1);
    return Output(x, shape, at::kFloat);
}

Tensor CollapsedLike(const Tensor& x) {
    return Output(x, TokenShape(x, 2, {x.sym_size(-1)}), x.scalar_type());
}

void Collapse(const Connection& c, const Tensor& hIn, const OptionalTensor& hPost, const OptionalTensor& hRes,
              const Tensor& saved) {
    if (c.Tokens() == 0) return;
    const Tensor phiParts = c.Parts(c.phi.size(1), c.x.scalar_type());
    DirectCall split(c.op, c.x);
    MhcPlan plan = c.Plan(split, MhcStage::kSplitPhi);
    plan.phiParts = split.Writes("the parts of phi", phiParts);
    split.Launch(MINDSPEED_CATLASS(mhc), plan, c.BlocksForColumns(split));

    DirectCall call(c.op, c.x);
    plan = c.Plan(call, MhcStage::kCollapse);
    plan.phiParts = call.Reads("the parts of phi", phiParts);
    plan.hIn = call.Writes("h_in", hIn);
    plan.weights[1] = call.Writes("h_post", hPost);
    plan.weights[2] = call.Writes("h_res", hRes);
    plan.saved = call.Writes("saved", saved);
    c.LaunchWithRing(call, plan, c.BlocksForTokens(call), kMhcForwardSlots);
}

// dh_in . x[i] for each stream, which is what mhc_post's backward computes for h_post.
OptionalTensor PreGradient(const Connection& c, const OptionalTensor& dhIn) {
    if (!dhIn || c.Tokens() == 0) return std::nullopt;
    const Tensor dpre = Output(c.x, {c.Tokens(), c.Streams()}, at::kFloat);
    const OptionalTensor absent;
    MINDSPEED_LAUNCH(aclnnMindspeedMhcPostGrad, c.x, *dhIn, absent, absent, absent, OutputLike(c.x, false),
                     OutputLike(c.x, false), OutputLike(dpre, false), dpre);
    return dpre;
}

struct Results {
    Tensor dx;
    Tensor dphi;
    Tensor dalpha;
    Tensor dbias;

    Results(const Tensor& x, const Tensor& phi, const Tensor& alpha, const Tensor& bias, bool needsPhi)
        : dx(OutputLike(x)), dphi(OutputLike(phi, needsPhi)), dalpha(OutputLike(alpha)), dbias(OutputLike(bias)) {}

    std::tuple<Tensor, Tensor, Tensor, Tensor> All() const { return {dx, dphi, dalpha, dbias}; }
};

void Backpropagate(const Connection& c, const OptionalTensor& dhIn, const OptionalTensor& dhPost,
                   const OptionalTensor& dhRes, const Tensor& saved, const Results& results) {
    const bool needsPhi = results.dphi.numel() > 0;
    const Tensor phiTerms = c.Parts(c.phi.size(1), at::kBFloat16), cTerms = c.Parts(c.Tokens(), at::kBFloat16);
    const OptionalTensor cParts = needsPhi ? OptionalTensor(c.Parts(c.Tokens(), c.x.scalar_type())) : std::nullopt;
    const Tensor factors = Output(c.x, {2 * c.Streams(), c.Tokens()}, at::kFloat);

    DirectCall small(c.op, c.x);
    MhcPlan plan = c.Plan(small, MhcStage::kCoefficients);
    const int64_t blocks = std::max(c.BlocksForTokens(small), c.BlocksForColumns(small));
    const Tensor alphaPartials = PartialsOf(c.alpha, c.x, 2 * blocks),
                 biasPartials = PartialsOf(c.bias, c.x, 2 * blocks);
    plan.weights[0] = small.Reads("dpre", PreGradient(c, dhIn));
    plan.weights[1] = small.Reads("dh_post", Dense(dhPost));
    plan.weights[2] = small.Reads("dh_res", Dense(dhRes));
    plan.saved = small.Reads("saved", Dense(saved));
    plan.phiParts = small.Writes("the terms of phi", phiTerms);
    plan.cTerms = small.Writes("the terms of c", cTerms);
    plan.cParts = small.Writes("the parts of c", cParts);
    plan.factors = small.Writes("the factors", factors);
    plan.dalpha = small.Writes("dalpha", alphaPartials);
    plan.dbias = small.Writes("dbias", biasPartials);
    small.Launch(MINDSPEED_CATLASS(mhc), plan, blocks);

    const auto launch = [&](bool withX, bool withPhi) {
        DirectCall call(c.op, c.x);
        plan = c.Plan(call, MhcStage::kGradients);
        plan.hIn = call.Reads("dh_in", dhIn);
        plan.phiParts = call.Reads("the terms of phi", phiTerms);
        plan.cTerms = call.Reads("the terms of c", cTerms);
        plan.cParts = call.Reads("the parts of c", cParts);
        plan.factors = call.Reads("the factors", factors);
        if (withX) plan.dx = call.Writes("dx", results.dx);
        if (withPhi) plan.dphi = call.Writes("dphi", results.dphi);
        c.LaunchWithRing(call, plan, c.BlocksForColumns(call), kMhcBackwardSlots);
    };
    const bool together = c.x.scalar_type() == at::kBFloat16;
    launch(true, needsPhi && together);
    if (needsPhi && !together) launch(false, true);
    SumPartials(alphaPartials, results.dalpha);
    SumPartials(biasPartials, results.dbias);
}

std::tuple<Tensor, Tensor, Tensor, Tensor> Forward(const Tensor& x, const Tensor& phi, const Tensor& alpha,
                                                   const Tensor& bias, int64_t iterations, double hcEps,
                                                   double normEps) {
    CheckIterations(kPre, iterations);
    const c10::SymInt streams = x.sym_size(-2);
    const Tensor hIn = CollapsedLike(x), saved = SavedFor(x, phi);
    const Tensor hPost = Output(x, TokenShape(x, 1), at::kFloat),
                 hRes = Output(x, TokenShape(x, 2, {streams * streams}), at::kFloat);
    if (!x.is_meta())
        Collapse({kPre, Matrices(x), Dense(phi), Dense(alpha), Dense(bias), iterations, hcEps, normEps}, hIn, hPost,
                 hRes, saved);
    return {hIn, hPost, hRes, saved};
}

std::tuple<Tensor, Tensor> HeadForward(const Tensor& x, const Tensor& phi, const Tensor& alpha, const Tensor& bias,
                                       double hcEps, double normEps) {
    const Tensor hIn = CollapsedLike(x), saved = SavedFor(x, phi);
    if (!x.is_meta())
        Collapse({kHead, Matrices(x), Dense(phi), Dense(alpha), Dense(bias), 0, hcEps, normEps}, hIn, {}, {}, saved);
    return {hIn, saved};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> Gradients(const OptionalTensor& dhIn, const OptionalTensor& dhPost,
                                                     const OptionalTensor& dhRes, const Tensor& x, const Tensor& phi,
                                                     const Tensor& alpha, const Tensor& bias, const Tensor& saved,
                                                     int64_t iterations, double hcEps, bool needsPhi) {
    CheckIterations(kPre, iterations);
    const Results results(x, phi, alpha, bias, needsPhi);
    if (!x.is_meta())
        Backpropagate({kPre, Matrices(x), Dense(phi), Dense(alpha), Dense(bias), iterations, hcEps, 0}, Rows(dhIn),
                      dhPost, dhRes, saved, results);
    return results.All();
}

std::tuple<Tensor, Tensor, Tensor, Tensor> HeadGradients(const Tensor& dhIn, const Tensor& x, const Tensor& phi,
                                                         const Tensor& alpha, const Tensor& bias, const Tensor& saved,
                                                         double hcEps, bool needsPhi) {
    const Results results(x, phi, alpha, bias, needsPhi);
    if (!x.is_meta())
        Backpropagate({kHead, Matrices(x), Dense(phi), Dense(alpha), Dense(bias), 0, hcEps, 0}, Rows(dhIn), {}, {},
                      saved, results);
    return results.All();
}

template <size_t tracked>
void Record(Recording& call) {
    for (size_t result = 0; result < tracked; ++result) call.Track(call.Result(result));
    call.Keep({"x", "phi", "alpha", "bias", "saved"});
}

void Differentiate(Backward& call) {
    call.Give({"x", "phi", "alpha", "bias"}, call.Run("mhc_pre_backward", {{"dh_in", call.Upstream(0)},
                                                                           {"dh_post", call.Upstream(1)},
                                                                           {"dh_res", call.Upstream(2)},
                                                                           {"needs_phi", call.Needs("phi")}}));
}

void DifferentiateHead(Backward& call) {
    call.Give({"x", "phi", "alpha", "bias"},
              call.Run("mhc_head_backward", {{"dh_in", call.Upstream(0)}, {"needs_phi", call.Needs("phi")}}));
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    const std::vector<Limit> limits{{"N", 1, kMaxStreams}, {"N*D", 0, kMaxMatrixCols}};
    Define<Forward>(library, kPre,
                    "mhc_pre_forward(Tensor x, Tensor phi, Tensor alpha, Tensor bias, int iterations, float hc_eps, "
                    "float norm_eps) -> (Tensor h_in, Tensor h_post, Tensor h_res, Tensor saved)")
        .Limits(limits)
        .Differentiated({Record<3>, Differentiate});
    DefineBackward<Gradients>(
        library,
        "mhc_pre_backward(Tensor? dh_in, Tensor? dh_post, Tensor? dh_res, Tensor x, Tensor phi, "
        "Tensor alpha, Tensor bias, Tensor saved, int iterations, float hc_eps, bool needs_phi) -> "
        "(Tensor dx, Tensor dphi, Tensor dalpha, Tensor dbias)");
    Define<HeadForward>(
        library, kHead,
        "mhc_head_forward(Tensor x, Tensor phi, Tensor alpha, Tensor bias, float hc_eps, float norm_eps) -> "
        "(Tensor h_in, Tensor saved)")
        .Limits(limits)
        .Differentiated({Record<1>, DifferentiateHead});
    DefineBackward<HeadGradients>(library,
                                  "mhc_head_backward(Tensor dh_in, Tensor x, Tensor phi, Tensor alpha, Tensor bias, "
                                  "Tensor saved, float hc_eps, bool needs_phi) -> "
                                  "(Tensor dx, Tensor dphi, Tensor dalpha, Tensor dbias)");
}

}  // namespace mindspeed_ops::mhc::pre
