// Changing the slots of a pool of states, at a cost that does not depend on the pool's size.
#pragma once

#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>

#include <numeric>

#include "in_place.h"
#include "span.h"

namespace mindspeed_ops {

inline void CheckSlots(const char* op, const Tensor& pool, const OptionalTensor& stateIndices) {
    std::vector<int64_t> slots = stateIndices ? EntriesOf(*stateIndices) : std::vector<int64_t>();
    std::sort(slots.begin(), slots.end());
    for (size_t i = 0; i < slots.size(); ++i) {
        TORCH_CHECK_VALUE(slots[i] >= -1 && slots[i] < pool.size(0), op, ": state_indices must hold -1 or one of the ",
                          pool.size(0), " slots, got ", slots[i]);
        TORCH_CHECK_VALUE(i == 0 || slots[i] == -1 || slots[i] != slots[i - 1], op,
                          ": state_indices must name each slot at most once, got ", slots[i], " twice");
    }
}

// A strided pool as a dense matrix over the same memory, since torch_npu would copy all of any other to index it.
class PoolRuns {
public:
    explicit PoolRuns(const Tensor& pool) : pool_(pool), order_(pool.dim() - 1) {
        std::iota(order_.begin(), order_.end(), 1);
        std::stable_sort(order_.begin(), order_.end(), [&](int64_t a, int64_t b) { return Stride(a) > Stride(b); });
        // A run is the innermost dimensions, as far as they are dense and every other stride counts whole runs.
        for (outerDims_ = order_.size(); outerDims_ > 0; --outerDims_) {
            const int64_t dim = order_[outerDims_ - 1], longer = run_ * pool.size(dim);
            int64_t shared = pool.stride(0);
            for (size_t outer = 0; outer + 1 < outerDims_; ++outer) shared = std::gcd(shared, Stride(order_[outer]));
            if ((pool.size(dim) > 1 && pool.stride(dim) != run_) || shared % longer != 0) break;
            run_ = longer;
        }
        int64_t last = 0;
        for (int64_t dim = 0; dim < pool.dim(); ++dim) last += (pool.size(dim) - 1) * pool.stride(dim);
        matrix_ = pool.as_strided({(last + 1) / run_, run_}, {run_, 1});
    }

    // A copy of these slots, as `[slots, ...]`.
    Tensor Read(const Tensor& slots) const {
        std::vector<int64_t> sizes{slots.size(0)}, back(pool_.dim());
        for (size_t at = 0; at < order_.size(); ++at) {
            sizes.push_back(pool_.size(order_[at]));
            back[order_[at]] = at + 1;
        }
        return Dense(matrix_.index_select(0, RunsOf(slots)).view(sizes).permute(back));
    }

    void Write(const Tensor& slots, const Tensor& states) const {
        std::vector<int64_t> dims{0};
        dims.insert(dims.end(), order_.begin(), order_.end());
        matrix_.index_put_({RunsOf(slots)}, states.permute(dims).reshape({-1, run_}));
    }

private:
    int64_t Stride(int64_t dim) const { return pool_.size(dim) > 1 ? pool_.stride(dim) : 0; }

    Tensor RunsOf(const Tensor& slots) const {
        Tensor runs = slots.mul(pool_.stride(0) / run_);
        for (size_t at = 0; at < outerDims_; ++at) {
            const Tensor steps = at::arange(pool_.size(order_[at]), slots.options());
            runs = runs.unsqueeze(-1).add(steps.mul(Stride(order_[at]) / run_));
        }
        return runs.flatten();
    }

    Tensor pool_;
    // A slot's dimensions, the widest stride first. So many of them lie outside a run.
    std::vector<int64_t> order_;
    size_t outerDims_;
    int64_t run_ = 1;
    Tensor matrix_;
};

// Calls `launch` with a pool's elements, its slots and their stride, and the indices into it.
template <typename Launcher>
void ChangeSlots(const Tensor& pool, const OptionalTensor& stateIndices, Launcher launch) {
    const auto launchDense = [&](const Tensor& dense, const OptionalTensor& indices) {
        launch(Flat(dense), dense.size(0), c10::multiply_integers(dense.sizes().slice(1)), Dense(indices));
    };
    if (const auto span = SpanOfRows(pool, 1))
        return launch(span->elements, pool.size(0), span->stride, Dense(stateIndices));
    // A slot is not dense, so it is copied. For most of a pool, one copy is cheaper than the launches that pick slots.
    if (!stateIndices || 2 * stateIndices->size(0) >= pool.size(0) || !device::Plain(pool).is_same(pool)) {
        return ChangeInPlace(pool, [&](const Tensor& dense) { launchDense(dense, stateIndices); });
    }
    const Tensor named = stateIndices->ge(0).logical_and(stateIndices->lt(pool.size(0)));
    const Tensor slots = at::where(named, *stateIndices, 0).to(at::kLong);
    const Tensor rows = at::arange(slots.size(0), slots.options());
    const PoolRuns runs(pool);
    const Tensor states = runs.Read(slots);
    launchDense(states, at::where(named, rows, -1));
    // Leaving padding rows out would wait for the device. They repeat a real row, or else rewrite what slot 0 holds.
    const Tensor written = at::where(named, rows, named.to(at::kFloat).argmax());
    runs.Write(slots.index_select(0, written), states.index_select(0, written));
}

}  // namespace mindspeed_ops
