#include "launch.h"

#include <ATen/ops/empty.h>

#include "device.h"

namespace mindspeed_ops {
namespace {

aclDataType AclType(const char* name, at::ScalarType type) {
    switch (type) {
        case at::kFloat:
            return ACL_FLOAT;
        case at::kHalf:
            return ACL_FLOAT16;
        case at::kBFloat16:
            return ACL_BF16;
        case at::kByte:
            return ACL_UINT8;
        case at::kInt:
            return ACL_INT32;
        case at::kLong:
            return ACL_INT64;
        default:
            TORCH_CHECK_TYPE(false, name, ": no kernel takes a tensor of ", type);
    }
}

}  // namespace

void ExpectDeclaredTypes(const char* name, const std::vector<DeclaredTensor>& declared, const GivenTypes& given) {
    for (size_t combination = 0; combination < declared[0].types.size(); ++combination) {
        size_t i = 0;
        while (i < given.size() && (!given[i] || AclType(name, *given[i]) == declared[i].types[combination])) ++i;
        if (i == given.size()) return;
    }
    std::string types;
    for (size_t i = 0; i < given.size(); ++i) {
        if (given[i]) types += " " + declared[i].name + "=" + TypeName(*given[i]);
    }
    TORCH_CHECK_TYPE(false, name, ": no kernel takes these types together:", types,
                     ". The operator's Python function converts them");
}

Call::~Call() {
    for (aclTensor* descriptor : descriptors_) {
        static const auto destroy = MINDSPEED_OP_API(aclDestroyTensor);
        destroy(descriptor);
    }
}

aclTensor* Call::Convert(const at::Tensor& tensor) {
    static const auto create = MINDSPEED_OP_API(aclCreateTensor);
    const auto sizes = tensor.sizes();
    // Tiling reads the storage shape, so it must be the view's own, with the offset folded into the address.
    aclTensor* descriptor =
        create(sizes.data(), sizes.size(), AclType(name_, tensor.scalar_type()), tensor.strides().data(), 0,
               ACL_FORMAT_ND, sizes.data(), sizes.size(), const_cast<void*>(tensor.const_data_ptr()));
    TORCH_CHECK(descriptor != nullptr, name_, ": aclCreateTensor failed: ", op_api::RecentError());
    return descriptors_.emplace_back(descriptor);
}

void Call::Check(aclnnStatus status, const char* phase) const {
    TORCH_CHECK(status == 0, name_, phase, " failed with status ", status, ": ", op_api::RecentError(),
                op_api::Advice());
}

void Call::Finish(aclnnStatus phaseOneStatus, c10::Device device, uint64_t workspaceSize, aclOpExecutor* executor,
                  PhaseTwo phaseTwo) {
    Check(phaseOneStatus, "GetWorkspaceSize");
    at::Tensor workspace;
    if (workspaceSize > 0)
        workspace = at::empty({static_cast<int64_t>(workspaceSize)}, at::device(device).dtype(at::kByte));
    void* address = workspace.defined() ? workspace.data_ptr() : nullptr;
    device::Submit(name_, [self = shared_from_this(), address, workspaceSize, executor, phaseTwo](void* stream) {
        self->Check(phaseTwo(address, workspaceSize, executor, stream), "");
    });
}

}  // namespace mindspeed_ops
