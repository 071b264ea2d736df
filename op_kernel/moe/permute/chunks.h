// What the two launches of the sort by expert share: the chunks' rows, and a search in a chunk's sorted keys.
#pragma once

#include "../../common/vector/select.h"
#include "../../common/vector/sort.h"
#include "../../common/vector/tile_io.h"
#include "tiling.h"

namespace mindspeed_ops {

// A chunk's padding has this key.
constexpr float kPastAllKeys = kNoExpert + 1;

__aicore__ __inline__ Tile RowPart(int64_t row, int64_t col, uint32_t count) {
    return {row, col, 1, count, RoundUp(count, kPitchMultiple)};
}

struct Chunks {
    ChunkLayout layout;
    GM_ADDR data;

    __aicore__ __inline__ Matrix Rows() const { return {data, layout.width, kFloat32}; }
    __aicore__ __inline__ Range SlotsOf(int64_t chunk) const { return EvenSlice(layout.slots, chunk, layout.chunks); }
    __aicore__ __inline__ uint32_t Bins() const { return layout.binnedExperts + kExtraBins; }

    // The floats of a buffer that can hold any field.
    __aicore__ __inline__ uint32_t FieldFloats() const {
        return RoundUp(Greatest(layout.pitch, Bins()), kRepeatFloats);
    }

    __aicore__ __inline__ Tile Field(int64_t chunk, ChunkField field) const {
        return RowPart(chunk, field * layout.pitch, field == kKeysBelow ? Bins() : layout.pitch);
    }
};

// `unbinned` has a float for each chunk: how many of its ids lie past the bins. Without any, no digit is sorted.
__aicore__ __inline__ bool AnyUnbinned(TileIo& io, GM_ADDR unbinned, int64_t chunks) {
    bool any = false;
    for (int64_t first = 0; first < chunks && !any; first += TileIo::kElements) {
        const uint32_t count = Least<int64_t>(chunks - first, TileIo::kElements);
        const Floats counts = io.Borrow({unbinned, 0, kFloat32}, RowPart(0, first, count));
        for (uint32_t chunk = 0; chunk < count && !any; ++chunk) any = counts.GetValue(chunk) != 0;
        io.Return();
    }
    return any;
}

// counts[i] = how many of the sorted keys lie below bounds[i], by a binary search in every lane. All are whole
// numbers, and the last key lies below no bound.
__aicore__ __inline__ void CountBelow(const Floats& counts, const Floats& bounds, int32_t count, const Floats& sorted,
                                      uint32_t pitch, const Floats& offsets, const Floats& isBelow) {
    AscendC::Duplicate(counts, 0.0f, count);
    for (int32_t bytes = pitch / 2 * sizeof(float); bytes >= int32_t{sizeof(float)}; bytes /= 2) {
        Pick(isBelow, sorted, ToIntegers(offsets, counts, count), bytes - sizeof(float), count);
        AscendC::Sub(isBelow, bounds, isBelow, count);
        AscendC::Maxs(isBelow, isBelow, 0.0f, count);
        AscendC::Mins(isBelow, isBelow, 1.0f, count);
        AscendC::Axpy(counts, isBelow, static_cast<float>(bytes), count);
    }
    AscendC::Muls(counts, counts, 1.0f / sizeof(float), count);
}

}  // namespace mindspeed_ops
