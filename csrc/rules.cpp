#include "rules.h"

#include <algorithm>
#include <array>
#include <sstream>

#include "operator.h"

namespace mindspeed_ops {
namespace {

// A size that depends on a tensor's contents cannot be guarded on, so the graph asserts this when it runs.
bool Holds(const c10::SymBool& condition) {
    return condition.expect_true(__FILE__, __LINE__);
}

at::ScalarType TypeNamed(const std::string& name) {
    for (const at::ScalarType type : kKernelTypes) {
        if (TypeName(type) == name) return type;
    }
    TORCH_CHECK(false, "mindspeed_ops: no kernel takes ", name);
}

void CheckOffsets(const char* op, const Tensor& cuSeqlens, int64_t tokens) {
    const std::vector<int64_t> offsets = EntriesOf(cuSeqlens);
    TORCH_CHECK_VALUE(offsets.front() == 0 && offsets.back() == tokens, op, ": cu_seqlens must run from 0 to the ",
                      tokens, " tokens, got ", offsets.front(), " to ", offsets.back());
    const auto drop = std::is_sorted_until(offsets.begin(), offsets.end());
    TORCH_CHECK_VALUE(drop == offsets.end(), op, ": cu_seqlens must not decrease, got ", drop[-1], " then ", *drop);
}

}  // namespace

// The named sizes of one call. Each takes its value from the first tensor that has it.
class Rules::Sizes {
public:
    explicit Sizes(const std::vector<std::string>& names) : names_(names), values_(names.size()) {}

    std::optional<c10::SymInt>& operator[](std::string_view name) {
        return values_[std::find(names_.begin(), names_.end(), name) - names_.begin()];
    }

    bool Match(const TensorRule& rule, c10::SymIntArrayRef shape) {
        const size_t fixed = rule.head.size() + (rule.tail ? rule.tail->size() : 0);
        if (rule.tail ? shape.size() < fixed : shape.size() != fixed) return false;
        if (!Match(rule.head, shape)) return false;
        if (!rule.tail) return true;
        const c10::SymIntArrayRef free = shape.slice(rule.head.size(), shape.size() - fixed);
        if (!free_) free_ = free;
        const auto same = [](const c10::SymInt& a, const c10::SymInt& b) { return Holds(a.sym_eq(b)); };
        return std::equal(free.begin(), free.end(), free_->begin(), free_->end(), same) &&
               Match(*rule.tail, shape.slice(shape.size() - rule.tail->size()));
    }

    // The layout, with the sizes that are known filled in.
    std::string Describe(const TensorRule& rule) const {
        std::string text;
        std::istringstream dims(rule.text);
        for (std::string dim; std::getline(dims, dim, ',');) {
            const size_t index = std::find(names_.begin(), names_.end(), dim) - names_.begin();
            if (index < names_.size() && values_[index]) dim = c10::str(*values_[index]);
            if (dim == "..." && free_) dim = c10::Join(", ", *free_);
            if (!dim.empty()) text += (text.empty() ? "" : ", ") + dim;
        }
        return "[" + text + "]";
    }

private:
    bool Match(const std::vector<SizeFormula>& formulas, c10::SymIntArrayRef shape) {
        for (size_t dim = 0; dim < formulas.size(); ++dim) {
            if (!Solve(formulas[dim], shape[dim])) return false;
        }
        return true;
    }

    bool Solve(const SizeFormula& formula, c10::SymInt rest) {
        std::optional<c10::SymInt>* unknown = nullptr;
        c10::SymInt multiplier = 1;
        for (const auto& term : formula) {
            c10::SymInt product = 1;
            bool isKnown = true;
            for (const int64_t factor : term) {
                if (factor >= 0 || values_[~factor]) {
                    product *= factor >= 0 ? c10::SymInt(factor) : *values_[~factor];
                } else {
                    unknown = &values_[~factor];
                    isKnown = false;
                }
            }
            if (isKnown) rest = rest - product;
            if (!isKnown) multiplier = product;
        }
        if (unknown == nullptr) return Holds(rest.sym_eq(0));
        if (!Holds(multiplier.sym_gt(0)) || !Holds(rest.sym_ge(0)) || !Holds((rest % multiplier).sym_eq(0)))
            return false;
        *unknown = rest / multiplier;
        return true;
    }

    const std::vector<std::string>& names_;
    c10::SmallVector<std::optional<c10::SymInt>, 12> values_;
    std::optional<c10::SymIntArrayRef> free_;
};

Rules::Rules(const c10::FunctionSchema& schema, std::vector<std::string> sizeNames,
             const std::vector<TensorRule>& table)
    : sizeNames_(std::move(sizeNames)) {
    for (const TensorRule& rule : table) {
        const std::optional<int> argument = schema.argumentIndexWithName(rule.name);
        if (!argument) continue;
        Entry& entry = entries_.emplace_back(Entry{rule, static_cast<size_t>(*argument), {}, {}});
        for (const std::string& type : rule.types) entry.types.push_back(TypeNamed(type));
        if (rule.like) entry.like = schema.argumentIndexWithName(*rule.like);
    }
    for (const c10::Argument& argument : schema.arguments()) {
        const auto isItsOwn = [&](const Entry& entry) { return entry.rule.name == argument.name(); };
        TORCH_CHECK(!argument.type()->isSubtypeOf(*c10::OptionalType::ofTensor()) ||
                        std::any_of(entries_.begin(), entries_.end(), isItsOwn),
                    "mindspeed_ops: the table of ", schema.name(), " has no rule for ", argument.name());
    }
}

void Rules::CheckType(const char* op, const Entry& entry, c10::ArrayRef<c10::IValue> arguments) const {
    const at::ScalarType type = arguments[entry.argument].toTensor().scalar_type();
    std::array<at::ScalarType, 2> alike{type, at::kFloat};
    if (entry.like) alike[0] = arguments[*entry.like].toTensor().scalar_type();
    const size_t alikeCount = entry.rule.orFloat32 && alike[0] != at::kFloat ? 2 : 1;
    const auto allowed = entry.like ? c10::ArrayRef<at::ScalarType>(alike.data(), alikeCount) : entry.types;
    if (allowed.empty() || std::find(allowed.begin(), allowed.end(), type) != allowed.end()) return;
    std::string names;
    for (const at::ScalarType each : allowed) names += (names.empty() ? "" : " or ") + TypeName(each);
    TORCH_CHECK_TYPE(false, op, ": ", entry.rule.name, " must be ", names, ", got ", TypeName(type));
}

void Rules::Check(const char* op, c10::ArrayRef<c10::IValue> arguments) const {
    Sizes sizes(sizeNames_);
    const Entry* first = nullptr;
    for (const Entry& entry : entries_) {
        const TensorRule& rule = entry.rule;
        if (!arguments[entry.argument].isTensor()) {
            if (rule.packs) sizes["N"] = sizes["B"];
            continue;
        }
        const Tensor& tensor = arguments[entry.argument].toTensor();
        CheckType(op, entry, arguments);
        if (first == nullptr) first = &entry;
        const c10::Device device = arguments[first->argument].toTensor().device();
        TORCH_CHECK_VALUE(tensor.device() == device, op, ": ", rule.name, " must be on ", device, " like ",
                          first->rule.name, ", got ", tensor.device());
        TORCH_CHECK_VALUE(sizes.Match(rule, tensor.sym_sizes()), op, ": ", rule.name, " must have shape ",
                          sizes.Describe(rule), ", got ", tensor.sym_sizes());
        if (!rule.packs) continue;
        TORCH_CHECK_VALUE(Holds(sizes["B"]->sym_eq(1)), op, ": with cu_seqlens, the batch must be 1, got ",
                          *sizes["B"]);
        if (tensor.is_cpu()) CheckOffsets(op, tensor, sizes["T"]->expect_int());
    }
}

}  // namespace mindspeed_ops
