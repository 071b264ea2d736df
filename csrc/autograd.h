// Autograd for every kernel. A family writes two short functions: what to keep, and which kernel gives the gradients.
// Both name values as the kernel's schema does.
#pragma once

#include <ATen/core/stack.h>

#include <initializer_list>
#include <string_view>
#include <utility>

#include "tensors.h"

namespace torch::autograd {
struct AutogradContext;
}

namespace mindspeed_ops {

struct Kernel;
using Names = std::initializer_list<std::string_view>;

// A call that has just run, on which autograd will record a node.
class Recording {
public:
    Recording(const Kernel& kernel, c10::ArrayRef<c10::IValue> arguments, c10::ArrayRef<c10::IValue> results);

    const c10::IValue& operator[](std::string_view name) const;
    const Tensor& Result(size_t index) const { return results_[index].toTensor(); }
    bool RequiresGrad(std::string_view name) const;

    // Gives a result, or an argument that changed in place, a gradient. The backward counts them in this order.
    void Track(const Tensor& tensor) { tracked_.push_back(tensor); }

    // Arguments or results that the backward reads. Those that are no tensors are always kept.
    void Keep(Names names);
    void Keep(std::string_view name, const Tensor& value);
    // For small results, which the caller may then change in place.
    void KeepCopies(Names names);
    // This keeps a result that the schema leaves without a name.
    void KeepResult(size_t index) { kept_[arguments_.size() + index] = Result(index); }

    // Call this if the gradients depend on an argument through a result that has no gradient. A double backward then
    // raises, where it would take that result for a constant.
    void KeepDependence() { depends_ = true; }

private:
    friend void RunAndRecord(const Kernel&, c10::DispatchKeySet, torch::jit::Stack&);

    const Kernel& kernel_;
    c10::ArrayRef<c10::IValue> arguments_;
    c10::ArrayRef<c10::IValue> results_;
    std::vector<Tensor> tracked_;
    // For each argument, and then each result.
    std::vector<Tensor> kept_;
    bool depends_ = false;
};

// The backward of one recorded call. At least one upstream gradient is there.
class Backward {
public:
    Backward(const torch::autograd::AutogradContext& context, std::vector<Tensor> upstream);

    // A tensor that was absent or not kept gives None.
    c10::IValue operator[](std::string_view name) const;
    OptionalTensor Result(size_t index) const;
    bool Needs(std::string_view argument) const;

    OptionalTensor Upstream(size_t tracked) const;
    Tensor UpstreamOrZeros(size_t tracked, const Tensor& like, std::optional<at::ScalarType> type = {}) const;

    // Calls another kernel. An argument that is not given takes the forward's value of that name, or its default.
    std::vector<Tensor> Run(std::string_view kernel,
                            std::initializer_list<std::pair<std::string_view, c10::IValue>> given) const;

    // The gradients of these arguments. One that is not needed is dropped, so it may be a placeholder.
    void Give(Names arguments, c10::ArrayRef<Tensor> gradients);

private:
    friend struct KernelFunction;

    c10::IValue ValueAt(size_t slot) const;

    const torch::autograd::AutogradContext& context_;
    // The kernel's name, and then its arguments with None for each tensor.
    const c10::ivalue::TupleElements& constants_;
    const Kernel& kernel_;
    std::vector<Tensor> kept_;
    std::vector<Tensor> upstream_;
    std::vector<Tensor> gradients_;
};

struct Derivative {
    void (*record)(Recording&) = nullptr;
    void (*differentiate)(Backward&) = nullptr;
};

// This runs at the Autograd key.
void RunAndRecord(const Kernel& kernel, c10::DispatchKeySet keys, torch::jit::Stack& stack);

}  // namespace mindspeed_ops
