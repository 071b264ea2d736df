// What a family's binding is made of.
//
// One function serves as a kernel and as its fake: it allocates the outputs with symbolic sizes, and launches unless
// the tensors are meta. It starts with arguments that have passed the family's table.
#pragma once

#include <torch/library.h>

#include <map>

#include "autograd.h"
#include "launch.h"
#include "op_host/common/ceil_div.h"
#include "rules.h"
#include "tensors.h"

namespace mindspeed_ops {

// A named size, or a formula of them, with the least and the most that a kernel takes.
using Limit = std::tuple<std::string, int64_t, int64_t>;

struct Kernel {
    // This is its name in torch.ops.mindspeed_ops.
    std::string name;
    // The name in errors, which is that of the public operator where there is just one.
    std::string op;
    c10::FunctionSchema schema;
    c10::KernelFunction function;
    torch::Library* library;
    // Past these the Python function runs the reference.
    std::vector<Limit> limits = {};
    // Without one, a backward through a result raises.
    Derivative derivative = {};
    bool servesBackward = false;
    // These two come with its registration.
    Rules rules = {};
    std::optional<c10::OperatorHandle> handle = {};

    bool Changes(size_t argument) const {
        const c10::AliasInfo* alias = schema.arguments()[argument].alias_info();
        return alias != nullptr && alias->isWrite();
    }

    Kernel& Limits(std::vector<Limit> given) { return limits = std::move(given), *this; }
    Kernel& Differentiated(Derivative given) { return derivative = given, *this; }
};

// Each kernel's key is its name.
std::map<std::string, Kernel, std::less<>>& Kernels();

Kernel& Define(torch::Library& library, const char* op, const char* schema, c10::KernelFunction function);

// Puts a kernel into torch.ops. That waits for its table, so that nothing can call it unchecked.
void Register(Kernel& kernel, Rules rules);

template <auto function>
Kernel& Define(torch::Library& library, const char* op, const char* schema) {
    return Define(library, op, schema, c10::KernelFunction::makeFromUnboxedRuntimeFunction(function));
}

// A kernel that gives gradients. Errors call it by its own name.
template <auto function>
Kernel& DefineBackward(torch::Library& library, const char* schema) {
    Kernel& kernel = Define<function>(library, torch::schema(schema).name().c_str(), schema);
    kernel.servesBackward = true;
    return kernel;
}

}  // namespace mindspeed_ops
