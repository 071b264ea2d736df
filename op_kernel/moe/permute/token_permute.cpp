// Gives each slot its row, as placer.h describes, and copies the tokens there:
//
//   permuted[rows[s]] = tokens[s / k], or zeros if slot s has no expert
//
// A token is read once, and does not pass through the vector unit.
#include "../../common/vector/ping_pong.h"
#include "placer.h"

namespace mindspeed_ops {

class TokenScatter {
public:
    __aicore__ __inline__ TokenScatter(AscendC::TPipe& pipe, const PermuteTiling& plan, GM_ADDR tokens,
                                       GM_ADDR permuted)
        : plan_(plan),
          tokens_{tokens, plan.cols, plan.type},
          permuted_{permuted, plan.cols, plan.type},
          buffers_(pipe, kTokenTileBytes) {
        const uint32_t floats = plan.tile.pitch * tokens_.ElementBytes() / sizeof(float);
        const Floats zeros = AllocateFloats(pipe, floats);
        AscendC::Duplicate(zeros, 0.0f, floats);
        Order<AscendC::HardEvent::V_MTE3>();
        zeros_ = zeros.ReinterpretCast<uint8_t>();
    }

    __aicore__ __inline__ void Run(const Range& slots, const Integers& sources) {
        const int64_t k = plan_.k;
        const Range tokens{slots.begin / k, CeilDiv(slots.end, k)};
        for (TileWalk walk(plan_.tile, tokens, {0, plan_.cols}); !walk.Done(); walk.Advance()) {
            const Tile tile = walk.Current();
            tokens_.CopyIn(buffers_.Filling(), tile);
            const Bytes loaded = buffers_.Swap();
            for (uint32_t index = 0; index < tile.rows; ++index) {
                const Bytes token = loaded[index * tile.pitch * tokens_.ElementBytes()];
                const Range own = slots.Within({(tile.row + index) * k, (tile.row + index + 1) * k});
                for (int64_t slot = own.begin; slot < own.end; ++slot) {
                    const int64_t source = sources.GetValue(slot - slots.begin);
                    const int64_t row = source < 0 ? -1 - source : source;
                    if (row < plan_.keptRows)
                        permuted_.CopyOut(source < 0 ? zeros_ : token, tile.WithRows({row, row + 1}));
                }
            }
        }
    }

private:
    const PermuteTiling& plan_;
    const Matrix tokens_, permuted_;
    PingPong buffers_;
    Bytes zeros_;
};

}  // namespace mindspeed_ops

extern "C" __global__ __aicore__ void mindspeed_token_permute(GM_ADDR tokens, GM_ADDR chunkRows, GM_ADDR gate,
                                                              GM_ADDR digitRows, GM_ADDR permuted, GM_ADDR rows,
                                                              GM_ADDR sources, GM_ADDR counts, GM_ADDR workspace,
                                                              GM_ADDR tiling) {
    using namespace mindspeed_ops;
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    REGISTER_TILING_DEFAULT(mindspeed_ops::PermuteTiling);
    GET_TILING_DATA(plan, tiling);
    AscendC::TPipe pipe;
    const Chunks chunks{plan.layout, chunkRows};
    SlotPlacer placer(pipe, chunks, plan.hasDigitRows ? digitRows : nullptr);
    if (plan.isDigitPass && !placer.IsNeeded(gate)) return;
    TokenScatter scatter(pipe, plan, tokens, permuted);

    const Range own = CoreSlice(plan.layout.chunks);
    placer.StartAt(own.begin);
    if (own.begin == 0 && plan.countedExperts > 0) placer.WriteCounts(counts, plan.countedExperts);
    for (int64_t chunk = own.begin; chunk < own.end && plan.layout.slots > 0; ++chunk)
        scatter.Run(chunks.SlotsOf(chunk), placer.Place(chunk, rows, sources));
}
