#include "sim/executor.h"

#include <algorithm>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <string>

#include "sim/chip.h"
#include "tensor.h"

struct aclOpExecutor {
    const mindspeed_sim::Operator* op = nullptr;
    mindspeed_sim::OpCall call;
    mindspeed_sim::TilingResult tiling;
    mindspeed_sim::KernelEntry kernel = nullptr;
    uint64_t workspaceSize = 0;
};

namespace mindspeed_sim {
namespace {

constexpr aclnnStatus kInvalidParameter = 161002;
constexpr aclnnStatus kRuntimeError = 361001;

thread_local std::string recentError;

template <typename Phase>
aclnnStatus Guarded(aclnnStatus failure, Phase phase) {
    try {
        phase();
        return 0;
    } catch (const std::exception& error) {
        recentError = error.what();
        return failure;
    }
}

void Require(bool condition, const Operator& op, const std::string& subject, const char* problem) {
    if (!condition) throw std::invalid_argument(std::string(op.type) + ": " + subject + " " + problem);
}

std::string Describe(const gert::Shape& shape) {
    std::string text;
    for (size_t axis = 0; axis < shape.GetDimNum(); ++axis)
        text += (axis ? ", " : "") + std::to_string(shape.GetDim(axis));
    return "[" + text + "]";
}

std::optional<TensorInfo> Accept(const Operator& op, const TensorSpec& spec, const aclTensor* tensor) {
    if (tensor == nullptr) {
        Require(spec.optional, op, spec.name, "is required");
        return std::nullopt;
    }
    Require(tensor->contiguous, op, spec.name, "must be contiguous");
    return tensor->info;
}

KernelEntry SelectKernel(const Operator& op, const OpCall& call) {
    std::vector<std::pair<const TensorSpec*, ge::DataType>> given;
    for (size_t i = 0; i < call.inputs.size(); ++i) {
        if (call.inputs[i]) given.emplace_back(&op.spec.inputs[i], call.inputs[i]->desc.GetDataType());
    }
    for (size_t i = 0; i < call.outputs.size(); ++i) {
        given.emplace_back(&op.spec.outputs[i], call.outputs[i].desc.GetDataType());
    }
    for (size_t row = 0; row < op.spec.outputs.front().types.size(); ++row) {
        const auto matches = [row](const auto& tensor) { return tensor.first->types[row] == tensor.second; };
        if (std::all_of(given.begin(), given.end(), matches)) return op.kernel;
    }
    std::string message = std::string(op.type) + ": no kernel takes these types:";
    for (const auto& [spec, type] : given) message += " " + spec->name + "=" + TypeName(type);
    throw std::invalid_argument(message);
}

// CANN runs shape inference in graph mode only. Running it on every call keeps it in step with the binding.
void CheckOutputShapes(const Operator& op, const OpCall& call) {
    gert::InferShapeContext context(call);
    Require(op.spec.inferShape(&context) == ge::GRAPH_SUCCESS, op, "shape inference", "refused the inputs");
    for (size_t i = 0; i < call.outputs.size(); ++i) {
        const gert::Shape& given = call.outputs[i].shape.GetStorageShape();
        const gert::Shape& inferred = *context.GetOutputShape(i);
        if (given != inferred) {
            throw std::invalid_argument(std::string(op.type) + ": " + op.spec.outputs[i].name + " must have shape " +
                                        Describe(inferred) + ", got " + Describe(given));
        }
    }
}

bool HasNoOutput(const OpCall& call) {
    return std::all_of(call.outputs.begin(), call.outputs.end(), [](const auto& output) { return !ByteSize(output); });
}

void RunKernel(aclOpExecutor& executor, void* workspace) {
    const OpSpec& spec = executor.op->spec;
    Launch launch{executor.op->type, executor.kernel, {}, executor.tiling.blocks, executor.tiling.key};
    for (size_t i = 0; i < spec.inputs.size(); ++i) {
        const auto& input = executor.call.inputs[i];
        launch.arguments.push_back(
            {spec.inputs[i].name.c_str(), input ? input->data : nullptr, input ? ByteSize(*input) : 0, false});
    }
    for (size_t i = 0; i < spec.outputs.size(); ++i) {
        const TensorInfo& output = executor.call.outputs[i];
        launch.arguments.push_back({spec.outputs[i].name.c_str(), output.data, ByteSize(output), true});
    }
    launch.arguments.push_back(
        {"workspace", static_cast<uint8_t*>(workspace), executor.workspaceSize, true, kSystemWorkspaceBytes});
    launch.arguments.push_back({"tiling", executor.tiling.data.data(), executor.tiling.data.size(), false});
    Run(launch);
}

}  // namespace

aclnnStatus Prepare(const Operator& op, const std::vector<const aclTensor*>& inputs, std::vector<Attribute> attributes,
                    const std::vector<const aclTensor*>& outputs, uint64_t* workspaceSize, aclOpExecutor** executor) {
    return Guarded(kInvalidParameter, [&] {
        auto prepared = std::make_unique<aclOpExecutor>();
        prepared->op = &op;
        OpCall& call = prepared->call;
        call.attributes = std::move(attributes);
        for (size_t i = 0; i < inputs.size(); ++i) call.inputs.push_back(Accept(op, op.spec.inputs[i], inputs[i]));
        for (size_t i = 0; i < outputs.size(); ++i) call.outputs.push_back(*Accept(op, op.spec.outputs[i], outputs[i]));
        const KernelEntry kernel = SelectKernel(op, call);
        CheckOutputShapes(op, call);

        // As in CANN, a call whose outputs are all empty gets no tiling and no launch.
        if (!HasNoOutput(call)) {
            gert::TilingContext context(call, prepared->tiling);
            Require(op.spec.tiling(&context) == ge::GRAPH_SUCCESS, op, "tiling", "refused these shapes");
            Require(prepared->tiling.blocks > 0, op, "tiling", "set no block count");
            const std::vector<size_t>& sizes = prepared->tiling.workspaces;
            prepared->workspaceSize = std::accumulate(sizes.begin(), sizes.end(), uint64_t{0});
            prepared->kernel = kernel;
        }
        *workspaceSize = prepared->workspaceSize;
        *executor = prepared.release();
    });
}

aclnnStatus Execute(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor, aclrtStream stream) {
    return Guarded(kRuntimeError, [&] {
        const std::shared_ptr<aclOpExecutor> owned(executor);
        Require(workspaceSize >= owned->workspaceSize, *owned->op, "the workspace", "is smaller than asked for");
        if (owned->kernel == nullptr) return;
        if (stream == nullptr) return RunKernel(*owned, workspace);
        static_cast<Stream*>(stream)->Enqueue([owned, workspace] { RunKernel(*owned, workspace); });
    });
}

}  // namespace mindspeed_sim

extern "C" MINDSPEED_SIM_API const char* aclGetRecentErrMsg() {
    return mindspeed_sim::recentError.c_str();
}
