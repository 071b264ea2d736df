#include <ATen/ops/empty.h>
#include <dlfcn.h>
#include <torch_npu/csrc/core/npu/NPUFormat.h>
#include <torch_npu/csrc/core/npu/NPUStream.h>
#include <torch_npu/csrc/framework/OpCommand.h>

#include "device.h"

namespace mindspeed_ops::device {
namespace {

int64_t Capability(c10::DeviceIndex index, aclDeviceInfo what) {
    int64_t value = 0;
    const aclError status = aclGetDeviceCapability(index, what, &value);
    TORCH_CHECK(status == ACL_SUCCESS, "aclGetDeviceCapability failed for npu:", int{index}, " with status ", status);
    return value;
}

bool IsPlain(int64_t format) {
    return format == ACL_FORMAT_ND || format == ACL_FORMAT_NCHW || format == ACL_FORMAT_NHWC ||
           format == ACL_FORMAT_NCDHW;
}

}  // namespace

c10::DispatchKey DispatchKey() {
    return c10::DispatchKey::PrivateUse1;
}

Cores CoresOf(c10::DeviceIndex index) {
    return {Capability(index, ACL_DEVICE_INFO_AI_CORE_NUM), Capability(index, ACL_DEVICE_INFO_VECTOR_CORE_NUM)};
}

Cores CoresOfStream(c10::DeviceIndex index) {
    // Not every torch_npu's copy of the ACL headers declares it.
    static const auto getLimit =
        reinterpret_cast<int (*)(aclrtStream, int, uint32_t*)>(dlsym(RTLD_DEFAULT, "aclrtGetStreamResLimit"));
    TORCH_CHECK(getLimit != nullptr, "CANN has no aclrtGetStreamResLimit; mindspeed_ops needs CANN 9.0 or later");
    const aclrtStream stream = c10_npu::getCurrentNPUStream(index).stream(false);
    const auto limited = [&](int kind, int64_t all) {
        uint32_t limit = 0;
        return getLimit(stream, kind, &limit) == ACL_SUCCESS && limit > 0 ? std::min<int64_t>(limit, all) : all;
    };
    constexpr int kCubeCores = 0, kVectorCores = 1;
    const Cores chip = CoresOf(index);
    return {limited(kCubeCores, chip.cube), limited(kVectorCores, chip.vector)};
}

at::Tensor Plain(const at::Tensor& tensor) {
    // In a private format such as FRACTAL_NZ, a tensor claims to be contiguous and is not.
    const bool isPrivate = tensor.is_privateuseone() && !IsPlain(at_npu::native::get_npu_format(tensor));
    return isPrivate ? at_npu::native::npu_format_cast(tensor, ACL_FORMAT_ND) : tensor;
}

at::Tensor Empty(c10::SymIntArrayRef sizes, const at::TensorOptions& options) {
    return at::empty_symint(sizes, options);
}

void Declare(const std::vector<Use>&) {}

void Submit(const char* name, std::function<void(void*)> launch) {
    // With `false`, this does not wait for the task queue to drain.
    const aclrtStream stream = c10_npu::getCurrentNPUStream().stream(false);
    at_npu::native::OpCommand::RunOpApiV2(name, [launch = std::move(launch), stream] {
        launch(stream);
        return 0;
    });
}

int TakeLaunchStatus() {
    // Not every torch_npu's copy of the ACL headers declares it.
    static const auto takeLastError = reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "aclrtGetLastError"));
    TORCH_CHECK(takeLastError != nullptr, "CANN has no aclrtGetLastError; mindspeed_ops needs CANN 9.0 or later");
    constexpr int kThreadLevel = 0;
    return takeLastError(kThreadLevel);
}

}  // namespace mindspeed_ops::device
