// Writes each sequence's new keys and values after those that its cache holds, and rotates q and the new keys.
//
// A pair (a, b) of channels becomes (a cos - b sin, b cos + a sin). A vector core takes one token's heads at a time. A
// token that has no place in its cache is dropped.
#include "row_io.h"

namespace mindspeed_ops {
namespace {

class Appender {
public:
    __aicore__ __inline__ Appender(AscendC::TPipe& pipe, const AppendPlan& plan)
        : plan_(plan),
          io_(pipe, RowIo::kOutFloats),
          heads_(AllocateFloats(pipe, RowIo::kOutFloats + kBankSkewFloats)),
          partners_(AllocateFloats(pipe, RowIo::kOutFloats)),
          table_(AllocateFloats(pipe, kMaxHeadDim)),
          cos_(AllocateFloats(pipe, kMaxHeadDim)),
          sin_(AllocateFloats(pipe, kMaxHeadDim)),
          signs_(AllocateFloats(pipe, kMaxHeadDim)),
          pairAt_(AllocateFloats(pipe, kMaxHeadDim).ReinterpretCast<uint32_t>()),
          partnerAt_(AllocateFloats(pipe, kMaxHeadDim).ReinterpretCast<uint32_t>()) {
        for (uint32_t channel = 0; channel < 2 * plan.pairs; ++channel) {
            const bool isSecond = plan.interleaved ? channel % 2 == 1 : channel >= plan.pairs;
            const uint32_t apart = plan.interleaved ? 1 : plan.pairs;
            signs_.SetValue(channel, isSecond ? 1.0f : -1.0f);
            pairAt_.SetValue(channel, (plan.interleaved ? channel / 2 : channel % plan.pairs) * sizeof(float));
            partnerAt_.SetValue(channel, (isSecond ? channel - apart : channel + apart) * sizeof(float));
        }
    }

    __aicore__ __inline__ void Run() {
        const AttentionShape& shape = plan_.shape;
        const int64_t queries = plan_.pairs > 0 ? shape.queries.tokens : 0, added = shape.cache.added;
        const int64_t each = queries + 2 * added, cores = AscendC::GetBlockNum() * kVectorsPerCube;
        const Range jobs = EvenSlice(shape.sequences * each, AscendC::GetBlockIdx(), cores);
        for (int64_t job = jobs.begin; job < jobs.end; ++job) {
            const int64_t sequence = job / each, index = job % each;
            const bool isQuery = index < queries, isValue = index >= queries + added;
            const int64_t token = isQuery ? index : (index - queries) % added;
            const int64_t position = AttentionSequences::CachedBefore(shape.cache, sequence) +
                                     (isQuery && !plan_.queriesAdvance ? 0 : token);
            const int64_t heads = shape.keyHeads * (isQuery ? shape.group : 1);
            const HeadRows from{sequence, token, 0, heads, {0, heads}};
            const HeadRows to = isQuery ? from : InCache(from, position);
            if (to.outer < 0) continue;
            const bool rotates = !isValue && plan_.pairs > 0;
            if (rotates) ReadAngles(Least(position, plan_.positions - 1));
            Move(isQuery   ? plan_.rotatedQ
                 : isValue ? plan_.valueCache
                           : plan_.keyCache,
                 to,
                 isQuery   ? plan_.q
                 : isValue ? plan_.v
                           : plan_.k,
                 from, isValue ? shape.valueDim : shape.keyDim, rotates);
        }
    }

private:
    __aicore__ __inline__ HeadRows InCache(HeadRows rows, int64_t position) const {
        const CacheLayout& cache = plan_.shape.cache;
        rows.firstToken = position;
        if (position >= cache.capacity) {
            rows.outer = -1;
        } else if (cache.pages.bytes != 0) {
            rows.outer = PageOf(cache, rows.outer, position);
            rows.firstToken %= cache.pageTokens;
        } else if (cache.rows.bytes != 0) {
            rows.outer = ListOf(cache.rows).Below(cache.outers, rows.outer);
        }
        return rows;
    }

    __aicore__ __inline__ void ReadAngles(int64_t position) {
        for (uint32_t i = 0; i < 2; ++i) {
            const Matrix table{At(i == 0 ? plan_.cos : plan_.sin), plan_.pairs, plan_.tableType};
            io_.Read(table_, table.From(position, 0), TileOf(1, plan_.pairs));
            AscendC::Gather(i == 0 ? cos_ : sin_, table_, pairAt_, 0, 2 * plan_.pairs);
        }
        AscendC::Mul(sin_, sin_, signs_, static_cast<int32_t>(2 * plan_.pairs));
    }

    __aicore__ __inline__ void Move(const HeadTensor& dst, HeadRows to, const HeadTensor& src, HeadRows from,
                                    uint32_t channels, bool rotates) {
        const int64_t bandRows = RowIo::BandRows(channels);
        for (int64_t head = 0; head < from.group; head += bandRows) {
            from.rows = to.rows = {head, Least(head + bandRows, from.group)};
            io_.Read(heads_, src, from, channels);
            if (rotates) {
                Tile tile = TileOf(from.rows.Size(), channels);
                tile.cols = 2 * plan_.pairs;
                for (uint32_t row = 0; row < tile.rows; ++row)
                    AscendC::Gather(partners_[row * tile.pitch], heads_[row * tile.pitch], partnerAt_, 0, tile.cols);
                Scale(heads_, EachRow(cos_), tile);
                Elementwise<Arithmetic::kMulAdd>(Full(heads_, tile), Full(partners_, tile), EachRow(sin_), tile);
            }
            io_.Write(dst, heads_, to, channels);
        }
    }

    const AppendPlan& plan_;
    RowIo io_;
    Floats heads_;
    Floats partners_;
    Floats table_;
    // These five have an entry for each channel that rotates. The last two are offsets in bytes.
    Floats cos_;
    Floats sin_;
    Floats signs_;
    AscendC::LocalTensor<uint32_t> pairAt_;
    AscendC::LocalTensor<uint32_t> partnerAt_;
};

}  // namespace
}  // namespace mindspeed_ops

__global__ __mix__(1, 2) void MindspeedAttentionAppend(mindspeed_ops::AppendPlan plan) {
    AscendC::TPipe pipe;
    if ASCEND_IS_AIV {
        mindspeed_ops::Appender(pipe, plan).Run();
    }
}

void mindspeed_catlass_attention_append(const mindspeed_ops::AppendPlan* plan, uint32_t blocks, void* stream) {
    MindspeedAttentionAppend<<<blocks, nullptr, stream>>>(*plan);
}
