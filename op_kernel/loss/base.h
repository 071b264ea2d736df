// What all the losses' kernels share.
#pragma once

#include "../common/vector/reduce.h"
#include "../common/vector/stream.h"
#include "tiling.h"

namespace mindspeed_ops {

// No maximum is taken lower than this, so that logits of nothing but -inf sum to zero and not to NaN.
constexpr float kLowestLogit = -3.40282347e38f;
constexpr float kMinusInfinity = -__builtin_inff();

__aicore__ __inline__ float ReadScalar(GM_ADDR data, int64_t index = 0) {
    AscendC::GlobalTensor<float> tensor;
    tensor.SetGlobalBuffer(reinterpret_cast<__gm__ float*>(data));
    return tensor.GetValue(index);
}

}  // namespace mindspeed_ops
