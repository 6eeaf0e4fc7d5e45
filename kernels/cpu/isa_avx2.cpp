// The kernels for AVX2.
#include "runtime.h"

#ifdef __x86_64__
#define MAMBA2_ISA avx2
#define MAMBA2_AVX2
#define MAMBA2_LANES 8
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
