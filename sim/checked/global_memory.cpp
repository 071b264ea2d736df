#include "global_memory.h"

namespace mindspeed_sim {

const Argument* GlobalMemory::Find(const uint8_t* at, int64_t bytes, bool writable) const {
    for (const Argument& argument : launch_.arguments) {
        if (argument.writable == writable && at >= argument.data + argument.reserved &&
            at + bytes <= argument.data + argument.bytes) {
            return &argument;
        }
    }
    return nullptr;
}

void GlobalMemory::FailOutside(const uint8_t* at, int64_t bytes, const Access& access) const {
    for (const Argument& argument : launch_.arguments) {
        if (at + bytes <= argument.data || at > argument.data + argument.bytes || argument.bytes == 0) continue;
        const int64_t first = at - argument.data;
        access.Fail("access outside a tensor: bytes " + std::to_string(first) + " to " + std::to_string(first + bytes) +
                    " of " + argument.name + ", where the kernel may use " + std::to_string(argument.reserved) +
                    " to " + std::to_string(argument.bytes));
    }
    access.Fail("access outside a tensor: the address lies in no argument of the kernel");
}

// Returns how many of the bytes the spans cover with values.
int64_t GlobalMemory::RequireOrder(const Spans& spans, const uint8_t* at, int64_t bytes, const char* name,
                                   const Access& access, const Ordering& ordering) const {
    int64_t covered = 0;
    for (auto span = spans.lower_bound(at + bytes); span != spans.begin() && (--span)->second.end > at;) {
        const Access& earlier = span->second.access;
        if (earlier.block == access.block) {
            ordering.RequireOrder(earlier, access, name);
        } else if (span->second.epoch >= Epoch(access.block, earlier.block)) {
            access.Fail("race between cores: core " + std::to_string(earlier.block) + " uses the same bytes of " +
                        name + " in " + earlier.Describe());
        }
        if (span->second.holdsValues) covered += std::min(span->second.end, at + bytes) - std::max(span->first, at);
    }
    return covered;
}

void GlobalMemory::Record(Spans& spans, const uint8_t* at, const Span& latest) {
    const uint8_t* end = latest.end;
    auto next = spans.lower_bound(at);
    if (next != spans.end() && next->first == at && next->second.end == end) return void(next->second = latest);
    if (next != spans.begin() && std::prev(next)->second.end > at) {
        Span& before = std::prev(next)->second;
        if (before.end > end) next = spans.emplace_hint(next, end, before);
        before.end = at;
    }
    for (; next != spans.end() && next->first < end; next = spans.erase(next)) {
        if (next->second.end > end) spans.emplace_hint(std::next(next), end, next->second);
    }
    spans.emplace_hint(next, at, latest);
}

bool GlobalMemory::Read(const uint8_t* at, int64_t bytes, const Access& access, const Ordering& ordering) {
    // An argument that changes in place is both.
    const Argument* input = Find(at, bytes, false);
    const Argument* output = Find(at, bytes, true);
    if (input == nullptr && output == nullptr) FailOutside(at, bytes, access);
    if (output == nullptr) return true;
    Record(ownReads_[access.member], at, bytes, access);
    return RequireWritesOver(at, bytes, output->name, access, ordering) || input != nullptr;
}

bool GlobalMemory::ReadCached(const uint8_t* at, int64_t bytes, const Access& access, const Ordering& ordering) {
    constexpr uintptr_t kLineBytes = 64;
    const bool holdsValues = Read(at, bytes, access, ordering);
    if (Find(at, bytes, true) == nullptr) return holdsValues;
    const std::tuple line(access.block, access.member, reinterpret_cast<uintptr_t>(at) / kLineBytes);
    const size_t fetch = fetched_.emplace(line, fetched_.size()).first->second;
    const auto requireFresh = [&](const Spans& writes) {
        for (auto span = writes.lower_bound(at + bytes); span != writes.begin() && (--span)->second.end > at;) {
            if (span->second.fetches > fetch)
                access.Fail("stale cache: this core read the line before " + span->second.access.Describe());
        }
    };
    requireFresh(writes_);
    for (const auto& [block, writes] : sharedWrites_) requireFresh(writes);
    return holdsValues;
}

const Argument& GlobalMemory::Output(const uint8_t* at, int64_t bytes, const Access& access) const {
    if (const Argument* output = Find(at, bytes, true)) return *output;
    if (const Argument* input = Find(at, bytes, false)) access.Fail(std::string("a write to the input ") + input->name);
    FailOutside(at, bytes, access);
}

void GlobalMemory::RequireReadsOver(const uint8_t* at, int64_t bytes, const char* name, const Access& access,
                                    const Ordering& ordering) const {
    for (const Spans& reads : ownReads_) RequireOrder(reads, at, bytes, name, access, ordering);
    RequireOrder(earlierReads_, at, bytes, name, access, ordering);
}

// Returns whether they left values in all the bytes.
bool GlobalMemory::RequireWritesOver(const uint8_t* at, int64_t bytes, const char* name, const Access& access,
                                     const Ordering& ordering) const {
    int64_t covered = RequireOrder(writes_, at, bytes, name, access, ordering);
    for (const auto& [block, writes] : sharedWrites_)
        covered += RequireOrder(writes, at, bytes, name, access, ordering);
    return covered >= bytes;
}

bool GlobalMemory::Write(const uint8_t* at, int64_t bytes, const Access& access, const Ordering& ordering) {
    const char* name = Output(at, bytes, access).name;
    const bool written = RequireWritesOver(at, bytes, name, access, ordering);
    RequireReadsOver(at, bytes, name, access, ordering);
    Record(writes_, at, bytes, access);
    return written || Find(at, bytes, false) != nullptr;
}

bool GlobalMemory::Share(const uint8_t* at, int64_t bytes, bool write, const Access& access, const Ordering& ordering) {
    const bool input = Find(at, bytes, false) != nullptr;
    if (!write && input && Find(at, bytes, true) == nullptr) return true;
    const char* name = Output(at, bytes, access).name;
    const bool written = RequireOrder(writes_, at, bytes, name, access, ordering) == bytes;
    if (write) {
        RequireReadsOver(at, bytes, name, access, ordering);
        // An atomic copy needs values to be there already.
        Record(sharedWrites_[access.block], at, bytes, access, access.pipe == Pipe::kScalar);
    }
    return written || input;
}

void GlobalMemory::Apply(const BlockSignal& signal, uint32_t block) {
    std::vector<uint32_t>& known = epochs_[block];
    known.resize(launch_.blocks);
    auto& posts = mailboxes_[signal.mailbox];
    if (signal.set) {
        ++known[block];
        return posts.push_back(known);
    }
    for (size_t other = 0; other < known.size(); ++other) known[other] = std::max(known[other], posts.front()[other]);
    posts.pop_front();
}

void GlobalMemory::EndTurn() {
    for (Spans& reads : ownReads_) {
        for (const auto& [start, span] : reads) Record(earlierReads_, start, span);
        reads.clear();
    }
}

}  // namespace mindspeed_sim
