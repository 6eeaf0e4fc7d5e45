// The kernels for AVX-512.
#include "runtime.h"

#ifdef __x86_64__
#define MAMBA2_ISA avx512
#define MAMBA2_AVX512
#define MAMBA2_LANES 16
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl"))), \
                             apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
#endif

#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
