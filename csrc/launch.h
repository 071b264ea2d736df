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
#include "op_defs.h"
#include "tensors.h"

namespace mindspeed_ops {

using PhaseTwo = aclnnStatus (*)(void*, uint64_t, aclOpExecutor*, aclrtStream);

// Owns one call's tensor descriptors until its second phase has run, which may be on another thread.
// It holds no at::Tensor: the allocator keeps memory in stream order, and freeing a tensor there could need the GIL.
class Call : public std::enable_shared_from_this<Call> {
public:
    explicit Call(const char* name) : name_(name) {}
    ~Call();

    aclTensor* Convert(const at::Tensor& tensor);
    aclTensor* Convert(const OptionalTensor& tensor) { return tensor ? Convert(*tensor) : nullptr; }

    template <typename Scalar, typename = std::enable_if_t<std::is_arithmetic_v<Scalar>>>
    Scalar Convert(Scalar value) {
        return value;
    }

    void Finish(aclnnStatus phaseOneStatus, c10::Device device, uint64_t workspaceSize, aclOpExecutor* executor,
                PhaseTwo phaseTwo);

private:
    void Check(aclnnStatus status, const char* phase) const;

    const char* name_;
    c10::SmallVector<aclTensor*, 16> descriptors_;
};

template <typename Parameter>
using Given = std::conditional_t<std::is_same_v<Parameter, const aclTensor*>, aclTensor*, Parameter>;

// An absent tensor has no type, and an attribute no entry.
using GivenTypes = c10::SmallVector<std::optional<at::ScalarType>, 16>;

template <typename Argument>
void AddType(GivenTypes& types, const Argument& argument) {
    if constexpr (std::is_same_v<Argument, Tensor>) types.push_back(argument.scalar_type());
    if constexpr (std::is_same_v<Argument, OptionalTensor>) {
        types.push_back(argument ? std::optional(argument->scalar_type()) : std::nullopt);
    }
}

void ExpectDeclaredTypes(const char* name, const std::vector<DeclaredTensor>& declared, const GivenTypes& given);

// The first argument is a tensor, and decides the device.
template <typename... Parameters, typename... Arguments>
void Launch(const char* name, const std::vector<DeclaredTensor>& declared, aclnnStatus (*phaseOne)(Parameters...),
            PhaseTwo phaseTwo, const at::Tensor& first, const Arguments&... rest) {
    using Passed = void(aclTensor*, decltype(std::declval<Call>().Convert(rest))..., uint64_t*, aclOpExecutor**);
    static_assert(std::is_same_v<Passed, void(Given<Parameters>...)>,
                  "the arguments' number, order or exact types differ from the generated aclnn header");
    GivenTypes types{first.scalar_type()};
    (AddType(types, rest), ...);
    ExpectDeclaredTypes(name, declared, types);
    const c10::DeviceGuard guard(first.device());
    const auto call = std::make_shared<Call>(name);
    uint64_t workspaceSize = 0;
    aclOpExecutor* executor = nullptr;
    const aclnnStatus status = phaseOne(call->Convert(first), call->Convert(rest)..., &workspaceSize, &executor);
    call->Finish(status, first.device(), workspaceSize, executor, phaseTwo);
}

}  // namespace mindspeed_ops

// Takes the OpDef's inputs, attributes and outputs, in that order. The tensors must be dense.
#define MINDSPEED_LAUNCH(aclnnName, ...)                                                           \
    do {                                                                                           \
        static const auto declared =                                                               \
            ::mindspeed_ops::DeclaredTensors(std::string(#aclnnName).substr(sizeof("aclnn") - 1)); \
        static const auto phaseOne = MINDSPEED_OP_API(aclnnName##GetWorkspaceSize);                \
        static const auto phaseTwo = MINDSPEED_OP_API(aclnnName);                                  \
        ::mindspeed_ops::Launch(#aclnnName, declared, phaseOne, phaseTwo, __VA_ARGS__);            \
    } while (false)
