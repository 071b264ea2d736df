// Launching a kernel of lib/libmindspeed_catlass_*.so, which takes a plan of bare addresses and sizes.
#pragma once

#include <algorithm>
#include <atomic>

#include "op_kernel/common/layout.h"
#include "operator.h"

namespace mindspeed_ops {

// set_num_cores sets this cap.
inline std::atomic<int64_t> cubeCoreCap = INT64_MAX;

class DirectCall {
public:
    DirectCall(const char* op, const at::Tensor& first) : op_(op), device_(first.device()), guard_(device_) {}

    // As many blocks as have a task, within the cube cores that we may use.
    int64_t Blocks(int64_t tasks) const {
        const device::Cores cores = device::CoresOfStream(device_.index());
        return std::max<int64_t>(std::min({tasks, cores.cube, cores.vector / kVectorsPerCube, cubeCoreCap.load()}), 1);
    }

    // Each gives the address for the plan, or 0 for no tensor, and keeps the tensor until the call ends.
    uint64_t Reads(const char* name, const OptionalTensor& tensor) { return Use(name, tensor, false); }
    uint64_t Writes(const char* name, const OptionalTensor& tensor) { return Use(name, tensor, true); }

    FloatType TypeOf(const char* name, const OptionalTensor& tensor) const {
        if (!tensor) return kAbsent;
        const at::ScalarType type = tensor->scalar_type();
        TORCH_CHECK_TYPE(type == at::kBFloat16 || type == at::kHalf || type == at::kFloat, op_, ": ", name,
                         " must be bfloat16, float16 or float32, got ", type);
        return type == at::kBFloat16 ? kBFloat16 : type == at::kHalf ? kFloat16 : kFloat32;
    }

    static int64_t IndexBytes(const OptionalTensor& tensor) { return tensor ? tensor->element_size() : 0; }

    template <typename Plan>
    void Launch(void (*launcher)(const Plan*, uint32_t, void*), const Plan& plan, int64_t blocks) {
        device::Declare(uses_);
        device::Submit(op_, [op = op_, launcher, plan, blocks](void* stream) {
            // An earlier call on this thread has had its own status.
            device::TakeLaunchStatus();
            launcher(&plan, blocks, stream);
            const int status = device::TakeLaunchStatus();
            TORCH_CHECK(status == 0, op, ": CANN refused the kernel's launch with status ", status);
        });
    }

    // For the next launch, all that may be written holds values already, except `scratch`.
    void KeepWritten(uint64_t scratch) {
        for (size_t i = 0, count = uses_.size(); i < count; ++i) {
            const device::Use use = uses_[i];
            if (i >= kept_ && use.written && reinterpret_cast<uint64_t>(use.tensor.const_data_ptr()) != scratch)
                uses_.push_back({use.name, use.tensor, false});
        }
        kept_ = uses_.size();
    }

    // The stream orders whatever takes this memory next after the launches so far.
    void Release(uint64_t scratch) {
        const auto isScratch = [&](const device::Use& use) {
            return reinterpret_cast<uint64_t>(use.tensor.const_data_ptr()) == scratch;
        };
        uses_.erase(std::remove_if(uses_.begin(), uses_.end(), isScratch), uses_.end());
        kept_ = uses_.size();
    }

private:
    uint64_t Use(const char* name, const OptionalTensor& tensor, bool written) {
        if (!tensor) return 0;
        uses_.push_back({name, *tensor, written});
        return reinterpret_cast<uint64_t>(tensor->const_data_ptr());
    }

    const char* op_;
    c10::Device device_;
    c10::DeviceGuard guard_;
    std::vector<device::Use> uses_;
    size_t kept_ = 0;
};

}  // namespace mindspeed_ops

// The launcher of the entry file <name>.cpp.
#define MINDSPEED_CATLASS(name)                                                             \
    [] {                                                                                    \
        static const auto launcher = reinterpret_cast<decltype(&mindspeed_catlass_##name)>( \
            ::mindspeed_ops::op_api::FindBundled("mindspeed_catlass_" #name));              \
        return launcher;                                                                    \
    }()
