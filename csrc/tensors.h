// Making a kernel's outputs, and bringing its inputs into the form that it reads.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "device.h"

namespace mindspeed_ops {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

constexpr at::ScalarType kKernelTypes[] = {at::kBFloat16, at::kHalf, at::kFloat, at::kByte, at::kInt, at::kLong};

// The name is spelt as in Python.
inline std::string TypeName(at::ScalarType type) {
    return std::string(c10::getDtypeNames(type).first);
}

// An output on the device of `like`. One that is not wanted has the shape [0].
inline Tensor Output(const Tensor& like, c10::SymIntArrayRef shape, at::ScalarType type, bool wanted = true) {
    const c10::SymInt none = 0;
    return device::Empty(wanted ? shape : c10::SymIntArrayRef(none), like.options().dtype(type));
}

inline Tensor OutputLike(const Tensor& like, bool wanted = true) {
    return Output(like, like.sym_sizes(), like.scalar_type(), wanted);
}

inline Tensor Dense(const Tensor& tensor) {
    return device::Plain(tensor).contiguous();
}

inline OptionalTensor Dense(const OptionalTensor& tensor) {
    return tensor ? OptionalTensor(Dense(*tensor)) : std::nullopt;
}

inline Tensor Flat(const Tensor& tensor) {
    return tensor.dim() == 1 ? Dense(tensor) : Dense(tensor).view({-1});
}

inline OptionalTensor Flat(const OptionalTensor& tensor) {
    return tensor ? OptionalTensor(Flat(*tensor)) : std::nullopt;
}

inline c10::SymIntArrayRef RowShape(const Tensor& tensor) {
    return tensor.sym_sizes().slice(0, tensor.dim() - 1);
}

// [..., D] as a dense [rows, D]. An output that is not wanted stays as it is.
inline Tensor Rows(const Tensor& tensor, bool wanted = true) {
    if (!wanted || tensor.dim() == 2) return Dense(tensor);
    return Dense(tensor).view({c10::multiply_integers(tensor.sizes().slice(0, tensor.dim() - 1)), tensor.size(-1)});
}

inline OptionalTensor Rows(const OptionalTensor& tensor) {
    return tensor ? OptionalTensor(Rows(*tensor)) : std::nullopt;
}

// x has the shape [B, T, ...].
inline c10::SymInt CountSequences(const Tensor& x, const OptionalTensor& cuSeqlens) {
    return cuSeqlens ? cuSeqlens->sym_size(0) - 1 : x.sym_size(0);
}

// The entries come in row-major order. Reading it on a device would wait, so there it counts as empty.
inline std::vector<int64_t> EntriesOf(const Tensor& ids) {
    if (!ids.is_cpu()) return {};
    const Tensor wide = ids.to(at::kLong).contiguous();
    return {wide.const_data_ptr<int64_t>(), wide.const_data_ptr<int64_t>() + wide.numel()};
}

}  // namespace mindspeed_ops
