// A kernel's entry: qualifiers, tiling data and the core's place in the launch.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "sim/chip.h"
#include "sim/launch.h"

#define __global__
#define __aicore__
#define __vector__
#define __cube__
#define __gm__
#define __mix__(cubes, vectors)
#define __forceinline__ inline
#define GM_ADDR uint8_t*

enum KernelMetaType { KERNEL_TYPE_AIV_ONLY };

#define KERNEL_TASK_TYPE_DEFAULT(type) \
    static_assert((type) == KERNEL_TYPE_AIV_ONLY, "sim/ runs an OpDef on vector cores only")
#define REGISTER_TILING_DEFAULT(type) using DefaultTilingData = type
#define GET_TILING_DATA(name, address) const auto name = ::mindspeed_sim::ReadTiling<DefaultTilingData>(address)
#define ASCEND_IS_AIC (::mindspeed_sim::CurrentCore().IsCube())
#define ASCEND_IS_AIV (!::mindspeed_sim::CurrentCore().IsCube())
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

// The compiler's own variable. The three cores of a mixed block share it.
inline constexpr struct {
    operator int64_t() const { return mindspeed_sim::CurrentCore().block; }
} block_idx;

namespace AscendC {

// In a mixed launch the vector cores are numbered on their own, two for each block.
inline int64_t GetBlockIdx() {
    const mindspeed_sim::Core& core = mindspeed_sim::CurrentCore();
    const bool paired = core.launch->mixed && !core.IsCube();
    return paired ? core.block * mindspeed_sim::kGroupVectorCores + core.member : core.block;
}

inline int64_t GetBlockNum() {
    return mindspeed_sim::CurrentCore().launch->blocks;
}

// Which of its block's vector cores this is.
inline int64_t GetSubBlockIdx() {
    return ASCEND_IS_AIC ? 0 : mindspeed_sim::CurrentCore().member;
}

// Clears what an earlier kernel may have left set. A TPipe does it too.
inline void InitSocState() {
    mindspeed_sim::Core& core = mindspeed_sim::CurrentCore();
    core.atomic = {};
    core.mask = {};
}

// These two let kernels overlap where a graph compiler has fused them, and else do nothing.
inline void SetNextTaskStart() {}
inline void WaitPreTaskEnd() {}

inline GM_ADDR GetUserWorkspace(GM_ADDR workspace) {
    return workspace + mindspeed_sim::kSystemWorkspaceBytes;
}

}  // namespace AscendC
