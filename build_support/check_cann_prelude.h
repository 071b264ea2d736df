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
