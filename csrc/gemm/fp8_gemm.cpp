// GEMMs of scaled FP8 factors, and their decoding alone. Both factors come as [(G,) M or N, K].
#include "gemm.h"
#include "in_place.h"
#include "op_kernel/gemm/fp8/plan.h"

namespace mindspeed_ops::fp8_gemm {

using gemm::Gemm;

constexpr int64_t kPackedDepth = 4 * kFp8Block;

struct Scaled {
    Tensor values;
    Tensor scales;

    bool Packed() const { return scales.scalar_type() == at::kInt; }
    int64_t DepthPerWord() const { return Packed() ? kPackedDepth : kFp8Block; }
};

// The table cannot round up, and the shape of the scales tells the kernel how many rows share one.
void CheckScales(const char* op, const char* name, const Scaled& factor, const c10::SymInt& outer,
                 const c10::SymInt& words) {
    const c10::SymInt given = factor.scales.sym_size(-2), blocks = (outer + (kFp8Block - 1)) / kFp8Block;
    TORCH_CHECK_VALUE(factor.scales.sym_size(-1) == words && (given == outer || (!factor.Packed() && given == blocks)),
                      op, ": the scales of ", name, " must have shape [", outer, ", ", words,
                      "], or in float32 one row for each 128 of those, got ", factor.scales.sym_sizes());
}

void CheckScales(const char* op, const char* name, const Scaled& factor) {
    const int64_t depth = factor.DepthPerWord();
    CheckScales(op, name, factor, factor.values.sym_size(-2), (factor.values.sym_size(-1) + (depth - 1)) / depth);
}

// A vector core's copy has a narrower field for the pitch than the cube's loop needs.
Tensor Readable(const Tensor& given) {
    const Tensor tensor = gemm::Readable(given);
    return std::max(tensor.stride(-1), tensor.stride(-2)) > kMaxMatrixCols ? Dense(tensor) : tensor;
}

Scaled Readable(const Scaled& factor) {
    return {Readable(factor.values), Readable(factor.scales)};
}

Fp8Operand Describe(DirectCall& call, const Scaled& factor) {
    TORCH_CHECK_VALUE(factor.values.size(-1) <= kMaxMatrixCols, "an FP8 matrix must have a K below 2**30, got ",
                      factor.values.sizes());
    // The scale of a single row is read more cheaply as that of a block.
    const bool perRow = factor.Packed() || factor.scales.size(-2) > CeilDiv(factor.values.size(-2), kFp8Block);
    return {gemm::Describe(call, "the values", factor.values), gemm::Describe(call, "the scales", factor.scales),
            perRow, factor.Packed()};
}

void LaunchDecode(DirectCall& call, const Fp8DecodePlan& plan) {
    int64_t strips = 0;
    for (uint32_t i = 0; i < plan.count; ++i)
        strips = std::max(strips, CeilDiv(plan.panels[i].outerEnd - plan.panels[i].outerBegin, kFp8Block));
    const int64_t pieces = plan.groupCount * strips * CeilDiv(plan.k, kFp8Block);
    call.Launch(MINDSPEED_CATLASS(fp8_decode), plan, call.Blocks(CeilDiv(pieces, 2)));
}

Tensor Dequantize(const Tensor& values, const Tensor& scales, at::ScalarType type) {
    constexpr const char* op = "dequantize_fp8";
    CheckScales(op, "values", {values, scales});
    const Tensor result = Output(values, values.sym_sizes(), type);
    if (values.is_meta() || values.numel() == 0) return result;
    const auto stacked = [](const Tensor& t) { return Readable(t.reshape({-1, t.size(-2), t.size(-1)})); };
    const Tensor rows = stacked(values);
    // The result lies as the values do.
    const Scaled source{rows.stride(-1) == 1 ? rows : Dense(rows), stacked(scales)};
    DirectCall call(op, values);
    const Fp8Panel all{Describe(call, source), 0, rows.size(1), call.Writes("the result", result), rows.size(2)};
    LaunchDecode(call, {{all}, 1, rows.size(0), rows.size(2), call.TypeOf("the result", result)});
    return result;
}

// One launch, in which each tile decodes its own factors.
void RunFused(const char* op, const Gemm& gemm, const Scaled& a, const Scaled& b) {
    DirectCall call(op, gemm.d);
    Fp8GemmPlan plan{gemm::Plan(call, op, gemm), Describe(call, a), Describe(call, b), {}, {}};
    // No factor stays in L1, since the ring's slots change. But a strip's tiles are equally wide, where a last wave's
    // would be too narrow for the ring to hide its flags.
    const bool inStrips = !gemm.groups && plan.gemm.m <= kGemmNarrowSide && plan.gemm.k > 2 * kGemmDepth;
    plan.gemm.sweep = inStrips ? Sweep::kStrips : Sweep::kWaves;
    const int64_t blocks = call.Blocks(gemm::CountTasks(plan.gemm));
    Workspace workspace(blocks);
    workspace.Add(plan.steps, kFp8Steps, 2 * kFp8StepSide * kFp8StepSide * sizeof(at::BFloat16));
    if (gemm::HandsOver(plan.gemm)) workspace.Add(plan.products, kGemmHandOvers, gemm::kHandOverBytes);
    workspace.Allocate(call, gemm.d);
    call.Launch(MINDSPEED_CATLASS(fp8_gemm), plan, blocks);
}

// Room for a run of a factor's outer dimension in bfloat16, with all of k.
class PanelBuffer {
public:
    // Two of these fit the smallest L2 cache.
    static constexpr int64_t kMostElements = 16 << 20;

    // The runs are multiples of `grain`, and about equally long. Zero if not one grain fits.
    static int64_t SideFor(int64_t outer, int64_t k, int64_t grain) {
        const int64_t most = kMostElements / Padded(k) / grain * grain;
        return most == 0 ? 0 : std::min(outer, CeilDiv(CeilDiv(outer, CeilDiv(outer, most)), grain) * grain);
    }

    PanelBuffer(const Scaled& source, int64_t side) : source_(source), transposed_(gemm::IsTransposed(source.values)) {
        const int64_t k = source.values.size(1);
        const int64_t rows = transposed_ ? k : side, cols = transposed_ ? side : k;
        const Tensor stored = Output(source.values, {rows, Padded(cols)}, at::kBFloat16).narrow(1, 0, cols);
        decoded_ = transposed_ ? stored.t() : stored;
    }

    // Has the plan decode this run, unless it is here already. Gives it as [count, k].
    Tensor Hold(DirectCall& call, Fp8DecodePlan& plan, int64_t begin, int64_t count) {
        if (std::exchange(held_, begin) != begin) {
            plan.panels[plan.count++] = {Describe(call, source_), begin, begin + count,
                                         call.Writes("a decoded panel", decoded_), decoded_.stride(transposed_)};
        }
        return decoded_.narrow(0, 0, count);
    }

private:
    // Each row starts on a sector.
    static int64_t Padded(int64_t cols) { return CeilDiv(cols, 64) * 64; }

    const Scaled& source_;
    bool transposed_;
    Tensor decoded_;
    int64_t held_ = -1;
};

// Each panel is decoded once for all the tiles that use it, and the 16-bit GEMM multiplies a pair of them.
void RunInPanels(const char* op, const Gemm& gemm, const Scaled& a, const Scaled& b, int64_t height, int64_t width) {
    const int64_t m = gemm.a.size(0), n = gemm.b.size(1), across = CeilDiv(n, width);
    const auto withGaps = [&heads = gemm.heads](int64_t cols) {
        return heads.gap == 0 ? cols : cols + cols / (heads.left + heads.right) * heads.gap;
    };
    PanelBuffer aPanel(a, height), bPanel(b, width);
    for (int64_t top = 0; top < m; top += height) {
        for (int64_t step = 0; step < across; ++step) {
            // Back and forth, so that b's panel stays when a's changes.
            const int64_t left = (top / height % 2 == 0 ? step : across - 1 - step) * width;
            const int64_t rows = std::min(height, m - top), cols = std::min(width, n - left);
            DirectCall call(op, gemm.d);
            Fp8DecodePlan plan{{}, 0, 1, gemm.a.size(1), kBFloat16};
            Gemm part = gemm;
            part.a = aPanel.Hold(call, plan, top, rows);
            part.b = bPanel.Hold(call, plan, left, cols).t();
            LaunchDecode(call, plan);
            const auto partOf = [&](const Tensor& whole) {
                return whole.narrow(0, top, rows).narrow(1, withGaps(left), withGaps(cols));
            };
            part.d = partOf(gemm.d);
            if (gemm.c) part.c = partOf(*gemm.c);
            gemm::Run(op, {part});
        }
    }
}

// The factors take the place of those in `gemm`. Both ways give the same bits.
void Run(const char* op, Gemm gemm, const Scaled& givenA, const Scaled& givenB) {
    if (gemm.d.numel() == 0) return;
    const Scaled a = Readable(givenA), b = Readable(givenB);
    gemm.a = a.values;
    gemm.b = b.values.mT();
    const int64_t k = gemm.a.size(-1), head = gemm.heads.left + gemm.heads.right;
    if (!gemm.groups && k > 0) {
        const int64_t height = PanelBuffer::SideFor(gemm.a.size(0), k, kFp8Block);
        const int64_t width = PanelBuffer::SideFor(gemm.b.size(1), k, head > 0 ? head : kFp8Block);
        // With fewer tiles to share a panel, decoding it for each costs less than the panel's way through HBM.
        if (std::min(height, width) > kGemmWideSide) return RunInPanels(op, gemm, a, b, height, width);
    }
    RunFused(op, gemm, a, b);
}

void RunInPlace(const char* op, const Scaled& a, const Scaled& b, const Gemm& gemm,
                const std::function<void(const Gemm&)>& run) {
    if (gemm.d.is_meta()) return;
    ExpectApart(op, "d", gemm.d, {{"the scales of a", a.scales}, {"the scales of b", b.scales}});
    gemm::RunInPlace(op, gemm, run);
}

void RunInPlace(const char* op, const Scaled& a, const Scaled& b, const Gemm& gemm) {
    CheckScales(op, "a", a);
    CheckScales(op, "b", b);
    RunInPlace(op, a, b, gemm, [&](const Gemm& dense) { Run(op, dense, a, b); });
}

constexpr const char* kPlain = "fp8_gemm";
constexpr const char* kSplitHeads = "fp8_gemm_nt_skip_head_mid";
constexpr const char* kIndexed = "fp8_gemm_indexed";
constexpr const char* kMasked = "m_grouped_fp8_gemm_nt_masked";
constexpr const char* kByDepth = "k_grouped_fp8_gemm_tn_contiguous";
constexpr const char* kByDepthFlat = "k_grouped_fp8_gemm_nt_contiguous";

void Multiply(const Tensor& a, const Tensor& sfa, const Tensor& b, const Tensor& sfb, const Tensor& d,
              const OptionalTensor& c, bool accumulate) {
    RunInPlace(kPlain, {a, sfa}, {b, sfb}, {a, b, d, gemm::Addend(kPlain, d, c, accumulate)});
}

void MultiplySplittingHeads(const Tensor& a, const Tensor& sfa, const Tensor& b, const Tensor& sfb, const Tensor& d,
                            int64_t left, int64_t gap, int64_t right) {
    TORCH_CHECK_VALUE(std::min({left, gap, right}) >= 0 && std::max({left, gap, right}) <= kMaxMatrixCols &&
                          left + right > 0 && b.sym_size(0) % (left + right) == 0 &&
                          d.sym_size(1) == b.sym_size(0) / (left + right) * (left + gap + right),
                      kSplitHeads, ": b and d must have the same number of whole heads of (", left, ", ", gap, ", ",
                      right, "), got ", b.sym_sizes(), " and ", d.sym_sizes());
    RunInPlace(kSplitHeads, {a, sfa}, {b, sfb}, {a, b, d, {}, Grouping::kSplitHeads, {}, false, {left, gap, right}});
}

void MultiplyIndexed(const Tensor& a, const Tensor& sfa, const Tensor& b, const Tensor& sfb, const Tensor& d,
                     const Tensor& indices) {
    if (!d.is_meta()) gemm::CheckIndices(kIndexed, indices, b.size(0));
    RunInPlace(kIndexed, {a, sfa}, {b, sfb}, {a, b, d, {}, Grouping::kRowIndices, indices});
}

void MultiplyMasked(const Tensor& a, const Tensor& sfa, const Tensor& b, const Tensor& sfb, const Tensor& d,
                    const Tensor& limits) {
    if (!d.is_meta()) gemm::CheckLimits(kMasked, limits, a.size(1));
    RunInPlace(kMasked, {a, sfa}, {b, sfb}, {a, b, d, {}, Grouping::kRowLimits, limits});
}

// The host knows the depths, so each group is a GEMM of its own. Flat values hold one group's matrix after another.
template <bool flat>
void MultiplyByDepth(const Tensor& a, const Tensor& sfa, const Tensor& b, const Tensor& sfb, const Tensor& d,
                     at::IntArrayRef depths, const OptionalTensor& c, bool accumulate) {
    constexpr const char* op = flat ? kByDepthFlat : kByDepth;
    const Scaled factors[] = {{a, sfa}, {b, sfb}};
    TORCH_CHECK_VALUE(d.sym_size(0) == static_cast<int64_t>(depths.size()), op, ": ks must have an entry for each of ",
                      d.sym_size(0), " groups, got ", depths.size());
    for (const int64_t side : {0, 1}) {
        const Scaled& factor = factors[side];
        int64_t total = 0, words = 0;
        for (const int64_t depth : depths) {
            TORCH_CHECK_VALUE(depth >= 0 && depth <= kMaxMatrixCols && depth % kFp8Block == 0, op,
                              ": ks must be multiples of 128 below 2**30, got ", depth);
            total += depth;
            words += CeilDiv(depth, factor.DepthPerWord());
        }
        TORCH_CHECK_VALUE(factor.values.sym_size(-1) == (flat ? d.sym_size(1 + side) : 1) * total, op,
                          ": the factors must have the depth of ", total, " that ks adds up to, got ",
                          factor.values.sym_sizes());
        CheckScales(op, side == 0 ? "a" : "b", factor, d.sym_size(1 + side), words);
    }
    RunInPlace(op, factors[0], factors[1], {a, b, d, gemm::Addend(op, d, c, accumulate)}, [&](const Gemm& all) {
        int64_t front = 0, firstWords[] = {0, 0};
        for (int64_t group = 0; group < d.size(0); front += depths[group++]) {
            const auto next = [&](int64_t side) -> Scaled {
                const auto& [values, scales] = factors[side];
                const int64_t outer = d.size(1 + side), depth = depths[group];
                const int64_t words = CeilDiv(depth, factors[side].DepthPerWord());
                return {flat ? values.narrow(0, front * outer, depth * outer).view({outer, depth})
                             : values.narrow(1, front, depth),
                        scales.narrow(1, std::exchange(firstWords[side], firstWords[side] + words), words)};
            };
            Run(op, {{}, {}, all.d[group], all.c ? OptionalTensor((*all.c)[group]) : std::nullopt}, next(0), next(1));
        }
    });
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    const Limit depth{"K", 0, kMaxMatrixCols}, columns{"N", 0, kMaxMatrixCols};
    Define<Dequantize>(library, "dequantize_fp8",
                       "dequantize_fp8_kernel(Tensor values, Tensor scales, ScalarType dtype) -> Tensor")
        .Limits({depth});
    Define<Multiply>(library, kPlain,
                     "fp8_gemm(Tensor a, Tensor sfa, Tensor b, Tensor sfb, Tensor(a!) d, Tensor? c, bool accumulate) "
                     "-> ()")
        .Limits({depth, columns});
    Define<MultiplySplittingHeads>(library, kSplitHeads,
                                   "fp8_gemm_split_heads(Tensor a, Tensor sfa, Tensor b, Tensor sfb, Tensor(a!) d, "
                                   "int left, int gap, int right) -> ()")
        .Limits({depth, {"W", 0, kMaxMatrixCols}});
    Define<MultiplyIndexed>(
        library, kIndexed,
        "fp8_gemm_indexed(Tensor a, Tensor sfa, Tensor b, Tensor sfb, Tensor(a!) d, Tensor m_indices) -> ()")
        .Limits({depth, columns});
    Define<MultiplyMasked>(
        library, kMasked,
        "fp8_gemm_masked(Tensor a, Tensor sfa, Tensor b, Tensor sfb, Tensor(a!) d, Tensor masked_m) -> ()")
        .Limits({depth, columns});
    Define<MultiplyByDepth<false>>(library, kByDepth,
                                   "fp8_gemm_by_depth(Tensor a, Tensor sfa, Tensor b, Tensor sfb, Tensor(a!) d, "
                                   "int[] ks, Tensor? c, bool accumulate) -> ()")
        .Limits({columns});
    Define<MultiplyByDepth<true>>(library, kByDepthFlat,
                                  "fp8_gemm_by_depth_flat(Tensor a, Tensor sfa, Tensor b, Tensor sfb, Tensor(a!) d, "
                                  "int[] ks, Tensor? c, bool accumulate) -> ()")
        .Limits({columns});
}

}  // namespace mindspeed_ops::fp8_gemm
