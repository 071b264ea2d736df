// What tiling and shape inference can ask about one call of an operator.
//
// Inputs are found by their place in the OpDef only. CANN's GetInputShape and GetInputDesc may skip absent optional
// inputs when they count, which is easy to get wrong, so they are left out.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "exe_graph/runtime/shape.h"
#include "graph/types.h"

namespace fe {
class PlatFormInfos;
}

namespace gert {

class CompileTimeTensorDesc {
public:
    ge::DataType GetDataType() const { return type_; }
    void SetDataType(ge::DataType type) { type_ = type; }

private:
    ge::DataType type_ = ge::DT_FLOAT;
};

}  // namespace gert

namespace mindspeed_sim {

struct TensorInfo {
    gert::StorageShape shape;
    gert::CompileTimeTensorDesc desc;
    uint8_t* data = nullptr;
};

using Attribute = std::variant<bool, int64_t, float>;

struct OpCall {
    std::vector<std::optional<TensorInfo>> inputs;
    std::vector<Attribute> attributes;
    std::vector<TensorInfo> outputs;
};

struct TilingResult {
    std::vector<uint8_t> data;
    std::vector<size_t> workspaces;
    uint32_t blocks = 0;
    uint64_t key = 0;
};

}  // namespace mindspeed_sim

namespace gert {

class RuntimeAttrs {
public:
    explicit RuntimeAttrs(const std::vector<mindspeed_sim::Attribute>& values) : values_(values) {}

    const bool* GetBool(size_t index) const { return &std::get<bool>(values_.at(index)); }
    const int64_t* GetInt(size_t index) const { return &std::get<int64_t>(values_.at(index)); }
    const float* GetFloat(size_t index) const { return &std::get<float>(values_.at(index)); }

private:
    const std::vector<mindspeed_sim::Attribute>& values_;
};

class ExtendedKernelContext {
public:
    explicit ExtendedKernelContext(const mindspeed_sim::OpCall& call) : call_(call), attrs_(call.attributes) {}

    const RuntimeAttrs* GetAttrs() const { return &attrs_; }
    const CompileTimeTensorDesc* GetRequiredInputDesc(size_t index) const { return GetOptionalInputDesc(index); }
    const CompileTimeTensorDesc* GetOutputDesc(size_t index) const { return &call_.outputs.at(index).desc; }

    const CompileTimeTensorDesc* GetOptionalInputDesc(size_t index) const {
        return call_.inputs.at(index) ? &call_.inputs[index]->desc : nullptr;
    }

protected:
    const mindspeed_sim::OpCall& call_;

private:
    RuntimeAttrs attrs_;
};

class InferShapeContext : public ExtendedKernelContext {
public:
    explicit InferShapeContext(const mindspeed_sim::OpCall& call)
        : ExtendedKernelContext(call), outputs_(call.outputs.size()) {}

    const Shape* GetRequiredInputShape(size_t index) const { return GetOptionalInputShape(index); }
    Shape* GetOutputShape(size_t index) { return &outputs_.at(index); }

    const Shape* GetOptionalInputShape(size_t index) const {
        return call_.inputs.at(index) ? &call_.inputs[index]->shape.GetStorageShape() : nullptr;
    }

private:
    std::vector<Shape> outputs_;
};

class TilingContext : public ExtendedKernelContext {
public:
    TilingContext(const mindspeed_sim::OpCall& call, mindspeed_sim::TilingResult& result)
        : ExtendedKernelContext(call), result_(result) {}

    const StorageShape* GetRequiredInputShape(size_t index) const { return GetOptionalInputShape(index); }
    const StorageShape* GetOutputShape(size_t index) const { return &call_.outputs.at(index).shape; }
    fe::PlatFormInfos* GetPlatformInfo() const { return nullptr; }

    const StorageShape* GetOptionalInputShape(size_t index) const {
        return call_.inputs.at(index) ? &call_.inputs[index]->shape : nullptr;
    }

    // CANN leaves the struct uninitialised; the pattern makes a forgotten field show.
    template <typename T>
    T* GetTilingData() {
        result_.data.resize(sizeof(T), 0xA5);
        return reinterpret_cast<T*>(result_.data.data());
    }

    size_t* GetWorkspaceSizes(size_t count) {
        result_.workspaces.resize(count);
        return result_.workspaces.data();
    }

    ge::graphStatus SetBlockDim(uint32_t blocks) {
        result_.blocks = blocks;
        return ge::GRAPH_SUCCESS;
    }

    ge::graphStatus SetTilingKey(uint64_t key) {
        result_.key = key;
        return ge::GRAPH_SUCCESS;
    }

private:
    mindspeed_sim::TilingResult& result_;
};

}  // namespace gert
