// What the router's forward and backward share.
#pragma once

#include "../common/reduce.h"
#include "../common/stream.h"
#include "tiling.h"

namespace mindspeed_ops {

using Integers = AscendC::LocalTensor<int32_t>;

// The k chosen experts of each token of a tile of logits.
__aicore__ __inline__ TileShape ChosenShape(const TopKTiling& plan) {
    return {plan.tile.rows, plan.k, RoundUp(plan.k, kPitchMultiple), 1};
}

__aicore__ __inline__ Tile ChosenOf(const Tile& tile, const TopKTiling& plan) {
    return {tile.row, 0, tile.rows, plan.k, ChosenShape(plan).pitch};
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
    Sweep<Arithmetic::kDiv>(Full(data, tile), Full(data, tile), PerRow(blocks), tile);
}

}  // namespace mindspeed_ops
