// The aclnn types and tensor descriptors that the generated entry points take.
#pragma once

#include <cstdint>

#include "sim/api.h"

extern "C" {

struct aclTensor;
struct aclOpExecutor;
using aclnnStatus = int32_t;
using aclrtStream = void*;

enum aclDataType { ACL_FLOAT = 0, ACL_FLOAT16 = 1, ACL_INT32 = 3, ACL_UINT8 = 4, ACL_INT64 = 9, ACL_BF16 = 27 };
enum aclFormat { ACL_FORMAT_ND = 2 };

MINDSPEED_SIM_API aclTensor* aclCreateTensor(const int64_t* viewDims, uint64_t viewDimsNum, aclDataType dataType,
                                             const int64_t* stride, int64_t offset, aclFormat format,
                                             const int64_t* storageDims, uint64_t storageDimsNum, void* tensorData);
MINDSPEED_SIM_API aclnnStatus aclDestroyTensor(const aclTensor* tensor);
}
