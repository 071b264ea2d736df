// A plain double-buffered product of halves with any tile sizes, for the cases whose timings CATLASS publishes.
#include <algorithm>

#include "kernel_operator.h"

using namespace AscendC;

struct Plan {
    half* a;
    half* b;
    half* c;
    int64_t m;
    int64_t n;
    int64_t k;
    int64_t tileM;
    int64_t tileN;
    // In L1. A quarter of it goes to L0 at a time.
    int64_t tileK;
    // Whether b is stored n x k.
    int64_t transposed;
};

namespace {

constexpr int64_t kSide = 16;
constexpr int64_t kFractal = kSide * kSide;
constexpr int64_t kSteps = 4;

template <HardEvent event>
void Sync() {
    SetFlag<event>(EVENT_ID0);
    WaitFlag<event>(EVENT_ID0);
}

int64_t Fractals(int64_t elements) {
    return DivCeil(elements, kSide);
}

void Fetch(const LocalTensor<half>& to, half* from, int64_t rows, int64_t cols, int64_t pitch) {
    GlobalTensor<half> source;
    source.SetGlobalBuffer(from);
    DataCopy(to, source, Nd2NzParams{1, rows, cols, 0, pitch, Fractals(rows) * kSide, 1, 0});
}

void MultiplyTile(const Plan& plan, int64_t top, int64_t left) {
    const int64_t rows = std::min(plan.tileM, plan.m - top), cols = std::min(plan.tileN, plan.n - left);
    const int64_t down = Fractals(rows), across = Fractals(cols), deep = Fractals(plan.tileK / kSteps);
    const uint32_t sizeA = plan.tileM * plan.tileK, sizeB = plan.tileN * plan.tileK;
    const LocalTensor<float> sum(TPosition::CO1, 0, plan.tileM * plan.tileN);
    const auto tileOfA = [&](int32_t stage) {
        return LocalTensor<half>(TPosition::A1, stage * sizeA * sizeof(half), sizeA);
    };
    const auto tileOfB = [&](int32_t stage) {
        return LocalTensor<half>(TPosition::B1, (2 * sizeA + stage * sizeB) * sizeof(half), sizeB);
    };
    const auto fetch = [&](int64_t at) {
        const int32_t stage = at / plan.tileK % 2;
        WaitFlag<HardEvent::MTE1_MTE2>(stage);
        Fetch(tileOfA(stage), plan.a + top * plan.k + at, rows, plan.tileK, plan.k);
        plan.transposed ? Fetch(tileOfB(stage), plan.b + left * plan.k + at, cols, plan.tileK, plan.k)
                        : Fetch(tileOfB(stage), plan.b + at * plan.n + left, plan.tileK, cols, plan.n);
        SetFlag<HardEvent::MTE2_MTE1>(stage);
    };
    fetch(0);
    for (int64_t at = 0; at < plan.k; at += plan.tileK) {
        if (at + plan.tileK < plan.k) fetch(at + plan.tileK);
        const int32_t outer = at / plan.tileK % 2;
        const LocalTensor<half> a = tileOfA(outer), b = tileOfB(outer);
        WaitFlag<HardEvent::MTE2_MTE1>(outer);
        for (int64_t step = 0; step < kSteps; ++step) {
            const int32_t inner = step % 2;
            const LocalTensor<half> x(TPosition::A2, inner * sizeA / kSteps * sizeof(half), sizeA / kSteps);
            const LocalTensor<half> y(TPosition::B2, inner * sizeB / kSteps * sizeof(half), sizeB / kSteps);
            WaitFlag<HardEvent::M_MTE1>(inner);
            for (int64_t i = 0; i < down; ++i)
                LoadData(x[i * deep * kFractal], a, LoadData2DParams{step * deep * down + i, deep, down});
            if (plan.transposed) LoadData(y, b, LoadData2DParams{step * deep * across, deep * across, 1});
            for (int64_t i = 0; !plan.transposed && i < deep; ++i)
                LoadData(y[i * across * kFractal], b,
                         LoadData2DParams{step * deep + i, across, kSteps * deep, 0, 0, true});
            Sync<HardEvent::MTE1_M>();
            Mmad(sum, x, y, MmadParams(rows, cols, deep * kSide, 0, false, at == 0 && step == 0));
            SetFlag<HardEvent::M_MTE1>(inner);
        }
        SetFlag<HardEvent::MTE1_MTE2>(outer);
    }
    GlobalTensor<half> c;
    c.SetGlobalBuffer(plan.c + top * plan.n + left);
    Sync<HardEvent::M_FIX>();
    Fixpipe(c, sum, FixpipeParamsV220(cols, rows, down * kSide, plan.n, false, F322F16, 0, 1, 0, 0, 0));
    Sync<HardEvent::FIX_M>();
}

}  // namespace

__global__ __mix__(1, 2) void TiledProduct(Plan plan) {
    if (ASCEND_IS_AIV) return;
    for (const int32_t id : {0, 1}) SetFlag<HardEvent::MTE1_MTE2>(id), SetFlag<HardEvent::M_MTE1>(id);
    const int64_t across = DivCeil(plan.n, plan.tileN), tiles = across * DivCeil(plan.m, plan.tileM);
    for (int64_t tile = GetBlockIdx(); tile < tiles; tile += GetBlockNum())
        MultiplyTile(plan, tile / across * plan.tileM, tile % across * plan.tileN);
    for (const int32_t id : {0, 1}) WaitFlag<HardEvent::MTE1_MTE2>(id), WaitFlag<HardEvent::M_MTE1>(id);
}

extern "C" MINDSPEED_SIM_API void mindspeed_sim_tiled_product(const Plan* plan) {
    const auto matrix = [](const char* name, half* data, uint64_t count, bool writable) {
        return mindspeed_sim::Argument{name, reinterpret_cast<uint8_t*>(data), count * sizeof(half), writable};
    };
    mindspeed_sim::DeclareArguments({matrix("a", plan->a, plan->m * plan->k, false),
                                     matrix("b", plan->b, plan->n * plan->k, false),
                                     matrix("c", plan->c, plan->m * plan->n, true)});
    TiledProduct<<<20, nullptr, nullptr>>>(*plan);
}
