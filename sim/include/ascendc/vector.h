// The vector unit's calls. Each refuses at compile time the element types that sim/ or the A2 chip lacks.
#pragma once

#include "ascendc/vector/arithmetic.h"
#include "ascendc/vector/cast.h"
#include "ascendc/vector/compare.h"
#include "ascendc/vector/move.h"
#include "ascendc/vector/reduce.h"
#include "ascendc/vector/sort.h"
#include "ascendc/vector/total.h"
#include "ascendc/vector/transpose.h"
