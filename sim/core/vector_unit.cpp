// What each vector instruction computes. CPU_CAPABILITY names the instruction set of this build of the file.
#include "vector_unit.h"

#include "vector/arithmetic.h"
#include "vector/cast.h"
#include "vector/compare.h"
#include "vector/copy.h"
#include "vector/integers.h"
#include "vector/move.h"
#include "vector/reduce.h"
#include "vector/sort.h"

namespace mindspeed_sim::CPU_CAPABILITY {
namespace {

void Compute(const VectorInstruction& in, Prefetcher& prefetcher) {
    if (in.lanes <= 0) return;
    if (in.src0.type != Element::kFloat32 && in.op < VectorOp::kCast) {
        if (in.src0.type == Element::kFloat16 && in.op != VectorOp::kAbs) return ComputeHalves(in, prefetcher, Compute);
        if (!IsCompare(in.op)) return ComputeIntegers(in, prefetcher);
    }
    // A lane that the mask leaves out must not turn a sum of -0 into +0.
    constexpr float kNoAddend = -0.0f;
    constexpr auto kSum = [](Vec a, Vec b) { return a + b; };
    constexpr auto kMax = [](Vec a, Vec b) { return Max(a, b); };
    constexpr auto kMin = [](Vec a, Vec b) { return Min(a, b); };
    switch (in.op) {
        case VectorOp::kAdd:
            return MapBinary(in, prefetcher, [](Vec, Vec a, Vec b) { return a + b; });
        case VectorOp::kSub:
            return MapBinary(in, prefetcher, [](Vec, Vec a, Vec b) { return a - b; });
        case VectorOp::kMul:
            return MapBinary(in, prefetcher, [](Vec, Vec a, Vec b) { return a * b; });
        case VectorOp::kDiv:
            return MapBinary(in, prefetcher, [](Vec, Vec a, Vec b) { return a / b; });
        case VectorOp::kMulAddDst:
            return MapBinary(in, prefetcher, [](Vec sum, Vec a, Vec b) { return sum + a * b; });
        case VectorOp::kAdds:
            return MapWithFloat(in, prefetcher, [](Vec value, Vec scalar) { return value + scalar; });
        case VectorOp::kMuls:
            return MapWithFloat(in, prefetcher, [](Vec value, Vec scalar) { return value * scalar; });
        case VectorOp::kMax:
            return MapBinary(in, prefetcher, [](Vec, Vec a, Vec b) { return Max(a, b); });
        case VectorOp::kMin:
            return MapBinary(in, prefetcher, [](Vec, Vec a, Vec b) { return Min(a, b); });
        case VectorOp::kAddRelu:
            return MapBinary(in, prefetcher, [](Vec, Vec a, Vec b) { return Max(a + b, Vec(0.0f)); });
        case VectorOp::kLeakyRelu:
            return MapWithFloat(in, prefetcher, [](Vec value, Vec slope) { return LeakyRelu(value, slope); });
        // Relu's scalar is zero.
        case VectorOp::kRelu:
        case VectorOp::kMaxs:
            return Bound<true>(in, prefetcher);
        case VectorOp::kMins:
            return Bound<false>(in, prefetcher);
        case VectorOp::kAxpy:
            return Axpy(in, prefetcher);
        case VectorOp::kCompare:
        case VectorOp::kCompareScalar:
            return Compare(in, prefetcher);
        case VectorOp::kSelect:
        case VectorOp::kSelectScalar:
            return Select(in, prefetcher);
        case VectorOp::kAbs:
            return MapUnary(in, prefetcher, [](Vec value) { return value.abs(); });
        case VectorOp::kLn:
            return MapUnary(in, prefetcher, [](Vec value) { return value.log(); });
        case VectorOp::kExp:
            return MapStrided(in, in.dst, in.src0, prefetcher, Exponential());
        case VectorOp::kSqrt:
            return MapUnary(in, prefetcher, [](Vec value) { return value.sqrt(); });
        case VectorOp::kRsqrt:
            return MapUnary(in, prefetcher, [](Vec value) { return Coarse(value.rsqrt()); });
        case VectorOp::kReciprocal:
            return MapUnary(in, prefetcher, [](Vec value) { return Coarse(value.reciprocal()); });
        case VectorOp::kCast:
            return Cast(in, prefetcher);
        case VectorOp::kAnd:
        case VectorOp::kOr:
        case VectorOp::kNot:
        case VectorOp::kShiftLeft:
        case VectorOp::kShiftRight:
        case VectorOp::kCopy:
            return ComputeIntegers(in, prefetcher);
        case VectorOp::kDataCopy:
        case VectorOp::kGetCmpMask:
            return void(std::memmove(Data(in.dst), Data(in.src0), in.lanes * ElementBytes(in.dst.type)));
        case VectorOp::kWholeReduceSum:
            return Reduce<1>(in, kNoAddend, kSum);
        case VectorOp::kWholeReduceMax:
            return Reduce<1>(in, -INFINITY, kMax);
        case VectorOp::kWholeReduceMin:
            return Reduce<1>(in, INFINITY, kMin);
        case VectorOp::kBlockReduceSum:
            return Reduce<kBlocksPerRepeat>(in, kNoAddend, kSum);
        case VectorOp::kBlockReduceMax:
            return Reduce<kBlocksPerRepeat>(in, -INFINITY, kMax);
        case VectorOp::kBlockReduceMin:
            return Reduce<kBlocksPerRepeat>(in, INFINITY, kMin);
        case VectorOp::kPairReduceSum:
            return Reduce<kRepeatLanes / 2>(in, kNoAddend, kSum);
        case VectorOp::kSort32:
            return Sort32(in, prefetcher);
        case VectorOp::kMrgSort:
            return MrgSort(in, prefetcher);
        case VectorOp::kDuplicate:
        case VectorOp::kCreateVecIndex:
        case VectorOp::kBrcb:
        case VectorOp::kGather:
        case VectorOp::kGatherMask:
        case VectorOp::kGatherb:
        case VectorOp::kTranspose:
        case VectorOp::kTransposeImage:
        case VectorOp::kTransDataTo5HD:
            return ElementBytes(in.dst.type) == 2 ? Move<uint16_t>(in, prefetcher) : Move<uint32_t>(in, prefetcher);
    }
}

}  // namespace

const VectorUnit kUnit{Compute, Copy};

}  // namespace mindspeed_sim::CPU_CAPABILITY
