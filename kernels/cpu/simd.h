// fp32 vectors of MAMBA2_LANES lanes on the compiler's vector types, and the functions of them that the kernels use.
#pragma once

#include "runtime.h"

#define MAMBA2_INLINE inline __attribute__((always_inline))
#define MAMBA2_UNROLL _Pragma("GCC unroll 16")

namespace mamba2::MAMBA2_ISA {

constexpr Index kLanes = MAMBA2_LANES;
#if MAMBA2_LANES == 16 || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

// GCC 7 is the system's compiler on Kylin V10 and openEuler 20.03.
#if !defined(__clang__) && __GNUC__ < 9
#define __builtin_convertvector(from, To) convert_lanes<To>(from)
template <class To, class From>
MAMBA2_INLINE To convert_lanes(From from) {
  if constexpr (std::is_same_v<To, Vec> && std::is_same_v<From, Ints>) {  // in every quantised product
#if defined(MAMBA2_AVX512)
    return _mm512_cvtepi32_ps(reinterpret_cast<__m512i>(from));
#elif defined(MAMBA2_AVX2)
    return _mm256_cvtepi32_ps(reinterpret_cast<__m256i>(from));
#elif defined(__aarch64__)
    return vcvtq_f32_s32(from);
#endif
  }
  To to;
  for (size_t i = 0; i < sizeof to / sizeof to[0]; ++i) to[i] = from[i];
  return to;
}
#endif

constexpr Index padded(Index count) { return round_up(count, kLanes); }

MAMBA2_INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
MAMBA2_INLINE void store(float* to, Vec value) { *reinterpret_cast<UnalignedVec*>(to) = value; }
MAMBA2_INLINE void add_to(float* to, Vec value) { store(to, load(to) + value); }
MAMBA2_INLINE Vec splat(float value) { return value - Vec{}; }

// a * b + c, for results that must have the same bits in every tile. Left to itself, Clang fuses the two in some places
// and not in others.
MAMBA2_INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(MAMBA2_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(MAMBA2_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__) && MAMBA2_LANES == 4
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Stops the compiler from loading a value again at each use.
MAMBA2_INLINE void keep_in_register([[maybe_unused]] Vec& value) {
#if defined(MAMBA2_AVX2) || defined(MAMBA2_AVX512)
  asm("" : "+v"(value));
#endif
}

// first, first + 1, ...
MAMBA2_INLINE Vec counting_from(Index first) {
  static constexpr float kCounts[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kCounts) + static_cast<float>(first);
}

// Keeps a NaN.
MAMBA2_INLINE Vec clamp(Vec x, float low, float high) {
#if defined(MAMBA2_AVX512)
  return _mm512_maskz_min_ps(0xFFFF, splat(high), _mm512_maskz_max_ps(0xFFFF, splat(low), x));
#elif defined(MAMBA2_AVX2)
  return _mm256_min_ps(splat(high), _mm256_max_ps(splat(low), x));
#elif defined(__aarch64__) && MAMBA2_LANES == 4
  return vminq_f32(vmaxq_f32(x, splat(low)), splat(high));
#else
  x = x < low ? splat(low) : x;
  return x > high ? splat(high) : x;
#endif
}

// These lanes of a and b, with those of b counted after those of a.
template <size_t... kIndices>
MAMBA2_INLINE Vec pick(Vec a, Vec b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kIndices...);
#else
  return __builtin_shuffle(a, b, Bits{kIndices...});
#endif
}

// Of each pair of kBlock-lane blocks in a and b, the first (or with kSecond, the second) of a, then that of b.
template <size_t kBlock, bool kSecond, size_t... I>
MAMBA2_INLINE Vec pick_blocks(Vec a, Vec b, std::index_sequence<I...>) {
  return pick<(I & kBlock ? kLanes + I - kBlock : I) + kSecond * kBlock...>(a, b);
}

// All lanes, combined in pairs.
template <Vec (*kCombine)(Vec, Vec), size_t kBlock = kLanes / 2>
MAMBA2_INLINE float reduce(Vec x) {
  x = kCombine(x, pick_blocks<kBlock, true>(x, x, std::make_index_sequence<kLanes>()));
  if constexpr (kBlock > 1) {
    return reduce<kCombine, kBlock / 2>(x);
  } else {
    return x[0];
  }
}

inline Vec add(Vec a, Vec b) { return a + b; }
inline Vec larger(Vec a, Vec b) { return a > b ? a : b; }
MAMBA2_INLINE float sum(Vec x) { return reduce<add>(x); }

template <size_t kBlock = kLanes / 2>
MAMBA2_INLINE void transpose(Vec (&rows)[kLanes]) {
  MAMBA2_UNROLL
  for (size_t i = 0; i < kLanes; ++i) {
    if (i & kBlock) continue;
    const Vec a = rows[i], b = rows[i | kBlock];
    rows[i] = pick_blocks<kBlock, false>(a, b, std::make_index_sequence<kLanes>());
    rows[i | kBlock] = pick_blocks<kBlock, true>(a, b, std::make_index_sequence<kLanes>());
  }
  if constexpr (kBlock > 1) transpose<kBlock / 2>(rows);
}

// Within 2 ulp. It is 0 below -87.7 and stops growing at 88.
MAMBA2_INLINE Vec exp(Vec x) {
  constexpr float kRounder = 12582912.0f + 127;  // adding it leaves the nearest integer, biased, in the low bits
  x = clamp(x, -88.0f, 88.0f);
  const Vec shifted = x * 1.44269504f + kRounder, power = shifted - kRounder;
  const Vec r = (x - power * 0.693359375f) + power * 2.12194440e-4f;  // ln 2 in two parts
  Vec series = r * (1.0f / 5040) + 1.0f / 720;
  series = series * r + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.0f;
  return (series * r + 1.0f) * reinterpret_cast<Vec>(reinterpret_cast<Bits>(shifted) << 23);
}

MAMBA2_INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp(-x)); }
MAMBA2_INLINE Vec silu(Vec x) { return x / (1.0f + exp(-x)); }
MAMBA2_INLINE Vec silu_slope(Vec x, Vec sigmoid_x) { return sigmoid_x * (1.0f + x * (1.0f - sigmoid_x)); }

// max(x, 0) + log(1 + u) with u = exp(-|x|), where the logarithm is the series of 2 atanh(u / (2 + u)).
MAMBA2_INLINE Vec softplus(Vec x) {
  const Vec u = exp(x > 0.0f ? -x : x), s = u / (2.0f + u);
  Vec series = splat(2.0f / 15);
  MAMBA2_UNROLL
  for (int odd = 13; odd > 0; odd -= 2) series = series * (s * s) + 2.0f / odd;
  return (x > 0.0f ? x : Vec{}) + series * s;
}

// The sum of a[i] * b[i] over a whole number of vectors.
MAMBA2_INLINE float dot(const float* a, const float* b, Index count) {
  Vec totals[4] = {};
  Index i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    MAMBA2_UNROLL
    for (int j = 0; j < 4; ++j) totals[j] += load(a + i + j * kLanes) * load(b + i + j * kLanes);
  }
  for (; i < count; i += kLanes) totals[0] += load(a + i) * load(b + i);
  return sum((totals[0] + totals[1]) + (totals[2] + totals[3]));
}

}  // namespace mamba2::MAMBA2_ISA
