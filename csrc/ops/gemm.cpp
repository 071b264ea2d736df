#include <vector>

#include "in_place.h"
#include "op_kernel/catlass/gemm/plan.h"
#include "workspace.h"

namespace mindspeed_ops::gemm {

// A matrix, or a stack of them, whose rows or whose columns are contiguous is read where it lies.
GemmOperand Describe(DirectCall& call, const char* name, const Tensor& given) {
    const auto lies = [](const Tensor& tensor, int64_t along, int64_t across) {
        return (tensor.stride(along) == 1 || tensor.size(along) == 1) &&
               (tensor.stride(across) >= tensor.size(along) || tensor.size(across) == 1);
    };
    Tensor tensor = device::Plain(given);
    if (!lies(tensor, -1, -2) && !lies(tensor, -2, -1)) tensor = Dense(tensor);
    const bool transposed = !lies(tensor, -1, -2);
    const auto [along, across] = transposed ? std::pair(-2, -1) : std::pair(-1, -2);
    const int64_t pitch = tensor.size(across) == 1 ? tensor.size(along) : tensor.stride(across);
    return {call.Reads(name, tensor), pitch, tensor.dim() == 3 ? tensor.stride(0) : 0, transposed};
}

struct Gemm {
    Tensor a;
    Tensor b;
    Tensor d;
    OptionalTensor c = {};
    Grouping grouping = Grouping::kNone;
    OptionalTensor groups = {};
};

// The shapes have been checked, and c and d are dense.
void Run(const char* op, const Gemm& gemm) {
    const auto& [a, b, d, c, grouping, groups] = gemm;
    if (d.numel() == 0) return;
    DirectCall call(op, a);
    GemmPlan plan{};
    plan.m = a.size(-2);
    plan.n = b.size(-1);
    plan.k = a.size(-1);
    TORCH_CHECK_VALUE(plan.n <= kMaxMatrixCols, op, ": the result must have fewer than 2**30 columns, got ", plan.n);
    plan.a = Describe(call, "a", a);
    plan.b = Describe(call, "b", b);
    plan.c = call.Reads("c", c);
    plan.d = call.Writes("d", d);
    plan.groups = call.Reads("the groups", Dense(groups));
    plan.groupCount = grouping == Grouping::kRowIndices ? b.size(0) : groups ? groups->numel() : 0;
    plan.indexBytes = call.IndexBytes(groups);
    plan.grouping = grouping;
    plan.operandType = call.TypeOf("a", a);
    plan.dType = call.TypeOf("d", d);
    plan.addToD = plan.c == plan.d && plan.dType == kFloat32;
    plan.cType = plan.addToD ? kAbsent : call.TypeOf("c", c);
    plan.shallow = plan.k > 0 && plan.k <= 2 * kGemmDepth && grouping != Grouping::kDepthCounts &&
                   grouping != Grouping::kRowIndices;
    const int64_t tiles = (plan.m + kGemmTileRows - 1) / kGemmTileRows * ((plan.n + kGemmTileCols - 1) / kGemmTileCols);
    const int64_t blocks =
        call.Blocks(grouping == Grouping::kRowIndices ? tiles : tiles * std::max<int64_t>(plan.groupCount, 1));
    if (plan.cType != kAbsent || plan.n % kPitchMultiple != 0) {
        Workspace(blocks)
            .Add(plan.products, kGemmHandOvers, kGemmTileRows * kGemmTileCols * sizeof(float))
            .Allocate(call, a);
    }
    call.Launch(MINDSPEED_CATLASS(gemm), plan, blocks);
}

void RunInPlace(const char* op, Gemm gemm) {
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
        Run(op, gemm);
    });
}

constexpr const char* kIndexed = "m_grouped_bf16_gemm_nt_contiguous";
constexpr const char* kMasked = "m_grouped_bf16_gemm_nt_masked";
constexpr const char* kGrouped = "grouped_matmul";

void Multiply(const Tensor& a, const Tensor& b, const Tensor& d, const OptionalTensor& c, bool accumulate) {
    TORCH_CHECK_VALUE(!(c && accumulate), "gemm: give c or accumulate, and not both");
    RunInPlace("gemm", {a, b, d, accumulate ? d : c});
}

void MultiplyIndexed(const Tensor& a, const Tensor& b, const Tensor& d, const Tensor& indices) {
    if (indices.is_cpu()) {
        std::vector<bool> seen(b.size(0));
        int64_t last = -1;
        for (const int64_t group : EntriesOf(indices)) {
            TORCH_CHECK_VALUE(group >= -1 && group < b.size(0), kIndexed, ": m_indices must be -1 or a group below ",
                              b.size(0), ", got ", group);
            TORCH_CHECK_VALUE(group == -1 || group == last || !seen[group], kIndexed,
                              ": in m_indices the rows of a group must lie together, and those of ", group, " do not");
            if ((last = group) >= 0) seen[group] = true;
        }
    }
    RunInPlace(kIndexed, {a, b, d, {}, Grouping::kRowIndices, indices});
}

void MultiplyMasked(const Tensor& a, const Tensor& b, const Tensor& d, const Tensor& limits) {
    for (const int64_t rows : EntriesOf(limits))
        TORCH_CHECK_VALUE(rows >= 0 && rows <= a.size(1), kMasked, ": masked_m must be 0 to ", a.size(1), ", got ",
                          rows);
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
    if (!x.is_meta()) Run(kGrouped, {x, weight.transpose(1, 2), y, {}, Grouping::kRowCounts, sizes});
    return y;
}

std::tuple<Tensor, Tensor> GroupedGradients(const Tensor& dy, const Tensor& x, const Tensor& weight,
                                            const Tensor& sizes, bool forX, bool forWeight) {
    CheckGroups(x, weight, sizes);
    const Tensor dx = OutputLike(x, forX);
    const Tensor dweight = OutputLike(weight, forWeight);
    if (!x.is_meta()) {
        Run(kGrouped, {dy, weight, dx, {}, Grouping::kRowCounts, sizes});
        Run(kGrouped, {dy.t(), x, dweight, {}, Grouping::kDepthCounts, sizes});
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
    Define<Grouped>(library, kGrouped, "grouped_matmul_forward(Tensor x, Tensor weight, Tensor group_sizes) -> Tensor")
        .Limits({columns, {"K", 0, kMaxMatrixCols}})
        .Differentiated({Record, Differentiate});
    DefineBackward<GroupedGradients>(
        library,
        "grouped_matmul_backward(Tensor dy, Tensor x, Tensor weight, Tensor group_sizes, bool for_x, "
        "bool for_weight) -> (Tensor, Tensor)");
}

}  // namespace mindspeed_ops::gemm
