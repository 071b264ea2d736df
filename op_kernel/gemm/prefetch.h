// Brings the factors of a grouped GEMM into the L2 cache, a little ahead of the cube.
//
// Each expert's matrix is used by only a few tiles, so much of what the cube loads would come from HBM, in bursts that
// its L1 is too small to even out. The vector cores are idle, and read it first.
#pragma once

#include "../common/cube/cross_core.h"
#include "products.h"

namespace mindspeed_ops {

// A tile's k is fetched in pieces of this depth.
constexpr int64_t kPrefetchDepth = 2 * kGemmDepth;

// Keeps the vector cores within three pieces of the cube: further ahead, they would take HBM from what it needs now.
// It guards no memory, and takes cross-core flags 2 and 3.
__aicore__ __inline__ CrossCoreRing PrefetchPace() {
    return CrossCoreRing(2, 3);
}

class Prefetcher {
public:
    __aicore__ __inline__ explicit Prefetcher(AscendC::TPipe& pipe)
        : pace_(PrefetchPace()), sink_(AllocateFloats(pipe, kElements / 2).ReinterpretCast<uint8_t>()) {}

    // The first tile of a row of tiles fetches a for them all, and the first of a column b.
    __aicore__ __inline__ void Fetch(const GemmPlan& plan, const GemmTile& tile, const GemmTile& product) {
        for (int64_t front = tile.depth.begin; front < tile.depth.end; front += kPrefetchDepth) {
            const Range depth = tile.depth.Within({front, front + kPrefetchDepth});
            pace_.BeginFill();
            if (started_ && tile.cols.begin == product.cols.begin) Read(plan.a, tile.aGroup, tile.rows, depth);
            if (started_ && tile.rows.begin == product.rows.begin) Read(plan.b, tile.bGroup, depth, tile.cols);
            pace_.EndFill();
            started_ = true;
        }
    }

    __aicore__ __inline__ void Close() { pace_.Close(); }

private:
    static constexpr uint32_t kElements = 16384;

    __aicore__ __inline__ void Read(const GemmOperand& factor, int64_t group, const Range& down, const Range& across) {
        const Range &rows = factor.transposed ? across : down, &cols = factor.transposed ? down : across;
        const Matrix stored{At(factor.address) + 2 * group * factor.groupStride, factor.pitch, kFloat16};
        const Range half = EvenSlice(rows.Size(), VectorIndex(), kVectorsPerCube);
        const uint32_t pitch = RoundUp(static_cast<uint32_t>(cols.Size()), kPitchMultiple);
        TileWalk walk({kElements / pitch, pitch, pitch, 1}, {rows.begin + half.begin, rows.begin + half.end}, cols);
        for (; !walk.Done(); walk.Advance()) {
            stored.CopyIn(sink_, walk.Current());
            AscendC::PipeBarrier<PIPE_MTE2>();
        }
    }

    CrossCoreRing pace_;
    Bytes sink_;
    // The cube is already loading the first piece.
    bool started_ = false;
};

}  // namespace mindspeed_ops
