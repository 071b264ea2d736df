// The rules of the cube's instructions, and which bytes of its buffers depend on memory that nothing wrote.
#pragma once

#include <optional>
#include <vector>

#include "global_memory.h"
#include "ordering.h"
#include "sim/chip.h"
#include "sim/cube_instruction.h"

namespace mindspeed_sim {

class CubeChecker {
public:
    CubeChecker(Ordering& ordering, GlobalMemory& global) : ordering_(ordering), global_(global) {}

    void Reset(uint8_t* buffers);
    void Check(const FractalCopy& copy);
    void Check(const CopyInstruction& copy, const Access& access);
    void Check(const FractalLoad& load);
    void Check(const CubeMultiply& multiply);
    void Check(const ResultCopy& copy);
    void Check(const ResultToL1& copy);
    void RequireUnitsEmpty() const;

private:
    void Use(const Footprint& footprint, Buffer buffer, uint32_t alignment, bool write, const Access& access);
    void Propagate(const CubeMultiply& multiply);
    uint8_t* Shadow(const uint8_t* at) { return shadow_.data() + (at - base_); }
    bool Undefined(const uint8_t* at, int64_t bytes);

    Ordering& ordering_;
    GlobalMemory& global_;
    // The product whose unit flags wait for a Fixpipe. sim/ follows one at a time.
    std::optional<CubeMultiply> passed_;
    const uint8_t* base_ = nullptr;
    // 0xFF where the byte is undefined.
    std::vector<uint8_t> shadow_;
};

}  // namespace mindspeed_sim
