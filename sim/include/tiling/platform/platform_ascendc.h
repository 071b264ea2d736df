// The simulated chip's core counts and buffer sizes, as tiling asks for them.
#pragma once

#include <cstdint>

#include "sim/chip.h"

namespace fe {
class PlatFormInfos;
}

namespace platform_ascendc {

enum class CoreMemType { UB = 5 };

class PlatformAscendC {
public:
    explicit PlatformAscendC(fe::PlatFormInfos*) {}

    uint32_t GetCoreNumAiv() const { return mindspeed_sim::CurrentChip().vectorCores; }
    uint32_t GetLibApiWorkSpaceSize() const { return mindspeed_sim::kSystemWorkspaceBytes; }

    void GetCoreMemSize(const CoreMemType&, uint64_t& size) const {
        size = mindspeed_sim::kUnifiedBufferBytes - mindspeed_sim::kReservedBufferBytes;
    }
};

}  // namespace platform_ascendc
