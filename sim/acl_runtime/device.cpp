// Start-up, devices and contexts.
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "runtime.h"

using namespace host_acl;

namespace {

int32_t contexts[kDevices] = {0, 1};

}  // namespace

ACL_API int64_t HostAclCounter(int32_t counter) {
    return counters[counter];
}

ACL_API Status aclInit(const char*) {
    ++counters[kInitCalls];
    return kOk;
}

ACL_API Status aclrtGetDeviceCount(uint32_t* count) {
    *count = kDevices;
    return kOk;
}

ACL_API Status aclrtSetDevice(int32_t device) {
    if (device < 0 || device >= kDevices) return kInvalidParameter;
    currentDevice = device;
    return kOk;
}

ACL_API Status aclrtGetDevice(int32_t* device) {
    if (currentDevice < 0) return kNoContext;
    *device = currentDevice;
    return kOk;
}

ACL_API Status aclrtGetCurrentContext(void** context) {
    if (currentDevice < 0) return kNoContext;
    *context = &contexts[currentDevice];
    return kOk;
}

ACL_API Status aclrtSetCurrentContext(void* context) {
    return context == nullptr ? kInvalidParameter : aclrtSetDevice(*static_cast<int32_t*>(context));
}

ACL_API const char* aclrtGetSocName() {
    const char* name = std::getenv("HOST_ACL_SOC");
    return name ? name : "Ascend910B1";
}

// Cube cores, vector cores, or bytes of L2.
ACL_API Status aclGetDeviceCapability(uint32_t, int32_t what, int64_t* value) {
    *value = what == 0 ? kCubeCores : what == 1 ? 2 * kCubeCores : int64_t{192} << 20;
    return kOk;
}

// The answer starts with the version as text.
ACL_API Status aclsysGetCANNVersion(int32_t, char* version) {
    std::strcpy(version, "9.0.0");
    return kOk;
}

// torch_npu logs here at ASCEND_GLOBAL_LOG_LEVEL=1, which shows each function that it failed to find.
ACL_API void aclAppLog(int32_t, const char*, const char*, uint32_t, const char* format, ...) {
    if (std::getenv("ASCEND_GLOBAL_LOG_LEVEL") == nullptr) return;
    va_list arguments;
    va_start(arguments, format);
    std::vfprintf(stderr, format, arguments);
    va_end(arguments);
    std::fputc('\n', stderr);
}

// torch_npu asks for this when a task in its queue has failed.
ACL_API const char* aclGetRecentErrMsg() {
    return "";
}

#define NOTHING_TO_DO(name) \
    ACL_API Status name() { \
        return kOk;         \
    }

NOTHING_TO_DO(aclFinalize)
NOTHING_TO_DO(aclrtResetDevice)
NOTHING_TO_DO(aclrtSetDeviceSatMode)
NOTHING_TO_DO(aclrtSetOpExecuteTimeOut)
NOTHING_TO_DO(aclrtSetSysParamOpt)
NOTHING_TO_DO(aclrtCtxSetSysParamOpt)
NOTHING_TO_DO(aclrtGetSysParamOpt)
NOTHING_TO_DO(aclrtCtxGetSysParamOpt)
NOTHING_TO_DO(aclrtSetStreamFailureMode)
NOTHING_TO_DO(aclSetCompileopt)
NOTHING_TO_DO(aclmdlInitDump)
NOTHING_TO_DO(aclmdlFinalizeDump)
NOTHING_TO_DO(HcclSetConfig)
NOTHING_TO_DO(MsprofRegisterCallback)
