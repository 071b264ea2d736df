// Changing the slots of a pool of states, at a cost that does not depend on the pool's size.
#pragma once

#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>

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

// Calls `launch` with a pool's elements, its slots and their stride, and the indices into it.
template <typename Launcher>
void ChangeSlots(const Tensor& pool, const OptionalTensor& stateIndices, Launcher launch) {
    const auto launchDense = [&](const Tensor& dense, const OptionalTensor& indices) {
        launch(Flat(dense), dense.size(0), c10::multiply_integers(dense.sizes().slice(1)), Dense(indices));
    };
    if (const auto span = SpanOfRows(pool, 1))
        return launch(span->elements, pool.size(0), span->stride, Dense(stateIndices));
    // A slot is not dense, so it is copied. For most of a pool, one copy is cheaper than the launches that pick slots.
    if (!stateIndices || 2 * stateIndices->size(0) >= pool.size(0)) {
        return ChangeInPlace(pool, [&](const Tensor& dense) { launchDense(dense, stateIndices); });
    }
    const Tensor named = stateIndices->ge(0).logical_and(stateIndices->lt(pool.size(0)));
    const Tensor slots = at::where(named, *stateIndices, 0).to(at::kLong);
    const Tensor rows = at::arange(slots.size(0), slots.options());
    const Tensor states = Dense(pool.index({slots}));
    launchDense(states, at::where(named, rows, -1));
    // Leaving padding rows out would wait for the device. They repeat a real row, or else rewrite what slot 0 holds.
    const Tensor written = at::where(named, rows, named.to(at::kInt).argmax());
    pool.index_put_({slots.index({written})}, states.index({written}));
}

}  // namespace mindspeed_ops
