// Whether strided tensors share a byte. PyTorch's own test gives up on any tensor that is not dense.
#include "in_place.h"

#include <functional>
#include <map>

namespace mindspeed_ops {
namespace {

// The distances that can be walked by taking each stride up to its number of times.
class Walks {
public:
    void Add(int64_t stride, int64_t times) {
        if (stride == 0 || times == 0) return;
        steps_[stride] += times;
        length_ += stride * times;
    }

    // A tensor's reach runs from its first byte to any other.
    void Add(const Tensor& tensor) {
        Add(1, tensor.element_size() - 1);
        for (int64_t dim = 0; dim < tensor.dim(); ++dim)
            Add(tensor.stride(dim) * tensor.element_size(), tensor.size(dim) - 1);
    }

    int64_t Length() const { return length_; }
    bool Reach(int64_t distance) { return Reach(steps_.begin(), distance, length_); }

private:
    using Steps = std::map<int64_t, int64_t, std::greater<>>;

    // Longest stride first, which for slices of one tensor leaves one or two choices at each level.
    bool Reach(Steps::const_iterator step, int64_t distance, int64_t length) {
        if (distance < 0 || distance > length) return false;
        if (distance == 0) return true;
        // The problem is hard in general, so strides that were made to be awkward count as overlapping.
        if (--patience_ < 0) return true;
        const auto [stride, times] = *step;
        const int64_t rest = length - stride * times;
        for (int64_t taken = std::min(times, distance / stride); taken >= 0 && distance - taken * stride <= rest;
             --taken) {
            if (Reach(std::next(step), distance - taken * stride, rest)) return true;
        }
        return false;
    }

    Steps steps_;
    int64_t length_ = 0;
    int64_t patience_ = 1 << 20;
};

bool ShareBytes(const Tensor& first, const Tensor& second) {
    if (first.numel() == 0 || second.numel() == 0) return false;
    const auto start = [](const Tensor& tensor) { return reinterpret_cast<int64_t>(tensor.const_data_ptr()); };
    // Forward from the start of the first, and backward from the end of the second, two walks must meet.
    Walks walks;
    walks.Add(second);
    const int64_t end = start(second) + walks.Length();
    walks.Add(first);
    return walks.Reach(end - start(first));
}

bool OverlapsItself(const Tensor& tensor) {
    if (tensor.is_non_overlapping_and_dense() || tensor.numel() == 0) return false;
    // Two indices meet if they first differ in `dim`, and the later dimensions can make up for that.
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
        if (tensor.size(dim) == 1) continue;
        Walks walks;
        for (int64_t later = dim + 1; later < tensor.dim(); ++later)
            walks.Add(tensor.stride(later), 2 * (tensor.size(later) - 1));
        const int64_t middle = walks.Length() / 2;
        walks.Add(tensor.stride(dim), tensor.size(dim) - 2);
        if (walks.Reach(middle - tensor.stride(dim))) return true;
    }
    return false;
}

}  // namespace

void ExpectWritable(const std::string& op, const std::string& name, const Tensor& changed) {
    TORCH_CHECK_VALUE(!changed.is_neg() && !changed.is_conj(), op, ": ", name,
                      " changes in place, and must not be lazily negated or conjugated");
    TORCH_CHECK_VALUE(changed.is_meta() || !OverlapsItself(changed), op, ": ", name,
                      " changes in place, and its elements must not share memory; got strides ", changed.strides());
}

void ExpectApart(const char* op, const char* name, const Tensor& changed,
                 std::initializer_list<std::pair<const char*, OptionalTensor>> others) {
    for (const auto& [otherName, other] : others) {
        TORCH_CHECK_VALUE(!other || !ShareBytes(changed, *other), op, ": ", name,
                          " changes in place, and must share no memory with ", otherName);
    }
}

}  // namespace mindspeed_ops
