// A launch's use of global memory: that it stays inside its tensors, and that nothing races.
#pragma once

#include <deque>
#include <map>
#include <tuple>

#include "ordering.h"
#include "sim/launch.h"

namespace mindspeed_sim {

class GlobalMemory {
public:
    explicit GlobalMemory(const Launch& launch) : launch_(launch), epochs_(launch.blocks) {}

    // Both return whether the bytes held values: an input's, or ones that were written before.
    bool Read(const uint8_t* at, int64_t bytes, const Access& access, const Ordering& ordering);
    bool Write(const uint8_t* at, int64_t bytes, const Access& access, const Ordering& ordering);
    // The same for an atomic copy or an uncached scalar access, which does not race with another such.
    bool Share(const uint8_t* at, int64_t bytes, bool write, const Access& access, const Ordering& ordering);
    // A scalar read, which finds its line in the core's cache from the second time on. No copy brings that up to date.
    bool ReadCached(const uint8_t* at, int64_t bytes, const Access& access, const Ordering& ordering);
    // These bytes of the last write were junk.
    void Spoil(const uint8_t* at, int64_t bytes, const Access& access) { Record(writes_, at, bytes, access, false); }
    void Apply(const BlockSignal& signal, uint32_t block);
    // Another block runs next.
    void EndTurn();

private:
    struct Span {
        const uint8_t* end;
        Access access;
        bool holdsValues;
        // How many signals its block had set by then.
        uint32_t epoch;
        // How many lines the launch's scalar reads had fetched by then.
        size_t fetches;
    };
    // Disjoint spans by their start, each with the latest access to it.
    using Spans = std::map<const uint8_t*, Span>;

    const Argument* Find(const uint8_t* at, int64_t bytes, bool writable) const;
    [[noreturn]] void FailOutside(const uint8_t* at, int64_t bytes, const Access& access) const;
    int64_t RequireOrder(const Spans& spans, const uint8_t* at, int64_t bytes, const char* name, const Access& access,
                         const Ordering& ordering) const;
    const Argument& Output(const uint8_t* at, int64_t bytes, const Access& access) const;
    void RequireReadsOver(const uint8_t* at, int64_t bytes, const char* name, const Access& access,
                          const Ordering& ordering) const;
    bool RequireWritesOver(const uint8_t* at, int64_t bytes, const char* name, const Access& access,
                           const Ordering& ordering) const;
    uint32_t Epoch(uint32_t knower, uint32_t block) const {
        return epochs_[knower].empty() ? 0 : epochs_[knower][block];
    }
    void Record(Spans& spans, const uint8_t* at, int64_t bytes, const Access& access, bool holdsValues = true) const {
        Record(spans, at, {at + bytes, access, holdsValues, Epoch(access.block, access.block), fetched_.size()});
    }
    static void Record(Spans& spans, const uint8_t* at, const Span& latest);

    const Launch& launch_;
    Spans writes_;
    // Only reads of what the launch may also write. One core's would hide those of another.
    Spans ownReads_[kGroupCores];
    Spans earlierReads_;
    // By block.
    std::map<uint32_t, Spans> sharedWrites_;
    // By block, member and line: how many fetches came before this one. Only lines that the launch may write.
    std::map<std::tuple<uint32_t, uint32_t, uintptr_t>, size_t> fetched_;
    // For each block, how many signals of each block it knows to have been set. Empty until it has any to do with one.
    std::vector<std::vector<uint32_t>> epochs_;
    std::map<uint32_t, std::deque<std::vector<uint32_t>>> mailboxes_;
};

}  // namespace mindspeed_sim
