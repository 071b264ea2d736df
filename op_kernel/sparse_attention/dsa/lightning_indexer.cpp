// Each query's best keys by I[t, j] = the sum over h of w[t, h] * relu(q[t, h] . k[j]), for starts[t] <= j < ends[t].
//
// q is [T, H, D] and k [Tk, D]. A block takes two queries at a time. The cube scores the heads of both against the
// keys that either sees, and passes the tiles through a ring. Each vector core sums one query's heads, sorts the
// scores of a segment of keys, and merges them into its best so far. Those go first, so a tie goes to the lower key.
#include "../../common/cube/cross_core.h"
#include "../../common/cube/tile_multiplier.h"
#include "../../common/cube/workspace.h"
#include "../../common/vector/id_list.h"
#include "lanes.h"

namespace mindspeed_ops::dsa {
namespace {

__aicore__ __inline__ Range SeenBy(const IndexerPlan& plan, int64_t query) {
    if (query >= plan.queries) return {};
    const Range given{IdList{At(plan.starts), plan.startBytes}.At(query),
                      IdList{At(plan.ends), plan.endBytes}.At(query)};
    const Range seen = given.Within({0, plan.keys});
    return seen.Empty() ? Range{} : seen;
}

// From the first key that a query or the next one sees, to the last.
__aicore__ __inline__ Range SeenByPair(const IndexerPlan& plan, int64_t query) {
    const Range first = SeenBy(plan, query), second = SeenBy(plan, query + 1);
    if (first.Empty() || second.Empty()) return first.Empty() ? second : first;
    return {Least(first.begin, second.begin), Greatest(first.end, second.end)};
}

// A slot has the step's tiles one after the other, each with the heads of both queries as its rows.
__aicore__ __inline__ Matrix TileOf(const IndexerPlan& plan, uint32_t slot, uint32_t col) {
    return SlotOf(plan.headScores, slot, kIndexerTileKeys, kFloat32)
        .From(col / kIndexerTileKeys * kVectorsPerCube * plan.heads, 0);
}

__aicore__ __inline__ void ScoreHeads(AscendC::TPipe& pipe, const IndexerPlan& plan) {
    constexpr uint32_t kKeyBuffers = 4;
    L1 l1(pipe, L1::kElements);
    TileMultiplier<kMaxHeads * kIndexerTileKeys> cube(pipe, l1, plan.type);
    L1Ring<2> queryRing(pipe);
    L1Ring<kKeyBuffers> keyRing(pipe);
    L1Buffer queryBuffers[2], keyBuffers[kKeyBuffers];
    for (L1Buffer& buffer : queryBuffers) buffer = l1.Allocate(kVectorsPerCube * kMaxHeads, kMaxIndexerDim);
    for (L1Buffer& buffer : keyBuffers) buffer = l1.Allocate(kIndexerStepKeys, kMaxIndexerDim);
    CrossCoreRing scores(0, kIndexerSlots);
    for (int64_t query = BlockIndex() * kVectorsPerCube; query < plan.queries; query += VectorCores()) {
        const Range seen = SeenByPair(plan, query);
        if (seen.Empty()) continue;
        const uint32_t querySlot = queryRing.BeginFill();
        const L1Matrix q =
            queryBuffers[querySlot].As(Least<int64_t>(kVectorsPerCube, plan.queries - query) * plan.heads, plan.dim);
        l1.Load(q, Matrix{At(plan.q), plan.dim, plan.type}.From(query * plan.heads, 0));
        queryRing.EndFill(querySlot);
        queryRing.BeginDrain(querySlot);
        for (int64_t front = seen.begin; front < seen.end; front += kIndexerStepKeys) {
            const uint32_t keySlot = keyRing.BeginFill(), slot = scores.NextSlot();
            const L1Matrix k = keyBuffers[keySlot].As(Least<int64_t>(kIndexerStepKeys, seen.end - front), plan.dim);
            l1.Load(k, Matrix{At(plan.k), plan.dim, plan.type}.From(front, 0));
            keyRing.EndFill(keySlot);
            keyRing.BeginDrain(keySlot);
            scores.BeginFill();
            for (uint32_t col = 0; col < k.rows; col += kIndexerTileKeys) {
                for (uint32_t row = 0; row < q.rows; row += kMaxHeads) {
                    cube.Multiply(q.Part(row, 0, Least(kMaxHeads, q.rows - row), plan.dim),
                                  k.Part(col, 0, Least(kIndexerTileKeys, k.rows - col), plan.dim).Transposed());
                    cube.Store(TileOf(plan, slot, col).From(row, 0));
                }
            }
            scores.EndFill();
            keyRing.EndDrain(keySlot);
        }
        queryRing.EndDrain(querySlot);
    }
    scores.Close();
    keyRing.Close();
    queryRing.Close();
    cube.Close();
}

class KeyRanker {
    static constexpr uint32_t kSegmentKeys = 8 * kIndexerStepKeys;
    static constexpr uint32_t kBandHeads = 32;
    static constexpr uint32_t kBestFloats = 2 * (kMaxListLength + kSegmentKeys);

public:
    __aicore__ __inline__ KeyRanker(AscendC::TPipe& pipe, const IndexerPlan& plan)
        : plan_(plan),
          sorter_(pipe, kSegmentKeys),
          best_(AllocateFloats(pipe, kBestFloats)),
          merged_(AllocateFloats(pipe, kBestFloats)),
          counting_(AllocateFloats(pipe, kSegmentKeys + kBankSkewFloats)),
          ring_(0, kIndexerSlots) {
        pipe.InitBuffer(bandsIn_, 2, kBandHeads * kIndexerTileKeys * sizeof(float));
        weights_ = AllocateFloats(pipe, kMaxHeads * kBlockFloats);
        scratch_ = AllocateFloats(pipe, 2 * kMaxHeads);
        bits_ = AllocateBits(pipe, kSegmentKeys);
        FillSteps(counting_.ReinterpretCast<int32_t>(), 1, kSegmentKeys);
        FromIntegers(counting_, counting_, kSegmentKeys);
    }

    __aicore__ __inline__ void Run() {
        for (int64_t pair = BlockIndex() * kVectorsPerCube; pair < plan_.queries; pair += VectorCores()) {
            const int64_t query = pair + VectorIndex();
            const Range scored = SeenByPair(plan_, pair), seen = SeenBy(plan_, query);
            if (!seen.Empty()) {
                Load(scratch_, Matrix{At(plan_.headWeights), plan_.heads, plan_.headWeightType}.From(query, 0),
                     RowOf(plan_.heads), scratch_[kMaxHeads]);
                Spread(weights_, scratch_, {0, 0, plan_.heads, 1, 1});
            }
            kept_ = 0;
            for (int64_t first = scored.begin; first < scored.end; first += kSegmentKeys) {
                const Range segment = scored.Within({first, first + kSegmentKeys}), own = seen.Within(segment);
                const Range lanes{own.begin - first, own.end - first};
                SumHeads(segment.Size(), lanes);
                if (!own.Empty()) Rank(first, lanes);
            }
            if (query < plan_.queries) Write(query);
        }
    }

private:
    // Both cores pass each of the segment's steps, whichever of its lanes they want.
    __aicore__ __inline__ void SumHeads(uint32_t keys, const Range& wanted) {
        AscendC::Duplicate(sorter_.scores, 0.0f, kSegmentKeys);
        for (uint32_t front = 0; front < keys; front += kIndexerStepKeys) {
            const uint32_t slot = ring_.NextSlot();
            ring_.BeginDrain();
            for (uint32_t col = 0; col < kIndexerStepKeys; col += kIndexerTileKeys) {
                const uint32_t lane = front + col;
                const Range lanes = wanted.Within({lane, lane + kIndexerTileKeys});
                for (uint32_t head = 0; !lanes.Empty() && head < plan_.heads; head += kBandHeads) {
                    const Tile band{head, 0, Least(kBandHeads, plan_.heads - head),
                                    static_cast<uint32_t>(lanes.end - lane), kIndexerTileKeys};
                    const Bytes raw = bandsIn_.AllocTensor<uint8_t>();
                    TileOf(plan_, slot, col).From(VectorIndex() * plan_.heads, 0).CopyIn(raw, band);
                    bandsIn_.EnQue(raw);
                    Floats scores = bandsIn_.DeQue<float>();
                    AddHeads(sorter_.scores[lane], scores, weights_, band);
                    bandsIn_.FreeTensor(scores);
                }
            }
            ring_.EndDrain();
        }
    }

    // Where the comparison fails, the score becomes -inf.
    __aicore__ __inline__ void KeepWhere(const Floats& values, AscendC::CMPMODE mode, float bound, uint32_t lanes) {
        Where(bits_, values, mode, bound, lanes);
        KeepOr(sorter_.scores, bits_, kMinusInfinity, lanes);
    }

    __aicore__ __inline__ void Rank(int64_t firstKey, const Range& own) {
        const uint32_t lanes = EntrySorter::LanesFor(own.end), most = RoundUp(plan_.topk, kRepeatFloats);
        if (own.begin > 0) KeepWhere(counting_, AscendC::CMPMODE::GE, static_cast<int32_t>(own.begin), lanes);
        if (own.end < lanes) KeepWhere(counting_, AscendC::CMPMODE::LT, static_cast<int32_t>(own.end), lanes);
        // The sort has no order for NaN. A sum that starts from +0 is never -0.
        KeepWhere(sorter_.scores, AscendC::CMPMODE::GE, kMinusInfinity, lanes);
        AscendC::Adds(sorter_.labels, counting_, static_cast<float>(static_cast<int32_t>(firstKey)), lanes);
        const Floats sorted = sorter_.Sort(lanes), earlier = best_;
        const uint16_t added = Least(lanes, most), half = kept_ / 2;
        if (kept_ == 0) {
            CopyFloats(merged_, sorted, 2 * added);
        } else {
            // A list has fewer than 4096 entries, so the best so far go in as two.
            const uint16_t lengths[] = {half, half, added, 0};
            AscendC::MrgSort(merged_, AscendC::MrgSortSrcList<float>(earlier, earlier[2 * half], sorted, sorted),
                             AscendC::MrgSort4Info(lengths, false, 0b111, 1));
        }
        best_ = merged_;
        merged_ = earlier;
        kept_ = Least(kept_ + added, most);
    }

    __aicore__ __inline__ void Write(int64_t query) {
        const Floats &scores = sorter_.scores, &keys = sorter_.labels;
        for (uint32_t first = 0; first < plan_.topk; first += kSegmentKeys) {
            const uint32_t count = Least(kSegmentKeys, plan_.topk - first);
            AscendC::Duplicate(scores, kMinusInfinity, 2 * kSegmentKeys);
            if (first < kept_) {
                const AscendC::GatherMaskParams all(1, 2 * Least(kSegmentKeys, kept_ - first) / kRepeatFloats, 8, 0);
                uint64_t unused = 0;
                for (uint8_t field = 1; field <= 2; ++field)
                    AscendC::GatherMask(field == 1 ? scores : keys, best_[2 * first], field, false, 0, all, unused);
            }
            Where(bits_, scores, AscendC::CMPMODE::GT, kMinusInfinity, count);
            KeepOr(keys, bits_, -1.0f, count);
            ToIntegers(keys, keys, count);
            Order<AscendC::HardEvent::V_MTE3>();
            const Tile part{query, first, 1, count, count};
            Matrix{At(plan_.scores), plan_.topk, kFloat32}.CopyOut(scores.ReinterpretCast<uint8_t>(), part);
            Matrix{At(plan_.indices), plan_.topk, kFloat32}.CopyOut(keys.ReinterpretCast<uint8_t>(), part);
            Order<AscendC::HardEvent::MTE3_V>();
        }
    }

    const IndexerPlan& plan_;
    EntrySorter sorter_;
    // The query's `kept_` best entries so far, in whole repeats, and the buffer that the next merge fills.
    Floats best_;
    Floats merged_;
    uint32_t kept_ = 0;
    Floats counting_;
    Floats weights_;
    Floats scratch_;
    Bits bits_;
    CrossCoreRing ring_;
    AscendC::TQue<AscendC::TPosition::VECIN, 1> bandsIn_;
};

}  // namespace
}  // namespace mindspeed_ops::dsa

__global__ __mix__(1, 2) void MindspeedLightningIndexer(mindspeed_ops::dsa::IndexerPlan plan) {
    AscendC::TPipe pipe;
    if ASCEND_IS_AIC {
        mindspeed_ops::dsa::ScoreHeads(pipe, plan);
    } else {
        mindspeed_ops::dsa::KeyRanker(pipe, plan).Run();
    }
}

void mindspeed_catlass_lightning_indexer(const mindspeed_ops::dsa::IndexerPlan* plan, uint32_t blocks, void* stream) {
    MindspeedLightningIndexer<<<blocks, nullptr, stream>>>(*plan);
}
