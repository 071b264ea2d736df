// Transposing a tile of floats inside the unified buffer.
#pragma once

#include "../../common/vector/tile.h"

namespace mindspeed_ops {

// It allocates a table of the result's size.
class TileTransposer {
public:
    // For a result of `shape`, from rows that lie `sourcePitch` apart. The source needs `shape.pitch` rows of room.
    __aicore__ __inline__ void Init(AscendC::TPipe& pipe, const TileShape& shape, uint32_t sourcePitch) {
        const AscendC::LocalTensor<int32_t> table =
            AllocateFloats(pipe, shape.rows * shape.pitch).ReinterpretCast<int32_t>();
        for (uint32_t col = 0; col < kBlockFloats; ++col) {
            table.SetValue(col, static_cast<int32_t>(col * sourcePitch * sizeof(float)));
        }
        Extend(table, kBlockFloats, shape.pitch / kBlockFloats, kBlockFloats * sourcePitch);
        Extend(table, shape.pitch, shape.rows, 1);
        offsets_ = table.ReinterpretCast<uint32_t>();
    }

    __aicore__ __inline__ void Apply(const Floats& dst, const Floats& src, const Tile& result) const {
        AscendC::Gather(dst, src, offsets_, 0, static_cast<uint32_t>(result.Count()));
    }

private:
    // Doubles a run of entries until there are `runs`, each pointing `step` floats past the one before.
    __aicore__ __inline__ void Extend(const AscendC::LocalTensor<int32_t>& table, uint32_t run, uint32_t runs,
                                      uint32_t step) {
        for (uint32_t done = 1; done < runs; done *= 2) {
            AscendC::Adds(table[done * run], table, static_cast<int32_t>(done * step * sizeof(float)),
                          static_cast<int32_t>(Least(done, runs - done) * run));
        }
    }

    AscendC::LocalTensor<uint32_t> offsets_;
};

}  // namespace mindspeed_ops
