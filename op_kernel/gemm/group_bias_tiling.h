#pragma once

#include "../common/layout.h"

namespace mindspeed_ops {

// A strip of a group's bias, in floats.
constexpr uint32_t kBiasStripCols = 4096;

struct GroupBiasTiling {
    int64_t rows;
    int64_t cols;
    int64_t groups;
    int64_t idBytes;
    uint32_t runningTotals;
    FloatType type;
};

}  // namespace mindspeed_ops
