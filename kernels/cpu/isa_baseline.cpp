// The kernels for what every processor of the architecture has: NEON on aarch64, SSE2 on x86-64.
#include "runtime.h"

#define MAMBA2_ISA baseline
#ifndef MAMBA2_LANES  // the tests also build this with AVX-512's width, which then runs anywhere
#define MAMBA2_LANES 4
#endif

#include "kernels.h"
