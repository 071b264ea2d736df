// How tiles lie in the unified buffer. Kernels and tiling both include this.
#pragma once

#include "arch.h"

namespace mindspeed_ops {

// A tensor's element type comes with the tiling data. Arithmetic is float whatever it is, so one kernel serves all.
enum FloatType : uint32_t { kAbsent, kFloat16, kBFloat16, kFloat32 };

// A row's pitch is a multiple of this, so that it starts on a block both as 16-bit elements and as floats.
constexpr uint32_t kPitchMultiple = 16;
// An instruction has at most 255 repeats, and Brcb takes rows eight at a time.
constexpr uint32_t kMaxTileRows = 248;
constexpr uint32_t kMaxTileCols = kMaxRepeats * kRepeatFloats;
// Up to this width an instruction takes one repeat from every row of a tile. Above it, it runs along one row.
constexpr uint32_t kNarrowCols = 512;
// RowDots folds a row that is not narrow to this many floats.
constexpr uint32_t kFoldFloats = 1024;
// This is enough for AllocateBits, however large the tile.
constexpr uint32_t kMaxBitsFloats = 1024;
constexpr uint32_t kSoftplusScratchTiles = 3;

struct TileShape {
    uint32_t rows;
    uint32_t cols;
    uint32_t pitch;
    // Tiles in flight for each tensor. Even one overlaps with the maths, which works on a float copy.
    uint32_t depth;
};

// Sequences of one `length`, or packed ones whose cu_seqlens has entries of `offsetBytes`.
struct SequenceLayout {
    int64_t count;
    int64_t tokens;
    int64_t length;
    int64_t offsetBytes;
};

}  // namespace mindspeed_ops
