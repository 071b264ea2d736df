#include "op_api.h"

#include <c10/util/Exception.h>
#include <dlfcn.h>

#include <atomic>
#include <vector>

namespace mindspeed_ops::op_api {
namespace {

std::atomic<void*> library = nullptr;
// Filled during the import, before any operator runs.
std::vector<void*> bundled;

void* Open(const std::string& path) {
    void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    TORCH_CHECK(handle != nullptr, "mindspeed_ops: ", dlerror());
    return handle;
}

}  // namespace

void Bind(const std::string& path) {
    library = Open(path);
}

void BindBundled(const std::string& path) {
    bundled.push_back(Open(path));
}

void* FindBundled(const char* symbol) {
    for (void* handle : bundled) {
        if (void* address = dlsym(handle, symbol)) return address;
    }
    TORCH_CHECK(false, "mindspeed_ops: lib/lib", symbol, ".so is not loaded; see `python -m mindspeed_ops doctor`");
}

void* Find(const char* symbol) {
    TORCH_CHECK(library != nullptr,
                "mindspeed_ops: libcust_opapi.so is not loaded; see `python -m mindspeed_ops doctor`");
    void* address = dlsym(library, symbol);
    TORCH_CHECK(address != nullptr, "mindspeed_ops: ", dlerror());
    return address;
}

std::string& Advice() {
    static std::string advice;
    return advice;
}

std::string RecentError() {
    // It lies in CANN's runtime, which our library need not link itself.
    void* address = dlsym(library, "aclGetRecentErrMsg");
    if (address == nullptr) address = dlsym(RTLD_DEFAULT, "aclGetRecentErrMsg");
    const char* message = address ? reinterpret_cast<const char* (*)()>(address)() : nullptr;
    return message ? message : "CANN gave no message";
}

}  // namespace mindspeed_ops::op_api
