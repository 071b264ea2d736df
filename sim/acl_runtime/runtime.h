// What the runtime's files share. The functions named HostAcl* are not CANN's: tests watch the runtime through them.
#pragma once

#include <atomic>
#include <cstdint>

#include "sim/api.h"

#define ACL_API extern "C" MINDSPEED_SIM_API

namespace host_acl {

using Status = int32_t;
constexpr Status kOk = 0;
constexpr Status kInvalidParameter = 100000;
constexpr Status kNoContext = 107002;
constexpr Status kOutOfMemory = 207001;
constexpr Status kDeviceFault = 507015;

constexpr int32_t kDevices = 2;
constexpr uint32_t kCubeCores = 24;

// Below zero until the thread sets one.
inline thread_local int32_t currentDevice = -1;

enum Counter { kInitCalls, kDeviceToHostCopies, kHostWaits, kTasksOnDevice0, kTasksOnDevice1, kCounters };
inline std::atomic<int64_t> counters[kCounters];

}  // namespace host_acl
