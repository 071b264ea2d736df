// The part of AscendC that ordinary kernels use, for the host. A call that is missing here does not compile.
#pragma once

#include "ascendc/atomic.h"
#include "ascendc/blocks.h"
#include "ascendc/copy.h"
#include "ascendc/cube.h"
#include "ascendc/kernel.h"
#include "ascendc/pipe.h"
#include "ascendc/scalar.h"
#include "ascendc/sync.h"
#include "ascendc/tensor.h"
#include "ascendc/unimplemented.h"
#include "ascendc/vector.h"
