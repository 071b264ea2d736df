#include "cost.h"

#include "constants.h"
#include "core/footprint.h"

namespace mindspeed_sim::estimate {
namespace {

double CyclesPerRepeat(const VectorInstruction& in) {
    // The slow units take as many halves a cycle as floats.
    const double length = LanesPerRepeat(in) / 64.0;
    switch (in.op) {
        case VectorOp::kDiv:
            return kDivCycles * length;
        case VectorOp::kExp:
        case VectorOp::kLn:
        case VectorOp::kSqrt:
            return kSlowCycles * length;
        case VectorOp::kMulAddDst:
            return kSlowCycles;
        case VectorOp::kWholeReduceSum:
        case VectorOp::kWholeReduceMax:
        case VectorOp::kWholeReduceMin:
            return kReduceCycles;
        case VectorOp::kBlockReduceSum:
        case VectorOp::kBlockReduceMax:
        case VectorOp::kBlockReduceMin:
            return in.dst.type == Element::kFloat16 ? kReduceCycles : kSimpleCycles;
        case VectorOp::kGather:
            return kGatherCycles * length;
        case VectorOp::kGatherb:
            return kGatherbCycles;
        // It goes through its scratch space.
        case VectorOp::kTransposeImage:
            return 2 * kSimpleCycles;
        default:
            return kSimpleCycles;
    }
}

// The distinct blocks that one repeat reads, or writes.
struct Blocks {
    int64_t index[2 * kBlocksPerRepeat];
    int count = 0;
    int inGroup[kBankGroups] = {};

    void Add(const Footprint& footprint, int64_t repeat, const uint8_t* unifiedBuffer) {
        for (int64_t byte = 0; !footprint.Empty() && byte < footprint.bytes; byte += kBlockBytes) {
            const int64_t block = (footprint.At(repeat, byte) - unifiedBuffer) / kBlockBytes;
            if (inGroup[block % kBankGroups] > 0 && std::find(index, index + count, block) != index + count) continue;
            index[count++] = block;
            ++inGroup[block % kBankGroups];
        }
    }

    int Busiest() const { return *std::max_element(inGroup, inGroup + kBankGroups); }
};

// A bank group serves one read and one write a cycle, and a bank only one of the two. A repeat writes while the
// next one reads.
int ConflictCycles(const Footprints& all, int64_t repeat, const uint8_t* unifiedBuffer) {
    Blocks reads;
    Blocks writes;
    reads.Add(all.src0, repeat, unifiedBuffer);
    reads.Add(all.src1, repeat, unifiedBuffer);
    writes.Add(all.dst, repeat - (repeat > 0), unifiedBuffer);
    const int cycles = std::max(reads.Busiest(), writes.Busiest());
    if (cycles > 1 || repeat == 0) return cycles;
    constexpr int64_t kSpanBlocks = kBankSpanBytes / kBlockBytes;
    for (int w = 0; w < writes.count; ++w) {
        for (int r = 0; r < reads.count; ++r) {
            const int64_t read = reads.index[r];
            const int64_t written = writes.index[w];
            if (read != written && (read - written) % kBankGroups == 0 && read / kSpanBlocks == written / kSpanBlocks)
                return 2;
        }
    }
    return 1;
}

}  // namespace

double VectorCycles(const VectorInstruction& in, const uint8_t* unifiedBuffer) {
    Footprints all = FootprintsOf(in);
    if (in.op == VectorOp::kGatherMask)
        return kVectorStartCycles +
               kSlowCycles * in.repeats * ((in.lanes + LanesPerRepeat(in) - 1) / LanesPerRepeat(in));
    if (in.blocks) return kVectorStartCycles + kSimpleCycles * in.repeats * kListedBlocks / kBlocksPerRepeat;
    if (all.dst.Empty()) return kVectorStartCycles;
    if (IsSort(in.op)) return kVectorStartCycles + kSortCyclesPerEntry * in.lanes * in.repeats;
    // CANN makes each block of the first repeat, and each later repeat, with an Adds on the one before.
    if (in.op == VectorOp::kCreateVecIndex) {
        const int64_t blocks = std::min<int64_t>((all.dst.bytes - 1) / kBlockBytes + 1, kBlocksPerRepeat);
        return (kVectorStartCycles + kSimpleCycles) * (blocks + (all.dst.bytes - 1) / kRepeatBytes);
    }
    if (in.op == VectorOp::kGatherb) all.src1 = {};
    int64_t repeats = in.repeats;
    if (in.counted) {
        const int64_t lanes = std::min(in.lanes, LanesPerRepeat(in));
        repeats = (in.lanes + lanes - 1) / lanes;
        for (Footprint* footprint : {&all.dst, &all.src0, &all.src1}) {
            footprint->repeatStep = footprint->bytes = footprint->bytes * lanes / in.lanes;
        }
    }
    // The pattern of conflicts comes round within a few repeats. An odd step sees all of it, and any change of bank.
    constexpr int64_t kSamples = 8;
    const int64_t samples = std::min(repeats, kSamples);
    const int64_t step = std::max<int64_t>((repeats - 1) / kSamples - 1, 0) | 1;
    double cycles = 0;
    for (int64_t sample = 0; sample < samples; ++sample) {
        const int64_t repeat = (repeats > kSamples) + sample * step;
        cycles += std::max<double>(CyclesPerRepeat(in), ConflictCycles(all, repeat, unifiedBuffer));
    }
    // Select first issues an instruction that fills its scratch space.
    return (in.continues ? 0 : kVectorStartCycles * (1 + IsSelect(in.op))) + cycles / samples * repeats;
}

double CopyLoad(const CopyInstruction& copy, const Launch& launch) {
    // A device's allocator starts each tensor on a line, and the host's does not.
    int64_t offset = 0;
    for (const Argument& argument : launch.arguments) {
        if (copy.global >= argument.data && copy.global < argument.data + argument.bytes)
            offset = copy.global - argument.data;
    }
    double load = 0;
    for (int64_t burst = 0; burst < copy.bursts; ++burst, offset += copy.globalPitch) {
        const int64_t unit = offset % kBlockBytes == 0 ? kSectorBytes : kLineBytes;
        load += kBurstOverheadBytes + (offset % unit + copy.bytes + unit - 1) / unit * unit;
    }
    return load;
}

}  // namespace mindspeed_sim::estimate
