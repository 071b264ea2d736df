// The shapes and types of a kernel's tensors. Each family states them once, in a table of mindspeed_ops/ops/, which the
// import hands over in this form. mindspeed_ops/_tensors.py describes the notation.
#pragma once

#include <ATen/core/function_schema.h>

#include <optional>
#include <string>
#include <vector>

namespace mindspeed_ops {

// A sum of products. A factor is a number, or the complement of an index into the table's named sizes.
using SizeFormula = std::vector<std::vector<int64_t>>;

struct TensorRule {
    std::string name;
    // The layout, as the table writes it.
    std::string text;
    // The dimensions before "...", and those after it if there is one.
    std::vector<SizeFormula> head;
    std::optional<std::vector<SizeFormula>> tail;
    // The types have PyTorch's names. Empty for any type.
    std::vector<std::string> types;
    // The tensor whose type this one must have, unless it is allowed float32 too.
    std::optional<std::string> like;
    bool orFloat32;
    // It is cu_seqlens, which decides N from the B and T that are known by then.
    bool packs;
};

class Rules {
public:
    Rules() = default;
    Rules(const c10::FunctionSchema& schema, std::vector<std::string> sizeNames, const std::vector<TensorRule>& table);

    void Check(const char* op, c10::ArrayRef<c10::IValue> arguments) const;

private:
    class Sizes;

    struct Entry {
        TensorRule rule;
        size_t argument;
        std::vector<at::ScalarType> types;
        std::optional<size_t> like;
    };

    void CheckType(const char* op, const Entry& entry, c10::ArrayRef<c10::IValue> arguments) const;

    std::vector<std::string> sizeNames_;
    // In the table's order, in which a formula's other sizes are known before it is needed.
    std::vector<Entry> entries_;
};

}  // namespace mindspeed_ops
