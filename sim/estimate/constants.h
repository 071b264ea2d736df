// Every number of the estimate, with its source.
//
//   manual:  Huawei's AscendC manual, for the Atlas A2.
//   fitted:  to the timings that Huawei publishes with its add_high_performance sample, on a 910B1.
//   assumed: no figure is published.
#pragma once

#include <cstdint>

namespace mindspeed_sim::estimate {

// manual, "theoretical performance of vector instructions": cycles for one repeat of floats.
constexpr double kSimpleCycles = 1;
constexpr double kSlowCycles = 2;  // Div, Exp, Ln, Sqrt, MulAddDst
constexpr double kReduceCycles = 7;
constexpr double kGatherCycles = 64.0 / 5;
// manual, the same table: for each entry of Sort32 or MrgSort.
constexpr double kSortCyclesPerEntry = 0.5;

// manual, "avoiding bank conflicts": blocks go round 16 bank groups, and each 64 KiB has its own bank in each group.
constexpr int64_t kBankGroups = 16;
constexpr int64_t kBankSpanBytes = 64 * 1024;

// fitted: the sample's vector times leave 22 to 23 cycles an instruction, at 32, 127 and 128 repeats.
constexpr double kVectorStartCycles = 22;

// fitted, as a pair: 306.6 us with copies of 8 KiB, and 268.5 us with copies of 32 KiB.
constexpr double kMemoryBytesPerNs = 1590;
constexpr double kCopyOverheadBytes = 1640;

// manual, "512-byte alignment": at worst, unaligned copies reach 70% of the rate. There a burst spans twice its lines.
constexpr int64_t kLineBytes = 512;
constexpr double kUnusedLineShare = 1 / 0.7 - 1;

// assumed: what one pipe of one core can move.
constexpr double kCoreBytesPerCycle = 64;
// fitted, given that rate: on one core, MTE2 takes 379 ns for two copies of 8 KiB, and MTE3 159 ns for one.
constexpr double kReadLatencyNs = 213;
constexpr double kWriteLatencyNs = 76;

// fitted: the smallest gap between the sample's task duration and its cores' time, on 48 cores.
constexpr double kLaunchNs = 2500;

// assumed: the sample's scalar unit spends 2 to 5 cycles an instruction, and our kernels compute more addresses.
constexpr double kIssueCycles = 10;
// assumed: how far the scalar unit can run ahead of a pipe, and the line of its cache.
constexpr uint32_t kQueueDepth = 32;
constexpr int64_t kScalarLineBytes = 64;

}  // namespace mindspeed_sim::estimate
