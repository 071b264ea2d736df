// Which bytes of the unified buffer depend on memory that nothing wrote. Computing with them is allowed, since kernels
// carry junk between rows; letting them reach global memory, an address or the scalar unit is not.
#pragma once

#include <vector>

#include "access.h"

namespace mindspeed_sim {

class Definedness {
public:
    void Reset(const uint8_t* memory, int64_t bytes);
    void Mark(const uint8_t* at, int64_t bytes, bool defined);
    void Require(const uint8_t* at, int64_t bytes, const Access& access);
    int64_t JunkAtEnd(const uint8_t* at, int64_t bytes);
    void Propagate(const VectorInstruction& instruction, const Footprints& footprints, const Access& access);

private:
    template <typename T = uint8_t>
    T* Shadow(const uint8_t* at) {
        return reinterpret_cast<T*>(shadow_.data() + (at - base_));
    }

    template <typename Dst, typename Src>
    void Elementwise(const Footprints& footprints, bool readsDst);
    void Cast(const VectorInstruction& instruction);
    void Logic(const VectorInstruction& instruction, const Footprints& footprints);
    template <typename T>
    void Compare(const Footprints& footprints);
    template <typename T>
    void Select(const Footprints& footprints);
    void Reduce(const VectorInstruction& instruction, const Footprints& footprints);
    void Rearrange(VectorInstruction instruction, const Footprints& footprints, const Access& access);
    void Reach(const uint8_t* end);
    void KeepSelectScratchFree(const VectorInstruction& instruction, const Footprints& footprints,
                               const Access& access);

    const uint8_t* base_ = nullptr;
    // Whether this core has run Select, and how far the buffers that it has used reach.
    bool selects_ = false;
    int64_t reach_ = 0;
    // A bit is set where the buffer's bit is undefined.
    std::vector<uint8_t> shadow_;
};

}  // namespace mindspeed_sim
