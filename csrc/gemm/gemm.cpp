#include "gemm.h"

#include <vector>

#include "in_place.h"

namespace mindspeed_ops::gemm {

bool IsContiguousAlong(const Tensor& tensor, int64_t along, int64_t across) {
    return (tensor.stride(along) == 1 || tensor.size(along) == 1) &&
           (tensor.stride(across) >= tensor.size(along) || tensor.size(across) == 1);
}

Tensor Readable(const Tensor& given) {
    const Tensor tensor = device::Plain(given);
    return IsContiguousAlong(tensor, -1, -2) || IsContiguousAlong(tensor, -2, -1) ? tensor : Dense(tensor);
}

bool IsTransposed(const Tensor& readable) {
    return !IsContiguousAlong(readable, -1, -2);
}

GemmOperand Describe(DirectCall& call, const char* name, const Tensor& given) {
    const Tensor tensor = Readable(given);
    const bool transposed = IsTransposed(tensor);
    const auto [along, across] = transposed ? std::pair(-2, -1) : std::pair(-1, -2);
    const int64_t pitch = tensor.size(across) == 1 ? tensor.size(along) : tensor.stride(across);
    return {call.Reads(name, tensor), pitch, tensor.dim() == 3 ? tensor.stride(0) : 0, transposed};
}

// Nd2Nz's pitch has 16 bits, and rows that lie further apart reach L1 one at a time, four times slower. A factor that
// is read again for each of many tiles, since the result has `uses` rows or columns for it, is worth a copy.
Tensor WithShortPitch(const Tensor& given, int64_t uses) {
    const Tensor factor = Readable(given);
    const Tensor stored = IsTransposed(factor) ? factor.mT() : factor;
    if (stored.size(-2) == 1 || stored.stride(-2) <= UINT16_MAX || uses <= 2 * kGemmWideSide) return factor;
    if (factor.size(-1) <= UINT16_MAX) return factor.contiguous();
    return factor.size(-2) <= UINT16_MAX ? factor.mT().contiguous().mT() : factor;
}

// Blocks that walk strips may each be at a group of their own, so the L2 cache must hold that many streamed factors.
bool IsShallow(const GemmPlan& plan) {
    constexpr int64_t kCachedElements = 32 << 20;
    if (plan.grouping == Grouping::kRowIndices || plan.grouping == Grouping::kDepthCounts) return false;
    // Beyond two steps only the narrow factor stays in L1, which gains less than waves do from sharing a prefetch.
    if (plan.terms > 1 || plan.k > (plan.prefetches ? 2 : kGemmStages) * kGemmDepth) return false;
    const int64_t groups = plan.grouping == Grouping::kSplitHeads ? 1 : std::max<int64_t>(plan.groupCount, 1);
    const int64_t m = plan.grouping == Grouping::kRowCounts ? plan.m / groups : plan.m;
    const bool readOnce = std::min(m, plan.n) <= kGemmWideSide;
    return readOnce || std::max(m, plan.n) * plan.k * std::min(groups, kMaxCubeCores) <= kCachedElements;
}

// Groups of only a few rows wait for HBM whatever is done, and a vector core that finishes tiles is not ahead.
bool Prefetches(const GemmPlan& plan) {
    if (plan.grouping != Grouping::kRowCounts && plan.grouping != Grouping::kDepthCounts) return false;
    const int64_t rows = plan.grouping == Grouping::kRowCounts ? plan.m : plan.k;
    constexpr int64_t kFewRows = 32;
    return rows > plan.groupCount * kFewRows && !HandsOver(plan) &&
           std::max(plan.a.pitch, plan.b.pitch) <= kMaxMatrixCols;
}

// An atomic add holds the cube's one accumulator while d comes from HBM. That costs nothing if k is so short that HBM
// binds in any case. Otherwise the vector cores add.
bool AddsToD(const GemmPlan& plan) {
    const int64_t groups = plan.grouping == Grouping::kDepthCounts ? plan.groupCount : 1;
    return plan.c == plan.d.address && plan.multiplier == 0 && plan.dType == kFloat32 &&
           plan.k * plan.terms <= groups * 2 * kGemmDepth;
}

GemmPlan Plan(DirectCall& call, const char* op, const Gemm& gemm) {
    const auto& [a, b, d, c, grouping, groups, runningTotals, heads, multiplier, divisor, aRows, bRows, skipsRest] =
        gemm;
    const bool byDepth = grouping == Grouping::kDepthCounts;
    GemmPlan plan{};
    plan.m = aRows && !byDepth ? aRows->size(0) : a.size(-2);
    plan.n = b.size(-1);
    plan.k = aRows && byDepth ? aRows->size(0) : a.size(-1);
    const int64_t pitch = plan.m > 1 ? d.stride(-2) : d.size(-1);
    TORCH_CHECK_VALUE(pitch <= kMaxMatrixCols, op, ": the result must have fewer than 2**30 columns, got ", pitch);
    plan.a = Describe(call, "a", a);
    plan.b = Describe(call, "b", b);
    plan.c = call.Reads("c", c);
    plan.d = {call.Writes("d", d), pitch, d.dim() == 3 ? d.stride(0) : 0, false};
    plan.groups = call.Reads("the groups", Dense(groups));
    plan.multiplier = call.Reads("the multiplier", multiplier);
    plan.divisor = call.Reads("the divisor", divisor);
    plan.groupCount = grouping == Grouping::kSplitHeads ? plan.n / (heads.left + heads.right)
                      : d.dim() == 3                    ? d.size(0)
                      : groups                          ? b.size(0)
                                                        : 1;
    plan.terms = a.dim() > d.dim() ? a.size(0) : 1;
    if (plan.terms == 0) plan.k = 0;
    plan.indexBytes = call.IndexBytes(groups);
    plan.runningTotals = runningTotals;
    plan.heads = heads;
    plan.grouping = grouping;
    plan.dType = call.TypeOf("d", d);
    plan.cType = call.TypeOf("c", c);
    plan.addsToD = AddsToD(plan);
    plan.skipsRest = skipsRest;
    plan.prefetches = Prefetches(plan);
    plan.sweep = aRows ? Sweep::kAcross : bRows ? Sweep::kDown : IsShallow(plan) ? Sweep::kStrips : Sweep::kWaves;
    if (aRows || bRows) {
        // A single token would pass for either layout.
        const Tensor tokens = bRows ? b : byDepth ? a.t() : a;
        GemmOperand& gathered = aRows ? plan.a : plan.b;
        gathered = {gathered.address, tokens.size(1), 0, aRows && byDepth};
        plan.gather = {call.Reads("the rows", aRows ? aRows : bRows), tokens.size(0), {}};
    }
    return plan;
}

int64_t CountTasks(const GemmPlan& plan) {
    const int64_t tiles = CeilDiv(plan.m, kGemmNarrowSide) * CeilDiv(plan.n, kGemmWideSide);
    if (plan.grouping == Grouping::kRowIndices) return tiles;
    // A small tile is not worth cutting.
    const int64_t parts = std::min<int64_t>(kGemmMostParts, CeilDiv(std::max(plan.m, plan.n), 64));
    return tiles * std::max<int64_t>(plan.groupCount, 1) * parts;
}

bool HandsOver(const GemmPlan& plan) {
    return (plan.cType != kAbsent && !plan.addsToD) || plan.multiplier != 0 ||
           (plan.n | plan.heads.left | plan.heads.right) % kPitchMultiple != 0;
}

// A group of a weight's gradient has a token once at most, as a rule. One that overflows its slot is only slower.
void AddGatherRing(Workspace& workspace, GemmPlan& plan) {
    if (plan.grouping == Grouping::kRowCounts) {
        workspace.Add(plan.gather.ring, 1, 2 * std::min(plan.m, kGemmStripRows) * plan.k);
        return;
    }
    constexpr int64_t kMostTimesMean = 16, kMostRows = 1 << 16;
    const int64_t likely = std::min({plan.gather.sourceRows, kMostTimesMean * plan.k / plan.groupCount, kMostRows});
    workspace.Add(plan.gather.ring, kGatherSlots,
                  2 * std::min(plan.k, std::max(likely, kGemmPieceDepth)) * kGemmWideSide);
}

int64_t PlanLaunch(DirectCall& call, const char* op, std::initializer_list<Gemm> gemms, GemmLaunch& launch) {
    launch = {};
    int64_t tasks = 0;
    bool handsOver = false, gathers = false;
    GemmPlan* plan = launch.plans;
    for (Gemm gemm : gemms) {
        if (gemm.d.numel() == 0) continue;
        const int64_t groups = gemm.b.dim() > gemm.a.dim() ? std::max<int64_t>(gemm.b.size(0), 1) : 1;
        if (!gemm.aRows) gemm.a = WithShortPitch(gemm.a, gemm.b.size(-1));
        if (!gemm.bRows) gemm.b = WithShortPitch(gemm.b, gemm.a.size(-2) / groups);
        *plan = Plan(call, op, gemm);
        plan->operandType = call.TypeOf("a", gemm.a);
        tasks = std::max(tasks, CountTasks(*plan));
        handsOver |= HandsOver(*plan);
        gathers |= plan->gather.rows != 0;
        ++plan;
    }
    if (plan == launch.plans) return 0;
    const int64_t blocks = call.Blocks(tasks);
    Workspace workspace(blocks);
    if (handsOver) workspace.Add(launch.products, kGemmHandOvers, kHandOverBytes);
    for (GemmPlan& each : launch.plans) {
        // The cube holds back a tile's end, and would wait for a fetch from vector cores that still wait for that tile.
        if (handsOver) each.prefetches = false;
        const bool byRows = each.grouping == Grouping::kRowCounts;
        // Blocks that walk strips are at different groups, so their waves would share nothing.
        if (gathers && byRows) each.sweep = Sweep::kAcross;
        each.hasSquarerTiles = byRows && each.sweep != Sweep::kStrips && !each.a.transposed;
        if (each.gather.rows != 0) AddGatherRing(workspace, each);
    }
    TORCH_INTERNAL_ASSERT(!(handsOver && gathers));
    if (handsOver || gathers) workspace.Allocate(call, gemms.begin()->a);
    return blocks;
}

void Run(const char* op, std::initializer_list<Gemm> gemms) {
    DirectCall call(op, gemms.begin()->a);
    GemmLaunch launch;
    if (const int64_t blocks = PlanLaunch(call, op, gemms, launch)) call.Launch(Launcher(), launch, blocks);
}

void RunInPlace(const char* op, Gemm gemm, const std::function<void(const Gemm&)>& run) {
    const Tensor d = gemm.d;
    if (d.is_meta()) return;
    const bool same = gemm.c && gemm.c->const_data_ptr() == d.const_data_ptr() && gemm.c->strides() == d.strides() &&
                      gemm.c->scalar_type() == d.scalar_type();
    ExpectApart(op, "d", d,
                {{"a", gemm.a},
                 {"b", gemm.b},
                 {"c, unless it is c", same ? std::nullopt : gemm.c},
                 {"the groups", gemm.groups}});
    ChangeInPlace(d, [&](const Tensor& dense) {
        gemm.c = same ? dense : Dense(gemm.c);
        gemm.d = dense;
        run(gemm);
    });
}

void RunInPlace(const char* op, const Gemm& gemm) {
    RunInPlace(op, gemm, [op](const Gemm& dense) { Run(op, {dense}); });
}

OptionalTensor Addend(const char* op, const Tensor& d, const OptionalTensor& c, bool accumulate) {
    TORCH_CHECK_VALUE(!(c && accumulate), op, ": give c or accumulate, and not both");
    return accumulate ? d : c;
}

void CheckIndices(const char* op, const Tensor& indices, int64_t groups) {
    if (!indices.is_cpu()) return;
    std::vector<bool> seen(groups);
    int64_t last = -1;
    for (const int64_t group : EntriesOf(indices)) {
        TORCH_CHECK_VALUE(group >= -1 && group < groups, op, ": m_indices must be -1 or a group below ", groups,
                          ", got ", group);
        TORCH_CHECK_VALUE(group == -1 || group == last || !seen[group], op,
                          ": in m_indices the rows of a group must lie together, and those of ", group, " do not");
        if ((last = group) >= 0) seen[group] = true;
    }
}

void CheckLimits(const char* op, const Tensor& limits, int64_t rows) {
    for (const int64_t limit : EntriesOf(limits))
        TORCH_CHECK_VALUE(limit >= 0 && limit <= rows, op, ": masked_m must be 0 to ", rows, ", got ", limit);
}

constexpr const char* kIndexed = "m_grouped_bf16_gemm_nt_contiguous";
constexpr const char* kMasked = "m_grouped_bf16_gemm_nt_masked";
constexpr const char* kGrouped = "grouped_matmul";
constexpr const char* kEinsum = "einsum";

void Multiply(const Tensor& a, const Tensor& b, const Tensor& d, const OptionalTensor& c, bool accumulate) {
    RunInPlace("gemm", {a, b, d, Addend("gemm", d, c, accumulate)});
}

// The sum of the products of all groups.
void MultiplySumming(const Tensor& a, const Tensor& b, const Tensor& d, const OptionalTensor& c, bool accumulate) {
    RunInPlace(kEinsum, {a, b, d, Addend(kEinsum, d, c, accumulate)});
}

// A product for each head, where the heads are the middle dimension of a and d.
void MultiplyHeads(const Tensor& a, const Tensor& b, const Tensor& d) {
    RunInPlace(kEinsum, {a, b, d},
               [](const Gemm& dense) { Run(kEinsum, {{dense.a.transpose(0, 1), dense.b, dense.d.transpose(0, 1)}}); });
}

void MultiplyIndexed(const Tensor& a, const Tensor& b, const Tensor& d, const Tensor& indices) {
    if (!d.is_meta()) CheckIndices(kIndexed, indices, b.size(0));
    RunInPlace(kIndexed, {a, b, d, {}, Grouping::kRowIndices, indices});
}

void MultiplyMasked(const Tensor& a, const Tensor& b, const Tensor& d, const Tensor& limits) {
    if (!d.is_meta()) CheckLimits(kMasked, limits, a.size(1));
    RunInPlace(kMasked, {a, b, d, {}, Grouping::kRowLimits, limits});
}

void CheckGroups(const Tensor& x, const Tensor& weight, const Tensor& sizes) {
    TORCH_CHECK_TYPE(weight.dtype() == x.dtype(), kGrouped, ": the kernel takes a weight in the type of x, got ",
                     TypeName(weight.scalar_type()));
    int64_t total = 0;
    for (const int64_t rows : EntriesOf(sizes)) {
        TORCH_CHECK_VALUE(rows >= 0, kGrouped, ": group_sizes must not be negative, got ", rows);
        TORCH_CHECK_VALUE(rows <= x.size(0) - total, kGrouped, ": group_sizes must add up to at most the ", x.size(0),
                          " rows of x, got ", rows, " after ", total);
        total += rows;
    }
}

Tensor Grouped(const Tensor& x, const Tensor& weight, const Tensor& sizes) {
    CheckGroups(x, weight, sizes);
    const Tensor y = Output(x, {x.sym_size(0), weight.sym_size(1)}, x.scalar_type());
    if (!x.is_meta()) Run(kGrouped, {{x, weight.transpose(1, 2), y, {}, Grouping::kRowCounts, sizes}});
    return y;
}

std::tuple<Tensor, Tensor> GroupedGradients(const Tensor& dy, const Tensor& x, const Tensor& weight,
                                            const Tensor& sizes, bool forX, bool forWeight) {
    CheckGroups(x, weight, sizes);
    const Tensor dx = OutputLike(x, forX);
    const Tensor dweight = OutputLike(weight, forWeight);
    if (!x.is_meta()) {
        Run(kGrouped, {{dy, weight, dx, {}, Grouping::kRowCounts, sizes},
                       {dy.t(), x, dweight, {}, Grouping::kDepthCounts, sizes}});
    }
    return {dx, dweight};
}

void Record(Recording& call) {
    call.Track(call.Result(0));
    call.Keep({"x", "weight", "group_sizes"});
}

void Differentiate(Backward& call) {
    call.Give({"x", "weight"},
              call.Run("grouped_matmul_backward",
                       {{"dy", call.Upstream(0)}, {"for_x", call.Needs("x")}, {"for_weight", call.Needs("weight")}}));
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    const Limit columns{"N", 0, kMaxMatrixCols};
    Define<Multiply>(library, "gemm",
                     "gemm(Tensor a, Tensor b, Tensor(a!) d, Tensor? c=None, bool accumulate=False) -> ()")
        .Limits({columns});
    Define<MultiplyIndexed>(library, kIndexed, "gemm_indexed(Tensor a, Tensor b, Tensor(a!) d, Tensor m_indices) -> ()")
        .Limits({columns});
    Define<MultiplyMasked>(library, kMasked, "gemm_masked(Tensor a, Tensor b, Tensor(a!) d, Tensor masked_m) -> ()")
        .Limits({columns});
    Define<MultiplySumming>(library, kEinsum,
                            "gemm_summed(Tensor a, Tensor b, Tensor(a!) d, Tensor? c, bool accumulate) -> ()")
        .Limits({columns});
    Define<MultiplyHeads>(library, kEinsum, "gemm_heads(Tensor a, Tensor b, Tensor(a!) d) -> ()");
    Define<Grouped>(library, kGrouped, "grouped_matmul_forward(Tensor x, Tensor weight, Tensor group_sizes) -> Tensor")
        .Limits({columns, {"K", 0, kMaxMatrixCols}})
        .Differentiated({Record, Differentiate});
    DefineBackward<GroupedGradients>(
        library,
        "grouped_matmul_backward(Tensor dy, Tensor x, Tensor weight, Tensor group_sizes, bool for_x, "
        "bool for_weight) -> (Tensor, Tensor)");
}

}  // namespace mindspeed_ops::gemm
