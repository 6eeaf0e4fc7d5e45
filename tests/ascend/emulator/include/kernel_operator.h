// Stands in for CANN's header of this name, so that g++ compiles AscendC kernels unchanged and
// runs them on an emulated Atlas A2 vector core. A call that is not offered here does not compile.
#pragma once

#include "ascendc/copies.h"
#include "ascendc/queues.h"
#include "ascendc/vector.h"
#include "emulator/entry.h"

#define __global__
#define __aicore__
#define __gm__
#define GM_ADDR uint8_t*
#define KERNEL_TASK_TYPE_DEFAULT(type) static_assert((type) == KERNEL_TYPE_AIV_ONLY, "only vector cores are emulated")

enum KernelMetaType { KERNEL_TYPE_AIV_ONLY, KERNEL_TYPE_AIC_ONLY };

// The cores have no fp64 unit.
#pragma GCC poison double
