// What differs between the targets. device_host.cpp and device_npu.cpp each implement this.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace mindspeed_ops::device {

c10::DispatchKey DispatchKey();

struct Cores {
    int64_t cube;
    int64_t vector;
};

Cores CoresOf(c10::DeviceIndex index);

// The same values in the plain row-major layout that kernels read. Copies only if it must.
at::Tensor Dense(const at::Tensor& tensor);

// Uninitialised memory for an output or a workspace.
at::Tensor Empty(c10::SymIntArrayRef sizes, const at::TensorOptions& options);

// Runs `launch` with the current stream, in order with PyTorch's own work, and maybe on another thread.
void Submit(const char* name, std::function<void(void* stream)> launch);

}  // namespace mindspeed_ops::device
