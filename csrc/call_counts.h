// How often each kernel has been called on real tensors, for the summary at the end of a run.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <string>

namespace mindspeed_ops {

// It is never destroyed, since another thread may still run a backward while the process exits.
inline std::map<std::string, std::atomic<int64_t>>& CallCounts() {
    static auto& counts = *new std::map<std::string, std::atomic<int64_t>>;
    return counts;
}

}  // namespace mindspeed_ops
