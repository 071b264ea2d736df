// A kernel's entry: qualifiers, tiling data and the core's place in the launch.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "sim/chip.h"
#include "sim/launch.h"

#define __global__
#define __aicore__
#define __gm__
#define GM_ADDR uint8_t*

enum KernelMetaType { KERNEL_TYPE_AIV_ONLY };

#define KERNEL_TASK_TYPE_DEFAULT(type) static_assert((type) == KERNEL_TYPE_AIV_ONLY, "sim/ has vector cores only")
#define REGISTER_TILING_DEFAULT(type) using DefaultTilingData = type
#define GET_TILING_DATA(name, address) const auto name = ::mindspeed_sim::ReadTiling<DefaultTilingData>(address)
#define TILING_KEY_IS(key) (::mindspeed_sim::CurrentCore().launch->tilingKey == (key))

namespace mindspeed_sim {

template <typename Tiling>
Tiling ReadTiling(const uint8_t* address) {
    static_assert(std::is_trivial_v<Tiling>, "tiling data is a plain struct without initialisers");
    Tiling tiling;
    std::memcpy(&tiling, address, sizeof(tiling));
    return tiling;
}

}  // namespace mindspeed_sim

namespace AscendC {

inline int64_t GetBlockIdx() {
    return mindspeed_sim::CurrentCore().block;
}

inline int64_t GetBlockNum() {
    return mindspeed_sim::CurrentCore().launch->blocks;
}

inline GM_ADDR GetUserWorkspace(GM_ADDR workspace) {
    return workspace + mindspeed_sim::kSystemWorkspaceBytes;
}

}  // namespace AscendC
