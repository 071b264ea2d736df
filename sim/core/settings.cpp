// The process-wide choice of chip and mode, which mindspeed_ops.sim makes.
#include <atomic>

#include "observer.h"
#include "sim/chip.h"

namespace mindspeed_sim {
namespace {

std::atomic<uint32_t> cubeCores = 24;
std::atomic<uint32_t> vectorCores = 48;
std::atomic<uint32_t> megahertz = 1850;
std::atomic<uint32_t> cacheMebibytes = 192;
std::atomic<bool> checked = false;
std::atomic<bool> estimating = false;

}  // namespace

Chip CurrentChip() {
    return {cubeCores, vectorCores, megahertz, cacheMebibytes};
}

std::vector<std::unique_ptr<Observer>> MakeObservers(const Launch& launch) {
    std::vector<std::unique_ptr<Observer>> observers;
    if (checked) observers.push_back(MakeChecker(launch));
    if (estimating) observers.push_back(MakeEstimator(launch));
    return observers;
}

extern "C" MINDSPEED_SIM_API void mindspeed_sim_configure(int cube, int vector, int clock, int cache, int check,
                                                          int estimate) {
    cubeCores = cube;
    vectorCores = vector;
    megahertz = clock;
    cacheMebibytes = cache;
    checked = check != 0;
    estimating = estimate != 0;
}

}  // namespace mindspeed_sim
