// What runs one line of a table of calls, in a kernel of its own.
#pragma once

#include <map>
#include <stdexcept>
#include <string>

#include "kernel_operator.h"

using namespace AscendC;

constexpr uint32_t kBytes = 4096;

template <typename To, typename From>
LocalTensor<To> As(const LocalTensor<From>& tensor) {
    return tensor.template ReinterpretCast<To>();
}

using Call = void (*)(const LocalTensor<uint8_t>* tensors, const int64_t* numbers);
inline std::map<std::pair<std::string, mindspeed_sim::Element>, Call> calls;

template <typename Body, typename... T>
bool Register(const char* name, Body body, void (*)(T...)) {
    static const Body kept = body;
    const auto add = [name](auto type) {
        using Type = decltype(type);
        calls[{name, mindspeed_sim::ElementOf<Type>()}] = [](const LocalTensor<uint8_t>* all, const int64_t* n) {
            kept(Type{}, As<Type>(all[0]), As<Type>(all[1]), As<Type>(all[2]), As<Type>(all[3]), n[0], n[1], n[2]);
        };
    };
    return (add(T{}), ...), true;
}

#define JOINED(a, b) a##b
#define UNIQUE(line) JOINED(line_, line)
// `types` is a list in parentheses. The statements run with T as each of them.
#define CALL(name, types, ...)                                                              \
    const bool UNIQUE(__LINE__) = Register(                                                 \
        name,                                                                               \
        [](auto type, auto a, auto b, auto y, auto junk, int64_t i, int64_t j, int64_t k) { \
            using T [[maybe_unused]] = decltype(type);                                      \
            __VA_ARGS__;                                                                    \
        },                                                                                  \
        static_cast<void(*) types>(nullptr))

inline void RunCall(Call call, uint8_t* const* memory, const int64_t* numbers) {
    TPipe pipe;
    LocalTensor<uint8_t> tensors[4];
    GlobalTensor<uint8_t> global;
    for (int index = 0; index < 4; ++index) {
        TBuf<> buffer;
        pipe.InitBuffer(buffer, kBytes);
        tensors[index] = buffer.Get<uint8_t>();
        if (index == 3) break;
        global.SetGlobalBuffer(memory[index]);
        DataCopyPad(tensors[index], global, {1, kBytes, 0, 0, 0}, {});
    }
    PipeBarrier<PIPE_ALL>();
    call(tensors, numbers);
    PipeBarrier<PIPE_ALL>();
    global.SetGlobalBuffer(memory[3]);
    DataCopyPad(global, tensors[2], {1, kBytes, 0, 0, 0});
}

// `memory` holds a, b, y and the result. Returns the fault's message, or an empty one.
extern "C" MINDSPEED_SIM_API const char* mindspeed_sim_call(const char* name, mindspeed_sim::Element type,
                                                            uint8_t* memory, const int64_t* numbers) {
    static std::string message;
    std::vector<mindspeed_sim::Argument> arguments;
    for (const char* argument : {"a", "b", "y", "result"})
        arguments.push_back({argument, memory + arguments.size() * kBytes, kBytes, arguments.size() == 3});
    try {
        const Call call = calls.at({name, type});
        mindspeed_sim::Run({name, [&](uint8_t* const* all) { RunCall(call, all, numbers); }, arguments, 1, 0});
        return "";
    } catch (const std::exception& error) {
        return (message = error.what()).c_str();
    }
}
