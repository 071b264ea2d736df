// The type combinations of an operator whose parameters may each be float32.
#pragma once

#include "op_def.h"

namespace mindspeed_ops {

// Activations, two tensors that may each be float32 beside them, and an index.
struct MixedTypes {
    ge::DataType x;
    ge::DataType first;
    ge::DataType second;
    ge::DataType index;
    ge::DataType wide = ge::DT_FLOAT;
};

inline std::vector<MixedTypes> MixedCombinations(const std::vector<ge::DataType>& indices = {ge::DT_INT32,
                                                                                             ge::DT_INT64}) {
    std::vector<MixedTypes> all;
    for (ge::DataType index : indices) {
        all.push_back({ge::DT_FLOAT, ge::DT_FLOAT, ge::DT_FLOAT, index});
        for (ge::DataType x : {ge::DT_BF16, ge::DT_FLOAT16}) {
            for (ge::DataType first : {x, ge::DT_FLOAT}) {
                for (ge::DataType second : {x, ge::DT_FLOAT}) all.push_back({x, first, second, index});
            }
        }
    }
    return all;
}

}  // namespace mindspeed_ops
