// The cube core's calls, for 16-bit operands and float results.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ascendc/tensor.h"
#include "sim/cube_instruction.h"
#include "sim/launch.h"

enum QuantMode_t { NoQuant, F322F16, F322BF16, DEQF16, VDEQF16, QF322B8_PRE, VQF322B8_PRE, REQ8, VREQ8 };

namespace AscendC {

struct Nd2NzParams {
    mindspeed_sim::Field ndNum = 0;
    mindspeed_sim::Field nValue = 0;
    mindspeed_sim::Field dValue = 0;
    mindspeed_sim::Field srcNdMatrixStride = 0;
    mindspeed_sim::Field srcDValue = 0;
    mindspeed_sim::Field dstNzC0Stride = 0;
    mindspeed_sim::Field dstNzNStride = 0;
    mindspeed_sim::Field dstNzMatrixStride = 0;
};

struct LoadData2DParams {
    mindspeed_sim::Field startIndex = 0;
    mindspeed_sim::Field repeatTimes = 0;
    mindspeed_sim::Field srcStride = 0;
    uint8_t sid = 0;
    mindspeed_sim::Field dstGap = 0;
    bool ifTranspose = false;
    uint8_t addrMode = 0;
};

// For 16 bits, a repeat is one fractal, and dstFracGap has no use.
struct LoadData2dTransposeParams {
    mindspeed_sim::Field startIndex = 0;
    mindspeed_sim::Field repeatTimes = 0;
    mindspeed_sim::Field srcStride = 0;
    mindspeed_sim::Field dstGap = 0;
    mindspeed_sim::Field dstFracGap = 0;
    uint8_t addrMode = 0;
};

struct MmadParams {
    MmadParams() = default;
    MmadParams(mindspeed_sim::Field rows, mindspeed_sim::Field cols, mindspeed_sim::Field depth, uint8_t unit,
               bool fromBias, bool fromZero)
        : m(rows), n(cols), k(depth), unitFlag(unit), cmatrixSource(fromBias), cmatrixInitVal(fromZero) {}

    mindspeed_sim::Field m = 0;
    mindspeed_sim::Field n = 0;
    mindspeed_sim::Field k = 0;
    uint8_t unitFlag = 0;
    bool cmatrixSource = false;
    bool cmatrixInitVal = true;
    // It concerns float operands only.
    bool kDirectionAlign = false;
};

enum class CO2Layout : uint8_t { NZ, ROW_MAJOR };

struct FixpipeConfig {
    CO2Layout format;
};

inline constexpr FixpipeConfig CFG_NZ{CO2Layout::NZ};
inline constexpr FixpipeConfig CFG_ROW_MAJOR{CO2Layout::ROW_MAJOR};

struct FixpipeParamsV220 {
    FixpipeParamsV220() = default;
    FixpipeParamsV220(mindspeed_sim::Field cols, mindspeed_sim::Field rows, mindspeed_sim::Field srcStep,
                      mindspeed_sim::Field dstStep, bool relu)
        : nSize(cols), mSize(rows), srcStride(srcStep), dstStride(dstStep), reluEn(relu) {}
    FixpipeParamsV220(mindspeed_sim::Field cols, mindspeed_sim::Field rows, mindspeed_sim::Field srcStep,
                      mindspeed_sim::Field dstStep, bool relu, QuantMode_t cast, int64_t scale,
                      mindspeed_sim::Field matrices, mindspeed_sim::Field srcMatrixStep,
                      mindspeed_sim::Field dstMatrixStep, uint8_t unit, bool splits = false)
        : nSize(cols),
          mSize(rows),
          srcStride(srcStep),
          dstStride(dstStep),
          quantPre(cast),
          deqScalar(scale),
          reluEn(relu),
          unitFlag(unit),
          isChannelSplit(splits),
          ndNum(matrices),
          srcNdStride(srcMatrixStep),
          dstNdStride(dstMatrixStep) {}

    mindspeed_sim::Field nSize = 0;
    mindspeed_sim::Field mSize = 0;
    mindspeed_sim::Field srcStride = 0;
    mindspeed_sim::Field dstStride = 0;
    QuantMode_t quantPre = NoQuant;
    uint64_t deqScalar = 0;
    bool reluEn = false;
    uint8_t unitFlag = 0;
    bool isChannelSplit = false;
    mindspeed_sim::Field ndNum = 1;
    // From one matrix to the next: in fractals, and in elements.
    mindspeed_sim::Field srcNdStride = 0;
    mindspeed_sim::Field dstNdStride = 0;
};

}  // namespace AscendC

namespace mindspeed_sim {

template <typename T>
constexpr void RequireCubeOperand() {
    static_assert(kIsOneOf<T, half, bfloat16_t>, "sim/'s cube takes half and bfloat16_t only");
}

}  // namespace mindspeed_sim

namespace AscendC {

template <typename T>
void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const Nd2NzParams& params, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    RequireCubeOperand<T>();
    const bool fits = params.srcNdMatrixStride >= 0 && params.srcNdMatrixStride <= UINT16_MAX &&
                      params.dstNzMatrixStride >= 0 && params.dstNzMatrixStride <= 16384;
    if (params.ndNum < 0 || params.ndNum > 4095 || (params.ndNum > 1 && !fits))
        Fault("DataCopy Nd2Nz: field out of range: ndNum takes 4095, and its strides 65535 (src) and 16384 (dst)",
              site);
    for (Field matrix = 0; matrix < params.ndNum; ++matrix) {
        Issue(FractalCopy{TensorAccess::Address(dst[matrix * params.dstNzMatrixStride]),
                          TensorAccess::Address(src[matrix * params.srcNdMatrixStride]), params.nValue, params.dValue,
                          params.srcDValue, params.dstNzNStride, params.dstNzC0Stride, site});
    }
}

template <typename T>
void LoadData(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LoadData2DParams& params,
              MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    RequireCubeOperand<T>();
    if (params.addrMode != 0) Fault("LoadData: addrMode is 0 between L1 and L0", site);
    const LocalAddress first = TensorAccess::Address(src[params.startIndex * kFractalBytes / sizeof(T)]);
    Issue(FractalLoad{TensorAccess::Address(dst), first, params.repeatTimes, params.srcStride, params.dstGap,
                      params.ifTranspose, site});
}

template <typename T>
void LoadDataWithTranspose(const LocalTensor<T>& dst, const LocalTensor<T>& src,
                           const LoadData2dTransposeParams& params, MINDSPEED_SIM_SITE) {
    LoadData(dst, src,
             LoadData2DParams{params.startIndex, params.repeatTimes, params.srcStride, 0, params.dstGap, true,
                              params.addrMode},
             site);
}

// With m = 1, fm is no row of fractals but k elements one after the other.
template <typename T>
void Mmad(const LocalTensor<float>& dst, const LocalTensor<T>& fm, const LocalTensor<T>& filter,
          const MmadParams& params, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    RequireCubeOperand<T>();
    if (params.unitFlag == 1 || params.unitFlag > 3) Fault("Mmad: field out of range: unitFlag is 0, 2 or 3", site);
    if (params.cmatrixSource) Fault("Mmad: sim/ has no bias table", site);
    Issue(CubeMultiply{TensorAccess::Address(dst), TensorAccess::Address(fm), TensorAccess::Address(filter),
                       ElementOf<T>(), params.m, params.n, params.k, !params.cmatrixInitVal, UnitFlag{params.unitFlag},
                       site});
}

template <typename T, typename U, const FixpipeConfig& config = CFG_ROW_MAJOR>
void Fixpipe(const GlobalTensor<T>& dst, const LocalTensor<U>& src, const FixpipeParamsV220& params,
             MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    static_assert(std::is_same_v<U, float> && kIsOneOf<T, float, half, bfloat16_t>, "sim/'s results are floats");
    static_assert(config.format == CO2Layout::ROW_MAJOR, "sim/ writes results as rows only");
    constexpr QuantMode_t cast = std::is_same_v<T, float> ? NoQuant : std::is_same_v<T, half> ? F322F16 : F322BF16;
    if (params.quantPre != cast) Fault("Fixpipe: illegal cast mode: quantPre does not give the type of dst", site);
    if ((params.unitFlag != 0 && params.unitFlag != 3) || params.isChannelSplit)
        Fault("Fixpipe: sim/ has no channel split, and a unitFlag of 0 or 3 only", site);
    const Atomic atomic = CurrentCore().atomic;
    if (atomic.IsOn() && (atomic.op != Atomic::Op::kAdd || atomic.type != Element::kFloat32))
        Fault("Fixpipe: sim/ has no atomic here but the sum of floats", site);
    if (atomic.IsOn() && cast != NoQuant) Fault("Fixpipe: the atomic add is set for float, and dst is not", site);
    if (params.ndNum > 1 && (params.srcNdStride > 512 || params.dstNdStride > UINT16_MAX))
        Fault("Fixpipe: field out of range: srcNdStride takes up to 512, and dstNdStride 65535", site);
    for (Field matrix = 0; matrix < params.ndNum; ++matrix) {
        Issue(ResultCopy{TensorAccess::Address(src[matrix * params.srcNdStride * kFractalSide * kFractalSide]),
                         TensorAccess::Address(dst[matrix * params.dstNdStride]), ElementOf<T>(), params.mSize,
                         params.nSize, params.srcStride, params.dstStride, atomic.IsOn(), UnitFlag{params.unitFlag},
                         site, params.reluEn});
    }
}

// On this route an A2 writes fractals, whatever the config says.
template <typename T, typename U, const FixpipeConfig& config = CFG_ROW_MAJOR>
void Fixpipe(const LocalTensor<T>& dst, const LocalTensor<U>& src, const FixpipeParamsV220& params,
             MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    static_assert(std::is_same_v<U, float> && kIsOneOf<T, half, bfloat16_t>, "an A2 writes no floats to L1");
    if (params.quantPre != (std::is_same_v<T, half> ? F322F16 : F322BF16))
        Fault("Fixpipe: illegal cast mode: quantPre does not give the type of dst", site);
    if (params.unitFlag != 0 || params.isChannelSplit)
        Fault("Fixpipe: sim/ writes to L1 with no unit flags or channel split", site);
    Issue(ResultToL1{TensorAccess::Address(dst), TensorAccess::Address(src), ElementOf<T>(), params.mSize, params.nSize,
                     params.dstStride, params.srcStride, site, params.reluEn});
}

inline void SetMMRowMajor() {
    mindspeed_sim::CurrentCore().rowMajor = true;
}

inline void SetMMColumnMajor() {
    mindspeed_sim::CurrentCore().rowMajor = false;
}

}  // namespace AscendC
