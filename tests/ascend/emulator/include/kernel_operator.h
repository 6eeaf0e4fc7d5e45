// Stands in for CANN's header of this name, so that g++ compiles AscendC kernels unchanged and
// runs them on the emulated cores of an Atlas A2. A call that is not offered here does not compile.
#pragma once

#include "ascendc/copies.h"
#include "ascendc/cube.h"
#include "ascendc/queues.h"
#include "ascendc/vector.h"
#include "emulator/entry.h"

#define __global__
#define __aicore__
#define __gm__
#define GM_ADDR uint8_t*
#define KERNEL_TASK_TYPE_DEFAULT(type) static_assert((type) >= 0)  // the build reads it as text, as CANN's does
#define ASCEND_IS_AIC (emulator::on_cube_core())
#define ASCEND_IS_AIV (!emulator::on_cube_core())

enum KernelMetaType { KERNEL_TYPE_AIV_ONLY, KERNEL_TYPE_MIX_AIC_1_2 };

// The cores have no fp64 unit.
#pragma GCC poison double
