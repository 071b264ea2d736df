// Tiling's side of an IdList.
#pragma once

#include "tiling.h"

namespace mindspeed_ops {

inline int64_t IdBytes(const gert::TilingContext* context, size_t input) {
    if (context->GetOptionalInputShape(input) == nullptr) return 0;
    return context->GetOptionalInputDesc(input)->GetDataType() == ge::DT_INT32 ? 4 : 8;
}

}  // namespace mindspeed_ops
