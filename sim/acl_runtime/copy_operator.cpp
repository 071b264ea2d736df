// The built-in operators that moving tensors about needs: strided copies and casts. ATen's CPU copy does the work.
#include <ATen/ops/from_blob.h>

#include <memory>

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

Status Prepare(const at::Tensor& dst, const at::Tensor& src, uint64_t* workspaceSize, Copy** executor) {
    *workspaceSize = 0;
    *executor = new Copy{dst, src};
    return kOk;
}

}  // namespace

// torch_npu's descriptors are CPU views of the device's memory. Those of our own operators come from libmindspeed_sim.
ACL_API at::Tensor* aclCreateTensor(const int64_t* sizes, uint64_t dims, int32_t aclType, const int64_t* strides,
                                    int64_t offset, int32_t, const int64_t*, uint64_t, void* data) {
    const at::ScalarType type = TypeOf(aclType);
    void* start = static_cast<uint8_t*>(data) + offset * c10::elementSize(type);
    return new at::Tensor(at::from_blob(start, {sizes, dims}, {strides, dims}, at::dtype(type)));
}

ACL_API Status aclDestroyTensor(const at::Tensor* tensor) {
    delete tensor;
    return kOk;
}

ACL_API Status aclnnInplaceCopyGetWorkspaceSize(const at::Tensor* dst, const at::Tensor* src, uint64_t* workspaceSize,
                                                Copy** executor) {
    return Prepare(*dst, *src, workspaceSize, executor);
}

ACL_API Status aclnnCastGetWorkspaceSize(const at::Tensor* src, int32_t, const at::Tensor* dst, uint64_t* workspaceSize,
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
