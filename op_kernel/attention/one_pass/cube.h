// The cube's two stages of the backward in one pass.
//
//   Score       S = q k^T;  dP = dO v^T
//   Products    dk += dS^T q;  dv += P^T dO;  dq += dS k
//
// A task's q and dO stay in L1, and so does a step's k while dq is summed. P and dS stream through the rest. A sum
// takes half of L0C, so that one can leave while the next is multiplied.
//
// To subtract lse and delta, a tile of rows lies in L1 as [q, parts, dO], and a tile of keys as [k, selector,
// selector, v]. The products are then simply 16 deeper.
#pragma once

#include "../cube.h"
#include "steps.h"

namespace mindspeed_ops {

// Orders the loads into L1 with the products that read them. It numbers the products, so that a load waits only for the
// last reader of its own buffer, and any number of buffers share the six event ids.
class L1Order {
    static constexpr uint32_t kIds = 6;

public:
    __aicore__ inline explicit L1Order(AscendC::TPipe& pipe) : ring_(pipe) {}

    // Later loads wait until this many products have read their factors.
    __aicore__ inline void AwaitProducts(uint32_t count) { Reserve(count + kIds); }

    __aicore__ inline void BeginProduct() {
        Reserve(products_ + 1);
        ring_.EndFill(products_ % kIds);
        ring_.BeginDrain(products_ % kIds);
    }

    // Returns the count of products so far.
    __aicore__ inline uint32_t EndProduct() {
        ring_.EndDrain(products_ % kIds);
        return ++products_;
    }

    __aicore__ inline void Close() {
        while (products_ < reserved_) BeginProduct(), EndProduct();
        ring_.Close();
    }

private:
    __aicore__ inline void Reserve(uint32_t count) {
        for (; reserved_ < count; ++reserved_) ring_.BeginFill();
    }

    L1Ring<kIds> ring_;
    uint32_t reserved_ = 0;
    uint32_t products_ = 0;
};

class OnePassCube {
    static_assert(kL1Tiles * kTileScores == L1::kElements, "the binding sizes the tasks by L1");
    static constexpr uint32_t kMaxStreamedTiles = 6;
    static constexpr uint32_t kStripElements = kTileSide * kFractalSide;

    struct Buffer {
        uint32_t offset;
        // This counts the products up to the last that read it.
        uint32_t lastUse;
        // For a tile of rows, this is the task whose rows it holds.
        int64_t task;
    };

public:
    static constexpr bool kOnCube = true;

    __aicore__ inline OnePassCube(AscendC::TPipe& pipe, const BackwardPlan& plan, const OnePassPlan& pass)
        : plan_(plan), pass_(pass), l1_(pipe, L1::kElements), order_(pipe), tiles_(pipe, l1_, plan.q.type) {
        uint32_t used = 0;
        for (uint32_t tile = 0; tile < plan.resident / kTileSide; ++tile) {
            rows_[0][tile] = Take(used, Width(0));
            parts_[tile] = Take(used, kFractalSide);
            rows_[1][tile] = Take(used, Width(1));
        }
        const uint32_t keyCols = Greatest(SumWidth(0), SumWidth(1));
        for (uint32_t tile = 0; tile < kMaxTilesAcross; ++tile) {
            if (tile == kMaxTilesAcross / 2) selectors_ = Take(used, 2 * kFractalSide).offset;
            keys_[tile] = Take(used, keyCols);
        }
        streamedTiles_ = Least((L1::kElements - used) / kTileScores, kMaxStreamedTiles);
        for (uint32_t i = 0; i < streamedTiles_; ++i) streamed_[i] = Take(used, kTileSide);
    }

    __aicore__ inline void Score(const OnePassStep& step) {
        for (; pass_.subtractsOnCube && loadedSelectors_ < 2; ++loadedSelectors_) {
            l1_.Load(MatrixAt(selectors_ + loadedSelectors_ * kStripElements, {0, kTileSide}, kFractalSide),
                     SelectorOf(pass_, loadedSelectors_));
        }
        for (uint32_t keyTile = 0; keyTile < CountTiles(step.innerTile); ++keyTile) {
            for (uint32_t operand = 0; operand < 2; ++operand) {
                // Here k takes the first two buffers of keys, and v the other two, each next to its selector.
                Buffer &first = keys_[2 * operand], &second = keys_[2 * operand + 1];
                const uint32_t offset = operand == 0 ? selectors_ - kTileSide * Width(0) : first.offset;
                const L1Matrix keys = MatrixAt(offset, step.Keys(keyTile), Channels(operand));
                order_.AwaitProducts(Greatest(first.lastUse, second.lastUse));
                LoadHeadRows(l1_, keys, operand == 0 ? plan_.k : plan_.v, KeyRows(step, step.Keys(keyTile)));
                for (uint32_t rowTile = 0; rowTile < kMaxTilesAcross; ++rowTile) {
                    if (step.Sees(rowTile, keyTile))
                        first.lastUse = second.lastUse = ScoreTileOf(step, rowTile, keyTile, operand, keys);
                }
            }
        }
    }

    __aicore__ inline void Products(const OnePassStep& step) {
        // The step before has added to the same floats.
        AscendC::PipeBarrier<PIPE_FIX>();
        for (uint32_t operand = 0; operand < 2; ++operand) {
            for (uint32_t keyTile = 0; keyTile < CountTiles(step.innerTile); ++keyTile) SumKeys(step, keyTile, operand);
        }
        // dq comes last, since it reads neither q nor dO, and another task's may load meanwhile.
        for (uint32_t col = 0; col < Channels(0); col += SumWidth(0)) SumRows(step, col);
    }

    __aicore__ inline void Close() {
        order_.Close();
        tiles_.Close();
    }

private:
    __aicore__ inline uint32_t Channels(uint32_t operand) const { return ChannelsOf(plan_.shape, operand); }
    __aicore__ inline uint32_t Width(uint32_t operand) const { return RoundUp(Channels(operand), kFractalSide); }

    // A wide head's gradient is summed in two halves.
    __aicore__ inline uint32_t SumWidth(uint32_t operand) const {
        return Width(operand) <= kTileSide ? Width(operand) : RoundUp(Width(operand) / 2, kFractalSide);
    }

    __aicore__ inline static Buffer Take(uint32_t& used, uint32_t cols) {
        used += kTileSide * cols;
        return {used - kTileSide * cols, 0, -1};
    }

    __aicore__ inline static L1Matrix MatrixAt(uint32_t offset, const Range& rows, uint32_t cols) {
        return {offset, kTileSide, static_cast<uint32_t>(rows.Size()), cols, false};
    }

    // This tells whether a buffer must be loaded for this task. If so, the load may follow.
    __aicore__ inline bool IsStale(Buffer& buffer, const OnePassStep& step) {
        if (buffer.task == step.tile) return false;
        buffer.task = step.tile;
        order_.AwaitProducts(buffer.lastUse);
        return true;
    }

    // Score runs a step ahead, so between two tasks their rows take turns in the buffers.
    __aicore__ inline L1Matrix RowsOf(const OnePassStep& step, uint32_t rowTile, uint32_t operand) {
        Buffer& buffer = rows_[operand][rowTile];
        const L1Matrix rows = MatrixAt(buffer.offset, step.Rows(rowTile), Channels(operand));
        if (IsStale(buffer, step))
            LoadHeadRows(l1_, rows, RowOperand(plan_, operand), QueryRows(plan_.shape, step, step.Rows(rowTile)));
        return rows;
    }

    // This gives a tile of P for operand 0, and of dS for operand 1.
    __aicore__ inline L1Matrix WeightsIn(const Buffer& buffer, const OnePassStep& step, uint32_t rowTile,
                                         uint32_t keyTile, uint32_t operand, bool loads) {
        const L1Matrix weights = L1Buffer{buffer.offset}.As(step.Rows(rowTile).Size(), step.Keys(keyTile).Size());
        if (loads) {
            order_.AwaitProducts(buffer.lastUse);
            l1_.Load(weights, ScoreTile(plan_, pass_, step, rowTile, keyTile, operand).weights);
        }
        return weights;
    }

    // Returns the count of products so far.
    __aicore__ inline uint32_t ScoreTileOf(const OnePassStep& step, uint32_t rowTile, uint32_t keyTile,
                                           uint32_t operand, L1Matrix keys) {
        L1Matrix rows = RowsOf(step, rowTile, operand);
        Buffer& parts = parts_[rowTile];
        if (pass_.subtractsOnCube) {
            if (IsStale(parts, step)) {
                l1_.Load(MatrixAt(parts.offset, step.Rows(rowTile), kFractalSide),
                         StatisticPartsOf(pass_, step.taskSlot).From(rowTile * kTileSide, 0));
            }
            rows.cols = keys.cols = Width(operand) + kFractalSide;
            rows.offset -= operand * kStripElements;
            keys.offset -= operand * kStripElements;
        }
        // Slices of equal depth let each load from L1 hide behind the product before it.
        const uint32_t depth = RoundUp(CeilDiv(rows.cols, CeilDiv(rows.cols, kTileSide)), kFractalSide);
        order_.BeginProduct();
        for (uint32_t done = 0; done < rows.cols; done += depth) {
            const uint32_t slice = Least(depth, rows.cols - done);
            tiles_.Multiply(rows.Part(0, done, rows.rows, slice), keys.Part(0, done, keys.rows, slice).Transposed(),
                            {done == 0, done + slice == rows.cols});
        }
        rows_[operand][rowTile].lastUse = parts.lastUse = order_.EndProduct();
        tiles_.Store(ScoreTile(plan_, pass_, step, rowTile, keyTile, operand).scores);
        return parts.lastUse;
    }

    __aicore__ inline void Multiply(const L1Matrix& weights, Buffer& weightBuffer, const L1Matrix& factor,
                                    Buffer& factorBuffer, TermPlace place) {
        order_.BeginProduct();
        tiles_.Multiply(weights, factor, place);
        weightBuffer.lastUse = factorBuffer.lastUse = order_.EndProduct();
    }

    // The second half of a wide head finds the weights still in L1.
    __aicore__ inline void SumKeys(const OnePassStep& step, uint32_t keyTile, uint32_t operand) {
        const Range keys = step.Keys(keyTile);
        const Matrix sums = KeySumsOf(plan_.shape, pass_, step, BlockIndex(), step.startsStrip, operand);
        const uint32_t firstStreamed = streamedSoFar_;
        for (uint32_t col = 0; col < Channels(operand); col += SumWidth(operand)) {
            streamedSoFar_ = firstStreamed;
            for (uint32_t rowTile = 0; rowTile < kMaxTilesAcross; ++rowTile) {
                if (!step.Sees(rowTile, keyTile)) continue;
                const TermPlace place{streamedSoFar_ == firstStreamed, !step.Sees(rowTile + 1, keyTile)};
                Buffer& buffer = streamed_[streamedSoFar_++ % streamedTiles_];
                const L1Matrix rows = RowsOf(step, rowTile, operand);
                Multiply(WeightsIn(buffer, step, rowTile, keyTile, 1 - operand, col == 0).Transposed(), buffer,
                         rows.Part(0, col, rows.rows, Least(SumWidth(operand), rows.cols - col)),
                         rows_[operand][rowTile], place);
            }
            tiles_.Store(sums.From(keys.begin, col), keys.begin < step.freshKeys);
        }
    }

    // This sums dq from that channel on. Later tiles of rows see later keys, so those load in their order.
    __aicore__ inline void SumRows(const OnePassStep& step, uint32_t col) {
        const Matrix sums = SumsOf(plan_, step.taskSlot, Channels(0));
        HeadTensor k = plan_.k;
        k.address += col * sizeof(Bits16);
        for (uint32_t rowTile = 0, loaded = 0; rowTile < CountTiles(step.resident); ++rowTile) {
            const uint32_t firstStreamed = streamedSoFar_;
            for (uint32_t keyTile = 0; keyTile < kMaxTilesAcross; ++keyTile) {
                if (!step.Sees(rowTile, keyTile)) continue;
                const TermPlace place{streamedSoFar_ == firstStreamed, !step.Sees(rowTile, keyTile + 1)};
                Buffer& buffer = streamed_[streamedSoFar_++ % streamedTiles_];
                const L1Matrix keys =
                    MatrixAt(keys_[keyTile].offset, step.Keys(keyTile), Least(SumWidth(0), Channels(0) - col));
                if (keyTile >= loaded) {
                    order_.AwaitProducts(keys_[keyTile].lastUse);
                    LoadHeadRows(l1_, keys, k, KeyRows(step, step.Keys(keyTile)));
                    loaded = keyTile + 1;
                }
                Multiply(WeightsIn(buffer, step, rowTile, keyTile, 1, true), buffer, keys, keys_[keyTile], place);
            }
            if (streamedSoFar_ != firstStreamed)
                tiles_.Store(sums.From(rowTile * kTileSide, col), step.seen[rowTile].begin < step.innerTile.begin);
        }
    }

    const BackwardPlan& plan_;
    const OnePassPlan& pass_;
    L1 l1_;
    L1Order order_;
    TileMultiplier<kTileScores> tiles_;
    Buffer rows_[2][kMaxTilesAcross];
    Buffer parts_[kMaxTilesAcross];
    Buffer keys_[kMaxTilesAcross];
    Buffer streamed_[kMaxStreamedTiles];
    uint32_t selectors_;
    uint32_t streamedTiles_;
    uint32_t streamedSoFar_ = 0;
    uint32_t loadedSelectors_ = 0;
};

}  // namespace mindspeed_ops
