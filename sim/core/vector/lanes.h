// Finding lanes and looping over them. Only vector_unit.cpp includes this folder, once for each instruction set.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <cstring>

#include "../vector_unit.h"

namespace mindspeed_sim::CPU_CAPABILITY {
namespace {

using Vec = at::vec::Vectorized<float>;

constexpr int64_t kWidth = Vec::size();
constexpr int64_t kBlockLanes = kBlockBytes / sizeof(float);
constexpr int64_t kRepeatLanes = kBlockLanes * kBlocksPerRepeat;

template <typename T = float>
T* Data(const VectorOperand& operand) {
    return reinterpret_cast<T*>(operand.address.at);
}

template <typename T = float>
T& Lane(const VectorOperand& operand, int64_t repeat, int64_t lane) {
    constexpr int64_t perBlock = kBlockBytes / sizeof(T);
    const int64_t block = repeat * operand.repeatStride + lane / perBlock * operand.blockStride;
    return Data<T>(operand)[block * perBlock + lane % perBlock];
}

// Lanes that follow each other in memory.
struct Adjacent {
    const float* start;

    explicit Adjacent(const VectorOperand& operand) : start(Data(operand)) {}
    Vec Load(int64_t lane) const { return Vec::loadu(start + lane); }
    Vec Load(int64_t lane, int64_t count) const { return Vec::loadu(start + lane, count); }
};

// One block read again and again, as a block stride of zero asks.
struct RepeatedBlock {
    const float* start;

    explicit RepeatedBlock(const VectorOperand& operand) : start(Data(operand)) {}

    Vec Load([[maybe_unused]] int64_t lane, int64_t = 0) const {
#if defined(CPU_CAPABILITY_AVX512)
        return _mm512_broadcast_f32x8(_mm256_loadu_ps(start));
#else
        return Vec::loadu(start + lane % kBlockLanes);
#endif
    }
};

// Blocks at any stride.
struct Spaced {
    const float* start;
    int64_t stride;

    explicit Spaced(const VectorOperand& operand) : start(Data(operand)), stride(operand.blockStride * kBlockLanes) {}

    Vec Load(int64_t lane, [[maybe_unused]] int64_t count = kWidth) const {
        const float* block = start + lane / kBlockLanes * stride + lane % kBlockLanes;
#if defined(CPU_CAPABILITY_AVX512)
        const __m256 next = _mm256_loadu_ps(count > kBlockLanes ? block + stride : block);
        return _mm512_insertf32x8(_mm512_castps256_ps512(_mm256_loadu_ps(block)), next, 1);
#else
        return Vec::loadu(block);
#endif
    }
};

// Calls visit(repeat, firstLane, count) for each run of lanes that are adjacent in every operand.
template <typename Visit>
C10_ALWAYS_INLINE void ForEachRun(const VectorInstruction& in, Visit visit) {
    const bool adjacent = in.dst.blockStride == 1 && in.src0.blockStride == 1 && in.src1.blockStride == 1;
    const int64_t lanes = in.lanes;
    const int64_t run = adjacent ? lanes : kBlockLanes;
    for (int64_t repeat = 0; repeat < in.repeats; ++repeat) {
        for (int64_t lane = 0; lane < lanes; lane += run) visit(repeat, lane, std::min(run, lanes - lane));
    }
}

// Calls `body` once a repeat, and prefetches between the calls.
template <typename Body>
C10_ALWAYS_INLINE void ForEachRepeat(int64_t repeats, Prefetcher& prefetcher, Body body) {
    Prefetcher::Burst burst = prefetcher.current;
    for (int64_t repeat = 0; repeat < repeats; ++repeat) {
        prefetcher.Step(burst);
        body(repeat);
    }
    prefetcher.current = burst;
}

}  // namespace
}  // namespace mindspeed_sim::CPU_CAPABILITY
