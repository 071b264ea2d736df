// A mixed kernel for checked mode's rules on the cube. It is right, until `bug` plants its one mistake.
// test_checked.py reads the comment on each case: what the message must say. The faulting call is in that case.
#include <stdexcept>
#include <string>

#include "kernel_operator.h"

using namespace AscendC;

struct Plan {
    uint8_t* x;
    uint8_t* y;
    int64_t key;
    bool bug;
};

template <HardEvent event>
void Sync(bool skipped = false) {
    if (skipped) return;
    SetFlag<event>(4);
    WaitFlag<event>(4);
}

template <TPosition position, typename T>
LocalTensor<T> Allocate(TPipe& pipe, uint32_t bytes) {
    TBuf<position> buffer;
    pipe.InitBuffer(buffer, bytes);
    return buffer.template Get<T>();
}

// One block. x is a fractal of halves, and y two of floats. To begin with, x lies in L1, a and b, and x x in c.
__global__ __mix__(1, 2) void CubeBug(Plan plan) {
    const int64_t key = plan.key;
    const bool bug = plan.bug;
    const bool cube = ASCEND_IS_AIC;
    GlobalTensor<half> x;
    GlobalTensor<float> y;
    x.SetGlobalBuffer(reinterpret_cast<half*>(plan.x));
    y.SetGlobalBuffer(reinterpret_cast<float*>(plan.y));
    const Nd2NzParams square{1, 16, 16, 0, 16, 16, 1, 0};
    const LoadData2DParams one{0, 1, 1};
    const MmadParams product{16, 16, 16, 0, false, true};
    const FixpipeParamsV220 rows{16, 16, 16, 16, false};
    TPipe pipe;
    LocalTensor<half> l1, a, b;
    LocalTensor<float> c, vector;
    if (cube) {
        l1 = Allocate<TPosition::A1, half>(pipe, 1024);
        a = Allocate<TPosition::A2, half>(pipe, 1024);
        b = Allocate<TPosition::B2, half>(pipe, 1024);
        c = Allocate<TPosition::CO1, float>(pipe, 1024);
        DataCopy(l1, x, square);
        Sync<HardEvent::MTE2_MTE1>();
        LoadData(a, l1, one);
        LoadData(b, l1, one);
        Sync<HardEvent::MTE1_M>();
        Mmad(c, a, b, product);
        PipeBarrier<PIPE_ALL>();
    } else {
        vector = Allocate<TPosition::VECCALC, float>(pipe, 1024);
    }

    if (key == 0) {  // buffer overflow: InitBuffer brings L0C to 131104
        TBuf<TPosition::CO1> rest;
        if (cube) pipe.InitBuffer(rest, 127 * 1024 + bug);
    } else if (key == 1) {  // DataCopy Nd2Nz: buffer overflow: the operand in L1 reaches 32 bytes past
        if (cube) DataCopy(l1[256 + 16 * bug], x, square);
    } else if (key == 2) {  // DataCopy Nd2Nz: field out of range: srcDValue is 65536
        if (cube) DataCopy(l1, x, Nd2NzParams{1, 1, 16, 0, 65535 + bug, 16, 1, 0});
    } else if (key == 3) {  // DataCopy Nd2Nz: access outside a tensor: bytes 482 to 514 of x
        if (cube) DataCopy(l1, x[bug], square);
    } else if (key == 4) {  // LoadData: misaligned address: the operand in L0A lies at byte 32
        if (cube) LoadData(a[bug ? 16 : 256], l1, one);
    } else if (key == 5) {  // Mmad: wrong buffer: an operand must lie in L0A
        if (cube) Mmad(c, bug ? l1 : a, b, product);
    } else if (key == 6) {  // Mmad: buffer overflow: the operand in L0A reaches 512 bytes past
        // With m = 1 the left operand is a vector, which is far shorter than a row of fractals.
        if (cube) Mmad(c, a[256], b, MmadParams{1 + bug, 16, 32, 0, false, true});
    } else if (key == 7 && cube) {  // LoadData: missing sync: DataCopy Nd2Nz .* of L1; .* MTE2_MTE1
        DataCopy(l1, x, square);
        Sync<HardEvent::MTE2_MTE1>(bug);
        LoadData(a, l1, one);
    } else if (key == 8 && cube) {  // LoadData: missing sync: Mmad .* of L0B; .* M_MTE1
        Mmad(c, a, b, product);
        Sync<HardEvent::M_MTE1>(bug);
        LoadData(b, l1, one);
    } else if (key == 9 && cube) {  // Mmad: missing sync: Mmad .* PipeBarrier<PIPE_M>
        Mmad(c, a, b, product);
        if (!bug) PipeBarrier<PIPE_M>();
        Mmad(c, a, b, MmadParams{16, 16, 16, 0, false, false});
    } else if (key == 10 && cube) {  // Fixpipe: missing sync: Mmad .* of L0C; .* M_FIX
        Mmad(c, a, b, product);
        Sync<HardEvent::M_FIX>(bug);
        Fixpipe(y, c, rows);
    } else if (key == 11 && cube) {  // Fixpipe: row 0 of the result depends on uninitialised memory
        Mmad(c, a, b, MmadParams{16, 16, 16 + bug, 0, false, true});
        Sync<HardEvent::M_FIX>();
        Fixpipe(y, c, rows);
    } else if (key == 12 && cube) {  // Fixpipe: the atomic add depends on uninitialised memory
        if (!bug) Fixpipe(y, c, rows);
        PipeBarrier<PIPE_FIX>();
        SetAtomicAdd<float>();
        Fixpipe(y, c, rows);
        SetAtomicNone();
    } else if (key == 13 && cube) {  // Fixpipe: deadlock: no Mmad has set the unit flags
        Mmad(c, a, b, MmadParams{16, 16, 16, uint8_t(bug ? 2 : 3), false, true});
        Fixpipe(y, c, FixpipeParamsV220{16, 16, 16, 16, false, NoQuant, 0, 1, 0, 0, 3});
    } else if (key == 14 && cube) {  // SetFlag: doubled flag: M_MTE1 0 is still set
        SetFlag<HardEvent::M_MTE1>(bug ? 0 : 3);
        WaitFlag<HardEvent::M_MTE1>(bug ? 0 : 3);
    } else if (key == 15) {  // Duplicate: wrong core: this one has no pipe V
        if (!cube || bug) Duplicate(vector, 0.0f, 8);
    } else if (key == 16) {  // DataCopyPad in: missing sync: Fixpipe .* of y; .* a cross-core flag that follows FIX
        if (cube) Fixpipe(y, c, rows);
        if (cube) bug ? CrossCoreSetFlag<2, PIPE_M>(0) : CrossCoreSetFlag<2, PIPE_FIX>(0);
        if (!cube) CrossCoreWaitFlag(0);
        if (!cube) DataCopyPad(vector, y, DataCopyExtParams(1, 64, 0, 0, 0), DataCopyPadExtParams<float>());
    } else if (key == 17 && !cube) {  // DataCopyPad out: missing sync: DataCopyPad out .* a cross-core flag
        Duplicate(vector, 0.0f, 8);
        Sync<HardEvent::V_MTE3>();
        DataCopyPad(y[bug ? 0 : 8 * GetBlockIdx()], vector, DataCopyExtParams(1, 32, 0, 0, 0));
    } else if (key == 18) {  // deadlock: no core sets cross-core flag 3
        if (cube) CrossCoreWaitFlag(3);
        if (!cube && !(bug && GetBlockIdx() == 1)) CrossCoreSetFlag<2, PIPE_MTE3>(3);
    } else if (key == 19) {  // CrossCoreSetFlag: unpaired flag
        if (cube) CrossCoreSetFlag<2, PIPE_FIX>(1);
        if (!cube && !bug) CrossCoreWaitFlag(1);
    } else if (key == 20) {  // doubled flag: a cross-core flag may be at most 15 sets ahead
        for (int i = 0; i < 15 + bug; ++i) cube ? CrossCoreSetFlag<2, PIPE_FIX>(1) : CrossCoreWaitFlag(1);
    } else if (key == 21 && cube) {  // Fixpipe: field out of range: nSize is 8, and must be a multiple of 16
        Fixpipe(y, c, FixpipeParamsV220{bug ? 8 : 16, 16, 16, 16, false});
    } else if (key == 22 && cube) {  // Fixpipe: deadlock: no Mmad has set the unit flags of just these rows
        Mmad(c, a, b, MmadParams{bug ? 16 : 5, 16, 16, 3, false, true});
        Fixpipe(y, c, FixpipeParamsV220{16, 5, 16, 16, false, NoQuant, 0, 1, 0, 0, 3});
    } else if (key == 23 && cube) {  // ReleaseEventID: unpaired flag: AllocEventID did not give this id
        pipe.ReleaseEventID<HardEvent::M_FIX>(pipe.AllocEventID<HardEvent::M_FIX>() + bug);
    } else if (key == 24) {  // DataCopyPad out: the value at byte 0 .* depends on uninitialised memory
        if (cube) Mmad(c, a, b, MmadParams{16, bug ? 15 : 16, 16, 0, false, true});
        if (cube) Sync<HardEvent::M_FIX>();
        if (cube) Fixpipe(y, c, rows);
        cube ? CrossCoreSetFlag<2, PIPE_FIX>(0) : CrossCoreWaitFlag(0);
        if (cube) return;
        DataCopyPad(vector, y[15], DataCopyExtParams(1, 4, 0, 0, 0), DataCopyPadExtParams<float>());
        Sync<HardEvent::MTE2_MTE3>();
        DataCopyPad(y[256 + GetBlockIdx()], vector, DataCopyExtParams(1, 4, 0, 0, 0));
    } else if (key == 25 && cube) {  // LoadData: missing sync: Fixpipe .* of L1; .* FIX_MTE1
        Fixpipe<half, float, CFG_NZ>(l1, c, FixpipeParamsV220{16, 16, 16, 16, false, F322F16, 0, 1, 0, 0, 0});
        Sync<HardEvent::FIX_MTE1>(bug);
        LoadData(a, l1, one);
    } else if (key == 26 && cube) {  // Fixpipe: buffer overflow: the operand in L1 reaches 32 bytes past
        Fixpipe<half, float, CFG_NZ>(l1[256 + 16 * bug], c,
                                     FixpipeParamsV220{16, 16, 16, 16, false, F322F16, 0, 1, 0, 0, 0});
    }
    if (key == -1) pipe.AllocEventID<HardEvent::V_MTE3>();
}

// Returns the fault's message, or an empty one.
extern "C" MINDSPEED_SIM_API const char* mindspeed_sim_cube_bug(int64_t key, bool bug) {
    static uint8_t x[512], y[2048];
    static std::string message;
    mindspeed_sim::DeclareArguments({{"x", x, sizeof(x), false}, {"y", y, sizeof(y), true}});
    try {
        CubeBug<<<1, nullptr, nullptr>>>(Plan{x, y, key, bug});
        return "";
    } catch (const std::exception& error) {
        return (message = error.what()).c_str();
    }
}
