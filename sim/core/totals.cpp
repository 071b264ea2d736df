#include <cmath>
#include <vector>

#include "ascendc/vector/total.h"
#include "footprint.h"
#include "sim/chip.h"

namespace mindspeed_sim {
namespace {

using AscendC::ReduceOrder;
using AscendC::ReduceType;

// One result for each repeat of the source, in a row at `results`. Returns how many.
Field ReduceRepeats(const Total& total, LocalAddress results, ReduceOrder order) {
    const auto op = static_cast<VectorOp>(static_cast<int>(VectorOp::kWholeReduceSum) + static_cast<int>(total.type));
    VectorInstruction step{op,        false, total.lanes, 1,          {results, total.src.type, 1, 1},
                           total.src, {},    {},          total.site, static_cast<uint8_t>(order)};
    MaskRegister& mask = CurrentCore().mask;
    mask.counts = total.counted;
    for (Field done = 0; done < total.repeats; done += step.repeats) {
        step.repeats = std::min(total.repeats - done, kMaxRepeats);
        Issue(step);
        step.dst.address.at += step.repeats * ResultBytes(step);
        step.src0.address.at += step.repeats * total.src.repeatStride * kBlockBytes;
    }
    mask = {};
    return total.counted ? (total.lanes - 1) / LanesPerRepeat(step) + 1 : total.repeats;
}

template <typename T>
std::vector<T> Fetch(LocalAddress address, Field count, Site site) {
    std::vector<T> values(count);
    Issue(ScalarInstruction{false, false, address, values.data(), static_cast<uint32_t>(count * sizeof(T)), site});
    return values;
}

template <typename T>
void Put(const Total& total, T result) {
    Issue(ScalarInstruction{true, false, total.dst.address, &result, sizeof(T), total.site});
}

template <typename T>
void SumInOrder(const Total& total) {
    const LocalAddress sums = RegisterAddress(kRepeatSums);
    T sum = 0.0f;
    for (const T part : Fetch<T>(sums, ReduceRepeats(total, sums, ReduceOrder::ORDER_ONLY_VALUE), total.site))
        sum = sum + part;
    CurrentCore().sum = sum;
    Put(total, sum);
}

// CANN narrows the repeats' results down on the vector unit, which takes a few instructions that the estimate misses.
template <typename T, typename Index>
void FindExtreme(const Total& total) {
    struct Found {
        T value;
        Index index;
    };
    const Field count = ReduceRepeats(total, total.scratch, ReduceOrder::ORDER_VALUE_INDEX);
    const std::vector<Found> found = Fetch<Found>(total.scratch, count, total.site);
    Field best = 0;
    for (Field i = 1; i < count && !std::isnan(float{found[best].value}); ++i) {
        const float value = found[i].value, held = found[best].value;
        if (total.type == ReduceType::MAX ? !(value <= held) : !(value >= held)) best = i;
    }
    const Field index = best * total.src.repeatStride * kBlockBytes / sizeof(T) + found[best].index;
    Put(total, Found{found[best].value, static_cast<Index>(index)});
}

}  // namespace

void Issue(const Total& total) {
    if (total.lanes <= 0 || total.repeats <= 0) return;
    const bool wide = total.src.type == Element::kFloat32;
    if (total.withIndex) return wide ? FindExtreme<float, uint32_t>(total) : FindExtreme<half, uint16_t>(total);
    if (total.type == ReduceType::SUM && total.counted)
        return wide ? SumInOrder<float>(total) : SumInOrder<half>(total);
    Total level = total;
    const Field perRepeat = kRepeatBytes / ElementBytes(total.src.type);
    while (level.repeats > 1 || (level.counted && level.lanes > perRepeat)) {
        level.lanes = ReduceRepeats(level, total.scratch, ReduceOrder::ORDER_ONLY_VALUE);
        level.src = {total.scratch, total.src.type};
        level.counted = true;
        level.repeats = 1;
    }
    ReduceRepeats(level, total.dst.address, ReduceOrder::ORDER_ONLY_VALUE);
}

}  // namespace mindspeed_sim
