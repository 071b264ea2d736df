// Spreads work over PyTorch's intra-op threads.
#pragma once

#include <cstdint>
#include <functional>

namespace mindspeed_sim {

// Calls work(begin, end) on disjoint ranges that cover [0, count), and passes on an exception.
void ParallelFor(int64_t count, const std::function<void(int64_t, int64_t)>& work);

}  // namespace mindspeed_sim
