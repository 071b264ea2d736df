// Stands in for the keywords and types of CANN's compiler, so that stock clang takes AscendC's device branches.
#pragma once

// The standard library uses some of the names below.
#include <algorithm>
#include <cstddef>
#include <cstdint>

#define __aicore__ __attribute__((device))
#define __host__ __attribute__((host))
#define __host_aicore__ __attribute__((host, device))
#define __simd_callee__ __aicore__
#define __global__ __attribute__((global))
#define __forceinline__ inline __attribute__((always_inline))
#define __inline__ __forceinline__
#define __mix__(cubes, vectors)
#define __BLOCK_LOCAL__ __attribute__((device))
#define __WORKGROUP_LOCAL__ __attribute__((device))

// Numbers that mean nothing to the target, so that no pointer converts to another's memory by itself.
#define __gm__ __attribute__((address_space(21)))
#define __ubuf__ __attribute__((address_space(22)))
#define __cbuf__ __attribute__((address_space(23)))
#define __ca__ __attribute__((address_space(24)))
#define __cb__ __attribute__((address_space(25)))
#define __cc__ __attribute__((address_space(26)))
#define __fbuf__ __attribute__((address_space(27)))
#define __ssbuf__ __attribute__((address_space(28)))

// Hints for the compiler's own syncs.
#define __sync_noalias__
#define __sync_alias__
#define __check_sync_alias__
#define __sync_out__
#define __sync_in__
#define __inout_pipe__(...)
#define __in_pipe__(...)
#define __out_pipe__(...)

using half = _Float16;
// The A2 has no arithmetic on it, scalar or vector.
struct bfloat16_t {
    bfloat16_t() = default;
    // CANN's headers set it to zero.
    __aicore__ constexpr bfloat16_t(int zero) : bits(zero) {}

    uint16_t bits;
};

// clang-format off
#include "intrinsics.h"
#include "kernel_operator.h"
// clang-format on

#undef REGISTER_TILING_DEFAULT
#undef GET_TILING_DATA
#define REGISTER_TILING_DEFAULT(type) using DefaultTilingData = type
#define GET_TILING_DATA(name, address) const DefaultTilingData name = CopyTiling<DefaultTilingData>(address)
template <typename Tiling>
__aicore__ Tiling CopyTiling(__gm__ uint8_t* address);

namespace mindspeed_sim {
template <typename Parameter>
void (*Direct(const char*, void (*kernel)(Parameter), uint32_t, std::nullptr_t, void*))(Parameter);
}  // namespace mindspeed_sim
