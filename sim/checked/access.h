// One instruction's place in its core's program, for the checks that compare two of them.
#pragma once

#include <cstdint>
#include <string>

#include "core/footprint.h"

namespace mindspeed_sim {

struct Access {
    const char* name;
    Site site;
    Pipe pipe;
    uint32_t block = 0;
    uint32_t member = 0;
    // Counts the pipe's instructions, from 1.
    uint32_t order = 0;

    std::string Describe() const { return std::string(name) + " at " + site.file + ":" + std::to_string(site.line); }

    [[noreturn]] void Fail(const std::string& what) const { Fault((std::string(name) + ": " + what).c_str(), site); }

    void RequireField(const char* field, int64_t value, int64_t least, int64_t most) const {
        if (value >= least && value <= most) return;
        Fail("field out of range: " + std::string(field) + " is " + std::to_string(value) + ", and takes " +
             std::to_string(least) + " to " + std::to_string(most));
    }
};

}  // namespace mindspeed_sim
