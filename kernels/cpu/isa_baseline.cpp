// The kernels for what every processor of the architecture has: NEON on aarch64, SSE2 on x86-64.
#include "runtime.h"

#define MAMBA2_ISA baseline
#ifdef MAMBA2_WIDE_BASELINE  // AVX-512's lanes and register tiles, for tests on processors without it
#define MAMBA2_LANES 16
#else
#define MAMBA2_LANES 4
#endif

#include "kernels.h"
