// Spreads work over PyTorch's intra-op threads.
#pragma once

#include <cstdint>
#include <functional>

namespace mindspeed_sim {

// Calls work once for each index below count, and passes on an exception.
void ParallelFor(int64_t count, const std::function<void(int64_t)>& work);

}  // namespace mindspeed_sim
