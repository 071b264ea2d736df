// What the routers' forwards and backwards share.
#pragma once

#include "../../common/vector/reduce.h"
#include "../../common/vector/sort.h"
#include "../../common/vector/stream.h"
#include "tiling.h"

namespace mindspeed_ops {

// The k chosen experts of each token of a tile of logits.
__aicore__ __inline__ TileShape ChosenShape(const TopKTiling& plan) {
    return {plan.tile.rows, plan.choice.k, RoundUp(plan.choice.k, kPitchMultiple), 1};
}

__aicore__ __inline__ Tile ChosenOf(const Tile& tile, const TopKTiling& plan) {
    return {tile.row, 0, tile.rows, plan.choice.k, ChosenShape(plan).pitch};
}

// One value for each row of a tile, spread over a block.
class RowValues {
public:
    __aicore__ __inline__ RowValues(AscendC::TPipe& pipe, const TileShape& shape)
        : values_(AllocateFloats(pipe, shape.rows)),
          blocks_(AllocateFloats(pipe, RoundUp(shape.rows, 8) * kBlockFloats)) {}

    template <Arithmetic op>
    __aicore__ __inline__ const Floats& Reduce(const Floats& data, const Floats& scratch, const Tile& tile) const {
        ReduceRows<op>(values_, data, scratch, tile);
        Spread(blocks_, values_, tile);
        return blocks_;
    }

    __aicore__ __inline__ const Floats& Blocks() const { return blocks_; }

private:
    Floats values_, blocks_;
};

__aicore__ __inline__ void Divide(const Floats& data, const Floats& blocks, const Tile& tile) {
    Elementwise<Arithmetic::kDiv>(Full(data, tile), Full(data, tile), PerRow(blocks), tile);
}

// dx[row, ids[row, j]] = values[row, j]. The A2 has no scatter, so the scalar unit does it. It skips an id that is no
// expert.
__aicore__ __inline__ void PlaceChosen(const Floats& dx, const Tile& tile, const Floats& values, const Floats& ids,
                                       const Tile& chosen) {
    const Integers experts = ids.ReinterpretCast<int32_t>();
    for (uint32_t row = 0; row < tile.rows; ++row) {
        for (uint32_t at = row * chosen.pitch; at < row * chosen.pitch + chosen.cols; ++at) {
            const uint32_t expert = experts.GetValue(at);
            if (expert < tile.cols) dx.SetValue(row * tile.pitch + expert, values.GetValue(at));
        }
    }
}

// This changes x in place.
__aicore__ __inline__ void Softmax(const Floats& x, const RowValues& rows, const Floats& scratch, const Tile& tile) {
    ExpBelow(x, rows.Reduce<Arithmetic::kMax>(x, scratch, tile), tile);
    Divide(x, rows.Reduce<Arithmetic::kAdd>(x, scratch, tile), tile);
}

}  // namespace mindspeed_ops
