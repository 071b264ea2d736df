#include <ATen/ops/empty.h>
#include <sys/mman.h>

#include "device.h"
#include "sim/chip.h"
#include "sim/direct.h"

namespace mindspeed_ops::device {
namespace {

// A kernel writes fresh memory once, and faulting that in 4 KiB at a time can take longer than the kernel.
void AskForHugePages(const at::Tensor& tensor) {
    constexpr uintptr_t kHugePage = 2 << 20;
    const auto start = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
    const uintptr_t begin = (start + kHugePage - 1) / kHugePage * kHugePage;
    const uintptr_t end = (start + tensor.nbytes()) / kHugePage * kHugePage;
    if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

}  // namespace

c10::DispatchKey DispatchKey() {
    return c10::DispatchKey::CPU;
}

Cores CoresOf(c10::DeviceIndex) {
    const mindspeed_sim::Chip chip = mindspeed_sim::CurrentChip();
    return {chip.cubeCores, chip.vectorCores};
}

Cores CoresOfStream(c10::DeviceIndex index) {
    return CoresOf(index);
}

at::Tensor Plain(const at::Tensor& tensor) {
    return tensor;
}

at::Tensor Empty(c10::SymIntArrayRef sizes, const at::TensorOptions& options) {
    const at::Tensor tensor = at::empty_symint(sizes, options);
    if (tensor.is_cpu()) AskForHugePages(tensor);
    return tensor;
}

void Declare(const std::vector<Use>& uses) {
    std::vector<mindspeed_sim::Argument> arguments;
    for (const auto& [name, tensor, written] : uses) {
        int64_t span = tensor.numel() > 0;
        for (int64_t axis = 0; span > 0 && axis < tensor.dim(); ++axis)
            span += (tensor.size(axis) - 1) * tensor.stride(axis);
        auto* data = static_cast<uint8_t*>(const_cast<void*>(tensor.const_data_ptr()));
        arguments.push_back({name, data, static_cast<uint64_t>(span * tensor.element_size()), written});
    }
    mindspeed_sim::DeclareArguments(std::move(arguments));
}

void Submit(const char*, std::function<void(void*)> launch) {
    launch(nullptr);
}

// With no stream, a launch runs at once, and throws if it fails.
int TakeLaunchStatus() {
    return 0;
}

}  // namespace mindspeed_ops::device
