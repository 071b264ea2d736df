// A kernel argument that stands for a list of tensors.
#pragma once

#include "ascendc/tensor.h"

namespace AscendC {

// The argument's first word says how many bytes into it the tensors' addresses start.
class ListTensorDesc {
public:
    explicit ListTensorDesc(void* data, MINDSPEED_SIM_SITE) {
        words_.SetGlobalBuffer(static_cast<uint64_t*>(data));
        words_ = words_[words_.GetValue(0, site) / sizeof(uint64_t)];
    }

    template <typename T>
    T* GetDataPtr(uint32_t index, MINDSPEED_SIM_SITE) {
        return reinterpret_cast<T*>(words_.GetValue(index, site));
    }

private:
    GlobalTensor<uint64_t> words_;
};

}  // namespace AscendC
