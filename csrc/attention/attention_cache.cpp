// What the index tensors of attention must hold, and the append to a cache.
#include <numeric>
#include <set>

#include "attention.h"
#include "in_place.h"

namespace mindspeed_ops::attention {

void CheckOffsets(const char* op, const char* name, const Tensor& given, std::optional<int64_t> tokens) {
    const std::vector<int64_t> offsets = EntriesOf(given);
    if (offsets.empty()) return;
    TORCH_CHECK_VALUE(offsets.front() == 0, op, ": ", name, " must start at 0, got ", offsets.front());
    const auto drop = std::is_sorted_until(offsets.begin(), offsets.end());
    TORCH_CHECK_VALUE(drop == offsets.end(), op, ": ", name, " must not decrease, got ", drop[-1], " then ", *drop);
    TORCH_CHECK_VALUE(!tokens || offsets.back() <= *tokens, op, ": ", name, " must end within the ", *tokens,
                      " tokens, got ", offsets.back());
}

// The keys of each sequence, from the start of its row or its pages.
std::vector<int64_t> CheckedLengths(const char* op, const Inputs& in) {
    const Cache& cache = in.cache;
    const int64_t capacity = in.k.size(1) * (cache.pages ? cache.pages->size(1) : 1);
    std::vector<int64_t> lengths(in.q.size(0), capacity - cache.added);
    if (cache.lengths) lengths = EntriesOf(*cache.lengths);
    if (in.keyOffsets) {
        lengths = EntriesOf(*in.keyOffsets);
        std::adjacent_difference(lengths.begin(), lengths.end(), lengths.begin());
        lengths.erase(lengths.begin());
    }
    for (int64_t& length : lengths) {
        TORCH_CHECK_VALUE(length >= 0 && length <= capacity - cache.added, op, ": a length in ",
                          in.keyOffsets ? "cu_seqlens_k" : "cache_seqlens", " must lie between 0 and the ", capacity,
                          " tokens that a sequence has room for", cache.added ? ", less the new ones" : "", ", got ",
                          length);
        length += cache.added;
    }
    return lengths;
}

void CheckCache(const char* op, const Inputs& in) {
    const Cache& cache = in.cache;
    const std::vector<int64_t> lengths = CheckedLengths(op, in);
    const auto entries = [](const OptionalTensor& ids) { return ids ? EntriesOf(*ids) : std::vector<int64_t>(); };
    const std::vector<int64_t> pages = entries(cache.pages), rows = entries(cache.rows), starts = entries(cache.starts);
    const int64_t outers = in.k.size(0);
    for (size_t sequence = 0; sequence < lengths.size(); ++sequence) {
        for (int64_t at = 0; cache.pages && at * in.k.size(1) < lengths[sequence]; ++at) {
            const int64_t page = pages[sequence * cache.pages->size(1) + at];
            TORCH_CHECK_VALUE(page >= 0 && page < outers, op, ": within a length, block_table must name one of the ",
                              outers, " blocks, got ", page);
        }
        TORCH_CHECK_VALUE(!cache.rows || (rows[sequence] >= 0 && rows[sequence] < outers), op,
                          ": cache_batch_idx must name one of the ", outers, " rows of the cache, got ",
                          rows[sequence]);
        TORCH_CHECK_VALUE(!cache.starts || (starts[sequence] >= 0 && starts[sequence] <= lengths[sequence]), op,
                          ": cache_leftpad must lie between 0 and the sequence's length, got ", starts[sequence]);
    }
}

void Check(const char* op, const Inputs& in) {
    const auto holds = [](const c10::SymBool& condition) { return condition.expect_true(__FILE__, __LINE__); };
    const Cache& cache = in.cache;
    const c10::SymInt queryHeads = in.q.sym_size(-2), keyHeads = in.k.sym_size(-2);
    TORCH_CHECK_VALUE(
        holds(keyHeads.sym_gt(0)) && holds(queryHeads.sym_gt(0)) && holds((queryHeads % keyHeads).sym_eq(0)), op,
        ": the query heads must be a multiple of the key heads, got ", queryHeads, " and ", keyHeads);
    for (const auto& [size, most] :
         {std::pair(in.q.sym_size(-1), kMaxHeadDim), std::pair(in.v.sym_size(-1), kMaxHeadDim),
          std::pair(queryHeads, kMaxQueryHeads)}) {
        TORCH_CHECK_VALUE(holds(size.sym_gt(0)) && holds(size.sym_le(int64_t{most})), op, ": the kernel takes up to ",
                          kMaxQueryHeads, " heads of 1 to ", kMaxHeadDim, " channels, got q of ", in.q.sym_sizes(),
                          " and v of ", in.v.sym_sizes());
    }
    // The kernel divides the scale by it, in floats.
    const double softcap = in.scoring.softcap, leastCap = 1e-30 * std::max(1.0, std::abs(in.scoring.scale));
    TORCH_CHECK_VALUE(softcap == 0 || (softcap >= leastCap && softcap <= 1e30), op, ": softcap must be zero, or from ",
                      leastCap, " to 1e+30, got ", softcap);
    TORCH_CHECK_VALUE(!(cache.pages && cache.rows), op, ": give block_table or cache_batch_idx, and not both");
    TORCH_CHECK_VALUE(in.queryOffsets || cache.pages || cache.rows || in.q.dim() == 3 ||
                          holds(in.k.sym_size(0).sym_ge(in.q.sym_size(0))),
                      op, ": the cache must have a row for each of the ", in.q.sym_size(0), " sequences, got ",
                      in.k.sym_size(0));
    TORCH_CHECK_VALUE(cache.added >= 0, op, ": the count of new keys must be zero or more, got ", cache.added);
    if (!in.q.is_cpu()) return;
    if (in.queryOffsets) CheckOffsets(op, "cu_seqlens_q", *in.queryOffsets, in.q.size(0));
    if (in.keyOffsets)
        CheckOffsets(op, "cu_seqlens_k", *in.keyOffsets, cache.pages ? std::nullopt : std::optional(in.k.size(0)));
    if (in.k.dim() == 4) CheckCache(op, in);
}

// Two sequences that wrote one slot would race.
void CheckSlotsDiffer(const char* op, const Inputs& in) {
    const Cache& cache = in.cache;
    if (!in.q.is_cpu() || !(cache.pages || cache.rows)) return;
    const std::vector<int64_t> lengths = EntriesOf(*cache.lengths),
                               outers = EntriesOf(cache.pages ? *cache.pages : *cache.rows);
    const int64_t tokens = in.k.size(1), width = cache.pages ? cache.pages->size(1) : 1;
    std::set<int64_t> slots;
    for (size_t sequence = 0; sequence < lengths.size(); ++sequence) {
        for (int64_t at = lengths[sequence]; at < lengths[sequence] + cache.added; ++at) {
            const int64_t outer = outers[sequence * width + at / tokens];
            TORCH_CHECK_VALUE(slots.insert(outer * tokens + at % tokens).second, op, ": ",
                              cache.pages ? "block_table" : "cache_batch_idx",
                              " must give each new key a slot of its own, got two for token ", at % tokens, " of ",
                              outer);
        }
    }
}

// Calls `launch` with the cache itself, if a vector core's copies can reach it there.
template <typename Launch>
void ChangeCache(const Tensor& cache, Launch launch) {
    const bool lies = (cache.stride(3) == 1 || cache.size(3) == 1) && cache.stride(2) <= kMaxMatrixCols &&
                      device::Plain(cache).is_same(cache);
    lies ? launch(cache) : ChangeInPlace(cache, launch);
}

Tensor Append(const char* op, const Inputs& in, const Tensor& k, const Tensor& v, const OptionalTensor& cos,
              const OptionalTensor& sin, bool interleaved, bool queriesAdvance) {
    const Tensor rotated = OutputLike(in.q, cos.has_value());
    TORCH_CHECK_VALUE(cos.has_value() == sin.has_value(), op, ": give both rotary_cos and rotary_sin, or neither");
    Check(op, in);
    if (rotated.is_meta()) return rotated;

    const Cache& cache = in.cache;
    if (cos) {
        TORCH_CHECK_VALUE(cos->size(0) > 0 && cos->size(1) > 0 && 2 * cos->size(1) <= in.q.size(3), op,
                          ": rotary_cos must have a row, and 1 to ", in.q.size(3) / 2, " columns, got ", cos->sizes());
        const int64_t ahead = std::max(cache.added, queriesAdvance ? in.q.size(1) : 1);
        for (const int64_t length : EntriesOf(*cache.lengths))
            TORCH_CHECK_VALUE(length + ahead <= cos->size(0), op, ": rotary_cos must have a row for position ",
                              length + ahead - 1, ", got ", cos->size(0), " rows");
    }
    CheckSlotsDiffer(op, in);
    for (const auto& [name, changed] : {std::pair("k_cache", in.k), std::pair("v_cache", in.v)}) {
        ExpectApart(op, name, changed,
                    {{"q", in.q},
                     {"k", k},
                     {"v", v},
                     {"rotary_cos", cos},
                     {"rotary_sin", sin},
                     {"cache_seqlens", cache.lengths},
                     {"cache_batch_idx", cache.rows},
                     {"block_table", cache.pages}});
    }
    ExpectApart(op, "k_cache", in.k, {{"v_cache", in.v}});

    HeadCall call(op, in.q);
    AppendPlan plan{};
    plan.shape = call.ShapeOf(in);
    plan.k = call.ReadsHeads("k", Dense(k));
    plan.v = call.ReadsHeads("v", Dense(v));
    if (cos) {
        plan.q = call.ReadsHeads("q", Dense(in.q));
        plan.rotatedQ = call.WritesHeads("the rotated q", rotated);
        plan.cos = call.Reads("rotary_cos", Dense(cos));
        plan.sin = call.Reads("rotary_sin", Dense(sin));
        plan.positions = cos->size(0);
        plan.pairs = cos->size(1);
        plan.tableType = call.TypeOf("rotary_cos", cos);
        plan.interleaved = interleaved;
        plan.queriesAdvance = queriesAdvance;
    }
    ChangeCache(in.k, [&](const Tensor& keyCache) {
        ChangeCache(in.v, [&](const Tensor& valueCache) {
            plan.keyCache = call.WritesHeads("k_cache", keyCache);
            plan.valueCache = call.WritesHeads("v_cache", valueCache);
            call.Launch(MINDSPEED_CATLASS(attention_append), plan,
                        call.Blocks(in.q.size(0) * (cache.added + in.q.size(1))));
        });
    });
    return rotated;
}

}  // namespace mindspeed_ops::attention
