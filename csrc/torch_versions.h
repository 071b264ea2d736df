// What differs between the versions of PyTorch that the binding builds against. Types decide, and no version number.
#pragma once

#include <torch/csrc/autograd/function.h>

#include <memory>
#include <type_traits>

namespace mindspeed_ops {

// Autograd holds its nodes by shared_ptr in torch 2.7, and by intrusive_ptr in 2.13.
template <typename Node, typename... Arguments>
auto MakeNode(const Arguments&... arguments) {
    if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
        return c10::make_intrusive<Node>(arguments...);
    } else {
        // Autograd's own deleter frees a long chain of nodes without recursion. The argument's base class finds it.
        return std::shared_ptr<Node>(new Node(arguments...), [](auto* node) { deleteNode(node); });
    }
}

}  // namespace mindspeed_ops
