// Filling and rearranging. T is an unsigned integer as wide as the elements.
#pragma once

#include <numeric>

#include "../cube_unit.h"
#include "cast.h"
#include "compare.h"
#include "lanes.h"

namespace mindspeed_sim::CPU_CAPABILITY {
namespace {

template <typename T>
void Duplicate(const VectorInstruction& in) {
    ForEachRun(in, [&](int64_t repeat, int64_t lane, int64_t count) {
        std::fill_n(&Lane<T>(in.dst, repeat, lane), count, static_cast<T>(in.immediate.integer));
    });
}

template <typename T>
C10_NOINLINE void CreateVecIndex(const VectorInstruction& in, Prefetcher& prefetcher) {
    if (IsInteger(in.dst.type)) return std::iota(Data<T>(in.dst), Data<T>(in.dst) + in.lanes, T(in.immediate.integer));
    Staged staged;
    ForEachPiece(in, Staged::kLanes, [&](int64_t, int32_t first, int32_t count) {
        for (int32_t lane = 0; lane < count; ++lane) staged.values[lane] = in.immediate.real + (first + lane);
        staged.Store(in.dst, 0, first, count, prefetcher);
    });
}

template <typename T>
void Brcb(const VectorInstruction& in) {
    constexpr int64_t kPerBlock = kBlockBytes / sizeof(T);
    const T* src = Data<T>(in.src0);
    const VectorOperand dst = in.dst;
    for (int64_t repeat = 0; repeat < in.repeats; ++repeat) {
        for (int64_t block = 0; block < kBlocksPerRepeat; ++block)
            std::fill_n(&Lane<T>(dst, repeat, block * kPerBlock), kPerBlock, T{*src++});
    }
}

// Gather is how a kernel transposes floats, and shuffles do that several times as fast as loads lane by lane. Returns
// how many of the first lanes that has served.
C10_NOINLINE int64_t GatherTransposed(float* dst, const uint8_t* base, const uint32_t* offsets, int64_t lanes) {
    constexpr uint32_t kBytes = sizeof(float);
    int64_t cols = kWidth, done = 0;
    while (cols * kWidth <= lanes && offsets[cols] != offsets[0] + kBytes) cols += kWidth;
    if (cols * kWidth > lanes) return 0;
    const int64_t pitch = int64_t{offsets[1]} - offsets[0];
    if (pitch <= 0 || pitch % kBytes != 0) return 0;
    using Integers = at::vec::Vectorized<int32_t>;
    const Integers along = Integers::arange(0, 1) * Integers(pitch);
    for (; done + cols * kWidth <= lanes; done += cols * kWidth) {
        for (int64_t at = done; at < done + cols; at += kWidth) {
            Integers expected = along + Integers(offsets[at]), differences(0);
            for (int64_t row = 0; row < kWidth; ++row, expected = expected + Integers(kBytes))
                differences = differences | (Integers::loadu(offsets + at + row * cols) ^ expected);
            if (ToBits(at::vec::cast<float>(differences == Integers(0))) != (1 << kWidth) - 1) return done;
            at::vec::transpose_mxn<float, kWidth, kWidth>(reinterpret_cast<const float*>(base + offsets[at]),
                                                          pitch / kBytes, dst + at, cols);
        }
    }
    return done;
}

template <typename T>
void Gather(const VectorInstruction& in) {
    const uint8_t* base = in.src0.address.at + in.immediate.integer;
    // In locals, since a store through dst could otherwise have changed them.
    T* const dst = Data<T>(in.dst);
    const uint32_t* const offsets = Data<uint32_t>(in.src1);
    const int64_t lanes = in.lanes;
    const int64_t done = sizeof(T) == sizeof(float) ? GatherTransposed(Data(in.dst), base, offsets, lanes) : 0;
#pragma GCC unroll 8
    for (int64_t lane = done; lane < lanes; ++lane) std::memcpy(dst + lane, base + offsets[lane], sizeof(T));
}

// A constant step lets the compiler use shuffles.
template <int64_t step, typename T>
void CopyEvery(T* dst, const T* src, int64_t count) {
    for (int64_t i = 0; i < count; ++i) dst[i] = src[step * i];
}

template <typename T>
C10_NOINLINE void GatherMask(const VectorInstruction& in) {
    const VectorOperand src = in.src0;
    const int64_t lanes = in.lanes;
    const auto [first, step] = PatternOf(in);
    T* dst = Data<T>(in.dst);
    for (int64_t repeat = 0; repeat < in.repeats; ++repeat) {
        if (in.mode == 0) {
            const auto* words = &Lane<uint64_t>({in.bits, src.type, 1, in.src1.repeatStride}, repeat, 0);
            for (int64_t lane = 0; lane < lanes; lane += 64) {
                uint64_t word = words[lane / 64] & (UINT64_MAX >> std::max<int64_t>(lane + 64 - lanes, 0));
                for (; word != 0; word &= word - 1) *dst++ = Lane<T>(src, repeat, lane + __builtin_ctzll(word));
            }
        } else if (step > 1 && src.blockStride == 1) {
            const T* from = &Lane<T>(src, repeat, first);
            const int64_t count = (lanes - first + step - 1) / step;
            step == 2 ? CopyEvery<2>(dst, from, count) : CopyEvery<4>(dst, from, count);
            dst += count;
        } else {
            for (int64_t lane = first; lane < lanes; lane += step) *dst++ = Lane<T>(src, repeat, lane);
        }
    }
}

void Gatherb(const VectorInstruction& in) {
    for (int64_t block = 0; block < in.repeats * kBlocksPerRepeat; ++block) {
        std::memcpy(&Lane(in.dst, block / kBlocksPerRepeat, block % kBlocksPerRepeat * kBlockLanes),
                    in.src0.address.at + Data<uint32_t>(in.src1)[block], kBlockBytes);
    }
}

template <typename T>
C10_NOINLINE void TransposeImage(const VectorInstruction& in) {
    const int64_t rows = in.immediate.integer, cols = in.lanes / rows;
    for (int64_t i = 0; i < in.lanes; ++i) Data<T>(in.dst)[i] = Data<T>(in.src0)[i % rows * cols + i / rows];
}

template <typename T>
C10_NOINLINE void TransDataTo5HD(const VectorInstruction& in) {
    constexpr int64_t kCols = kBlockBytes / sizeof(T);
    for (int64_t repeat = 0; repeat < in.repeats; ++repeat) {
        const int64_t from = repeat * in.src0.repeatStride * kBlockBytes,
                      to = repeat * in.dst.repeatStride * kBlockBytes;
        T rows[kListedBlocks * kCols], turned[kListedBlocks * kCols];
        for (int64_t i = 0; i < kListedBlocks; ++i)
            std::memcpy(rows + i * kCols, in.blocks[kListedBlocks + i].at + from, kBlockBytes);
        for (int64_t i = 0; i < kListedBlocks * kCols; ++i)
            turned[i] = rows[i % kListedBlocks * kCols + i / kListedBlocks];
        for (int64_t i = 0; i < kListedBlocks; ++i) std::memcpy(in.blocks[i].at + to, turned + i * kCols, kBlockBytes);
    }
}

template <typename T>
C10_NOINLINE void Move(const VectorInstruction& in, Prefetcher& prefetcher) {
    switch (in.op) {
        case VectorOp::kDuplicate:
            return Duplicate<T>(in);
        case VectorOp::kCreateVecIndex:
            return CreateVecIndex<T>(in, prefetcher);
        case VectorOp::kBrcb:
            return Brcb<T>(in);
        case VectorOp::kGather:
            return Gather<T>(in);
        case VectorOp::kGatherMask:
            return GatherMask<T>(in);
        case VectorOp::kGatherb:
            return Gatherb(in);
        case VectorOp::kTransposeImage:
            return TransposeImage<T>(in);
        case VectorOp::kTransDataTo5HD:
            return TransDataTo5HD<T>(in);
        default:
            // Transpose's 16 rows are a fractal.
            return kCubeUnit.load({in.dst.address, in.src0.address, 1, 0, 0, true, in.site});
    }
}

}  // namespace
}  // namespace mindspeed_sim::CPU_CAPABILITY
