// Lays out the named regions of a direct launch's workspace.
#pragma once

#include <vector>

#include "direct.h"
#include "op_kernel/common/cube/region.h"

namespace mindspeed_ops {

class Workspace {
public:
    explicit Workspace(int64_t blocks) : blocks_(blocks) {}

    // Slots start on whole lines of the L2 cache, where copies reach their full rate.
    Workspace& Add(Region& region, int64_t slots, int64_t slotBytes) {
        region = {static_cast<uint64_t>(bytes_), static_cast<uint32_t>(slots),
                  static_cast<uint32_t>(CeilDiv(slotBytes, kCacheLineBytes) * kCacheLineBytes)};
        bytes_ += blocks_ * slots * region.slotBytes;
        regions_.push_back(&region);
        return *this;
    }

    // Gives each region its address, and returns that of the whole.
    uint64_t Allocate(DirectCall& call, const Tensor& like) const {
        const uint64_t address = call.Writes("the workspace", Output(like, {bytes_}, at::kByte));
        for (Region* region : regions_) region->address += address;
        return address;
    }

private:
    int64_t blocks_;
    int64_t bytes_ = 0;
    std::vector<Region*> regions_;
};

}  // namespace mindspeed_ops
