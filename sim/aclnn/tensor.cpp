#include "tensor.h"

namespace mindspeed_sim {
namespace {

uint64_t ElementBytes(ge::DataType type) {
    if (type == ge::DT_INT64) return 8;
    if (type == ge::DT_UINT8) return 1;
    return type == ge::DT_FLOAT16 || type == ge::DT_BF16 ? 2 : 4;
}

}  // namespace

uint64_t ByteSize(const TensorInfo& tensor) {
    return tensor.shape.GetStorageShape().GetShapeSize() * ElementBytes(tensor.desc.GetDataType());
}

const char* TypeName(ge::DataType type) {
    switch (type) {
        case ge::DT_FLOAT:
            return "float32";
        case ge::DT_FLOAT16:
            return "float16";
        case ge::DT_BF16:
            return "bfloat16";
        case ge::DT_UINT8:
            return "uint8";
        case ge::DT_INT32:
            return "int32";
        case ge::DT_INT64:
            return "int64";
    }
    return "unknown";
}

}  // namespace mindspeed_sim

aclTensor* aclCreateTensor(const int64_t* viewDims, uint64_t viewDimsNum, aclDataType dataType, const int64_t* stride,
                           int64_t offset, aclFormat, const int64_t*, uint64_t, void* tensorData) {
    auto* tensor = new aclTensor;
    tensor->storage = tensorData;
    tensor->offset = offset;
    tensor->strides.assign(stride, stride + viewDimsNum);
    const auto type = static_cast<ge::DataType>(dataType);
    tensor->info.desc.SetDataType(type);
    tensor->info.data = static_cast<uint8_t*>(tensorData) + offset * mindspeed_sim::ElementBytes(type);
    for (uint64_t axis = 0; axis < viewDimsNum; ++axis)
        tensor->info.shape.MutableStorageShape().AppendDim(viewDims[axis]);

    int64_t elements = 1;
    for (uint64_t axis = viewDimsNum; axis-- > 0; elements *= viewDims[axis]) {
        if (viewDims[axis] > 1 && stride[axis] != elements) tensor->contiguous = false;
    }
    if (elements == 0) tensor->contiguous = true;
    return tensor;
}

aclnnStatus aclDestroyTensor(const aclTensor* tensor) {
    delete tensor;
    return 0;
}
