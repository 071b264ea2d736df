// The estimate's numbers for the cube core and the L2 cache. Beside the sources that constants.h names:
//
//   platform: the 910B1's file in CANN's platform_config.
//   fitted:   here, to the timings that Huawei publishes with its matmul samples, for 8192 cubed.
#pragma once

#include <cstdint>

namespace mindspeed_sim::estimate {

// manual, "theoretical performance of cube instructions": one fractal product a cycle, and these rates out of L1.
constexpr double kL0ABytesPerCycle = 256;
constexpr double kL0BBytesPerCycle = 128;
// fitted: the cube is busy for 522 cycles on a product of 512, and MTE1 for 430 on five loads of 320 in all.
constexpr double kMultiplyStartCycles = 10;
constexpr double kLoadStartCycles = 22;

// Huawei's matmul samples give this as the L2 cache's peak.
constexpr double kCacheBytesPerNs = 5000;
// platform: what a cube core reads from L2. All other copies keep to kCoreBytesPerCycle.
constexpr double kCubeCacheBytesPerCycle = 110;
// fitted: what Nd2Nz takes of those rates for each byte, so that MTE2 is busy for as long as in the samples.
constexpr double kFractalCopyCost = 1.22;
// fitted, to the copy sample: the same for what comes from HBM.
constexpr double kFractalMissCost = 1.07;
// fitted, to the ping-pong of pto-kernels from the cube to the vector cores: how long a flag takes to reach another.
constexpr double kCrossCoreNs = 290;

}  // namespace mindspeed_sim::estimate
