// OpDef, and the registry that OP_ADD fills. The generator and the executor both read it.
#pragma once

#include <deque>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "exe_graph/runtime/context.h"
#include "graph/types.h"

namespace mindspeed_sim {

// The entries of `types` at one index, across all of an operator's tensors, are one supported combination.
struct TensorSpec {
    std::string name;
    bool optional = false;
    std::vector<ge::DataType> types;
    std::vector<ge::Format> formats;
    // The types that each combination's binary is compiled for, if they are not its own.
    std::vector<ge::DataType> binaryTypes;
};

struct AttributeSpec {
    std::string name;
    std::string type;
};

// Deques, since the builders below point into them while they grow.
struct OpSpec {
    std::deque<TensorSpec> inputs;
    std::deque<AttributeSpec> attributes;
    std::deque<TensorSpec> outputs;
    ge::graphStatus (*inferShape)(gert::InferShapeContext*) = nullptr;
    ge::graphStatus (*tiling)(gert::TilingContext*) = nullptr;
    std::vector<std::string> computeUnits;
};

inline std::map<std::string, OpSpec>& OpRegistry() {
    static std::map<std::string, OpSpec> registry;
    return registry;
}

}  // namespace mindspeed_sim

namespace ops {

enum Option { OPTIONAL = 1, REQUIRED = 2 };

class OpParamDef {
public:
    explicit OpParamDef(mindspeed_sim::TensorSpec& spec) : spec_(spec) {}

    OpParamDef& ParamType(Option option) {
        spec_.optional = option == OPTIONAL;
        return *this;
    }

    OpParamDef& DataType(std::vector<ge::DataType> types) {
        spec_.types = std::move(types);
        return *this;
    }

    OpParamDef& DataTypeForBinQuery(std::vector<ge::DataType> types) {
        spec_.binaryTypes = std::move(types);
        return *this;
    }

    OpParamDef& Format(std::vector<ge::Format> formats) {
        spec_.formats = std::move(formats);
        return *this;
    }

private:
    mindspeed_sim::TensorSpec& spec_;
};

class OpAttrDef {
public:
    explicit OpAttrDef(mindspeed_sim::AttributeSpec& spec) : spec_(spec) {}

    OpAttrDef& Bool() { return Typed("bool"); }
    OpAttrDef& Int() { return Typed("int"); }
    OpAttrDef& Float() { return Typed("float"); }

private:
    OpAttrDef& Typed(const char* type) {
        spec_.type = type;
        return *this;
    }

    mindspeed_sim::AttributeSpec& spec_;
};

class OpAICoreDef {
public:
    explicit OpAICoreDef(mindspeed_sim::OpSpec& spec) : spec_(spec) {}

    OpAICoreDef& SetTiling(ge::graphStatus (*tiling)(gert::TilingContext*)) {
        spec_.tiling = tiling;
        return *this;
    }

    OpAICoreDef& AddConfig(const char* computeUnit) {
        spec_.computeUnits.emplace_back(computeUnit);
        return *this;
    }

private:
    mindspeed_sim::OpSpec& spec_;
};

class OpDef {
public:
    explicit OpDef(const char* type) : spec_(mindspeed_sim::OpRegistry()[type]), core_(spec_) {}

    OpParamDef& Input(const char* name) { return tensors_.emplace_back(Named(spec_.inputs, name)); }
    OpParamDef& Output(const char* name) { return tensors_.emplace_back(Named(spec_.outputs, name)); }
    OpAttrDef& Attr(const char* name) { return attributes_.emplace_back(Named(spec_.attributes, name)); }
    OpAICoreDef& AICore() { return core_; }

    OpDef& SetInferShape(ge::graphStatus (*inferShape)(gert::InferShapeContext*)) {
        spec_.inferShape = inferShape;
        return *this;
    }

private:
    template <typename Spec>
    static Spec& Named(std::deque<Spec>& specs, const char* name) {
        specs.emplace_back().name = name;
        return specs.back();
    }

    mindspeed_sim::OpSpec& spec_;
    OpAICoreDef core_;
    std::deque<OpParamDef> tensors_;
    std::deque<OpAttrDef> attributes_;
};

}  // namespace ops

#define OP_ADD(Type) static const Type kRegistered##Type(#Type)
