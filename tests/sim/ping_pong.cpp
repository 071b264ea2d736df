// A tile of 128 x 128 halves goes back and forth between a cube and its two vector cores, with a flag each way.
#include "kernel_operator.h"

using namespace AscendC;

struct Plan {
    // A tile for each round and block, twice over. Only the vector cores' direction reads it.
    half* addends;
    half* workspace;
    int64_t rounds;
    int64_t fromCube;
};

constexpr uint32_t kSide = 128, kTile = kSide * kSide, kHalfTile = kTile / 2, kBlocks = 24;
constexpr uint16_t kWritten = 0, kRead = 1;
constexpr uint8_t kWithinBlock = 2;

template <typename T, TPosition position>
LocalTensor<T> Allocate(TPipe& pipe, uint32_t count) {
    TBuf<position> buffer;
    pipe.InitBuffer(buffer, count * sizeof(T));
    return buffer.template Get<T>();
}

template <HardEvent event>
void Order() {
    SetFlag<event>(0);
    WaitFlag<event>(0);
}

GlobalTensor<half> At(half* address) {
    GlobalTensor<half> tensor;
    tensor.SetGlobalBuffer(address);
    return tensor;
}

void OnTheCube(TPipe& pipe, const Plan& plan) {
    const GlobalTensor<half> slot = At(plan.workspace + GetBlockIdx() * kTile);
    const auto sums = Allocate<float, TPosition::CO1>(pipe, kTile);
    const auto loaded = Allocate<half, TPosition::A1>(pipe, kTile);
    FixpipeParamsV220 rounding(kSide, kSide, kSide, kSide, false);
    rounding.quantPre = QuantMode_t::F322F16;
    for (int64_t round = 0; round < plan.rounds; ++round) {
        if (plan.fromCube) {
            if (round > 0) CrossCoreWaitFlag(kRead);
            Fixpipe<half, float, CFG_ROW_MAJOR>(slot, sums, rounding);
            PipeBarrier<PIPE_ALL>();
            CrossCoreSetFlag<kWithinBlock, PIPE_FIX>(kWritten);
        } else {
            CrossCoreWaitFlag(kWritten);
            DataCopy(loaded, slot, Nd2NzParams{1, kSide, kSide, 0, kSide, kSide, 1, 0});
            CrossCoreSetFlag<kWithinBlock, PIPE_MTE2>(kRead);
            PipeBarrier<PIPE_MTE2>();
        }
    }
    if (plan.fromCube) CrossCoreWaitFlag(kRead);
}

void OnAVectorCore(TPipe& pipe, const Plan& plan) {
    const GlobalTensor<half> slot = At(plan.workspace + GetBlockIdx() * kHalfTile);
    const auto first = Allocate<half, TPosition::VECCALC>(pipe, kHalfTile);
    const auto second = Allocate<half, TPosition::VECCALC>(pipe, kHalfTile);
    for (int64_t round = 0; round < plan.rounds; ++round) {
        if (plan.fromCube) {
            CrossCoreWaitFlag(kWritten);
            PipeBarrier<PIPE_ALL>();
            DataCopy(first, slot, kHalfTile);
            Order<HardEvent::MTE2_MTE3>();
            CrossCoreSetFlag<kWithinBlock, PIPE_MTE3>(kRead);
        } else {
            half* addend = plan.addends + round * kBlocks * kTile + GetBlockIdx() * kHalfTile;
            DataCopy(first, At(addend), kHalfTile);
            DataCopy(second, At(addend + plan.rounds * kBlocks * kTile), kHalfTile);
            Order<HardEvent::MTE2_V>();
            Add(first, first, second, kHalfTile);
            Order<HardEvent::V_MTE3>();
            if (round > 0) CrossCoreWaitFlag(kRead);
            DataCopy(slot, first, kHalfTile);
            PipeBarrier<PIPE_ALL>();
            CrossCoreSetFlag<kWithinBlock, PIPE_MTE3>(kWritten);
        }
    }
    if (!plan.fromCube) CrossCoreWaitFlag(kRead);
}

__global__ __mix__(1, 2) void PingPong(Plan plan) {
    TPipe pipe;
    if ASCEND_IS_AIC {
        OnTheCube(pipe, plan);
    } else {
        OnAVectorCore(pipe, plan);
    }
}

extern "C" MINDSPEED_SIM_API void mindspeed_sim_ping_pong(const Plan* plan) {
    const uint64_t bytes = kBlocks * kTile * sizeof(half);
    mindspeed_sim::DeclareArguments(
        {{"addends", reinterpret_cast<uint8_t*>(plan->addends), 2 * plan->rounds * bytes, false},
         {"workspace", reinterpret_cast<uint8_t*>(plan->workspace), bytes, true}});
    PingPong<<<kBlocks, nullptr, nullptr>>>(*plan);
}
