// What each vector instruction computes. CPU_CAPABILITY names the instruction set of this build of the file.
#include "vector_unit.h"

#include "vector/arithmetic.h"
#include "vector/cast.h"
#include "vector/compare.h"
#include "vector/integers.h"
#include "vector/move.h"
#include "vector/reduce.h"
#include "vector/sort.h"

namespace mindspeed_sim::CPU_CAPABILITY {
namespace {

void Compute(const VectorInstruction& in, Prefetcher& prefetcher) {
    if (in.lanes <= 0) return;
    if (in.src0.type != Element::kFloat32 && in.op < VectorOp::kCast) {
        if (in.src0.type == Element::kFloat16) return ComputeHalves(in, prefetcher, Compute);
        if (!IsCompare(in.op)) return ComputeIntegers(in);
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
            return ComputeIntegers(in);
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

// Only a kernel that does nothing but copy writes bursts this long. Its stores need not read their lines first.
bool StreamedOut([[maybe_unused]] uint8_t* dst, [[maybe_unused]] const uint8_t* src, [[maybe_unused]] int64_t bytes) {
#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
    constexpr int64_t kLeastBytes = 64 * 1024, kStep = sizeof(__m256i);
    if (bytes < kLeastBytes || (bytes | reinterpret_cast<uintptr_t>(dst)) % kStep != 0) return false;
    for (int64_t done = 0; done < bytes; done += kStep) {
        _mm256_stream_si256(reinterpret_cast<__m256i*>(dst + done),
                            _mm256_loadu_si256(reinterpret_cast<const __m256i*>(src + done)));
    }
    _mm_sfence();
    return true;
#else
    return false;
#endif
}

// glibc's memcpy uses `rep movsb` at these sizes, which is slower on some CPUs and cannot prefetch for us.
void Copy(const CopyInstruction& copy, Prefetcher& prefetcher) {
    constexpr uint32_t kStep = kRepeatLanes * sizeof(float);
    for (int64_t burst = 0; burst < copy.bursts; ++burst) {
        uint8_t* local = copy.local.at + burst * copy.localPitch;
        uint8_t* global = copy.global + burst * copy.globalPitch;
        uint8_t* dst = copy.pipe == Pipe::kMte2 ? local : global;
        const uint8_t* src = copy.pipe == Pipe::kMte2 ? global : local;
        if (copy.pipe == Pipe::kMte3 && StreamedOut(dst, src, copy.bytes)) continue;
        ForEachRepeat(copy.bytes / kStep, prefetcher, [&](int64_t) {
            for (uint32_t done = 0; done < kStep; done += sizeof(Vec), src += sizeof(Vec), dst += sizeof(Vec)) {
                std::memcpy(dst, src, sizeof(Vec));
            }
        });
        if (copy.bytes % kStep != 0) std::memcpy(dst, src, copy.bytes % kStep);
    }
    prefetcher.ExpectAfter(copy);
}

}  // namespace

const VectorUnit kUnit{Compute, Copy};

}  // namespace mindspeed_sim::CPU_CAPABILITY
