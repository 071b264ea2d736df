#include <ATen/ops/empty.h>

#include "device.h"
#include "sim/chip.h"

namespace mindspeed_ops::device {

c10::DispatchKey DispatchKey() {
    return c10::DispatchKey::CPU;
}

Cores CoresOf(c10::DeviceIndex) {
    const mindspeed_sim::Chip chip = mindspeed_sim::CurrentChip();
    return {chip.cubeCores, chip.vectorCores};
}

at::Tensor Dense(const at::Tensor& tensor) {
    return tensor.contiguous();
}

at::Tensor Empty(c10::SymIntArrayRef sizes, const at::TensorOptions& options) {
    return at::empty_symint(sizes, options);
}

void Submit(const char*, std::function<void(void*)> launch) {
    launch(nullptr);
}

}  // namespace mindspeed_ops::device
