// The built-in operators that moving tensors about needs: strided copies and casts. ATen's CPU copy does the work.
#include <ATen/ops/from_blob.h>

#include <memory>

#include "../aclnn/tensor.h"
#include "runtime.h"
#include "sim/launch.h"

using namespace host_acl;

namespace {

struct Copy {
    at::Tensor dst;
    at::Tensor src;
};

at::ScalarType TypeOf(int32_t aclType) {
    constexpr std::pair<int32_t, at::ScalarType> kTypes[] = {
        {0, at::kFloat}, {1, at::kHalf},    {2, at::kChar},  {3, at::kInt},       {4, at::kByte},
        {9, at::kLong},  {11, at::kDouble}, {12, at::kBool}, {27, at::kBFloat16},
    };
    for (const auto& [code, type] : kTypes) {
        if (code == aclType) return type;
    }
    TORCH_CHECK(false, "the host ACL runtime has no data type ", aclType);
}

// A CPU view of the device's memory. torch_npu makes descriptors with whichever aclCreateTensor it finds first, this
// library's or that behind our vendor package, so the two are one source.
at::Tensor View(const aclTensor& tensor) {
    const at::ScalarType type = TypeOf(tensor.info.desc.GetDataType());
    std::vector<int64_t> sizes;
    for (size_t axis = 0; axis < tensor.strides.size(); ++axis)
        sizes.push_back(tensor.info.shape.GetStorageShape().GetDim(axis));
    void* start = static_cast<uint8_t*>(tensor.storage) + tensor.offset * c10::elementSize(type);
    return at::from_blob(start, sizes, tensor.strides, at::dtype(type));
}

Status Prepare(const aclTensor& dst, const aclTensor& src, uint64_t* workspaceSize, Copy** executor) {
    *workspaceSize = 0;
    *executor = new Copy{View(dst), View(src)};
    return kOk;
}

}  // namespace

ACL_API Status aclnnInplaceCopyGetWorkspaceSize(const aclTensor* dst, const aclTensor* src, uint64_t* workspaceSize,
                                                Copy** executor) {
    return Prepare(*dst, *src, workspaceSize, executor);
}

ACL_API Status aclnnCastGetWorkspaceSize(const aclTensor* src, int32_t, const aclTensor* dst, uint64_t* workspaceSize,
                                         Copy** executor) {
    return Prepare(*dst, *src, workspaceSize, executor);
}

ACL_API Status aclnnInplaceCopy(void*, uint64_t, Copy* executor, mindspeed_sim::Stream* stream) {
    stream->Enqueue([copy = std::shared_ptr<Copy>(executor)] {
        const c10::InferenceMode mayWriteAnyTensor;
        copy->dst.copy_(copy->src);
    });
    return kOk;
}

ACL_API Status aclnnCast(void* workspace, uint64_t workspaceSize, Copy* executor, mindspeed_sim::Stream* stream) {
    return aclnnInplaceCopy(workspace, workspaceSize, executor, stream);
}
