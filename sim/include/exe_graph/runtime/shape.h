// Tensor shapes as tiling and shape inference see them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <vector>

namespace gert {

class Shape {
public:
    Shape() = default;
    Shape(std::initializer_list<int64_t> dims) : dims_(dims) {}

    size_t GetDimNum() const { return dims_.size(); }
    int64_t GetDim(size_t index) const { return index < dims_.size() ? dims_[index] : INT64_MIN; }

    int64_t GetShapeSize() const {
        int64_t size = 1;
        for (int64_t dim : dims_) size *= dim;
        return size;
    }

    Shape& AppendDim(int64_t dim) {
        dims_.push_back(dim);
        return *this;
    }

    bool operator==(const Shape& other) const { return dims_ == other.dims_; }
    bool operator!=(const Shape& other) const { return dims_ != other.dims_; }

private:
    std::vector<int64_t> dims_;
};

class StorageShape {
public:
    const Shape& GetStorageShape() const { return shape_; }
    Shape& MutableStorageShape() { return shape_; }

private:
    Shape shape_;
};

}  // namespace gert
