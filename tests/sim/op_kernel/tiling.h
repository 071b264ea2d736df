#pragma once

#include <cstdint>

struct BugTiling {
    uint32_t planted;
};

struct AddTiling {
    int64_t elements;
    int64_t copyElements;
    int64_t buffers;
    int64_t skewBytes;
    bool isHalf;
};
