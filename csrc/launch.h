// The one launcher: turns PyTorch arguments into an aclnn call, and runs its two phases.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include <memory>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include "aclnn/acl_meta.h"
#include "op_api.h"

namespace mindspeed_ops {

using OptionalTensor = std::optional<at::Tensor>;
using PhaseTwo = aclnnStatus (*)(void*, uint64_t, aclOpExecutor*, aclrtStream);

// Owns one call's tensor descriptors until its second phase has run, which may be on another thread.
// It holds no at::Tensor: the allocator keeps memory in stream order, and freeing a tensor there could need the GIL.
class Call : public std::enable_shared_from_this<Call> {
public:
    Call(const char* name, c10::Device device) : name_(name), device_(device) {}
    ~Call();

    aclTensor* Convert(const at::Tensor& tensor);
    aclTensor* Convert(const OptionalTensor& tensor) { return tensor ? Convert(*tensor) : nullptr; }

    template <typename Scalar, typename = std::enable_if_t<std::is_arithmetic_v<Scalar>>>
    Scalar Convert(Scalar value) {
        return value;
    }

    void Finish(aclnnStatus phaseOneStatus, uint64_t workspaceSize, aclOpExecutor* executor, PhaseTwo phaseTwo);

private:
    void Check(aclnnStatus status, const char* phase) const;

    const char* name_;
    c10::Device device_;
    std::vector<aclTensor*> descriptors_;
};

template <typename Parameter>
using Given = std::conditional_t<std::is_same_v<Parameter, const aclTensor*>, aclTensor*, Parameter>;

// The first argument is a tensor, and decides the device.
template <typename... Parameters, typename... Arguments>
void Launch(const char* name, aclnnStatus (*phaseOne)(Parameters...), PhaseTwo phaseTwo, const at::Tensor& first,
            const Arguments&... rest) {
    using Passed = void(aclTensor*, decltype(std::declval<Call>().Convert(rest))..., uint64_t*, aclOpExecutor**);
    static_assert(std::is_same_v<Passed, void(Given<Parameters>...)>,
                  "the arguments' number, order or exact types differ from the generated aclnn header");
    const c10::DeviceGuard guard(first.device());
    const auto call = std::make_shared<Call>(name, first.device());
    uint64_t workspaceSize = 0;
    aclOpExecutor* executor = nullptr;
    const aclnnStatus status = phaseOne(call->Convert(first), call->Convert(rest)..., &workspaceSize, &executor);
    call->Finish(status, workspaceSize, executor, phaseTwo);
}

}  // namespace mindspeed_ops

// Takes the OpDef's inputs, attributes and outputs, in that order. The tensors must be dense.
#define MINDSPEED_LAUNCH(aclnnName, ...)                                            \
    do {                                                                            \
        static const auto phaseOne = MINDSPEED_OP_API(aclnnName##GetWorkspaceSize); \
        static const auto phaseTwo = MINDSPEED_OP_API(aclnnName);                   \
        ::mindspeed_ops::Launch(#aclnnName, phaseOne, phaseTwo, __VA_ARGS__);       \
    } while (false)
