// Device memory. It reads as NaN before its first write and after it is freed, and a free waits for no stream.
#include <cstdlib>
#include <cstring>
#include <deque>
#include <mutex>
#include <unordered_map>

#include "runtime.h"
#include "sim/launch.h"

using namespace host_acl;

namespace {

constexpr int kPoison = 0xFF;
constexpr size_t kAlignment = 512;
constexpr size_t kQuarantinedBlocks = 64;
constexpr int32_t kDeviceToHost = 2;

struct Heap {
    std::mutex lock;
    std::unordered_map<void*, size_t> sizes;
    // Freed blocks stay mapped for a while, so that a late kernel reads poison and not another tensor.
    std::deque<void*> quarantine;
};

// Never destroyed: torch_npu frees memory while the process exits.
Heap& heap = *new Heap;

}  // namespace

ACL_API Status aclrtMalloc(void** pointer, size_t size, int32_t) {
    if (posix_memalign(pointer, kAlignment, size) != 0) return kOutOfMemory;
    std::memset(*pointer, kPoison, size);
    const std::lock_guard guard(heap.lock);
    heap.sizes[*pointer] = size;
    return kOk;
}

ACL_API Status aclrtMallocAlign32(void** pointer, size_t size, int32_t policy) {
    return aclrtMalloc(pointer, size, policy);
}

ACL_API Status aclrtMallocHost(void** pointer, size_t size) {
    return aclrtMalloc(pointer, size, 0);
}

ACL_API Status aclrtFree(void* pointer) {
    const std::lock_guard guard(heap.lock);
    const auto block = heap.sizes.extract(pointer);
    if (block.empty()) return kInvalidParameter;
    std::memset(pointer, kPoison, block.mapped());
    heap.quarantine.push_back(pointer);
    if (heap.quarantine.size() > kQuarantinedBlocks) {
        std::free(heap.quarantine.front());
        heap.quarantine.pop_front();
    }
    return kOk;
}

ACL_API Status aclrtFreeHost(void* pointer) {
    return aclrtFree(pointer);
}

ACL_API Status aclrtGetMemInfo(int32_t, size_t* free, size_t* total) {
    *free = *total = size_t{32} << 30;
    return kOk;
}

ACL_API Status aclrtMemcpy(void* dst, size_t capacity, const void* src, size_t count, int32_t kind) {
    if (count > capacity) return kInvalidParameter;
    counters[kDeviceToHostCopies] += kind == kDeviceToHost;
    std::memmove(dst, src, count);
    return kOk;
}

ACL_API Status aclrtMemcpyAsync(void* dst, size_t capacity, const void* src, size_t count, int32_t kind, void* stream) {
    if (count > capacity || stream == nullptr) return kInvalidParameter;
    counters[kDeviceToHostCopies] += kind == kDeviceToHost;
    static_cast<mindspeed_sim::Stream*>(stream)->Enqueue([=] { std::memmove(dst, src, count); });
    return kOk;
}
