// One kind of node serves all kernels. It is a CppNode that is attached by hand: torch::autograd::Function refuses
// torch.func.grad, and a bare Node refuses compiled autograd.
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/utils.h>

#include "operator.h"
#include "torch_versions.h"

namespace mindspeed_ops {

namespace autograd = torch::autograd;

namespace {

constexpr const char* kConstants = "constants";

// Arguments count from 0, and results after them.
std::optional<size_t> FindSlot(const Kernel& kernel, std::string_view name) {
    size_t slot = 0;
    for (const auto* values : {&kernel.schema.arguments(), &kernel.schema.returns()}) {
        for (const c10::Argument& value : *values) {
            if (value.name() == name) return slot;
            ++slot;
        }
    }
    return std::nullopt;
}

size_t SlotOf(const Kernel& kernel, std::string_view name) {
    const std::optional<size_t> slot = FindSlot(kernel, name);
    TORCH_INTERNAL_ASSERT(slot, kernel.schema.name(), " has no value named ", name);
    return *slot;
}

bool IsTracked(const c10::IValue& value) {
    return value.isTensor() && value.toTensor().defined() && value.toTensor().requires_grad();
}

// An empty tensor that autograd takes to depend on the arguments, through a node that raises. Under torch.func, one
// that needs no gradient here may need one a level further out.
Tensor DependenceOn(c10::ArrayRef<c10::IValue> arguments) {
    static const c10::OperatorHandle handle = *Kernels().find("dependence")->second.handle;
    Tensor chain;
    for (const c10::IValue& input : arguments) {
        if (!input.isTensor() || !input.toTensor().is_floating_point()) continue;
        torch::jit::Stack stack{input, chain.defined() ? c10::IValue(chain) : c10::IValue()};
        handle.callBoxed(stack);
        chain = stack[0].toTensor();
    }
    return chain;
}

Tensor Dependence(const Tensor& input, const OptionalTensor&) {
    return Output(input, {}, at::kFloat, false);
}

[[noreturn]] void RefuseBackward(const Kernel& kernel) {
    TORCH_CHECK(false, "the derivative for mindspeed_ops::", kernel.op, " is not implemented",
                kernel.servesBackward ? ", so there is no double backward" : "");
}

}  // namespace

struct KernelFunction {
    // Compiled autograd calls the backward as it is, and does not trace into it.
    static constexpr bool is_traceable = false;

    static autograd::variable_list backward(autograd::AutogradContext* context, autograd::variable_list upstream) {
        const bool any = std::any_of(upstream.begin(), upstream.end(), [](const Tensor& t) { return t.defined(); });
        Backward call(*context, std::move(upstream));
        if (!any) return std::move(call.gradients_);
        if (call.kernel_.derivative.differentiate == nullptr) RefuseBackward(call.kernel_);
        call.kernel_.derivative.differentiate(call);
        if (const Tensor& dependence = call.kept_.back(); dependence.defined() && at::GradMode::is_enabled()) {
            for (Tensor& gradient : call.gradients_) {
                if (gradient.defined()) gradient = gradient.add(dependence.sum());
            }
        }
        return std::move(call.gradients_);
    }
};

namespace {

struct KernelNode : autograd::CppNode<KernelFunction> {
    explicit KernelNode(const Kernel& kernel) : op(kernel.op) {}
    std::string name() const override { return c10::str("mindspeed_ops::", op, "::Backward"); }

    const std::string& op;
};

// Without a derivative, all that the call computes or overwrites leads to a node that raises.
void TrackEverything(const Kernel& kernel, Recording& call, c10::ArrayRef<c10::IValue> results) {
    for (const c10::IValue& result : results) {
        if (autograd::isDifferentiableType(result.toTensor().scalar_type())) call.Track(result.toTensor());
    }
    for (size_t i = 0; i < kernel.schema.arguments().size(); ++i) {
        const c10::IValue& argument = call[kernel.schema.arguments()[i].name()];
        if (kernel.Changes(i) && IsTracked(argument)) call.Track(argument.toTensor());
    }
}

}  // namespace

Recording::Recording(const Kernel& kernel, c10::ArrayRef<c10::IValue> arguments, c10::ArrayRef<c10::IValue> results)
    : kernel_(kernel), arguments_(arguments), results_(results), kept_(arguments.size() + results.size()) {}

const c10::IValue& Recording::operator[](std::string_view name) const {
    const size_t slot = SlotOf(kernel_, name);
    return slot < arguments_.size() ? arguments_[slot] : results_[slot - arguments_.size()];
}

bool Recording::RequiresGrad(std::string_view name) const {
    return IsTracked((*this)[name]);
}

void Recording::Keep(Names names) {
    for (const std::string_view name : names) {
        if (const c10::IValue& value = (*this)[name]; value.isTensor()) Keep(name, value.toTensor());
    }
}

void Recording::Keep(std::string_view name, const Tensor& value) {
    kept_[SlotOf(kernel_, name)] = value;
}

void Recording::KeepCopies(Names names) {
    for (const std::string_view name : names) Keep(name, (*this)[name].toTensor().clone());
}

Backward::Backward(const autograd::AutogradContext& context, std::vector<Tensor> upstream)
    : context_(context),
      constants_(context.saved_data.at(kConstants).toTupleRef().elements()),
      kernel_(Kernels().find(constants_[0].toStringView())->second),
      kept_(context.get_saved_variables()),
      upstream_(std::move(upstream)),
      gradients_(kernel_.schema.arguments().size()) {}

c10::IValue Backward::ValueAt(size_t slot) const {
    if (kept_[slot].defined()) return kept_[slot];
    return slot < gradients_.size() ? constants_[1 + slot] : c10::IValue();
}

c10::IValue Backward::operator[](std::string_view name) const {
    return ValueAt(SlotOf(kernel_, name));
}

OptionalTensor Backward::Result(size_t index) const {
    return ValueAt(gradients_.size() + index).toOptional<Tensor>();
}

bool Backward::Needs(std::string_view argument) const {
    return context_.needs_input_grad(SlotOf(kernel_, argument));
}

OptionalTensor Backward::Upstream(size_t tracked) const {
    return tracked < upstream_.size() && upstream_[tracked].defined() ? OptionalTensor(upstream_[tracked])
                                                                      : std::nullopt;
}

Tensor Backward::UpstreamOrZeros(size_t tracked, const Tensor& like, std::optional<at::ScalarType> type) const {
    const OptionalTensor upstream = Upstream(tracked);
    return upstream ? *upstream : at::zeros_like(like, like.options().dtype(type.value_or(like.scalar_type())));
}

std::vector<Tensor> Backward::Run(std::string_view kernel,
                                  std::initializer_list<std::pair<std::string_view, c10::IValue>> given) const {
    const Kernel& other = Kernels().find(kernel)->second;
    torch::jit::Stack stack;
    stack.reserve(other.schema.arguments().size());
    for (const c10::Argument& parameter : other.schema.arguments()) {
        const auto isIt = [&](const auto& pair) { return pair.first == parameter.name(); };
        if (const auto found = std::find_if(given.begin(), given.end(), isIt); found != given.end()) {
            stack.push_back(found->second);
        } else if (const std::optional<size_t> slot = FindSlot(kernel_, parameter.name())) {
            stack.push_back(ValueAt(*slot));
        } else {
            stack.push_back(parameter.default_value().value());
        }
    }
    other.handle->callBoxed(stack);
    std::vector<Tensor> results;
    results.reserve(stack.size());
    for (c10::IValue& result : stack) results.push_back(std::move(result).toTensor());
    return results;
}

void Backward::Give(Names arguments, c10::ArrayRef<Tensor> gradients) {
    const Tensor* gradient = gradients.begin();
    for (const std::string_view argument : arguments) {
        if (Needs(argument)) gradients_[SlotOf(kernel_, argument)] = *gradient;
        ++gradient;
    }
}

void RunAndRecord(const Kernel& kernel, c10::DispatchKeySet keys, torch::jit::Stack& stack) {
    const auto given = torch::jit::last(stack, kernel.schema.arguments().size());
    const auto run = [&] {
        const at::AutoDispatchBelowAutograd below;
        kernel.handle->redispatchBoxed(keys & c10::after_autograd_keyset, &stack);
    };
    for (const c10::IValue& argument : given) {
        TORCH_CHECK_NOT_IMPLEMENTED(!argument.isTensor() || !autograd::isFwGradDefined(argument.toTensor()), kernel.op,
                                    " has no forward-mode derivative; use a backward, or mindspeed_ops.reference");
    }
    if (!at::GradMode::is_enabled() || std::none_of(given.begin(), given.end(), IsTracked)) return run();

    const std::vector<c10::IValue> arguments = given.vec();
    std::vector<c10::IValue> constants{kernel.name};
    autograd::edge_list edges(arguments.size());
    for (size_t i = 0; i < arguments.size(); ++i) {
        constants.push_back(arguments[i].isTensor() ? c10::IValue() : arguments[i]);
        if (!arguments[i].isTensor()) continue;
        const Tensor& tensor = arguments[i].toTensor();
        // Before anything is written.
        if (kernel.Changes(i)) autograd::check_inplace(tensor, tensor.requires_grad() || kernel.derivative.record);
        if (IsTracked(arguments[i])) edges[i] = autograd::impl::gradient_edge(tensor);
    }
    run();

    const auto results = torch::jit::last(stack, kernel.schema.returns().size());
    Recording call(kernel, arguments, results);
    kernel.derivative.record ? kernel.derivative.record(call) : TrackEverything(kernel, call, results);
    call.kept_.push_back(call.depends_ ? DependenceOn(arguments) : Tensor());

    const auto makeNode = [&](autograd::edge_list next) {
        const auto node = MakeNode<KernelNode>(kernel);
        node->set_ctx_grad_fn(node);
        node->set_next_edges(std::move(next));
        node->is_variable_input_.assign(arguments.size(), true);
        node->ctx_.set_materialize_grads(false);
        node->ctx_.saved_data[kConstants] = c10::ivalue::Tuple::create(constants);
        return node;
    };
    const auto node = makeNode(edges);
    for (const Tensor& tensor : call.tracked_) {
        const auto isIt = [&](const c10::IValue& value) {
            return value.isTensor() && value.toTensor().is_same(tensor);
        };
        const auto changed = std::find_if(arguments.begin(), arguments.end(), isIt);
        if (changed == arguments.end()) {
            autograd::set_history(tensor, node);
            continue;
        }
        // A view takes up its new history only if it has changed since its grad_fn was last read, as above.
        if (tensor.is_view()) autograd::impl::bump_version(tensor);
        if (kernel.derivative.record) {
            // For a view, autograd takes a node's first edge and only result to be that view.
            TORCH_INTERNAL_ASSERT(changed == arguments.begin() && call.tracked_.size() == 1);
            autograd::rebase_history(tensor, node);
        } else {
            // So each one that is overwritten without a derivative gets a node of its own.
            autograd::edge_list reordered = edges;
            std::swap(reordered[0], reordered[changed - arguments.begin()]);
            autograd::rebase_history(tensor, makeNode(reordered));
        }
    }
    node->ctx_.save_for_backward(std::move(call.kept_));
    node->save_variables_to_ctx();
}

TORCH_LIBRARY_FRAGMENT(mindspeed_ops, library) {
    Register(DefineBackward<Dependence>(library, "dependence(Tensor input, Tensor? earlier) -> Tensor"), {});
}

}  // namespace mindspeed_ops
