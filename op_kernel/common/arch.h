// Facts about an Atlas A2 or A3. Kernels, tiling and the binding all include this. CATLASS has the cube's buffer sizes.
#pragma once

#include <cstdint>

namespace mindspeed_ops {

// A block of a mixed launch is one cube core and this many vector cores.
constexpr uint32_t kVectorsPerCube = 2;
// A 910B1 has this many blocks, and no chip has more.
constexpr int64_t kMaxCubeCores = 24;
constexpr int64_t kUnifiedBufferBytes = 192 * 1024;

// The vector unit addresses its buffer in blocks, and an instruction works in repeats.
constexpr uint32_t kBlockBytes = 32;
constexpr uint32_t kBlockFloats = 8;
constexpr uint32_t kRepeatFloats = 64;
// An instruction counts its repeats, and their stride in blocks, in 8 bits each.
constexpr uint32_t kMaxRepeats = 255;
constexpr uint32_t kMaxRepeatStepFloats = 255 * kBlockFloats;
// This is half the bank groups. Operands that lie this far apart, modulo twice as much, never wait for each other.
constexpr uint32_t kBankSkewFloats = 64;
// Select overwrites the last 8 KiB of the unified buffer.
constexpr uint32_t kSelectScratchFloats = 2048;
// Sort32 sorts runs of this many scores, one run in each repeat.
constexpr uint32_t kSortLength = 32;

// A copy from or to global memory pays for whole sectors, and runs fastest from the start of a cache line.
constexpr int64_t kSectorBytes = 128;
constexpr int64_t kCacheLineBytes = 512;
// A copy's gap between two rows is a 32-bit count of bytes.
constexpr int64_t kMaxMatrixCols = (int64_t{1} << 30) - 1;

}  // namespace mindspeed_ops
