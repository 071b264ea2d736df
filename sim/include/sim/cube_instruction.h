// The cube core's instructions. Their operands are 16-bit, and lie in fractals of 16 rows of one block each.
#pragma once

#include "sim/instruction.h"

namespace mindspeed_sim {

constexpr int64_t kFractalSide = 16;
constexpr int64_t kFractalBytes = kFractalSide * kBlockBytes;
// A row of a fractal of float results.
constexpr int64_t kResultRowBytes = kFractalSide * sizeof(float);

constexpr int64_t Fractals(int64_t elements) {
    return (elements + kFractalSide - 1) / kFractalSide;
}

// Nd2Nz, from global memory to L1. Each row is cut into blocks, the last one filled up with zeros.
struct FractalCopy {
    LocalAddress local;
    uint8_t* global;
    Field rows;
    Field cols;
    // In elements.
    Field globalPitch;
    // In blocks: from one row to the next, and from one block of a row to the next.
    Field rowStride;
    Field blockStride;
    Site site;
};

// LoadData, from L1 to L0A or L0B: one fractal a repeat. The stride and the gap count fractals.
struct FractalLoad {
    LocalAddress dst;
    LocalAddress src;
    Field repeats;
    Field srcStride;
    Field dstGap;
    bool transpose;
    Site site;
};

// With unit flags, Mmad and Fixpipe wait for each other a fractal of L0C at a time, and need no other sync. Mmad waits
// until Fixpipe has emptied the fractal, and the last one of a sum passes it on.
enum class UnitFlag : uint8_t { kOff = 0, kKeep = 2, kPass = 3 };

// Mmad: c (+)= a b. The fractals of a run along k, those of b along n, and those of c along m. A block of a or b holds
// 16 steps of k.
struct CubeMultiply {
    LocalAddress c;
    LocalAddress a;
    LocalAddress b;
    Element type;
    Field m;
    Field n;
    Field k;
    bool accumulate;
    UnitFlag unit;
    Site site;

    uint8_t* A(int64_t row, int64_t step) const {
        return a.at + (row / kFractalSide * Fractals(k) + step) * kFractalBytes + row % kFractalSide * kBlockBytes;
    }

    uint8_t* B(int64_t col, int64_t step) const {
        return b.at + step * Fractals(n) * kFractalBytes + col * kBlockBytes;
    }

    uint8_t* C(int64_t row, int64_t strip) const {
        return c.at + (strip * Fractals(m) * kFractalSide + row) * kResultRowBytes;
    }
};

// Fixpipe, from L0C to rows in global memory.
struct ResultCopy {
    LocalAddress local;
    uint8_t* global;
    Element type;
    Field rows;
    Field cols;
    // In rows, from one strip of 16 columns to the next.
    Field stripStride;
    // In elements.
    Field globalPitch;
    bool atomicAdd;
    UnitFlag unit;
    Site site;
    bool relu;

    uint8_t* At(int64_t row, int64_t strip) const { return local.at + (strip * stripStride + row) * kResultRowBytes; }
};

// Fixpipe, from L0C to 16-bit fractals in L1.
struct ResultToL1 {
    LocalAddress dst;
    LocalAddress src;
    Element type;
    Field rows;
    Field cols;
    // Both in rows, from one strip of 16 columns to the next.
    Field dstStripStride;
    Field srcStripStride;
    Site site;
    bool relu;

    uint8_t* To(int64_t row, int64_t strip) const { return dst.at + (strip * dstStripStride + row) * kBlockBytes; }
    uint8_t* From(int64_t row, int64_t strip) const {
        return src.at + (strip * srcStripStride + row) * kResultRowBytes;
    }
};

MINDSPEED_SIM_API void Issue(const FractalCopy& instruction);
MINDSPEED_SIM_API void Issue(const FractalLoad& instruction);
MINDSPEED_SIM_API void Issue(const CubeMultiply& instruction);
MINDSPEED_SIM_API void Issue(const ResultCopy& instruction);
MINDSPEED_SIM_API void Issue(const ResultToL1& instruction);

}  // namespace mindspeed_sim
