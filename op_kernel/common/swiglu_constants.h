#pragma once

namespace mindspeed_ops {

struct SwigluConstants {
    float alpha;
    // It is infinite where nothing is clipped.
    float limit;
    float upBias;
};

}  // namespace mindspeed_ops
