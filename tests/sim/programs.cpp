// Small whole kernels, which test_programs.py runs by name: copies, layouts of memory, syncs between blocks, the cube.
#include <map>
#include <stdexcept>
#include <string>

#include "kernel_operator.h"
#include "kernel_operator_list_tensor_intf.h"

using namespace AscendC;

namespace {

constexpr uint32_t kBytes = 8192;

// x is read only. y starts as the test gives it, `work` as zeros, and `fresh` as junk. i, j and k are the test's
// numbers.
struct Frame {
    uint8_t* const* memory;
    int64_t i, j, k;

    template <typename T>
    GlobalTensor<T> Global(int index) const {
        GlobalTensor<T> tensor;
        tensor.SetGlobalBuffer(reinterpret_cast<T*>(memory[index]), kBytes / sizeof(T));
        return tensor;
    }
};

struct Program {
    void (*run)(const Frame&);
    bool mixed;
};

std::map<std::string, Program> programs;

template <typename T>
LocalTensor<T> Local(uint32_t offset = 0) {
    return LocalTensor<T>(TPosition::VECCALC, offset, kBytes / sizeof(T));
}

void Drain() {
    PipeBarrier<PIPE_ALL>();
}

// Adds `amount` to eight values on their way.
void Pass(const GlobalTensor<float>& to, const GlobalTensor<float>& from, float amount) {
    DataCopy(Local<float>(), from, 8);
    Drain();
    Adds(Local<float>(), Local<float>(), amount, 8);
    Drain();
    DataCopy(to, Local<float>(), 8);
    Drain();
}

}  // namespace

#define PROGRAM(Name, T, mixed)                                                                                    \
    static void Name(GlobalTensor<T>, GlobalTensor<T>, GlobalTensor<int32_t>, GlobalTensor<T>, int64_t, int64_t,   \
                     int64_t);                                                                                     \
    static const bool k##Name = (programs[#Name] = {[](const Frame& f) {                                           \
                                                        Name(f.Global<T>(0), f.Global<T>(1), f.Global<int32_t>(2), \
                                                             f.Global<T>(3), f.i, f.j, f.k);                       \
                                                    },                                                             \
                                                    mixed},                                                        \
                                 true);                                                                            \
    static void Name(GlobalTensor<T> x, GlobalTensor<T> y, GlobalTensor<int32_t> work, GlobalTensor<T> fresh,      \
                     int64_t i, int64_t j, int64_t k)
#define VECTOR(Name, T) PROGRAM(Name, T, false)
#define MIXED(Name, T) PROGRAM(Name, T, true)

VECTOR(ByCount, half) {
    DataCopy(Local<half>(), x, i);
    SetFlag<HardEvent::MTE2_MTE3>(EVENT_ID1);
    WaitFlag<HardEvent::MTE2_MTE3>(EVENT_ID1);
    DataCopy(y, Local<half>(), i);
}

VECTOR(WithGaps, float) {
    DataCopy(Local<float>(), x, DataCopyParams(i, 2, j, 1));
    Drain();
    DataCopy(y, Local<float>(), DataCopyParams(3, 2, 1, 3));
}

// Two rows of 5, with i and j around them. The value comes from: 0 nowhere, 1 the call, 2 SetPadValue, 3 its bits.
VECTOR(Padded, half) {
    if (k == 2) SetPadValue(half(-2.0f));
    if (k == 3) {
        DataCopyPad(Local<half>(), x, DataCopyParams(2, 10, 4, 0), DataCopyPadParams(true, i, j, 0xC000));
    } else {
        DataCopyPad(Local<half>(), x, DataCopyExtParams(2, 10, 4, 0, 0), {k == 1, i, j, half(k == 1 ? -2.0f : 7.0f)});
    }
    Drain();
    DataCopyPad(y, Local<half>(), DataCopyParams(1, 64, 0, 0));
}

// Of 6 rows of 40: rows 1, 3 and 5, and two pieces of 8 from column 3 on, 5 apart.
VECTOR(Slices, float) {
    const SliceInfo apart[] = {{3, uint32_t(23 + i), 5, 1, 40}, {1, 5, 1, 1, 6}},
                    packed[] = {{0, 15, 0, 1, 16}, {0, 2, 0, 1, 3}};
    DataCopy(Local<float>(), x, packed, apart, 2);
    Drain();
    DataCopy(y, Local<float>(), 48);
    DataCopy(y[240], Local<float>(), apart, packed, 2);
}

// i values go out in a whole block. Then value j comes back.
VECTOR(JunkTail, float) {
    Duplicate(Local<float>(), 1.0f, i);
    Drain();
    DataCopy(fresh, Local<float>(), 8);
    Drain();
    if (j) fresh.GetValue(j);
}

// Two bursts of i bytes. Their gaps are j bytes in x, k blocks in the buffer, and 3 bytes in y.
VECTOR(Bursts, uint8_t) {
    DataCopyPad(Local<uint8_t>(), x, DataCopyExtParams(2, i, j, k, 0), {});
    Drain();
    DataCopyPad(y, Local<uint8_t>(), DataCopyExtParams(2, i, k, 3, 0));
    // The second burst once more, from where it must lie.
    DataCopyPad(y[2 * i + 3], Local<uint8_t>((DivCeil(i, 32) + k) * 32), DataCopyExtParams(1, i, 0, 0, 0));
}

// k bursts of i bytes in, and of j out.
VECTOR(Lengths, float) {
    DataCopyPad(Local<float>(), x, DataCopyExtParams(k, i, 0, 0, 0), {});
    Drain();
    DataCopyPad(y, Local<float>(), DataCopyExtParams(k, j, 0, 0, 0));
}

// The scalar unit reads value i of y before a copy to its first eight, which is atomic with k, and value j after.
VECTOR(Cached, float) {
    y.GetValue(i);
    if (k) SetAtomicAdd<float>();
    Pass(y, x, 1);
    DisableDmaAtomic();
    y.GetValue(j);
}

VECTOR(ManyBuffers, float) {
    TPipe pipe;
    TBuf<> buffer;
    for (int64_t n = 0; n < i; ++n) pipe.InitBuffer(buffer, 32);
}

VECTOR(Allocate, int32_t) {
    LocalMemAllocator<> memory;
    const auto first = memory.Alloc<int32_t, 9>();
    const auto second = memory.Alloc<TPosition::VECIN, half, 16>();
    const auto third = memory.Alloc<TPosition::VECOUT, uint8_t>(i);
    first.SetValue(0, second.GetPhyAddr());
    first.SetValue(1, third[5].GetPhyAddr());
    first.SetValue(2, DivCeil(9, 4));
    first.SetValue(3, y[7].GetPhyAddr() - y.GetPhyAddr());
    first.SetValue(4, y[7].GetSize());
    DataCopyPad(y, first, DataCopyParams(1, 20, 0, 0));
}

// Each TPipe, and each Reset, starts at the memory's start.
VECTOR(Pipes, float) {
    const auto round = [&](TPipe& pipe, int index) {
        TQue<QuePosition::VECOUT, 1> queue;
        pipe.InitBuffer(queue, 1, 150 * 1024);
        LocalTensor<float> tile = queue.AllocTensor<float>();
        Duplicate(tile, float(index + tile.GetPhyAddr()), 8);
        queue.EnQue(tile);
        tile = queue.DeQue<float>();
        DataCopy(y[8 * index], tile, 8);
        queue.FreeTensor(tile);
    };
    TPipe first;
    round(first, 0);
    if (i) first.Reset();
    round(first, 1);
    if (j) first.Destroy();
    TPipe second;
    round(second, 2);
}

VECTOR(PartOfBuffer, float) {
    TPipe pipe;
    TBuf<> buffer;
    pipe.InitBuffer(buffer, 128);
    DataCopy(buffer.Get<float>(32), x, 32);
    Drain();
    DataCopy(y, buffer.GetWithOffset<float>(i, j), 8);
}

VECTOR(Listed, float) {
    ListTensorDesc list(const_cast<float*>(x.GetPhyAddr()));
    GlobalTensor<float> second;
    second.SetGlobalBuffer(list.GetDataPtr<float>(1));
    Pass(y, second, 0);
}

VECTOR(Asserts, float) {
    static_assert(std::is_same_v<Conditional<false, half, float>::type, float>);
    const int64_t start = GetSystemCycle();
    WaitPreTaskEnd();
    SetNextTaskStart();
    ascendc_assert(start > 0 && GetSystemCycle() >= start, "");
    ascendc_assert(i > 0, "i is %d", i);
}

// Each block joins its own 16 values with y's. With j, the target is junk; with k, the kernel's end finds it still on.
template <typename T>
static void Join(GlobalTensor<T> x, GlobalTensor<T> y, int64_t op) {
    DataCopy(Local<T>(), x[16 * block_idx], 16);
    Drain();
    if (op < 3) op == 0 ? SetAtomicAdd<T>() : op == 1 ? SetAtomicMax<T>() : SetAtomicMin<T>();
    DataCopy(y, Local<T>(), 16);
}

#define ATOMIC(Name, T)            \
    VECTOR(Name, T) {              \
        Join(x, j ? fresh : y, i); \
        if (!k) InitSocState();    \
    }

ATOMIC(AtomicFloat, float)
ATOMIC(AtomicHalf, half)
ATOMIC(AtomicBf16, bfloat16_t)
ATOMIC(AtomicInt, int32_t)

// Twice, each block reads what the next has written. Block j - 1 leaves early.
VECTOR(Ring, float) {
    const int64_t own = 8 * GetBlockIdx(), next = 8 * ((GetBlockIdx() + 1) % GetBlockNum());
    if (GetBlockIdx() == j - 1) return;
    Pass(y[1024 + own], x[own], 0);
    if (i >= 1) SyncAll();
    Pass(y[512 + own], y[1024 + next], 1);
    if (i >= 2) SyncAll();
    Pass(y[own], y[512 + next], 1);
}

// From the last block down to the first, so the blocks cannot simply run in order. With j, the slots hold x.
VECTOR(Relay, float) {
    const int64_t block = GetBlockIdx();
    const bool last = block == GetBlockNum() - 1;
    if (j) work.SetGlobalBuffer((int32_t*)x.GetPhyAddr() + 1);
    if (!last) IBWait(work, Local<int32_t>(kBytes), block + 1, i);
    Pass(y[8 * block], last ? x : y[8 * block + 8], 1);
    IBSet(work, Local<int32_t>(kBytes), block, 1);
}

// Two rounds of y = 2 y + block, which no other order would give.
VECTOR(Turns, float) {
    LocalTensor<int32_t> slots = Local<int32_t>(kBytes);
    InitDetermineComputeWorkspace(work, slots);
    for (int round = 0; round < 2; ++round) {
        if (i) WaitPreBlock(work, slots);
        DataCopy(Local<float>(), y, 8);
        Drain();
        Pass(y, y, Local<float>().GetValue(0) + GetBlockIdx());
        NotifyNextBlock(work, slots);
    }
}

// The first block polls for the last one's word.
VECTOR(Polls, int32_t) {
    auto *words = const_cast<int32_t*>(work.GetPhyAddr()), *result = const_cast<int32_t*>(y.GetPhyAddr());
    if (GetBlockIdx() == GetBlockNum() - 1) {
        ascendc_assert(i > 0, "");
        WriteGmByPassDCache<int32_t>(words + 1, i);
        DataSyncBarrier<MemDsbT::DDR>();
        WriteGmByPassDCache<int32_t>(words, 1);
    } else if (GetBlockIdx() == 0) {
        while (ReadGmByPassDCache(words) == 0) continue;
        WriteGmByPassDCache(result, ReadGmByPassDCache(words + 1));
    }
}

MIXED(Places, float) {
    if (ASCEND_IS_AIV) Pass(y[8 * GetBlockIdx()], x, 10 * block_idx + GetSubBlockIdx());
}

// Two products of i x 32 by 32 x 16, whose operands follow each other in x. One Fixpipe takes both.
MIXED(Products, half) {
    if (ASCEND_IS_AIV) return;
    const auto l1 = LocalMemAllocator<Hardware::L1>().Alloc<TPosition::A1, half>(2048);
    const auto a = LocalMemAllocator<Hardware::L0A>().Alloc<half>(1024);
    const auto b = LocalMemAllocator<Hardware::L0B>().Alloc<half>(1024);
    const LocalTensor<float> c(TPosition::CO1, 0, 512);
    DataCopy(l1, x, 2048);
    Drain();
    LoadData(a, l1, LoadData2DParams{0, 4, 1});
    LoadDataWithTranspose(b, l1, LoadData2dTransposeParams{4, 4, 1, 0, 0});
    Drain();
    for (const int n : {0, 1}) Mmad(c[256 * n], a[512 * n], b[512 * n], MmadParams(i, 16, 32, 0, j, true));
    Drain();
    Fixpipe(y, c, FixpipeParamsV220(16, i, 16, 16, k, F322F16, 0, 2, 1, 16 * i, 0));
}

namespace {

// A cube core's memories. L1 starts as x, whose last fractal is for Show.
struct CubeBench {
    static constexpr uint32_t kFractal = 256, kElements = kBytes / sizeof(half);

    explicit CubeBench(const GlobalTensor<half>& x) {
        DataCopy(l1, x, kElements);
        Drain();
    }

    // Writes the first four fractals of L0A times that last one. An identity there shows them as they lie.
    void Show(const GlobalTensor<half>& y) const {
        LoadData(b, l1, LoadData2DParams{kElements / kFractal - 1, 1});
        Drain();
        Mmad(c, a, b, MmadParams(64, 16, 16, 0, false, true));
        Drain();
        Fixpipe(y, c, FixpipeParamsV220(16, 64, 64, 16, false, F322F16, 0, 1, 0, 0, 0));
    }

    const LocalTensor<half> l1{TPosition::A1, 0, kElements};
    const LocalTensor<half> a{TPosition::A2, 0, kElements};
    const LocalTensor<half> b{TPosition::B2, 0, kElements};
    const LocalTensor<float> c{TPosition::CO1, 0, kElements};
};

}  // namespace

// Two matrices of k x 21 go to L1, with their strips i blocks apart and their rows j.
MIXED(ToFractals, half) {
    if (ASCEND_IS_AIV) return;
    const CubeBench cube(x);
    DataCopy(cube.l1, x[1024], Nd2NzParams{2, k, 21, 200, 30, i, j, 512});
    Drain();
    LoadData(cube.a, cube.l1, LoadData2DParams{0, 4, 1});
    cube.Show(y);
}

// Over the first fractals go i rows of 32 from y, while j products run. Then y changes: with k by a vector core, and
// else by Fixpipe.
MIXED(CopyThenChange, half) {
    if (ASCEND_IS_AIV) {
        CrossCoreWaitFlag(0);
        Duplicate(Local<half>(), half(7), 1024);
        Drain();
        if (k && GetSubBlockIdx() == 0) DataCopy(y, Local<half>(), 1024);
        return CrossCoreSetFlag<2, PIPE_MTE3>(1);
    }
    const CubeBench cube(x);
    LoadData(cube.a, cube.l1, LoadData2DParams{0, 4, 1});
    LoadData(cube.b, cube.l1, LoadData2DParams{0, 1});
    Drain();
    DataCopy(cube.l1, y, Nd2NzParams{1, i, 32, 0, 32, 32, 1, 0});
    for (int64_t product = 0; product < j; ++product) {
        Mmad(cube.c, cube.a, cube.b, MmadParams(64, 16, 16, 0, false, true));
        Drain();
    }
    if (!k) Fixpipe(y, cube.c, FixpipeParamsV220(16, 64, 64, 16, false, F322F16, 0, 1, 0, 0, 0));
    CrossCoreSetFlag<2, PIPE_MTE2>(0);
    CrossCoreWaitFlag(1);
    Drain();
    LoadData(cube.a, cube.l1, LoadData2DParams{0, 4, 1});
    cube.Show(y);
}

// Over the first four fractals go two from the fifth on, i apart in L1, with a gap of j in L0A. k transposes them.
MIXED(Loads, half) {
    if (ASCEND_IS_AIV) return;
    const CubeBench cube(x);
    LoadData(cube.a, cube.l1, LoadData2DParams{0, 4, 1});
    Drain();
    LoadData(cube.a, cube.l1, LoadData2DParams{4, 2, i, 0, j, k != 0});
    cube.Show(y);
}

// The first six fractals times the next six, as i x j by j x 32. A second product, k deep, adds to it.
MIXED(Ragged, half) {
    if (ASCEND_IS_AIV) return;
    const CubeBench cube(x);
    LoadData(cube.a, cube.l1, LoadData2DParams{0, 6, 1});
    LoadData(cube.b, cube.l1, LoadData2DParams{6, 6, 1});
    for (const bool adds : {false, true}) {
        Drain();
        Mmad(cube.c, cube.a, cube.b, MmadParams(i, 32, adds ? k : j, 0, false, !adds));
    }
    Drain();
    Fixpipe(y, cube.c, FixpipeParamsV220(32, i, DivCeil(i, 16) * 16, 32, false, F322F16, 0, 1, 0, 0, 0));
}

// i rows of the first fractal times the next two leave: as rows j apart, or with k to L1, as strips j rows apart.
MIXED(Results, half) {
    if (ASCEND_IS_AIV) return;
    const CubeBench cube(x);
    LoadData(cube.a, cube.l1, LoadData2DParams{0, 1});
    LoadData(cube.b, cube.l1, LoadData2DParams{1, 2, 1});
    Drain();
    Mmad(cube.c, cube.a, cube.b, MmadParams(16, 32, 16, 0, false, true));
    Drain();
    const FixpipeParamsV220 params(32, i, 16, j, false, F322F16, 0, 1, 0, 0, 0);
    if (!k) return Fixpipe(y, cube.c, params);
    Fixpipe<half, float, CFG_NZ>(cube.l1, cube.c, params);
    Drain();
    LoadData(cube.a, cube.l1, LoadData2DParams{0, 4, 1});
    cube.Show(y);
}

// `memory` holds the four tensors. Returns the fault's message, or an empty one.
extern "C" MINDSPEED_SIM_API const char* mindspeed_sim_program(const char* name, uint32_t blocks, uint8_t* memory,
                                                               const int64_t* numbers) {
    static std::string message;
    uint8_t *y = memory + kBytes, *work = y + kBytes;
    // A tensor that is both an input and an output starts with values.
    const std::vector<mindspeed_sim::Argument> arguments = {
        {"x", memory, kBytes, false},           {"y", y, kBytes, true},  {"work", work, kBytes, true},
        {"fresh", work + kBytes, kBytes, true}, {"y", y, kBytes, false}, {"work", work, kBytes, false}};
    try {
        const Program program = programs.at(name);
        const auto entry = [&](uint8_t* const* all) { program.run({all, numbers[0], numbers[1], numbers[2]}); };
        mindspeed_sim::Run({name, entry, arguments, blocks, 0, program.mixed});
        return "";
    } catch (const std::exception& error) {
        return (message = error.what()).c_str();
    }
}
