// The copies that do more than move bytes.
#pragma once

#include "sim/launch.h"

namespace mindspeed_sim {

// The outputs of a launch that are too large to stay in a CPU's cache, and that its kernel is unlikely to read.
class StreamedOutputs {
public:
    explicit StreamedOutputs(const Launch& launch);

    bool Take(const CopyInstruction& copy) const;

private:
    std::vector<const Argument*> outputs_;
};

// Lets other threads see what this one has streamed.
inline void FinishStreaming() {
#if defined(__x86_64__)
    __builtin_ia32_sfence();
#endif
}

void CopyWithPadding(const CopyInstruction& copy, const Core& core);
void CopyAtomically(const CopyInstruction& copy, Atomic atomic);

}  // namespace mindspeed_sim
