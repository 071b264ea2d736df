// means[j] = the mean of keys j * stride to j * stride + size - 1, for the whole windows of each sequence in turn.
//
// Each vector core takes a slice of the result's rows, and clears those past the last window. The first core also
// writes the sequences' offsets.
#include "sorter.h"

namespace mindspeed_ops {
namespace {

class KeyCompressor {
    static constexpr uint32_t kBandFloats = 8192;

public:
    __aicore__ __inline__ KeyCompressor(AscendC::TPipe& pipe, const CompressPlan& plan)
        : plan_(plan),
          io_(pipe, kBandFloats),
          band_(AllocateFloats(pipe, kBandFloats + kBankSkewFloats)),
          total_(AllocateFloats(pipe, kNarrowCols)) {}

    __aicore__ __inline__ void Run() {
        const Range mine = EvenSlice(plan_.rows, AscendC::GetBlockIdx(), AscendC::GetBlockNum() * kVectorsPerCube);
        Range keys{}, rows{};
        WriteOffset(0, 0);
        for (int64_t next = 1; next <= plan_.sequences; ++next) {
            keys = {keys.end, Clamp(ListOf(plan_.keys.offsets).At(next), keys.end, plan_.keys.tokens)};
            rows = {rows.end,
                    rows.end + (keys.Size() < plan_.size ? 0 : (keys.Size() - plan_.size) / plan_.stride + 1)};
            WriteOffset(next, rows.end);
            const Range shared = rows.Within(mine);
            for (int64_t row = shared.begin; row < shared.end; ++row) {
                const int64_t first = keys.begin + (row - rows.begin) * plan_.stride;
                Average(row, {first, first + plan_.size});
            }
        }
        for (int64_t row = Greatest(rows.end, mine.begin); row < mine.end; ++row) Average(row, {});
    }

private:
    __aicore__ __inline__ static Matrix MatrixOf(const HeadTensor& tensor) {
        return {At(tensor.address), tensor.tokenStride, tensor.type};
    }

    __aicore__ __inline__ void Average(int64_t row, const Range& keys) {
        for (int64_t col = 0; col < plan_.channels; col += kNarrowCols) {
            const Tile mean = TileOf(1, Least<int64_t>(plan_.channels - col, kNarrowCols));
            const int64_t bandRows = Least(kBandFloats / mean.pitch, kMaxTileRows);
            AscendC::Duplicate(total_, 0.0f, mean.Count());
            for (int64_t key = keys.begin; key < keys.end; key += bandRows) {
                const Tile band = mean.WithRows(keys.Within({key, key + bandRows}));
                io_.Read(band_, MatrixOf(plan_.k).From(0, col), band);
                AccumulateRows(total_, band_, band);
            }
            AscendC::Muls(total_, total_, plan_.reciprocal, mean.Count());
            io_.Write(MatrixOf(plan_.means).From(row, col), total_, mean);
        }
    }

    // An offset takes one word or two, the low one first.
    __aicore__ __inline__ void WriteOffset(int64_t index, int64_t offset) {
        if (AscendC::GetBlockIdx() != 0) return;
        const IndexTensor& offsets = plan_.meanOffsets;
        const Integers words = io_.out.AllocTensor<int32_t>();
        AscendC::Duplicate(words, static_cast<int32_t>(offset >> 32), 2);
        AscendC::Duplicate(words, static_cast<int32_t>(offset), 1);
        SendIntegers(io_, At(offsets.address) + index * offsets.bytes, words, offsets.bytes / sizeof(int32_t));
    }

    const CompressPlan& plan_;
    RowIo io_;
    Floats band_;
    Floats total_;
};

}  // namespace
}  // namespace mindspeed_ops

__global__ __mix__(1, 2) void MindspeedInfllmCompress(mindspeed_ops::CompressPlan plan) {
    AscendC::TPipe pipe;
    if ASCEND_IS_AIV {
        mindspeed_ops::KeyCompressor(pipe, plan).Run();
    }
}

void mindspeed_catlass_infllm_compress(const mindspeed_ops::CompressPlan* plan, uint32_t blocks, void* stream) {
    MindspeedInfllmCompress<<<blocks, nullptr, stream>>>(*plan);
}
