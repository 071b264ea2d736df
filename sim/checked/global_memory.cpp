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
                                   const Access& access, const Ordering& ordering) {
    int64_t covered = 0;
    for (auto span = spans.lower_bound(at + bytes); span != spans.begin() && (--span)->second.end > at;) {
        const Access& earlier = span->second.access;
        if (earlier.block != access.block) {
            access.Fail("race between cores: core " + std::to_string(earlier.block) + " uses the same bytes of " +
                        name + " in " + earlier.Describe());
        }
        ordering.RequireOrder(earlier, access, name);
        if (span->second.holdsValues) covered += std::min(span->second.end, at + bytes) - std::max(span->first, at);
    }
    return covered;
}

void GlobalMemory::Record(Spans& spans, const uint8_t* at, int64_t bytes, const Access& access, bool holdsValues) {
    const uint8_t* end = at + bytes;
    for (const uint8_t* cut : {at, end}) {
        auto span = spans.lower_bound(cut);
        if (span == spans.begin() || (--span)->second.end <= cut) continue;
        spans.emplace(cut, span->second);
        span->second.end = cut;
    }
    spans.erase(spans.lower_bound(at), spans.lower_bound(end));
    spans.emplace(at, Span{end, access, holdsValues});
}

bool GlobalMemory::Read(const uint8_t* at, int64_t bytes, const Access& access, const Ordering& ordering) {
    // An argument that changes in place is both.
    const Argument* input = Find(at, bytes, false);
    const Argument* output = Find(at, bytes, true);
    if (input == nullptr && output == nullptr) FailOutside(at, bytes, access);
    if (output == nullptr) return true;
    Record(ownReads_[access.member], at, bytes, access);
    return RequireOrder(writes_, at, bytes, output->name, access, ordering) == bytes || input != nullptr;
}

bool GlobalMemory::Write(const uint8_t* at, int64_t bytes, const Access& access, const Ordering& ordering) {
    const Argument* output = Find(at, bytes, true);
    if (output == nullptr) {
        if (const Argument* input = Find(at, bytes, false))
            access.Fail(std::string("a write to the input ") + input->name);
        FailOutside(at, bytes, access);
    }
    const bool written = RequireOrder(writes_, at, bytes, output->name, access, ordering) == bytes;
    for (const Spans& reads : ownReads_) RequireOrder(reads, at, bytes, output->name, access, ordering);
    RequireOrder(earlierReads_, at, bytes, output->name, access, ordering);
    Record(writes_, at, bytes, access);
    return written || Find(at, bytes, false) != nullptr;
}

void GlobalMemory::EndBlock() {
    for (Spans& reads : ownReads_) {
        for (const auto& [start, span] : reads) Record(earlierReads_, start, span.end - start, span.access);
        reads.clear();
    }
}

}  // namespace mindspeed_sim
