// Transposes.
#pragma once

#include "ascendc/vector/move.h"

namespace AscendC {

enum class TransposeType : uint8_t { TRANSPOSE_ND2ND_B16, TRANSPOSE_NCHW2NHWC, TRANSPOSE_NHWC2NCHW };

struct TransposeParamsExt {
    uint16_t nSize = 0;
    uint16_t cSize = 0;
    uint16_t hSize = 0;
    uint16_t wSize = 0;
    TransposeType transposeType = TransposeType::TRANSPOSE_ND2ND_B16;
};

// The two flags concern 8-bit types, which sim/ lacks here.
struct TransDataTo5HDParams {
    TransDataTo5HDParams() = default;
    TransDataTo5HDParams(bool dstHigh, bool srcHigh, mindspeed_sim::Field repeats, mindspeed_sim::Field dstRep,
                         mindspeed_sim::Field srcRep)
        : dstHighHalf(dstHigh),
          srcHighHalf(srcHigh),
          repeatTimes(repeats),
          dstRepStride(dstRep),
          srcRepStride(srcRep) {}

    bool dstHighHalf = false;
    bool srcHighHalf = false;
    mindspeed_sim::Field repeatTimes = 1;
    mindspeed_sim::Field dstRepStride = 0;
    mindspeed_sim::Field srcRepStride = 0;
};

inline constexpr int32_t NCHW_CONV_ADDR_LIST_SIZE = mindspeed_sim::kListedBlocks;

// Of 16 rows of 16 elements. dst may be src.
template <typename T>
void Transpose(const LocalTensor<T>& dst, const LocalTensor<T>& src, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    RequireType<T, half, int16_t, uint16_t>();
    IssueCounted(VectorOp::kTranspose, 256, OperandOf(dst), OperandOf(src), {}, {}, site);
}

// The same, or between NCHW and NHWC, where dst lies apart from src.
template <typename T>
void Transpose(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LocalTensor<uint8_t>& sharedTmpBuffer,
               const TransposeParamsExt& params, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    RequireType<T, half, int16_t, uint16_t, float, int32_t, uint32_t>();
    if (params.transposeType == TransposeType::TRANSPOSE_ND2ND_B16) {
        if constexpr (std::is_same_v<T, uint16_t>) return Transpose(dst, src, site);
        Fault("Transpose: TRANSPOSE_ND2ND_B16 takes uint16_t only", site);
    }
    const bool channelsFirst = params.transposeType == TransposeType::TRANSPOSE_NCHW2NHWC;
    const int32_t channels = params.cSize, pixels = params.hSize * params.wSize;
    if (channels > 4095 || pixels > 4095 || pixels * sizeof(T) % kBlockBytes != 0)
        Fault("Transpose: field out of range: C and H x W take 4095, and H x W fills whole blocks", site);
    const LocalAddress scratch = TensorAccess::Address(sharedTmpBuffer);
    if (scratch.end - scratch.at < (channelsFirst ? channels + 2 : 2 * channels + 1) * kListedBlocks * kBlockBytes)
        Fault("Transpose: buffer overflow: sharedTmpBuffer is too small", site);
    for (int32_t first = 0, size = channels * pixels; first < params.nSize * size; first += size) {
        IssueCounted(VectorOp::kTransposeImage, size, OperandOf(dst[first]), OperandOf(src[first]), {},
                     ImmediateOf(channelsFirst ? channels : pixels), site);
    }
}

// Each repeat takes a block from each source as the rows of a matrix, and deals its transpose out to the destinations.
template <typename T>
void TransDataTo5HD(const LocalTensor<T> (&dstList)[NCHW_CONV_ADDR_LIST_SIZE],
                    const LocalTensor<T> (&srcList)[NCHW_CONV_ADDR_LIST_SIZE], const TransDataTo5HDParams& params,
                    MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    RequireType<T, half, int16_t, uint16_t, float, int32_t, uint32_t>();
    // A single repeat starts one stride on.
    const Field skipped = params.repeatTimes == 1 ? kBlockBytes / sizeof(T) : 0;
    LocalAddress blocks[2 * kListedBlocks];
    for (int64_t i = 0; i < kListedBlocks; ++i) {
        blocks[i] = TensorAccess::Address(dstList[i][skipped * params.dstRepStride]);
        blocks[kListedBlocks + i] = TensorAccess::Address(srcList[i][skipped * params.srcRepStride]);
    }
    VectorInstruction transpose{VectorOp::kTransDataTo5HD,
                                false,
                                kBlockBytes / sizeof(T),
                                params.repeatTimes,
                                OperandOf(dstList[0], 1, params.dstRepStride),
                                OperandOf(srcList[0], 1, params.srcRepStride),
                                {},
                                {},
                                site};
    transpose.blocks = blocks;
    Issue(transpose);
}

// By what GetPhyAddr gives. Checked mode then knows no buffer's end but the unified buffer's.
template <typename T>
void TransDataTo5HD(const uint64_t dstList[NCHW_CONV_ADDR_LIST_SIZE], const uint64_t srcList[NCHW_CONV_ADDR_LIST_SIZE],
                    const TransDataTo5HDParams& params, MINDSPEED_SIM_SITE) {
    using namespace mindspeed_sim;
    const LocalTensor<uint8_t> all(TPosition::VECCALC, 0, kUnifiedBufferBytes, site);
    LocalTensor<T> dst[kListedBlocks], src[kListedBlocks];
    for (int64_t i = 0; i < kListedBlocks; ++i) {
        dst[i] = all[dstList[i]].template ReinterpretCast<T>();
        src[i] = all[srcList[i]].template ReinterpretCast<T>();
    }
    TransDataTo5HD<T>(dst, src, params, site);
}

}  // namespace AscendC
