// A launch's use of global memory: that it stays inside its tensors, and that nothing races.
#pragma once

#include <map>

#include "ordering.h"
#include "sim/launch.h"

namespace mindspeed_sim {

class GlobalMemory {
public:
    explicit GlobalMemory(const Launch& launch) : launch_(launch) {}

    // Both return whether the bytes held values: an input's, or ones that this block wrote.
    bool Read(const uint8_t* at, int64_t bytes, const Access& access, const Ordering& ordering);
    bool Write(const uint8_t* at, int64_t bytes, const Access& access, const Ordering& ordering);
    // These bytes of the last write were junk.
    void Spoil(const uint8_t* at, int64_t bytes, const Access& access) { Record(writes_, at, bytes, access, false); }
    void EndBlock();

private:
    struct Span {
        const uint8_t* end;
        Access access;
        bool holdsValues;
    };
    // Disjoint spans by their start, each with the latest access to it.
    using Spans = std::map<const uint8_t*, Span>;

    const Argument* Find(const uint8_t* at, int64_t bytes, bool writable) const;
    [[noreturn]] void FailOutside(const uint8_t* at, int64_t bytes, const Access& access) const;
    static int64_t RequireOrder(const Spans& spans, const uint8_t* at, int64_t bytes, const char* name,
                                const Access& access, const Ordering& ordering);
    static void Record(Spans& spans, const uint8_t* at, int64_t bytes, const Access& access, bool holdsValues = true);

    const Launch& launch_;
    Spans writes_;
    // Only reads of what the launch may also write. One core's would hide those of another.
    Spans ownReads_[kGroupCores];
    Spans earlierReads_;
};

}  // namespace mindspeed_sim
