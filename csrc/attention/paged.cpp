#include "aclnn_mindspeed_block_transfer.h"
#include "block_copy.h"
#include "in_place.h"

namespace mindspeed_ops::paged {

bool Overlap(const Pool& a, const Pool& b) {
    const auto start = [](const Pool& pool) { return pool.data.const_data_ptr<uint8_t>(); };
    return start(a) < start(b) + b.data.numel() && start(b) < start(a) + a.data.numel();
}

void CheckTables(const char* op, const Tensor& tables, const Tensor& lengths, int64_t blocks, int64_t blockSize) {
    const std::vector<int64_t> ids = EntriesOf(tables);
    const int64_t width = tables.size(1);
    int64_t row = 0;
    for (const int64_t length : EntriesOf(lengths)) {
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
    const auto outputFor = [&](const Tensor& cache) {
        const c10::SymInt tokens = tables.sym_size(1) * cache.sym_size(1);
        return Output(cache, {tables.sym_size(0), tokens, cache.sym_size(2), cache.sym_size(3)}, cache.scalar_type());
    };
    const Tensor k = outputFor(keys);
    const Tensor v = outputFor(values);
    if (keys.is_meta()) return {k, v};

    CheckTables(op, tables, lengths, keys.size(0), keys.size(1));
    Gather(PoolOf(keys), PoolOf(values), tables, lengths, keys.size(1), k, v);
    return {k, v};
}

void CheckMapping(const char* op, const Tensor& mapping, int64_t srcBlocks, int64_t dstBlocks) {
    const std::vector<int64_t> ids = EntriesOf(mapping);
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
    if (dst.is_meta()) return;

    CheckMapping(op, mapping, src.size(0), dst.size(0));
    // The kernel reads its ids while it writes.
    ExpectApart(op, "dst", dst, {{"mapping", mapping}});
    if (SpanOfRows(dst, 1)) return Scatter(PoolOf(src), PoolOf(dst), mapping);
    ChangeInPlace(dst, [&](const Tensor& dense) { Scatter(PoolOf(src), PoolOf(dense), mapping); });
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Define<PagedGather>(library, "paged_kv_gather",
                        "paged_kv_gather_kernel(Tensor key_cache, Tensor value_cache, Tensor block_tables, "
                        "Tensor context_lens) -> (Tensor k, Tensor v)");
    Define<Transfer>(library, "kv_block_transfer",
                     "kv_block_transfer_kernel(Tensor src, Tensor(a!) dst, Tensor mapping) -> ()");
}

}  // namespace mindspeed_ops::paged
