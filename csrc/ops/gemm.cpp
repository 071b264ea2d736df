#include <vector>

#include "direct.h"
#include "in_place.h"
#include "op_kernel/catlass/gemm/plan.h"

namespace mindspeed_ops {
namespace {

// A matrix, or a stack of them, whose rows or whose columns are contiguous is read where it lies.
GemmOperand Describe(DirectCall& call, const char* name, const at::Tensor& given) {
    const auto lies = [](const at::Tensor& tensor, int64_t along, int64_t across) {
        return (tensor.stride(along) == 1 || tensor.size(along) == 1) &&
               (tensor.stride(across) >= tensor.size(along) || tensor.size(across) == 1);
    };
    at::Tensor tensor = device::Plain(given);
    if (!lies(tensor, -1, -2) && !lies(tensor, -2, -1)) tensor = Dense(tensor);
    const bool transposed = !lies(tensor, -1, -2);
    const auto [along, across] = transposed ? std::pair(-2, -1) : std::pair(-1, -2);
    const int64_t pitch = tensor.size(across) == 1 ? tensor.size(along) : tensor.stride(across);
    return {call.Reads(name, tensor), pitch, tensor.dim() == 3 ? tensor.stride(0) : 0, transposed};
}

struct Gemm {
    at::Tensor a;
    at::Tensor b;
    at::Tensor d;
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
    plan.indexBytes = call.IndexBytes("the groups", groups);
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
    if (plan.cType != kAbsent) {
        plan.workspace = call.Writes("the workspace",
                                     Output(a, {blocks * kGemmHandOvers, kGemmTileRows, kGemmTileCols}, at::kFloat));
    }
    call.Launch(MINDSPEED_CATLASS(gemm), plan, blocks);
}

void ExpectFactors(const char* op, const at::Tensor& a, int64_t aDims, const at::Tensor& b, int64_t bDims) {
    ExpectDims(op, "a", a, aDims);
    ExpectDims(op, "b", b, bDims);
    ExpectCubeType(op, "a", a, a);
    ExpectCubeType(op, "b", b, a);
    TORCH_CHECK_VALUE(a.sym_size(-1) == b.sym_size(-2), op, ": cannot multiply ", a.sym_sizes(), " by ", b.sym_sizes());
}

void RunInPlace(const char* op, Gemm gemm) {
    const at::Tensor d = gemm.d;
    TORCH_CHECK_TYPE(d.scalar_type() == gemm.a.scalar_type() || d.scalar_type() == at::kFloat, op,
                     ": d must be float32 or have the type of a, got ", d.scalar_type());
    if (d.is_meta()) return;
    ExpectApart(op, "d", d, "a", gemm.a);
    ExpectApart(op, "d", d, "b", gemm.b);
    const bool same = gemm.c && gemm.c->const_data_ptr() == d.const_data_ptr() && gemm.c->strides() == d.strides() &&
                      gemm.c->scalar_type() == d.scalar_type();
    if (gemm.c && !same) ExpectApart(op, "d", d, "c, unless it is c", *gemm.c);
    ChangeInPlace(op, "d", d, [&](const at::Tensor& dense) {
        gemm.c = same ? dense : Dense(gemm.c);
        gemm.d = dense;
        Run(op, gemm);
    });
}

std::vector<int64_t> Entries(const at::Tensor& indices) {
    const at::Tensor wide = indices.to(at::kLong).contiguous();
    return {wide.const_data_ptr<int64_t>(), wide.const_data_ptr<int64_t>() + wide.numel()};
}

void Multiply(const at::Tensor& a, const at::Tensor& b, const at::Tensor& d, const OptionalTensor& c, bool accumulate) {
    const char* op = "gemm";
    ExpectFactors(op, a, 2, b, 2);
    ExpectShape(op, "d", d, {a.sym_size(0), b.sym_size(1)});
    ExpectShape(op, "c", c, d.sym_sizes());
    TORCH_CHECK_VALUE(!(c && accumulate), op, ": give c or accumulate, and not both");
    RunInPlace(op, {a, b, d, accumulate ? d : c});
}

void MultiplyIndexed(const at::Tensor& a, const at::Tensor& b, const at::Tensor& d, const at::Tensor& indices) {
    const char* op = "m_grouped_bf16_gemm_nt_contiguous";
    ExpectFactors(op, a, 2, b, 3);
    ExpectShape(op, "d", d, {a.sym_size(0), b.sym_size(2)});
    ExpectShape(op, "m_indices", indices, {a.sym_size(0)});
    if (indices.is_cpu()) {
        std::vector<bool> seen(b.size(0));
        int64_t last = -1;
        for (const int64_t group : Entries(indices)) {
            TORCH_CHECK_VALUE(group >= -1 && group < b.size(0), op, ": m_indices must be -1 or a group below ",
                              b.size(0), ", got ", group);
            TORCH_CHECK_VALUE(group == -1 || group == last || !seen[group], op,
                              ": in m_indices the rows of a group must lie together, and those of ", group, " do not");
            if ((last = group) >= 0) seen[group] = true;
        }
    }
    RunInPlace(op, {a, b, d, {}, Grouping::kRowIndices, indices});
}

void MultiplyMasked(const at::Tensor& a, const at::Tensor& b, const at::Tensor& d, const at::Tensor& limits) {
    const char* op = "m_grouped_bf16_gemm_nt_masked";
    ExpectFactors(op, a, 3, b, 3);
    ExpectShape(op, "b", b, {a.sym_size(0), a.sym_size(2), b.sym_size(2)});
    ExpectShape(op, "d", d, {a.sym_size(0), a.sym_size(1), b.sym_size(2)});
    ExpectShape(op, "masked_m", limits, {a.sym_size(0)});
    for (const int64_t rows : limits.is_cpu() ? Entries(limits) : std::vector<int64_t>())
        TORCH_CHECK_VALUE(rows >= 0 && rows <= a.size(1), op, ": masked_m must be 0 to ", a.size(1), ", got ", rows);
    RunInPlace(op, {a, b, d, {}, Grouping::kRowLimits, limits});
}

constexpr const char* kGrouped = "grouped_matmul";

void ExpectGrouped(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& sizes) {
    ExpectDims(kGrouped, "weight", weight, 3);
    ExpectFactors(kGrouped, x, 2, weight.transpose(1, 2), 3);
    ExpectShape(kGrouped, "group_sizes", sizes, {weight.sym_size(0)});
    int64_t total = 0;
    for (const int64_t rows : sizes.is_cpu() ? Entries(sizes) : std::vector<int64_t>()) {
        TORCH_CHECK_VALUE(rows >= 0, kGrouped, ": group_sizes must not be negative, got ", rows);
        TORCH_CHECK_VALUE(rows <= x.size(0) - total, kGrouped, ": group_sizes must add up to at most the ", x.size(0),
                          " rows of x, got ", rows, " after ", total);
        total += rows;
    }
}

at::Tensor GroupedForward(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& sizes) {
    ExpectGrouped(x, weight, sizes);
    const at::Tensor y = Output(x, {x.sym_size(0), weight.sym_size(1)}, x.scalar_type());
    if (!x.is_meta()) Run(kGrouped, {x, weight.transpose(1, 2), y, {}, Grouping::kRowCounts, sizes});
    return y;
}

std::tuple<at::Tensor, at::Tensor> GroupedBackward(const at::Tensor& dy, const at::Tensor& x, const at::Tensor& weight,
                                                   const at::Tensor& sizes, bool forX, bool forWeight) {
    ExpectGrouped(x, weight, sizes);
    ExpectShape(kGrouped, "the gradient", dy, {x.sym_size(0), weight.sym_size(1)});
    ExpectCubeType(kGrouped, "the gradient", dy, x);
    const at::Tensor dx = Output(x, x.sym_sizes(), x.scalar_type(), forX);
    const at::Tensor dweight = Output(x, weight.sym_sizes(), x.scalar_type(), forWeight);
    if (!x.is_meta()) {
        Run(kGrouped, {dy, weight, dx, {}, Grouping::kRowCounts, sizes});
        Run(kGrouped, {dy.t(), x, dweight, {}, Grouping::kDepthCounts, sizes});
    }
    return {dx, dweight};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    library.def("gemm(Tensor a, Tensor b, Tensor(a!) d, Tensor? c=None, bool accumulate=False) -> ()");
    library.def("gemm_indexed(Tensor a, Tensor b, Tensor(a!) d, Tensor m_indices) -> ()");
    library.def("gemm_masked(Tensor a, Tensor b, Tensor(a!) d, Tensor masked_m) -> ()");
    library.def("grouped_matmul_forward(Tensor x, Tensor weight, Tensor group_sizes) -> Tensor");
    library.def(
        "grouped_matmul_backward(Tensor dy, Tensor x, Tensor weight, Tensor group_sizes, bool for_x, bool for_weight) "
        "-> (Tensor, Tensor)");
    Implement<Multiply>(library, "gemm");
    Implement<MultiplyIndexed>(library, "gemm_indexed");
    Implement<MultiplyMasked>(library, "gemm_masked");
    Implement<GroupedForward>(library, "grouped_matmul_forward");
    Implement<GroupedBackward>(library, "grouped_matmul_backward");
}

}  // namespace mindspeed_ops
