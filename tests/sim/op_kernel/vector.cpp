// One case for each vector instruction, and for each rule that only some of them have. test_vector.py finds a case by
// its comment. In those whose comment is a message, a `variant` of 1 plants the mistake that the message reports.
#include "../../../op_kernel/common/vector/matrix.h"
#include "tiling.h"

using namespace AscendC;

__aicore__ inline void Merge(const LocalTensor<float>& dst, const LocalTensor<float>& src, uint16_t length,
                             int repeats) {
    const uint16_t lengths[] = {length, length, length, length};
    const MrgSortSrcList<float> lists(src, src[2 * length], src[4 * length], src[6 * length]);
    MrgSort(dst, lists, MrgSort4Info(lengths, false, 15, repeats));
}

// a, b and y have 256 floats. y starts as b, and `fresh` as junk.
extern "C" __global__ __aicore__ void mindspeed_vector(GM_ADDR aAddress, GM_ADDR bAddress, GM_ADDR yAddress,
                                                       GM_ADDR workspace, GM_ADDR tiling) {
    using namespace mindspeed_ops;
    REGISTER_TILING_DEFAULT(BugTiling);
    GET_TILING_DATA(plan, tiling);
    const uint32_t variant = plan.planted;
    const bool bug = variant == 1;
    const Tile all{0, 0, 1, 256, 256};
    TPipe pipe;
    const Floats a = AllocateFloats(pipe, 256), b = AllocateFloats(pipe, 256), y = AllocateFloats(pipe, 256);
    const Floats staging = AllocateFloats(pipe, 256), fresh = AllocateFloats(pipe, 4096);
    const Bytes bits = AllocateFloats(pipe, 16).ReinterpretCast<uint8_t>();
    Load(a, {aAddress, 256, kFloat32}, all, staging);
    Load(b, {bAddress, 256, kFloat32}, all, staging);
    DataCopy(y, b, 256);
    constexpr SELMODE kScalar = SELMODE::VSEL_TENSOR_SCALAR_MODE, kTensor = SELMODE::VSEL_TENSOR_TENSOR_MODE;
    const LocalTensor<uint32_t> indices = b.ReinterpretCast<uint32_t>();
    const UnaryRepeatParams spaced(2, variant, 16, 3);

    if (TILING_KEY_IS(0)) {  // Max
        Max(y, a, b, 256);
    } else if (TILING_KEY_IS(1)) {  // Min
        Min(y, a, b, 256);
    } else if (TILING_KEY_IS(2)) {  // Maxs
        Maxs(y, a, b.GetValue(variant), 256);
    } else if (TILING_KEY_IS(3)) {  // Mins
        Mins(y, a, b.GetValue(variant), 256);
    } else if (TILING_KEY_IS(4)) {  // Abs
        Abs(y, a, 256);
    } else if (TILING_KEY_IS(5)) {  // Ln
        Ln(y, a, 256);
    } else if (TILING_KEY_IS(6)) {  // Axpy
        Axpy(y, a, 0.5f, 256);
    } else if (TILING_KEY_IS(7)) {  // Compare
        Compare(bits, a, b, static_cast<CMPMODE>(variant), 256);
        Select(y, bits, a, 77.0f, kScalar, 250);
    } else if (TILING_KEY_IS(8)) {  // Compares
        Compares(bits, a, 0.0f, static_cast<CMPMODE>(variant), 256);
        Select(y, bits, a, b, kTensor, 256);
    } else if (TILING_KEY_IS(9)) {  // to int32
        Cast(y.ReinterpretCast<int32_t>(), a, static_cast<RoundMode>(variant), 256);
    } else if (TILING_KEY_IS(10)) {  // from int32
        Cast(y, a.ReinterpretCast<int32_t>(), RoundMode::CAST_NONE, 256);
    } else if (TILING_KEY_IS(11)) {  // WholeReduceMax
        WholeReduceMax(y[1], a, variant, 4, 2, 1, 8, ReduceOrder::ORDER_ONLY_VALUE);
    } else if (TILING_KEY_IS(12)) {  // strided Abs
        Abs(y, a, 43, 2, spaced);
    } else if (TILING_KEY_IS(13)) {  // strided Axpy
        Axpy(y, a, 0.5f, 43, 2, spaced);
    } else if (TILING_KEY_IS(14)) {  // strided integer Adds
        Adds(y.ReinterpretCast<int32_t>(), a.ReinterpretCast<int32_t>(), 1, 43, 2, spaced);
    } else if (TILING_KEY_IS(15)) {  // strided Duplicate
        Duplicate(y, 3.0f, 43, 2, 2, 16);
    } else if (TILING_KEY_IS(16)) {  // strided Cast
        Cast(fresh.ReinterpretCast<half>(), a, RoundMode::CAST_RINT, 43, 2, UnaryRepeatParams(3, variant, 12, 3));
        Cast(y, fresh.ReinterpretCast<half>(), RoundMode::CAST_NONE, 43, 2, UnaryRepeatParams(2, 3, 16, 12));
    } else if (TILING_KEY_IS(17)) {  // strided Select
        Compares(bits, a, 0.0f, CMPMODE::GT, 64, 2, spaced);
        Select(y, bits, a, 77.0f, kScalar, 43, 2, BinaryRepeatParams(2, variant, 1, 16, 3, 8));
    } else if (TILING_KEY_IS(18)) {  // spread
        Muls(y, a, 1.0f, 64, 4, UnaryRepeatParams(1, 0, 8, 1));
    } else if (TILING_KEY_IS(19)) {  // Compare: field out of range: a comparison covers whole repeats
        Compare(bits, a, b, CMPMODE::LT, bug ? 72 : 128);
    } else if (TILING_KEY_IS(20)) {  // Compares: buffer overflow: dst reaches 8 bytes past
        Compares(bits, fresh, 0.0f, CMPMODE::LT, bug ? 576 : 512);
    } else if (TILING_KEY_IS(21)) {  // Select: misaligned address: the bits
        Select(fresh, bits[bug ? 8 : 32], a, b, kTensor, 64);
    } else if (TILING_KEY_IS(22)) {  // Select: buffer overflow: .* the last 8 KiB
        Duplicate(AllocateFloats(pipe, 46 * 1024 - 5136 + bug), 0.0f, 8);
        Select(fresh, bits, a, b, kTensor, 64);
    } else if (TILING_KEY_IS(23)) {  // Select: illegal select mode
        Select(fresh, bits, a, b, bug ? kScalar : kTensor, 64);
    } else if (TILING_KEY_IS(24)) {  // Cast: illegal cast mode: float to int32
        Cast(y.ReinterpretCast<int32_t>(), a, bug ? RoundMode::CAST_NONE : RoundMode::CAST_TRUNC, 64);
    } else if (TILING_KEY_IS(25)) {  // Exp: field out of range: a repeat stride is 256
        Exp(fresh, a, 64, 2, UnaryRepeatParams(1, 1, 255 + bug, 8));
    } else if (TILING_KEY_IS(26)) {  // Axpy: partial overlap: a repeat reads what an earlier repeat wrote
        Axpy(y, a, 1.0f, 64, 2, UnaryRepeatParams(1, 1, bug ? 0 : 8, 8));
    } else if (TILING_KEY_IS(27)) {  // Max: partial overlap: a repeat reads what an earlier repeat wrote
        Max(y, bug ? y : a, bug ? a : y, 64, 2, BinaryRepeatParams(1, 1, 1, 0, bug ? 0 : 8, bug ? 8 : 0));
    } else if (TILING_KEY_IS(28)) {  // DataCopyPad out: .* depends on uninitialised memory
        // Only the bits of junk lanes are junk.
        Duplicate(fresh, 1.0f, 5);
        Compares(bits, fresh, 0.0f, CMPMODE::GT, 64);
        Select(y, bits, a, b, kTensor, 5 + bug);
    } else if (TILING_KEY_IS(29)) {  // DataCopyPad out: .* depends on uninitialised memory
        // Junk that is not chosen is harmless.
        Compares(bits, a, 0.0f, bug ? CMPMODE::LT : CMPMODE::GT, 64);
        Select(y, bits, a, fresh, kTensor, 64);
    } else if (TILING_KEY_IS(30)) {  // DataCopyPad out: .* depends on uninitialised memory
        Duplicate(fresh, 0.0f, 32, 2, 1, bug ? 8 : 4);
        Axpy(fresh, a, 1.0f, 64);
        WholeReduceMax(y, fresh, 64, 1, 1, 1, 8, ReduceOrder::ORDER_ONLY_VALUE);
    } else if (TILING_KEY_IS(31)) {  // Sort32
        Sort32(y, a, indices, 4);
    } else if (TILING_KEY_IS(32)) {  // MrgSort
        Merge(y, a, variant, 32 / variant);
    } else if (TILING_KEY_IS(33)) {  // Sort32: misaligned address: dst .* a multiple of 256
        Sort32(y[bug ? 32 : 64], a, indices, 1);
    } else if (TILING_KEY_IS(34)) {  // Sort32: misaligned address: src0 .* a multiple of 128
        Sort32(y, a[bug ? 8 : 32], indices, 1);
    } else if (TILING_KEY_IS(35)) {  // Sort32: buffer overflow: dst reaches 256 bytes past
        Sort32(y, a, indices, 4 + bug);
    } else if (TILING_KEY_IS(36)) {  // Sort32: undefined order: a score is NaN
        Adds(a[24], a[24], bug ? -2.0f : 0.0f, 8);
        Sqrt(a, a, 32);
        Sort32(y, a, indices, 1);
    } else if (TILING_KEY_IS(37)) {  // Sort32: .* depends on uninitialised memory
        Sort32(y, a, bug ? fresh.ReinterpretCast<uint32_t>() : indices, 1);
    } else if (TILING_KEY_IS(38)) {  // MrgSort: undefined order: a list is not sorted
        a.SetValue(bug ? 10 : 8, 2.0f);
        Merge(y, a, 4, 1);
    } else if (TILING_KEY_IS(39)) {  // MrgSort: partial overlap
        Merge(bug ? a : y, a, 4, 1);
    } else if (TILING_KEY_IS(40)) {  // MrgSort: illegal lists
        const uint16_t lengths[] = {4, 4, 4, 4};
        MrgSort(y, MrgSortSrcList<float>(a, a[8], a[16], a[bug ? 32 : 24]), MrgSort4Info(lengths, false, 15, 2));
    } else if (TILING_KEY_IS(41)) {  // Exp
        Exp(y, a, variant);
    }
    Store({yAddress, 256, kFloat32}, y, all, staging);
}
