// A table of AscendC's vector calls, which test_calls.py runs by name. a, b and y hold 4 KiB each; y starts as the test
// gives it, and `junk` as junk. i, j and k are the test's numbers.
#include "calls.h"

#define BINARY(Name, ...) CALL(#Name, (__VA_ARGS__), Name(y, a, b, i))
#define UNARY(Name, ...) CALL(#Name, (__VA_ARGS__), Name(y, a, i))
#define WITH_SCALAR(Name, ...) CALL(#Name, (__VA_ARGS__), Name(y, a, b.GetValue(j), i))
#define CAST(To, ...) CALL("Cast " #To, (__VA_ARGS__), Cast(As<To>(y), a, RoundMode(j), i))

// clang-format off
BINARY(Add, half, float, int16_t, int32_t);
BINARY(Sub, half, float, int16_t, int32_t);
BINARY(Mul, half, float, int16_t, int32_t);
BINARY(Max, half, float, int16_t, int32_t);
BINARY(Min, half, float, int16_t, int32_t);
BINARY(Div, half, float);
BINARY(MulAddDst, half, float);
BINARY(AddRelu, half, float);
BINARY(And, int16_t, uint16_t);
BINARY(Or, int16_t, uint16_t);
UNARY(Not, int16_t);
UNARY(Abs, half, float);
UNARY(Sqrt, half, float);
UNARY(Exp, half, float);
UNARY(Ln, half, float);
UNARY(Relu, half, float, int32_t);
WITH_SCALAR(Adds, half, float, int16_t, int32_t);
WITH_SCALAR(Muls, half, float, int16_t, int32_t);
WITH_SCALAR(Maxs, half, float, int16_t, int32_t);
WITH_SCALAR(Mins, half, float, int16_t, int32_t);
WITH_SCALAR(Axpy, half, float);
WITH_SCALAR(LeakyRelu, half, float);
CALL("Axpy of halves", (half), Axpy(As<float>(y), a, b.GetValue(j), i));
CALL("Duplicate", (half, float, int16_t, uint16_t, uint32_t), Duplicate(y, b.GetValue(j), i));
CALL("ShiftLeft", (int16_t, int32_t, uint16_t, uint32_t), ShiftLeft(y, a, T(j), i));
CALL("ShiftRight", (int16_t, int32_t, uint16_t, uint32_t), ShiftRight(y, a, T(j), i));
CALL("scalar", (float), for (int n = 0; n < i; ++n) As<half>(y).SetValue(n, a.GetValue(n)));
CALL("scalar", (half), for (int n = 0; n < i; ++n) As<float>(y).SetValue(n, a.GetValue(n)));

CAST(half, float, int16_t, int8_t, uint8_t);
CAST(bfloat16_t, float);
CAST(float, half, bfloat16_t, float, int16_t, int32_t, int64_t);
CAST(int8_t, half);
CAST(uint8_t, half);
CAST(int16_t, half, float, int32_t);
CAST(int32_t, float, half, bfloat16_t, int64_t);
CAST(int64_t, float, int32_t);
CALL("Cast through int4", (half), Cast(As<int4b_t>(junk), a, RoundMode(j), i);
     Cast(y, As<int4b_t>(junk), RoundMode::CAST_NONE, i));
CALL("Cast in place", (float), Cast(As<half>(y), y, RoundMode::CAST_RINT, i));

// i lanes in each of 2 repeats, from blocks that lie j apart.
CALL("strided Add", (half, int16_t, int32_t), Add(y, a, b, i, 2, {2, j, 1, 16, 3, 8}));
CALL("strided Copy", (half, int32_t), Copy(y, a, i, 2, {2, j, 16, 3}));
CALL("strided Cast", (half), Cast(As<int8_t>(junk), a, RoundMode::CAST_NONE, i, 2, {3, j, 12, 3});
     Cast(y, As<int8_t>(junk), RoundMode::CAST_NONE, i, 2, {2, 3, 16, 12}));
CALL("bit mask", (half), const uint64_t bits[] = {uint64_t(i), uint64_t(j)}; Abs(y, a, bits, 2, {}));
CALL("mask register", (half), SetVectorMask<T>(i); if (j) Abs(junk, a, j); Abs<T, false>(y, a, MASK_PLACEHOLDER, 2, {}));
CALL("counter mask", (half), SetMaskCount(); SetVectorMask<T, MaskMode::COUNTER>(i);
     Abs<T, false>(y, a, MASK_PLACEHOLDER, 1, {1, 1, 8, 16}); SetMaskNorm());
CALL("counter Copy", (half, int32_t), SetMaskCount(); SetVectorMask<T, MaskMode::COUNTER>(i);
     Copy<T, false>(y, a, MASK_PLACEHOLDER, 2, {1, 3, 32, 1}); SetMaskNorm());

CALL("GetCmpMask", (half, float), Compare(a, b, CMPMODE::LT, 256 / sizeof(T), {}); GetCmpMask(y));
CALL("Select", (half, float), Compare(As<uint8_t>(junk), a, b, CMPMODE::LT, 512); Select(y, As<uint8_t>(junk), a, b, SELMODE(j), i));
CALL("Select by b", (half), j ? Select(y, As<uint8_t>(b), y, a.GetValue(1), SELMODE::VSEL_TENSOR_SCALAR_MODE, i)
                             : Select(y, As<uint8_t>(b), y, a, SELMODE::VSEL_TENSOR_TENSOR_MODE, i));
CALL("Compare", (half, float, int32_t), Compare(As<uint8_t>(y), a, b, CMPMODE(j), i));

// i lanes in each of 3 repeats, whose results lie 2 apart.
CALL("repeat sum", (half, float), ReduceRepeat<ReduceType::SUM>(y, a, i, 3, 2, 1, 8));
CALL("repeat max", (half, float), WholeReduceMax(y, a, i, 3, 2, 1, 8, ReduceOrder(j)));
CALL("repeat min", (half, float), WholeReduceMin(y, a, i, 3, 2, 1, 8, ReduceOrder(j)));
CALL("block sum", (half, float), BlockReduceSum(y[j], a, 3, i, 2, 1, 8));
CALL("block max", (half, float), BlockReduceMax(y, a, 3, i, 2, 1, 8));
CALL("block min", (half, float), ReduceDataBlock<ReduceType::MIN>(y, a, i, 3, 2, 1, 8));
CALL("pair sum", (half, float), PairReduceSum(y, a, 3, i, 2, 1, 8));
CALL("sum in place", (float), BlockReduceSum(y[j], y, 4, 64, 1, 1, 8));
// Of i values, or with k of i lanes in each of k repeats that lie 2 apart. j asks for the index.
CALL("total sum", (half, float), k ? ReduceSum(y, a, junk, i, k, 16) : ReduceSum(y, a, junk, i));
CALL("total max", (half, float), k ? ReduceMax(y, a, junk, i, k, 16, j) : ReduceMax(y, a, junk, i, bool(j)));
CALL("total min", (half, float), k ? ReduceMin(y, a, junk, i, k, 16, j) : ReduceMin(y, a, junk, i, bool(j)));
CALL("sum register", (half, float), ReduceSum(a, a, a, i); y.SetValue(0, GetReduceRepeatSumSpr<T>()));

CALL("CreateVecIndex", (half, float, int16_t, int32_t), CreateVecIndex(y, T(j), i));
CALL("Transpose", (half), Transpose(y[i], y));
// Two images of i channels and 2 x 8 pixels.
CALL("Transpose image", (half, float), Transpose(y, a, As<uint8_t>(junk), {2, uint16_t(i), 2, 8, TransposeType(j)}));
// 16 rows that lie i blocks apart, a block of each in each of j repeats. With k, by their addresses.
CALL("TransDataTo5HD", (half, float), LocalTensor<T> to[16], from[16]; uint64_t toAt[16], fromAt[16];
     for (uint32_t n = 0; n < 16; ++n) {
         toAt[n] = (to[n] = y[n * 32 / sizeof(T)]).GetPhyAddr();
         fromAt[n] = (from[n] = a[n * i * 32 / sizeof(T)]).GetPhyAddr();
     }
     const TransDataTo5HDParams params(false, false, j, 16, 1);
     k ? TransDataTo5HD<T>(toAt, fromAt, params) : TransDataTo5HD<T>(to, from, params));
CALL("Gatherb", (uint16_t, uint32_t), Gatherb(y, a, As<uint32_t>(b), i, {1, 8}));
CALL("Brcb", (half), Brcb(y, a, i, {}));
CALL("strided Brcb", (float), Brcb(y, a, i, {j, k}));
CALL("Gather", (half, float), Gather(y, a, As<uint32_t>(b), j, i));
// y's last element takes the count.
CALL("GatherMask", (int16_t, int32_t), uint64_t kept; GatherMask(y[k], y, j, i > 0, i, {1, 3, 16, 0}, kept);
     y.SetValue(4096 / sizeof(T) - 1, kept));
CALL("GatherMask by bits", (int16_t, int32_t), uint64_t kept;
     GatherMask(y, a, As<std::make_unsigned_t<T>>(k ? junk : b), i > 0, i, {1, 3, 16, j}, kept);
     y.SetValue(4096 / sizeof(T) - 1, kept));
// Lists of i, j, i and j entries, 1 KiB apart.
CALL("MrgSort", (float), const uint16_t lengths[] = {uint16_t(i), uint16_t(j), uint16_t(i), uint16_t(j)};
     MrgSort(y, {a, a[256], a[512], a[768]}, {lengths, false, uint16_t(k), 1}));
CALL("Sort32", (float), Sort32(y, a, As<uint32_t>(b), i));
// Four lists of 8 entries in a row, i times.
CALL("repeated MrgSort", (float), const uint16_t lengths[] = {8, 8, 8, 8};
     MrgSort(y, {a[j], a[j + 16], a[j + 32], a[j + 48]}, {lengths, false, 15, i}));

// i lanes in each of j repeats. The first source's repeats lie k blocks apart.
CALL("repeated Sub", (float), Sub(y, a, b, i, j, {1, 1, 0, 8, k, 1}));
CALL("repeated Cast", (half), Cast(As<float>(y), a, RoundMode::CAST_NONE, i, j, {1, 1, 8, k}));
CALL("repeated Compares", (float), Compares(As<uint8_t>(y), a, b.GetValue(0), CMPMODE::LT, i, j, {1, 1, 8, k}));
CALL("repeated Select", (float), Select(y, As<uint8_t>(b), a, T(77), SELMODE::VSEL_TENSOR_SCALAR_MODE, i, j, {1, 1, 1, 8, k, 8}));
CALL("repeated sum", (float), WholeReduceSum(y[1], a, i, j, 1, 1, k));

// Each of these writes to y, and reads it from element i on.
CALL("Add over", (float), Add(y, y[i], a, 64, 2, {}));
CALL("Cast over", (half), Cast(As<float>(y), y[i], RoundMode::CAST_NONE, 64));
CALL("Axpy over", (half), Axpy(As<float>(y), y[i], T(1), 64));
CALL("Compare over", (float), Compare(As<uint8_t>(y), a, y[i], CMPMODE::LT, 64));
CALL("Compares over", (float), Compares(As<uint8_t>(y), y[i], T(0), CMPMODE::LT, 64, 1, {}));
CALL("Brcb over", (float), Brcb(y, y[i], 1, {}));
CALL("Gather over", (float), Duplicate(As<uint32_t>(b), 0u, 8); Gather(y, y[i], As<uint32_t>(b), 0, 8));
CALL("Sort32 over", (float), Sort32(y, y[i], As<uint32_t>(b), 1));
// i repeats pile up on the first of y, which is the second source, or with j the first.
CALL("Add onto", (half, float, int16_t, int32_t), j ? Add(y, y, a, 64, i, {1, 1, 1, 0, 0, 8}) : Add(y, a, y, 64, i, {1, 1, 1, 0, 8, 0}));
CALL("Div onto", (float), Div(y, a, y, 64, i, {1, 1, 1, 0, 8, 0}));
// One value, from i bytes into a plus j.
CALL("Gather one", (float), Duplicate(As<uint32_t>(b), uint32_t(i), 8); Gather(y, a, As<uint32_t>(b), j, 1));

// Each of these lets junk reach y if i is 1.
CALL("junk And", (int16_t), Duplicate(a, T(i), 16); And(y, a, junk, 16));
CALL("junk Cast", (half), Duplicate(junk, T(1), 31); Cast(As<int8_t>(y), junk, RoundMode::CAST_NONE, 31 + i));
CALL("junk block sum", (float), Duplicate(junk, T(1), 20); BlockReduceSum(junk[64], junk, 1, 64, 1, 1, 8);
     Abs(y, junk[64], 2 + i));
CALL("junk Transpose", (half), Duplicate(junk, T(1), 32); Transpose(junk, junk); Abs(y, junk, 2 + i));
CALL("junk GatherMask", (float), uint64_t kept; Duplicate(junk, T(1), 7); GatherMask(y, junk, 1 + i, true, 8, {1, 1, 8, 0}, kept));
CALL("junk total", (float), Duplicate(junk, T(1), 100); ReduceSum(y, junk, b, 100 + i));
// clang-format on
