#pragma once

#include "../../common/layout.h"

namespace mindspeed_ops {

constexpr int64_t kMaxSolveChunk = 64;

struct SolveTrilTiling {
    SequenceLayout sequences;
    int64_t heads;
    uint32_t chunk;
    FloatType inputType;
    FloatType outputType;
};

}  // namespace mindspeed_ops
