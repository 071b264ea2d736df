// Declaring an operator from a table of its type combinations.
#pragma once

#include <vector>

#include "register/op_def_registry.h"

namespace mindspeed_ops {

// Each `Types` is one supported combination, with a member for each role that a tensor can have.
template <typename Types>
class TypedOpDef : public ops::OpDef {
protected:
    using Role = ge::DataType Types::*;

    TypedOpDef(const char* name, std::vector<Types> combinations) : OpDef(name), combinations_(combinations) {}

    void Required(const char* name, Role role) { Declare(Input(name), ops::REQUIRED, role); }
    void Optional(const char* name, Role role) { Declare(Input(name), ops::OPTIONAL, role); }
    // CANN's graph mode has no optional outputs. One that is not wanted is passed with the shape [0].
    void Result(const char* name, Role role) { Declare(Output(name), ops::REQUIRED, role); }

    void Implement(ge::graphStatus (*inferShape)(gert::InferShapeContext*),
                   ge::graphStatus (*tiling)(gert::TilingContext*)) {
        SetInferShape(inferShape);
        AICore().SetTiling(tiling).AddConfig("ascend910b").AddConfig("ascend910_93");
    }

private:
    void Declare(ops::OpParamDef& tensor, ops::Option option, Role role) {
        std::vector<ge::DataType> types;
        for (const Types& combination : combinations_) types.push_back(combination.*role);
        tensor.ParamType(option).DataType(types).Format(std::vector<ge::Format>(types.size(), ge::FORMAT_ND));
        // The types come with the tiling data, so the first combination's binary serves them all.
        tensor.DataTypeForBinQuery(std::vector<ge::DataType>(types.size(), types.front()));
    }

    std::vector<Types> combinations_;
};

inline gert::Shape ShapeIf(bool wanted, const gert::Shape& shape) {
    return wanted ? shape : gert::Shape({0});
}

inline bool HasInput(const gert::InferShapeContext* context, size_t input) {
    return context->GetOptionalInputShape(input) != nullptr;
}

// Shape inference only infers: the binding has checked the inputs. This serves one result of the first input's shape.
inline ge::graphStatus InferLikeFirstInput(gert::InferShapeContext* context) {
    *context->GetOutputShape(0) = *context->GetRequiredInputShape(0);
    return ge::GRAPH_SUCCESS;
}

}  // namespace mindspeed_ops
