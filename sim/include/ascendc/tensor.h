// Typed views of the unified buffer and of global memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ascendc/numbers.h"
#include "sim/chip.h"
#include "sim/instruction.h"

#define MINDSPEED_SIM_SITE mindspeed_sim::Site site = mindspeed_sim::Site::Here()

namespace AscendC {

enum class TPosition : int32_t { GM, A1, A2, B1, B2, C1, C2, CO1, VECIN, VECOUT, VECCALC };
using QuePosition = TPosition;

}  // namespace AscendC

namespace mindspeed_sim {

struct TensorAccess;

constexpr Buffer BufferAt(AscendC::TPosition position) {
    using AscendC::TPosition;
    if (position >= TPosition::VECIN) return Buffer::kUnified;
    if (position == TPosition::CO1) return Buffer::kL0C;
    return position == TPosition::A2 ? Buffer::kL0A : position == TPosition::B2 ? Buffer::kL0B : Buffer::kL1;
}

// Faults unless this core has the memory at that position, and the bytes lie within it.
MINDSPEED_SIM_API LocalAddress Locate(AscendC::TPosition position, uint64_t offset, uint64_t bytes, Site site);
// The inverse: how far into its memory an address lies.
MINDSPEED_SIM_API uint64_t OffsetOf(const uint8_t* at);

}  // namespace mindspeed_sim

namespace AscendC {

struct TBuffAddr;

template <typename T>
class LocalTensor {
    using Site = mindspeed_sim::Site;

public:
    LocalTensor() = default;
    // tileSize elements, addr bytes into a memory that the kernel lays out itself.
    LocalTensor(TPosition pos, uint32_t addr, uint32_t tileSize, Site site = Site::Here())
        : address_(mindspeed_sim::Locate(pos, addr, BytesOf(tileSize), site)) {}

    LocalTensor operator[](uint32_t offset) const { return LocalTensor({At(offset), address_.end}); }

    template <typename U>
    LocalTensor<U> ReinterpretCast() const {
        return LocalTensor<U>(address_);
    }

    uint64_t GetPhyAddr() const { return mindspeed_sim::OffsetOf(address_.at); }

    // No instruction depends on this size, and checked mode goes by the buffer's.
    void SetSize(uint32_t) {}

    // See unimplemented.h.
    void SetAddr(const TBuffAddr& address);

    T GetValue(uint32_t index, Site site = Site::Here()) const {
        T value;
        Issue(mindspeed_sim::ScalarInstruction{false, false, {At(index), address_.end}, &value, sizeof(T), site});
        return value;
    }

    void SetValue(uint32_t index, T value, Site site = Site::Here()) const {
        Issue(mindspeed_sim::ScalarInstruction{true, false, {At(index), address_.end}, &value, sizeof(T), site});
    }

private:
    template <typename>
    friend class LocalTensor;
    friend struct mindspeed_sim::TensorAccess;

    explicit LocalTensor(mindspeed_sim::LocalAddress address) : address_(address) {}
    static uint64_t BytesOf(uint64_t count) { return count * sizeof(T) / (std::is_same_v<T, int4b_t> ? 2 : 1); }
    uint8_t* At(uint32_t index) const { return address_.at + BytesOf(index); }

    mindspeed_sim::LocalAddress address_;
};

template <typename T>
class GlobalTensor {
    using Site = mindspeed_sim::Site;

public:
    // As for a LocalTensor, the size bounds nothing. A view from operator[] keeps all of it.
    void SetGlobalBuffer(T* buffer, uint64_t size = 0) {
        data_ = reinterpret_cast<uint8_t*>(buffer);
        size_ = size;
    }

    uint64_t GetSize() const { return size_; }
    const T* GetPhyAddr() const { return reinterpret_cast<const T*>(data_); }

    GlobalTensor operator[](uint64_t offset) const {
        GlobalTensor tail = *this;
        tail.data_ = At(offset);
        return tail;
    }

    T GetValue(uint64_t offset, Site site = Site::Here()) const {
        T value;
        Issue(mindspeed_sim::ScalarInstruction{false, true, {At(offset), nullptr}, &value, sizeof(T), site});
        return value;
    }

    void SetValue(uint64_t offset, T value, Site site = Site::Here()) {
        Issue(mindspeed_sim::ScalarInstruction{true, true, {At(offset), nullptr}, &value, sizeof(T), site});
    }

private:
    friend struct mindspeed_sim::TensorAccess;

    uint8_t* At(uint64_t offset) const { return data_ + offset * sizeof(T); }

    uint8_t* data_ = nullptr;
    uint64_t size_ = 0;
};

}  // namespace AscendC

// Keeps sim/'s own access to addresses out of the tensors' public members, which must all exist in CANN.
struct mindspeed_sim::TensorAccess {
    template <typename T>
    static LocalAddress Address(const AscendC::LocalTensor<T>& tensor) {
        return tensor.address_;
    }

    template <typename T>
    static uint8_t* Address(const AscendC::GlobalTensor<T>& tensor) {
        return tensor.data_;
    }

    template <typename T>
    static AscendC::LocalTensor<T> View(LocalAddress address) {
        return AscendC::LocalTensor<T>(address);
    }
};
