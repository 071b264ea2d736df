// Every number of the estimate, with its source.
//
//   manual:  Huawei's AscendC manual, for the Atlas A2.
//   fitted:  to timings that Huawei publishes with its samples. tests/sim/test_calibration.py lists them.
//   assumed: no figure is published.
#pragma once

#include <cstdint>

namespace mindspeed_sim::estimate {

// manual, "theoretical performance of vector instructions": cycles for one repeat of floats.
constexpr double kSimpleCycles = 1;
constexpr double kSlowCycles = 2;  // Exp, Ln, Sqrt, MulAddDst, GatherMask
constexpr double kReduceCycles = 7;
constexpr double kGatherCycles = 64.0 / 5;
constexpr double kGatherbCycles = 3;
// Measured by pto-isa on a 910B3, where the manual says 2.
constexpr double kDivCycles = 4;
// manual, the same table: for each entry of Sort32 or MrgSort.
constexpr double kSortCyclesPerEntry = 0.5;

// manual, "avoiding bank conflicts": blocks go round 16 bank groups, and each 64 KiB has its own bank in each group.
constexpr int64_t kBankGroups = 16;
constexpr int64_t kBankSpanBytes = 64 * 1024;

// fitted: the add sample's vector times leave 22 to 23 cycles an instruction, at 32, 127 and 128 repeats.
constexpr double kVectorStartCycles = 22;

// fitted: 1208 MB that miss the cache take 828 us in long bursts, and bursts of 128 bytes take 11% longer.
constexpr double kMemoryBytesPerNs = 1500;
constexpr double kBurstOverheadBytes = 16;

// A burst pays for all of each sector that it touches. fitted: one that starts inside a block pays for whole lines,
// since rows of 12287 halves take 1.3 times as long in bursts of four lines, and 1.9 times in bursts of one.
constexpr int64_t kSectorBytes = 128;
constexpr int64_t kLineBytes = 512;

// assumed: what one pipe of one core can move.
constexpr double kCoreBytesPerCycle = 64;
// fitted, given that rate: a core takes 11 ns for each copy of 128 bytes.
constexpr double kCopyStartCycles = 18;
// fitted, given that rate: on one core, MTE2 takes 379 ns for two copies of 8 KiB, and MTE3 159 ns for one.
constexpr double kReadLatencyNs = 213;
constexpr double kWriteLatencyNs = 76;

// fitted: the copy sample's tasks outlast their mean core by this or more.
constexpr double kLaunchNs = 6000;

// assumed: the add sample's scalar unit spends 2 to 5 cycles an instruction, and our kernels compute more addresses.
constexpr double kIssueCycles = 10;
// assumed: how far the scalar unit can run ahead of a pipe, and the line of its cache.
constexpr uint32_t kQueueDepth = 32;
constexpr int64_t kScalarLineBytes = 64;

}  // namespace mindspeed_sim::estimate
