// Stands in for what CANN's op compiler generates around a kernel, so that the kernel type-checks alone.
#pragma once

// clang-format off
#include "tikicpulib.h"
#include "kernel_operator.h"
// clang-format on

#undef REGISTER_TILING_DEFAULT
#undef GET_TILING_DATA
#define REGISTER_TILING_DEFAULT(type) using DefaultTilingData = type
#define GET_TILING_DATA(name, address) const DefaultTilingData name = *reinterpret_cast<DefaultTilingData*>(address)

// What only CANN's compiler knows, and CATLASS and the direct launches use.
#ifndef __forceinline__
#define __forceinline__ inline
#endif
#ifndef __mix__
#define __mix__(cubes, vectors)
#endif

// CANN 8.1 has these under their earlier names.
#if MINDSPEED_CANN_MAJOR < 9
#define Compares CompareScalar
#define DisableDmaAtomic SetAtomicNone
#define SetMMRowMajor() SetMMLayoutTransform(true)
#define SetMMColumnMajor() SetMMLayoutTransform(false)
#endif

namespace mindspeed_sim {
template <typename Parameter>
auto Direct(const char*, void (*kernel)(Parameter), uint32_t, std::nullptr_t, void*) {
    return kernel;
}
}  // namespace mindspeed_sim
