// The mask register. A call with isSetMask false takes its lanes from there, and any other call overwrites it.
#pragma once

#include <type_traits>

#include "sim/launch.h"
#include "sim/vector_instruction.h"

namespace mindspeed_sim {

// How many lanes a mask of one bit a lane turns on. sim/ takes only those with no gap, from lane 0.
MINDSPEED_SIM_API Field LeadingLanes(uint64_t low, uint64_t high, Site site);

// A call's mask: a number of lanes, or two words of one bit a lane.
class Mask {
public:
    template <typename T, typename = std::enable_if_t<std::is_integral_v<T>>>
    Mask(T lanes) : lanes_(static_cast<Field>(lanes)) {}
    Mask(const uint64_t* bits) : bits_(bits) {}

    template <bool isSetMask>
    Field Lanes(Site site) const {
        if (!isSetMask) return kLanesOfRegister;
        return bits_ == nullptr ? lanes_ : LeadingLanes(bits_[0], bits_[1], site);
    }

private:
    Field lanes_ = 0;
    const uint64_t* bits_ = nullptr;
};

}  // namespace mindspeed_sim

namespace AscendC {

enum class MaskMode : uint8_t { NORMAL, COUNTER };

inline constexpr uint64_t MASK_PLACEHOLDER = 0;

// From here on a mask counts the lanes of a whole call, and the call's repeat count is ignored.
inline void SetMaskCount() {
    mindspeed_sim::CurrentCore().mask.counts = true;
}

inline void SetMaskNorm() {
    mindspeed_sim::CurrentCore().mask.counts = false;
}

inline void ResetMask() {
    mindspeed_sim::CurrentCore().mask.lanes = mindspeed_sim::MaskRegister{}.lanes;
}

template <typename T, MaskMode mode = MaskMode::NORMAL>
void SetVectorMask(int32_t len) {
    mindspeed_sim::CurrentCore().mask.lanes = len;
}

template <typename T, MaskMode mode = MaskMode::NORMAL>
void SetVectorMask(uint64_t maskHigh, uint64_t maskLow, mindspeed_sim::Site site = mindspeed_sim::Site::Here()) {
    mindspeed_sim::MaskRegister& mask = mindspeed_sim::CurrentCore().mask;
    const bool counts = mask.counts || mode == MaskMode::COUNTER;
    mask.lanes = counts ? static_cast<int64_t>(maskLow) : LeadingLanes(maskLow, maskHigh, site);
}

}  // namespace AscendC
