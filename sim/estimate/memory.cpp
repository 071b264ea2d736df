#include "memory.h"

#include <algorithm>
#include <limits>

#include "constants.h"

namespace mindspeed_sim::estimate {

Cache::Cache(int64_t memoryBytes, int64_t cacheBytes)
    : sectors_(memoryBytes / kSectorBytes + 1), capacity_(cacheBytes / kSectorBytes), clock_(capacity_) {}

int64_t Cache::Touch(const Transfer& transfer) {
    int64_t missed = 0;
    for (int64_t burst = 0; burst < transfer.bursts; ++burst) {
        const int64_t begin = transfer.address + burst * transfer.pitch;
        const int64_t end = begin + transfer.bytes;
        for (int64_t at = begin / kSectorBytes * kSectorBytes; at < end; at += kSectorBytes) {
            // Only a kernel that checked mode would stop goes outside its arguments.
            Sector& sector = sectors_[std::min<size_t>(at / kSectorBytes, sectors_.size() - 1)];
            const bool present = clock_ - sector.usedAt < capacity_;
            const bool dirty = present && sector.dirty;
            if (transfer.write ? !dirty : !present) missed += std::min(end, at + kSectorBytes) - std::max(begin, at);
            clock_ += !present;
            sector.usedAt = clock_;
            sector.dirty = dirty || transfer.write;
        }
    }
    return missed;
}

double Channel::Rate() const {
    return std::min(coreBytesPerNs_, bytesPerNs_ / std::max<size_t>(moving_.size(), 1));
}

double Channel::NextEndNs() const {
    return moving_.empty() ? std::numeric_limits<double>::infinity() : now_ + (moving_.top().key - served_) / Rate();
}

double Channel::NextEventNs() const {
    return std::max(now_, waiting_.empty() ? NextEndNs() : std::min(waiting_.top().key, NextEndNs()));
}

bool Channel::Step(Copy& ended) {
    const bool starts = !waiting_.empty() && waiting_.top().key < NextEndNs();
    const double next = NextEventNs();
    served_ += (next - now_) * Rate();
    now_ = next;
    Heap& heap = starts ? waiting_ : moving_;
    ended = heap.top();
    heap.pop();
    if (starts) moving_.push({served_ + ended.load, ended.load, ended.core, ended.pipe});
    return !starts;
}

}  // namespace mindspeed_sim::estimate
