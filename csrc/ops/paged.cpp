// The indexed block copies. Their kernels see only bytes, so a tensor may have any type.
#include <algorithm>

#include "aclnn_mindspeed_block_gather.h"
#include "aclnn_mindspeed_block_transfer.h"
#include "id_list.h"
#include "in_place.h"
#include "no_gradient.h"
#include "span.h"

namespace mindspeed_ops {
namespace {

using at::Tensor;

// A tensor's first dimension counts its blocks.
struct Pool {
    Tensor data;
    int64_t blocks;
    int64_t bytes;
    int64_t stride;
};

Tensor BytesOf(const Tensor& dense) {
    return dense.as_strided({dense.numel()}, {1}).view(at::kByte);
}

// Blocks that are dense stay where they are, whatever lies between them.
Pool PoolOf(const Tensor& tensor) {
    int64_t bytes = tensor.element_size();
    for (const int64_t size : tensor.sizes().slice(1)) bytes *= size;
    const auto span = SpanOfRows(tensor, 1);
    if (span) return {BytesOf(span->elements), tensor.size(0), bytes, span->stride * tensor.element_size()};
    return {BytesOf(Dense(tensor)), tensor.size(0), bytes, bytes};
}

bool Overlap(const Pool& a, const Pool& b) {
    const auto start = [](const Pool& pool) { return pool.data.const_data_ptr<uint8_t>(); };
    return start(a) < start(b) + b.data.numel() && start(b) < start(a) + a.data.numel();
}

void Gather(const Pool& first, const Pool& second, const Tensor& ids, const OptionalTensor& lengths,
            int64_t blockTokens, const Tensor& firstOut, const Tensor& secondOut) {
    MINDSPEED_LAUNCH(aclnnMindspeedBlockGather, first.data, second.data, Dense(ids), Dense(lengths), first.blocks,
                     first.bytes, first.stride, second.blocks, second.bytes, second.stride, blockTokens,
                     BytesOf(firstOut), BytesOf(secondOut));
}

void CheckTables(const char* op, const Tensor& tables, const Tensor& lengths, int64_t blocks, int64_t blockSize) {
    const std::vector<int64_t> ids = EntriesOf(op, "block_tables", tables);
    const int64_t width = tables.size(1);
    int64_t row = 0;
    for (const int64_t length : EntriesOf(op, "context_lens", lengths)) {
        TORCH_CHECK_VALUE(length >= 0 && length <= width * blockSize, op, ": context_lens must lie between 0 and the ",
                          width * blockSize, " tokens that a row of block_tables holds, got ", length);
        for (int64_t col = 0; col * blockSize < length; ++col) {
            const int64_t id = ids[row * width + col];
            TORCH_CHECK_VALUE(id >= 0 && id < blocks, op, ": within a length, block_tables must name one of the ",
                              blocks, " blocks, got ", id);
        }
        ++row;
    }
}

std::tuple<Tensor, Tensor> PagedGather(const Tensor& keys, const Tensor& values, const Tensor& tables,
                                       const Tensor& lengths) {
    constexpr const char* op = "paged_kv_gather";
    ExpectDims(op, "key_cache", keys, 4);
    ExpectDims(op, "value_cache", values, 4);
    ExpectDims(op, "block_tables", tables, 2);
    ExpectShape(op, "value_cache", values, {keys.sym_size(0), keys.sym_size(1), keys.sym_size(2), values.sym_size(3)});
    ExpectShape(op, "context_lens", lengths, tables.sym_size(0));
    const auto outputFor = [&](const Tensor& cache) {
        const c10::SymInt tokens = tables.sym_size(1) * cache.sym_size(1);
        return Output(cache, {tables.sym_size(0), tokens, cache.sym_size(2), cache.sym_size(3)}, cache.scalar_type());
    };
    const Tensor k = outputFor(keys);
    const Tensor v = outputFor(values);
    if (keys.is_meta()) return {k, v};

    if (tables.is_cpu() && lengths.is_cpu()) CheckTables(op, tables, lengths, keys.size(0), keys.size(1));
    Gather(PoolOf(keys), PoolOf(values), tables, lengths, keys.size(1), k, v);
    return {k, v};
}

std::tuple<Tensor, Tensor> WeightGather(const Tensor& w13, const Tensor& w2, const Tensor& ids) {
    constexpr const char* op = "moe_weight_gather";
    ExpectDims(op, "w13", w13, 3);
    ExpectDims(op, "w2", w2, 3);
    ExpectShape(op, "w2", w2, {w13.sym_size(0), w2.sym_size(1), w2.sym_size(2)});
    const auto outputFor = [&](const Tensor& weight) {
        std::vector<c10::SymInt> shape = ids.sym_sizes().vec();
        shape.insert(shape.end(), {weight.sym_size(1), weight.sym_size(2)});
        return Output(weight, shape, weight.scalar_type());
    };
    const Tensor first = outputFor(w13);
    const Tensor second = outputFor(w2);
    if (w13.is_meta()) return {first, second};

    CheckExpertIds(op, ids, w13.size(0));
    Gather(PoolOf(w13), PoolOf(w2), Dense(ids).view({1, ids.numel()}), std::nullopt, 1, first, second);
    return {first, second};
}

void CheckMapping(const char* op, const Tensor& mapping, int64_t srcBlocks, int64_t dstBlocks) {
    const std::vector<int64_t> ids = EntriesOf(op, "mapping", mapping);
    std::vector<int64_t> written;
    for (size_t at = 0; at < ids.size(); at += 2) {
        const int64_t from = ids[at];
        const int64_t to = ids[at + 1];
        TORCH_CHECK_VALUE(from >= -1 && from < srcBlocks && to >= -1 && to < dstBlocks, op,
                          ": mapping must pair one of the ", srcBlocks, " blocks of src with one of the ", dstBlocks,
                          " of dst, or hold -1, got [", from, ", ", to, "]");
        if (from >= 0 && to >= 0) written.push_back(to);
    }
    std::sort(written.begin(), written.end());
    const auto twice = std::adjacent_find(written.begin(), written.end());
    TORCH_CHECK_VALUE(twice == written.end(), op, ": mapping must write each block of dst at most once, got ", *twice,
                      " twice");
}

void Scatter(Pool from, const Pool& to, const Tensor& mapping) {
    // One core could write a block that another has yet to read, so all the sources are read first.
    const bool staged = Overlap(from, to);
    if (staged) {
        const Tensor stage = Output(from.data, c10::SymInt(mapping.size(0) * from.bytes), at::kByte);
        const Tensor nothing = Output(from.data, {}, at::kByte, false);
        Gather(from, {nothing, 0, 0, 0}, mapping.narrow(1, 0, 1), std::nullopt, 1, stage, nothing);
        from = {stage, from.blocks, from.bytes, from.bytes};
    }
    MINDSPEED_LAUNCH(aclnnMindspeedBlockTransfer, from.data, to.data, Dense(mapping), from.blocks, from.bytes,
                     from.stride, to.blocks, to.bytes, to.stride, staged);
}

void Transfer(const Tensor& src, const Tensor& dst, const Tensor& mapping) {
    constexpr const char* op = "kv_block_transfer";
    TORCH_CHECK_VALUE(src.dim() > 0 && dst.dim() > 0 && src.sym_sizes().slice(1) == dst.sym_sizes().slice(1), op,
                      ": src and dst must have blocks of one shape, got ", src.sym_sizes(), " and ", dst.sym_sizes());
    TORCH_CHECK_TYPE(src.dtype() == dst.dtype(), op, ": dst must be ", src.dtype(), " like src, got ", dst.dtype());
    ExpectDims(op, "mapping", mapping, 2);
    ExpectShape(op, "mapping", mapping, {mapping.sym_size(0), 2});
    if (dst.is_meta()) return;

    if (mapping.is_cpu()) CheckMapping(op, mapping, src.size(0), dst.size(0));
    // The kernel reads its ids while it writes.
    ExpectApart(op, "dst", dst, "mapping", mapping);
    if (SpanOfRows(dst, 1)) {
        dst.unsafeGetTensorImpl()->bump_version();
        return Scatter(PoolOf(src), PoolOf(dst), mapping);
    }
    ChangeInPlace(op, "dst", dst, [&](const Tensor& dense) { Scatter(PoolOf(src), PoolOf(dense), mapping); });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    library.def(
        "paged_kv_gather(Tensor key_cache, Tensor value_cache, Tensor block_tables, Tensor context_lens) "
        "-> (Tensor k, Tensor v)");
    library.def("moe_weight_gather(Tensor w13, Tensor w2, Tensor expert_ids) -> (Tensor, Tensor)");
    library.def("kv_block_transfer(Tensor src, Tensor(a!) dst, Tensor mapping) -> ()");
    ImplementWithoutGradient<PagedGather>(library, "paged_kv_gather");
    ImplementWithoutGradient<WeightGather>(library, "moe_weight_gather");
    Implement<Transfer>(library, "kv_block_transfer");
}

}  // namespace mindspeed_ops
