// What the scalar unit does on its own.
#pragma once

#include <cstdint>
#include <cstdio>
#include <ctime>
#include <type_traits>

#include "ascendc/tensor.h"

#define ascendc_assert(condition, ...) \
    ((condition) ? void() : ::mindspeed_sim::Fault("ascendc_assert: " #condition, ::mindspeed_sim::Site::Here()))

namespace AscendC {

using std::printf;

template <bool condition, typename Then, typename Else>
using Conditional = std::conditional<condition, Then, Else>;

constexpr uint32_t DivCeil(uint32_t a, uint32_t b) {
    return (a + b - 1) / b;
}

// Ticks of 20 ns, as on a chip, but of the host's clock: it says nothing of how long a chip would take.
inline int64_t GetSystemCycle() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (now.tv_sec * 1'000'000'000 + now.tv_nsec) / 20;
}

// These two go past the core's cache, so blocks may use them on the same bytes.
template <typename T>
T ReadGmByPassDCache(T* addr, MINDSPEED_SIM_SITE) {
    static_assert(std::is_integral_v<T>, "only integers can bypass the cache");
    T value;
    Issue(mindspeed_sim::ScalarInstruction{
        false, true, {reinterpret_cast<uint8_t*>(addr)}, &value, sizeof(T), site, true});
    return value;
}

template <typename T>
void WriteGmByPassDCache(T* addr, T value, MINDSPEED_SIM_SITE) {
    static_assert(std::is_integral_v<T>, "only integers can bypass the cache");
    Issue(mindspeed_sim::ScalarInstruction{
        true, true, {reinterpret_cast<uint8_t*>(addr)}, &value, sizeof(T), site, true});
}

enum class MemDsbT { ALL, DDR, UB, SEQ };

// sim/ never reorders scalar accesses, so it cannot tell where this is missing.
template <MemDsbT>
void DataSyncBarrier(MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    Issue(SyncInstruction{SyncInstruction::Kind::kBarrier, Pipe::kScalar, Pipe::kScalar, 0, site});
}

}  // namespace AscendC
