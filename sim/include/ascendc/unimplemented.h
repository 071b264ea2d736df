// Names that CATLASS's headers mention in code that our kernels never instantiate. Nothing here has a definition, so a
// kernel that did use one would not link.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ascendc/cube.h"

namespace AscendC {

template <typename T, typename U>
using IsSameType = std::is_same<T, U>;

using LoadData2dParams = LoadData2DParams;

template <typename T>
struct LoadData3DParamsV2 {
    LoadData3DParamsV2();
    uint16_t kExtension, mExtension, channelSize, enTranspose, fMatrixCtrl;
};

struct LoadData3DParamsV2Pro {
    LoadData3DParamsV2Pro();
    uint64_t channelSize, enTranspose, extConfig;
};

struct IsResetLoad3dConfig {
    bool isSetFMatrix, isSetPadding;
};

enum class FmatrixMode : uint8_t { FMATRIX_LEFT, FMATRIX_RIGHT };

template <typename T, const IsResetLoad3dConfig&>
void LoadData(const LocalTensor<T>&, const LocalTensor<T>&, const LoadData3DParamsV2<T>&);
template <typename T, typename U>
void LoadDataWithSparse(const LocalTensor<T>&, const LocalTensor<T>&, const LocalTensor<U>&, const LoadData2dParams&);
template <typename T, bool>
void SetFixPipeConfig(const LocalTensor<T>&, bool);
void SetFmatrix(uint16_t, uint16_t, const uint8_t[4], const FmatrixMode&);
void Load3DSetFMatrixCal(uint16_t, uint16_t, const uint8_t[4]);

}  // namespace AscendC
