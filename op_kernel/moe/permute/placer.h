// Finishes MindspeedSlotSort's sort. For slot s of chunk c, with id e:
//
//   rows[s] = places[s] + the sum of below[e + 1] over the chunks before c + the sum of below[e] over those after it
//   sources[s] = rows[s], or -1 - rows[s] if s has no expert
//
// A chunk with an id that has no bin of its own searches the other chunks' keys instead. With many chunks that would
// take quadratic time, so it follows its slots through the rows that three passes of a radix sort have given them.
#pragma once

#include "../../common/vector/broadcast.h"
#include "chunks.h"

namespace mindspeed_ops {

// Gives the slots their rows, for consecutive chunks.
class SlotPlacer {
public:
    __aicore__ __inline__ SlotPlacer(AscendC::TPipe& pipe, const Chunks& chunks, GM_ADDR digitRows)
        : chunks_(chunks),
          digitRows_(digitRows),
          room_(chunks.FieldFloats()),
          fields_(AllocateFloats(pipe, TileIo::kElements)),
          earlier_(AllocateFloats(pipe, room_)),
          later_(AllocateFloats(pipe, room_)),
          keys_(AllocateFloats(pipe, kMaxChunkPitch)),
          rows_(AllocateFloats(pipe, kMaxChunkPitch)),
          others_(AllocateFloats(pipe, room_)),
          offsets_(AllocateFloats(pipe, room_)),
          hasExpert_(AllocateBits(pipe, kMaxChunkPitch)),
          io_(pipe) {}

    __aicore__ __inline__ bool IsNeeded(GM_ADDR gate) { return AnyUnbinned(io_, gate, chunks_.layout.chunks); }

    __aicore__ __inline__ void StartAt(int64_t chunk) {
        for (int32_t side = 0; side < 2; ++side)
            SumBins(side ? later_ : earlier_, side ? Range{chunk, chunks_.layout.chunks} : Range{0, chunk});
    }

    // Right after StartAt(0), when later_ sums all the chunks.
    __aicore__ __inline__ void WriteCounts(GM_ADDR counts, uint32_t experts) {
        const Integers steps = offsets_.ReinterpretCast<int32_t>();
        FillSteps(steps, sizeof(float), experts);
        Pick(others_, later_, steps, sizeof(float), experts);
        AscendC::Sub(others_, others_, later_, experts);
        WriteIntegers(counts, others_, {0, experts});
    }

    // Returns the chunk's sources. `rows` may be null.
    __aicore__ __inline__ Integers Place(int64_t chunk, GM_ADDR rows, GM_ADDR sources) {
        const Range slots = chunks_.SlotsOf(chunk);
        const int32_t count = slots.Size(), bins = chunks_.Bins();
        Read(keys_, chunk, kSlotKeys);
        Read(rows_, chunk, kSlotPlaces);
        Read(fields_, chunk, kKeysBelow);
        AscendC::Sub(later_, later_, fields_, bins);
        const bool binned = fields_.GetValue(bins - 3) == fields_.GetValue(bins - 2);
        if (binned) AddOthersByBin(count);
        AscendC::Add(earlier_, earlier_, fields_, bins);
        if (!binned) digitRows_ != nullptr ? FollowDigits(slots) : AddOthersBySearch(chunk, count);

        AscendC::Muls(others_, rows_, -1.0f, count);
        AscendC::Adds(others_, others_, -1.0f, count);
        Where(hasExpert_, keys_, AscendC::CMPMODE::LT, static_cast<float>(kNoExpert), count);
        AscendC::Select(others_, hasExpert_, rows_, others_, AscendC::SELMODE::VSEL_TENSOR_TENSOR_MODE, count);
        if (rows != nullptr) WriteIntegers(rows, rows_, slots);
        WriteIntegers(sources, others_, slots);
        return others_.ReinterpretCast<int32_t>();
    }

private:
    __aicore__ __inline__ void Read(const Floats& dst, int64_t chunk, ChunkField field) {
        io_.Read(dst, chunks_.Rows(), chunks_.Field(chunk, field));
    }

    // It leaves the integers in `values`. They stream as floats do, bit for bit.
    __aicore__ __inline__ void WriteIntegers(GM_ADDR list, const Floats& values, const Range& range) {
        ToIntegers(values, values, range.Size());
        io_.Write({list, 0, kFloat32}, values, RowPart(0, range.begin, range.Size()));
    }

    __aicore__ __inline__ void SumBins(const Floats& sums, const Range& chunks) {
        const Tile field = chunks_.Field(0, kKeysBelow);
        const TileShape shape{TileIo::kElements / field.pitch, field.cols, field.pitch, 1};
        AscendC::Duplicate(sums, 0.0f, room_);
        for (TileWalk walk(shape, chunks, {field.col, field.col + field.cols}); !walk.Done(); walk.Advance()) {
            const Tile tile = walk.Current();
            io_.Read(fields_, chunks_.Rows(), tile);
            for (uint32_t row = 0; row < tile.rows; ++row)
                AscendC::Add(sums, fields_[row * tile.pitch], sums, tile.cols);
        }
    }

    __aicore__ __inline__ void AddOthersByBin(int32_t count) {
        const int32_t noExpertsBin = chunks_.Bins() - 2;
        AscendC::Mins(offsets_, keys_, static_cast<float>(noExpertsBin), count);
        AscendC::Muls(offsets_, offsets_, float{sizeof(float)}, count);
        const Integers bins = ToIntegers(offsets_, offsets_, count);
        Pick(others_, earlier_, bins, sizeof(float), count);
        AscendC::Add(rows_, rows_, others_, count);
        Pick(others_, later_, bins, 0, count);
        AscendC::Add(rows_, rows_, others_, count);
    }

    __aicore__ __inline__ void AddOthersBySearch(int64_t chunk, int32_t count) {
        const Floats bounds = fields_[kMaxChunkPitch], scratch = fields_[2 * kMaxChunkPitch];
        for (int64_t other = 0; other < chunks_.layout.chunks; ++other) {
            if (other == chunk) continue;
            Read(fields_, other, kSortedKeys);
            AscendC::Adds(bounds, keys_, other < chunk ? 1.0f : 0.0f, count);
            CountBelow(others_, bounds, count, fields_, chunks_.layout.pitch, offsets_, scratch);
            AscendC::Add(rows_, rows_, others_, count);
        }
    }

    // Each pass's rows say where the slots went from the places that the pass before left them in.
    __aicore__ __inline__ void FollowDigits(const Range& slots) {
        constexpr uint32_t kAtOnce = TileIo::kElements / kBlockFloats;
        const Integers places = others_.ReinterpretCast<int32_t>(), blocks = offsets_.ReinterpretCast<int32_t>();
        const Matrix passes{digitRows_, chunks_.layout.slots, kFloat32};
        const uint32_t count = slots.Size();
        io_.Read(others_, passes, RowPart(0, slots.begin, count));
        FillSteps(blocks, kBlockFloats * sizeof(float), kAtOnce);
        for (int32_t digit = 1; digit < kDigits; ++digit) {
            for (uint32_t first = 0; first < count; first += kAtOnce) {
                const uint32_t some = Least(kAtOnce, count - first);
                Order<AscendC::HardEvent::V_MTE2>();
                // A copy starts on a block, so each row arrives in one of its own.
                for (uint32_t i = 0; i < some; ++i) {
                    const Bytes block = fields_[i * kBlockFloats].ReinterpretCast<uint8_t>();
                    passes.CopyIn(block, {digit, places.GetValue(first + i), 1, 1, kBlockFloats});
                }
                Order<AscendC::HardEvent::MTE2_V>();
                Pick(others_[first], fields_, blocks, 0, some);
            }
        }
        FromIntegers(rows_, others_, count);
    }

    const Chunks chunks_;
    GM_ADDR digitRows_;
    const uint32_t room_;
    // What was last read of the chunks' rows; and `below` summed over the chunks before this one, and after it.
    const Floats fields_, earlier_, later_;
    // For each slot: its key, its row, and how many slots of other chunks come before it.
    const Floats keys_, rows_, others_;
    const Floats offsets_;
    const Bits hasExpert_;
    TileIo io_;
};

}  // namespace mindspeed_ops
