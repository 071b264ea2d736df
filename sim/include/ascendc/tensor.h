// Typed views of the unified buffer and of global memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ascendc/numbers.h"
#include "sim/instruction.h"

namespace mindspeed_sim {

struct TensorAccess;

}  // namespace mindspeed_sim

namespace AscendC {

struct TBuffAddr;

template <typename T>
class LocalTensor {
    using Site = mindspeed_sim::Site;

public:
    LocalTensor() = default;

    LocalTensor operator[](uint32_t offset) const { return LocalTensor({At(offset), address_.end}); }

    template <typename U>
    LocalTensor<U> ReinterpretCast() const {
        return LocalTensor<U>(address_);
    }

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
    uint8_t* At(uint32_t index) const {
        return address_.at + uint64_t{index} * sizeof(T) / (std::is_same_v<T, int4b_t> ? 2 : 1);
    }

    mindspeed_sim::LocalAddress address_;
};

template <typename T>
class GlobalTensor {
    using Site = mindspeed_sim::Site;

public:
    void SetGlobalBuffer(T* buffer) { data_ = reinterpret_cast<uint8_t*>(buffer); }

    GlobalTensor operator[](uint64_t offset) const {
        GlobalTensor tail;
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
