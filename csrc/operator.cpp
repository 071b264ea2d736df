// Registers a kernel at each dispatch key, with what all kernels do there.
#include "operator.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "call_counts.h"
#include "in_place.h"

namespace mindspeed_ops {
namespace {

using Step = void (*)(const Kernel&, c10::DispatchKeySet, torch::jit::Stack&);

c10::ArrayRef<c10::IValue> ArgumentsOf(const Kernel& kernel, const torch::jit::Stack& stack) {
    return torch::jit::last(stack, kernel.schema.arguments().size());
}

// PyTorch's own handling of the lazy negative and conjugate bits aborts on a kernel that changes an argument.
void PrepareToChange(const Kernel& kernel, torch::jit::Stack& stack) {
    const std::vector<c10::Argument>& parameters = kernel.schema.arguments();
    for (size_t i = 0; i < parameters.size(); ++i) {
        c10::IValue& argument = torch::jit::peek(stack, i, parameters.size());
        if (!argument.isTensor()) continue;
        if (kernel.Changes(i)) {
            ExpectWritable(kernel.op, parameters[i].name(), argument.toTensor());
        } else {
            argument = argument.toTensor().resolve_neg().resolve_conj();
        }
    }
}

void CheckAndRun(const Kernel& kernel, c10::DispatchKeySet keys, torch::jit::Stack& stack) {
    const at::AutoDispatchBelowADInplaceOrView untracked;
    if (kernel.schema.is_mutable()) PrepareToChange(kernel, stack);
    kernel.rules.Check(kernel.op.c_str(), ArgumentsOf(kernel, stack));
    kernel.function.callBoxed(*kernel.handle, keys, &stack);
}

// Autograd notices a change to a tensor that it has saved by this count.
void CountChanges(const Kernel& kernel, c10::DispatchKeySet keys, torch::jit::Stack& stack) {
    const std::vector<c10::IValue> arguments = ArgumentsOf(kernel, stack).vec();
    const at::AutoDispatchBelowADInplaceOrView below;
    for (size_t i = 0; i < arguments.size(); ++i) {
        if (kernel.Changes(i) && arguments[i].isTensor()) arguments[i].toTensor().unsafeGetTensorImpl()->bump_version();
    }
    kernel.handle->redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, &stack);
}

class StepFunctor final : public c10::OperatorKernel {
public:
    StepFunctor(const Kernel& kernel, Step step, std::atomic<int64_t>* calls)
        : kernel_(kernel), step_(step), calls_(calls) {}

    void operator()(const c10::OperatorHandle&, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
        step_(kernel_, keys, *stack);
        if (calls_ != nullptr) calls_->fetch_add(1, std::memory_order_relaxed);
    }

private:
    const Kernel& kernel_;
    Step step_;
    std::atomic<int64_t>* calls_;
};

}  // namespace

std::map<std::string, Kernel, std::less<>>& Kernels() {
    // Never destroyed, since another thread may still run a backward while the process exits.
    static auto& kernels = *new std::map<std::string, Kernel, std::less<>>;
    return kernels;
}

Kernel& Define(torch::Library& library, const char* op, const char* schema, c10::KernelFunction function) {
    const c10::FunctionSchema parsed = torch::schema(schema);
    const std::string name = parsed.name();
    return Kernels().emplace(name, Kernel{name, op, parsed, std::move(function), &library}).first->second;
}

void Register(Kernel& kernel, Rules rules) {
    torch::Library& library = *kernel.library;
    const char* name = kernel.name.c_str();
    kernel.rules = std::move(rules);
    library.def(c10::FunctionSchema(kernel.schema));
    kernel.handle = c10::Dispatcher::singleton().findSchemaOrThrow(("mindspeed_ops::" + kernel.name).c_str(), "");
    const auto implement = [&](c10::DispatchKey key, Step step) {
        std::atomic<int64_t>* calls = key == device::DispatchKey() ? &CallCounts()[kernel.name] : nullptr;
        auto functor = std::make_unique<StepFunctor>(kernel, step, calls);
        library.impl(name, torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(std::move(functor))));
    };
    implement(device::DispatchKey(), CheckAndRun);
    implement(c10::DispatchKey::Meta, CheckAndRun);
    implement(c10::DispatchKey::Autograd, RunAndRecord);
    if (kernel.schema.is_mutable()) {
        implement(c10::DispatchKey::ADInplaceOrView, CountChanges);
        for (const c10::DispatchKey key : {c10::DispatchKey::Negative, c10::DispatchKey::Conjugate})
            library.impl(name, torch::dispatch(key, torch::CppFunction::makeFallthrough()));
    }
}

}  // namespace mindspeed_ops
