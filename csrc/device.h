// What differs between the targets. device_host.cpp and device_npu.cpp each implement this.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

namespace mindspeed_ops::device {

c10::DispatchKey DispatchKey();

struct Cores {
    int64_t cube;
    int64_t vector;
};

Cores CoresOf(c10::DeviceIndex index);

// The current stream may use only these cores. A trainer limits them to leave some for communication.
Cores CoresOfStream(c10::DeviceIndex index);

// The same values, lying as the strides say. Copies only if it must.
at::Tensor Plain(const at::Tensor& tensor);

// Uninitialised memory for an output or a workspace.
at::Tensor Empty(c10::SymIntArrayRef sizes, const at::TensorOptions& options);

struct Use {
    const char* name;
    at::Tensor tensor;
    bool written;
};

// Names the memory that this thread's next direct launch may use, for a target that can hold it to that.
void Declare(const std::vector<Use>& uses);

// Runs `launch` with the current stream, in order with PyTorch's own work, and maybe on another thread.
void Submit(const char* name, std::function<void(void* stream)> launch);

// The status of this thread's direct launches since the last call, which `<<<>>>` drops. Zero is success.
int TakeLaunchStatus();

}  // namespace mindspeed_ops::device
