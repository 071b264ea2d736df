// Global memory as the estimate sees it: an L2 cache in front of HBM, each with a bandwidth that all cores share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <queue>
#include <vector>

namespace mindspeed_sim::estimate {

// One copy. Its address counts from the start of the launch's arguments, laid one after another.
struct Transfer {
    int64_t address;
    int64_t bursts;
    int64_t bytes;
    int64_t pitch;
    bool write;
    bool fractal;
    // The bytes of bandwidth that it takes up.
    float load;
};

// It starts each launch empty, and a sector stays until the cache's size in others has come in since its last use.
// A write misses when it makes a sector dirty, since HBM will have to take that sector in the end.
class Cache {
public:
    Cache(int64_t memoryBytes, int64_t cacheBytes);

    // Returns how many of the transfer's bytes miss.
    int64_t Touch(const Transfer& transfer);

private:
    struct Sector {
        uint32_t usedAt : 31;
        uint32_t dirty : 1;
    };

    std::vector<Sector> sectors_;
    uint32_t capacity_;
    // Counts the sectors that have come in. It starts high enough that an unused sector is absent.
    uint32_t clock_;
};

// Copies that are under way share the bandwidth equally, so one count of bytes served tells how far each has got.
class Channel {
public:
    struct Copy {
        double key;
        double load;
        size_t core;
        int pipe;

        bool operator>(const Copy& other) const { return key > other.key; }
    };

    Channel(double bytesPerNs, double coreBytesPerNs) : bytesPerNs_(bytesPerNs), coreBytesPerNs_(coreBytesPerNs) {}

    bool Idle() const { return waiting_.empty() && moving_.empty(); }
    void Request(double startNs, double load, size_t core, int pipe) { waiting_.push({startNs, load, core, pipe}); }

    // When a copy next starts or ends. Infinity if none will.
    double NextEventNs() const;
    // Moves on to that time. True if a copy has ended, which is then in `ended`.
    bool Step(Copy& ended);

private:
    using Heap = std::priority_queue<Copy, std::vector<Copy>, std::greater<>>;

    double Rate() const;
    double NextEndNs() const;

    double bytesPerNs_;
    double coreBytesPerNs_;
    double now_ = 0;
    double served_ = 0;
    // By start time, and by the count of bytes served at which each ends.
    Heap waiting_;
    Heap moving_;
};

}  // namespace mindspeed_sim::estimate
