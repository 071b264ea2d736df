// A running sum down the tokens of x [tokens, cols] that starts anew in each chunk, on the vector cores:
//
//   y[t] = scale * the sum of x[s] over the tokens s <= t of t's chunk, or s >= t in reverse
//
// A lane is a strip of one plane's columns, and a core takes the chunks that start in its slice of the lanes. Short
// chunks share a tile. One that is longer than a tile goes through in pieces, each carrying its last sum to the next.
#include "../../common/vector/broadcast.h"
#include "../../common/vector/lanes.h"
#include "../../common/vector/sequences.h"
#include "../../common/vector/stream.h"
#include "../../common/vector/tile.h"
#include "tiling.h"

namespace mindspeed_ops {

// The chunks of a batch: each sequence is cut from its start, so its last chunk may be short.

// Visits, in order, the chunks that start in a slice of the tokens. They follow each other without a gap.
class SliceChunks {
public:
    __aicore__ __inline__ SliceChunks(GM_ADDR offsets, const SequenceLayout& layout, int64_t size, const Range& slice)
        : sequence_(offsets, layout, slice), size_(size), end_(slice.end) {
        const Range first = sequence_.Tokens();
        begin_ = Least(first.begin + (slice.begin - first.begin + size - 1) / size * size, first.end);
        Seek();
    }

    __aicore__ __inline__ bool Done() const { return begin_ >= end_; }
    __aicore__ __inline__ Range Current() const { return {begin_, Least(begin_ + size_, sequence_.Tokens().end)}; }

    __aicore__ __inline__ void Advance() {
        begin_ = Current().end;
        Seek();
    }

private:
    __aicore__ __inline__ void Seek() {
        while (!Done() && begin_ >= sequence_.Tokens().end) sequence_.Advance();
    }

    SequenceWalk sequence_;
    int64_t size_;
    int64_t end_;
    int64_t begin_ = 0;
};

// Transposing a tile of floats inside the unified buffer.

// It allocates a table of the result's size.
class TileTransposer {
public:
    // The result has `shape`, and the source's rows lie `sourcePitch` apart. The source needs `shape.pitch` rows of
    // room.
    __aicore__ __inline__ void Init(AscendC::TPipe& pipe, const TileShape& shape, uint32_t sourcePitch) {
        const AscendC::LocalTensor<int32_t> table =
            AllocateFloats(pipe, shape.rows * shape.pitch).ReinterpretCast<int32_t>();
        for (uint32_t col = 0; col < kBlockFloats; ++col) {
            table.SetValue(col, static_cast<int32_t>(col * sourcePitch * sizeof(float)));
        }
        Extend(table, kBlockFloats, shape.pitch / kBlockFloats, kBlockFloats * sourcePitch);
        Extend(table, shape.pitch, shape.rows, 1);
        offsets_ = table.ReinterpretCast<uint32_t>();
    }

    __aicore__ __inline__ void Apply(const Floats& dst, const Floats& src, const Tile& result) const {
        AscendC::Gather(dst, src, offsets_, 0, static_cast<uint32_t>(result.Count()));
    }

private:
    // Doubles a run of entries until there are `runs`, each pointing `step` floats past the one before.
    __aicore__ __inline__ void Extend(const AscendC::LocalTensor<int32_t>& table, uint32_t run, uint32_t runs,
                                      uint32_t step) {
        for (uint32_t done = 1; done < runs; done *= 2) {
            AscendC::Adds(table[done * run], table, static_cast<int32_t>(done * step * sizeof(float)),
                          static_cast<int32_t>(Least(done, runs - done) * run));
        }
    }

    AscendC::LocalTensor<uint32_t> offsets_;
};

class ChunkCumsum {
public:
    __aicore__ __inline__ ChunkCumsum(AscendC::TPipe& pipe, const CumsumTiling& t, GM_ADDR x, GM_ADDR cuSeqlens,
                                      GM_ADDR y)
        : t_(t),
          cuSeqlens_(cuSeqlens),
          xIn_(pipe, {x, t.transposed ? t.sequences.tokens : t.cols, t.inType}, t.storedTile),
          yOut_(pipe, {y, t.transposed ? t.sequences.tokens : t.cols, t.outType}, t.storedTile),
          sums_(AllocateTile(pipe, t.tile)),
          stored_(t.transposed ? AllocateTile(pipe, t.tile) : sums_),
          carry_(AllocateFloats(pipe, t.tile.pitch)) {
        if (!t.transposed) return;
        toTokenRows_.Init(pipe, t.tile, t.storedTile.pitch);
        toStored_.Init(pipe, t.storedTile, t.tile.pitch);
    }

    __aicore__ __inline__ void Run() {
        const int64_t strips = CountStrips(t_.cols, t_.tile.cols);
        for (LaneWalk lane(t_.planes * strips, t_.sequences.tokens); !lane.Done(); lane.Advance()) {
            firstRow_ = lane.Lane() / strips * t_.sequences.tokens;
            strip_ = StripAt(lane.Lane() % strips, t_.cols, t_.tile.cols);
            for (SliceChunks chunks(cuSeqlens_, t_.sequences, t_.chunkSize, lane.Slice()); !chunks.Done();) {
                if (chunks.Current().Size() <= t_.tile.rows) {
                    SumTileOfChunks(chunks);
                } else {
                    SumInPieces(chunks.Current());
                    chunks.Advance();
                }
            }
        }
    }

private:
    __aicore__ __inline__ void SumTileOfChunks(SliceChunks& chunks) {
        Range tokens = chunks.Current();
        for (SliceChunks ahead = chunks; !ahead.Done(); ahead.Advance()) {
            if (ahead.Current().end - tokens.begin > t_.tile.rows) break;
            tokens.end = ahead.Current().end;
        }
        Read(tokens);
        for (; !chunks.Done() && chunks.Current().end <= tokens.end; chunks.Advance()) {
            Scan(Row(chunks.Current().begin - tokens.begin), static_cast<int32_t>(chunks.Current().Size()));
        }
        Write(tokens);
    }

    __aicore__ __inline__ void SumInPieces(const Range& chunk) {
        const int32_t cols = static_cast<int32_t>(strip_.Size());
        for (int64_t done = 0; done < chunk.Size(); done += t_.tile.rows) {
            const int64_t rows = Least<int64_t>(t_.tile.rows, chunk.Size() - done);
            const int64_t begin = t_.reverse ? chunk.end - done - rows : chunk.begin + done;
            const Floats first = Row(t_.reverse ? rows - 1 : 0);
            Read({begin, begin + rows});
            if (done > 0) AscendC::Add(first, first, carry_, cols);
            Scan(sums_, static_cast<int32_t>(rows));
            CopyFloats(carry_, Row(t_.reverse ? 0 : rows - 1), t_.tile.pitch);
            Write({begin, begin + rows});
        }
    }

    // An instruction for each row would be mostly start-up where rows are narrow. Those are summed in groups, all
    // groups at once, and then each group takes on the total of the one before.
    __aicore__ __inline__ void Scan(const Floats& data, int32_t rows) {
        const uint32_t pitch = t_.tile.pitch;
        const int32_t group = pitch <= kRepeatFloats ? kGroupRows : 1;
        // From a row to the one that is summed before it.
        const int32_t back = t_.reverse ? 1 : -1;
        for (int32_t place = 1; place < Least(group, rows); ++place) {
            const int32_t groups = (rows - place + group - 1) / group;
            const int32_t row = LowestRow(place, (groups - 1) * group + 1, rows);
            const Operand own{data[row * pitch], group * pitch, 1};
            const Operand before{data[(row + back) * pitch], group * pitch, 1};
            Elementwise<Arithmetic::kAdd>(own, own, before, Rows({0, groups}));
        }
        for (int32_t place = group; place < rows; place += group) {
            const int32_t size = Least(group, rows - place);
            const Floats own = data[LowestRow(place, size, rows) * pitch];
            const Floats total = data[LowestRow(place - 1, 1, rows) * pitch];
            if (size == 1) {
                AscendC::Add(own, own, total, static_cast<int32_t>(strip_.Size()));
            } else {
                Shift(own, EachRow(total), Rows({0, size}));
            }
        }
    }

    // This locates `size` rows that start at `place` in the order of summing.
    __aicore__ __inline__ int32_t LowestRow(int32_t place, int32_t size, int32_t rows) const {
        return t_.reverse ? rows - place - size : place;
    }

    __aicore__ __inline__ Floats Row(int64_t row) const { return sums_[static_cast<uint32_t>(row) * t_.tile.pitch]; }

    __aicore__ __inline__ Tile Rows(const Range& tokens) const {
        return {firstRow_ + tokens.begin, strip_.begin, static_cast<uint32_t>(tokens.Size()),
                static_cast<uint32_t>(strip_.Size()), t_.tile.pitch};
    }

    __aicore__ __inline__ Tile Stored(const Range& tokens) const {
        const Tile tile = Rows(tokens);
        return t_.transposed ? Tile{tile.col, tile.row, tile.cols, tile.rows, t_.storedTile.pitch} : tile;
    }

    __aicore__ __inline__ void Read(const Range& tokens) {
        const Tile tile = Stored(tokens);
        xIn_.Start(tile.Rows(), {tile.col, tile.col + tile.cols});
        xIn_.Next(stored_, tile);
        if (t_.transposed) toTokenRows_.Apply(sums_, stored_, Rows(tokens));
    }

    __aicore__ __inline__ void Write(const Range& tokens) {
        const Tile tile = Stored(tokens);
        if (t_.transposed) toStored_.Apply(stored_, sums_, tile);
        if (t_.scale != 1.0f) AscendC::Muls(stored_, stored_, t_.scale, tile.Count());
        yOut_.Put(stored_, tile);
    }

    static constexpr int32_t kGroupRows = 8;

    const CumsumTiling& t_;
    GM_ADDR cuSeqlens_;
    TileReader xIn_;
    TileWriter yOut_;
    const Floats sums_;
    const Floats stored_;
    const Floats carry_;
    TileTransposer toTokenRows_;
    TileTransposer toStored_;
    int64_t firstRow_ = 0;
    Range strip_{};
};

}  // namespace mindspeed_ops

extern "C" __global__ __aicore__ void mindspeed_chunk_local_cumsum(GM_ADDR x, GM_ADDR cuSeqlens, GM_ADDR y,
                                                                   GM_ADDR workspace, GM_ADDR tiling) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::CumsumTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    mindspeed_ops::ChunkCumsum kernel(pipe, plan, x, cuSeqlens, y);
    kernel.Run();
}
