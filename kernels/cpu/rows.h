// Rows of any dtype and stride, to and from fp32 scratch. All arithmetic happens on fp32 vectors.
#pragma once

#include "simd.h"

namespace mamba2::MAMBA2_ISA {

struct Bfloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

typedef uint16_t Halves __attribute__((vector_size(2 * kLanes), aligned(2), may_alias));

MAMBA2_INLINE Bits widen(const void* from) {
#if defined(MAMBA2_AVX512)
  return reinterpret_cast<Bits>(
      _mm512_maskz_cvtepu16_epi32(0xFFFF, _mm256_loadu_si256(static_cast<const __m256i*>(from))));
#elif defined(MAMBA2_AVX2)
  return reinterpret_cast<Bits>(_mm256_cvtepu16_epi32(_mm_loadu_si128(static_cast<const __m128i*>(from))));
#else
  return __builtin_convertvector(*static_cast<const Halves*>(from), Bits);
#endif
}

MAMBA2_INLINE void store_narrowed(void* to, Bits bits) {
  *static_cast<Halves*>(to) = __builtin_convertvector(bits, Halves);
}

MAMBA2_INLINE Vec load(const Bfloat16* from) { return reinterpret_cast<Vec>(widen(from) << 16); }

MAMBA2_INLINE void store(Bfloat16* to, Vec value) {
  const Bits bits = reinterpret_cast<Bits>(value);
  const Bits nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  store_narrowed(to, value == value ? nearest_even : Bits{} + 0x7FC0);
}

MAMBA2_INLINE Vec load(const Float16* from) {
#if defined(MAMBA2_AVX512)
  return _mm512_maskz_cvtph_ps(0xFFFF, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
#elif defined(MAMBA2_AVX2)
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
#elif defined(__aarch64__)
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&from->bits)));
#else
  const Bits half = widen(from), magnitude = half & 0x7FFF, rebiased = (magnitude << 13) + (112 << 23);
  const Bits denormal = reinterpret_cast<Bits>(reinterpret_cast<Vec>(rebiased + (1 << 23)) - 0x1p-14f);
  const Bits bits = magnitude < 0x400 ? denormal : magnitude < 0x7C00 ? rebiased : rebiased + (112 << 23);
  return reinterpret_cast<Vec>(bits | (half & 0x8000) << 16);
#endif
}

MAMBA2_INLINE void store(Float16* to, Vec value) {
#if defined(MAMBA2_AVX512)
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_maskz_cvtps_ph(0xFFFF, value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(MAMBA2_AVX2)
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  vst1_u16(&to->bits, vreinterpret_u16_f16(vcvt_f16_f32(value)));
#else
  const Bits bits = reinterpret_cast<Bits>(value), magnitude = bits & 0x7FFFFFFF;
  // Adding 0.5 rounds to a multiple of 2^-24, which is fp16's spacing below 2^-14.
  const Bits denormal = reinterpret_cast<Bits>(reinterpret_cast<Vec>(magnitude) + 0.5f) - (126 << 23);
  const Bits normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  const Bits beyond = magnitude > 0x7F800000 ? Bits{} + 0x7E00 : Bits{} + 0x7C00;
  const Bits half = magnitude < (113 << 23) ? denormal : magnitude < (143 << 23) ? normal : beyond;
  store_narrowed(to, half | (bits >> 16 & 0x8000));
#endif
}

// Calls body with a pointer of the tensor's own element type.
template <class Body>
MAMBA2_INLINE void with_elements(const Tensor& tensor, Index offset, const Body& body) {
  if (tensor.dtype == Dtype::kFloat32) {
    body(tensor.at<float>(offset));
  } else if (tensor.dtype == Dtype::kBfloat16) {
    body(tensor.at<Bfloat16>(offset));
  } else {
    body(tensor.at<Float16>(offset));
  }
}

// Up to kLanes elements, `stride` apart; the other lanes are 0.
template <class T>
MAMBA2_INLINE Vec load_some(const T* from, Index stride, Index count) {
  T lanes[kLanes] = {};
  for (Index i = 0; i < std::min(count, kLanes); ++i) lanes[i] = from[i * stride];
  return load(lanes);
}

// `rows` runs of `count` elements along the last axis, each filled up with zeros to whole vectors.
inline void read_rows(const Tensor& tensor, Index offset, Index row_stride, Index rows, Index count, float* to,
                      Index pitch) {
  const Index stride = tensor.stride[tensor.rank - 1], whole = stride == 1 ? count / kLanes * kLanes : 0;
  with_elements(tensor, offset, [=](const auto* first) {
    for (Index row = 0; row < rows; ++row) {
      const auto* from = first + row * row_stride;
      float* into = to + row * pitch;
      for (Index i = 0; i < whole; i += kLanes) store(into + i, load(from + i));
      for (Index i = whole; i < count; i += kLanes) store(into + i, load_some(from + i * stride, stride, count - i));
    }
  });
}

// The reverse, for a tensor whose last axis is contiguous.
inline void write_rows(const Tensor& tensor, Index offset, Index row_stride, Index rows, Index count, const float* from,
                       Index pitch) {
  const Index whole = count / kLanes * kLanes;
  with_elements(tensor, offset, [=](auto* first) {
    for (Index row = 0; row < rows; ++row) {
      auto* to = first + row * row_stride;
      const float* values = from + row * pitch;
      for (Index i = 0; i < whole; i += kLanes) store(to + i, load(values + i));
      if (whole == count) continue;
      std::remove_pointer_t<decltype(to)> lanes[kLanes];
      store(lanes, load(values + whole));
      std::copy_n(lanes, count - whole, to + whole);
    }
  });
}

inline void read(const Tensor& tensor, Index offset, Index count, float* to) {
  read_rows(tensor, offset, 0, 1, count, to, 0);
}

inline void write(const Tensor& tensor, Index offset, Index count, const float* from) {
  write_rows(tensor, offset, 0, 1, count, from, 0);
}

// Like write, for elements that lie `stride` apart.
inline void write_strided(const Tensor& tensor, Index offset, Index stride, Index count, const float* from) {
  if (stride == 1) return write(tensor, offset, count, from);
  with_elements(tensor, offset, [=](auto* to) {
    std::remove_pointer_t<decltype(to)> lanes[kLanes];
    for (Index i = 0; i < count; i += kLanes) {
      store(lanes, load(from + i));
      for (Index lane = 0; lane < std::min(kLanes, count - i); ++lane) to[(i + lane) * stride] = lanes[lane];
    }
  });
}

// Whether a run of `count` elements along the last axis is whole fp32 vectors already, and needs no scratch.
inline bool is_vectors(const Tensor& tensor, Index count) {
  return tensor.dtype == Dtype::kFloat32 && tensor.stride[tensor.rank - 1] == 1 && count % kLanes == 0;
}

// A run to compute from, in place if it can be. Waiting for memory then overlaps with the arithmetic.
inline const float* source(const Tensor& tensor, Index offset, Index count, float* scratch) {
  if (is_vectors(tensor, count)) return tensor.at<float>(offset);
  read(tensor, offset, count, scratch);
  return scratch;
}

// A run to compute into, in place if it can be; `deliver` must follow.
inline float* destination(const Tensor& tensor, Index offset, Index count, float* scratch) {
  return is_vectors(tensor, count) ? tensor.at<float>(offset) : scratch;
}

inline void deliver(const Tensor& tensor, Index offset, Index count, const float* from) {
  if (!is_vectors(tensor, count)) write(tensor, offset, count, from);
}

// A later run, which a loop fetches a vector at a time: asked for all at once, it would stall the loop.
// It may lie past the tensor's end, or the tensor may be absent, since a hint never faults.
class Ahead {
 public:
  Ahead(const Tensor& tensor, Index offset)
      : bytes_(tensor.element_bytes()), address_(reinterpret_cast<uintptr_t>(tensor.data) + offset * bytes_) {}
  MAMBA2_INLINE void fetch(Index i) const { __builtin_prefetch(reinterpret_cast<void*>(address_ + i * bytes_), 0, 2); }

 private:
  uintptr_t bytes_, address_;
};

// A whole parameter of one axis; zeros if it is absent.
inline Floats read_parameter(const Tensor& parameter, Index count) {
  Floats values(padded(count));
  if (parameter.present()) read(parameter, 0, count, values);
  return values;
}

// Like read_rows, but to[i * pitch + row]. It fills a block of padded(count) by padded(rows), with zeros at the edges.
inline void read_transposed(const Tensor& tensor, Index offset, Index row_stride, Index rows, Index count, float* to,
                            Index pitch) {
  const Index stride = tensor.stride[tensor.rank - 1];
  with_elements(tensor, offset, [=](const auto* first) {
    for (Index row = 0; row < rows; row += kLanes) {
      for (Index i = 0; i < count; i += kLanes) {
        const auto* from = first + row * row_stride + i * stride;
        float* into = to + i * pitch + row;
        if (stride == 1 && row + kLanes <= rows && i + kLanes <= count) {
          Vec block[kLanes];
          MAMBA2_UNROLL
          for (Index r = 0; r < kLanes; ++r) block[r] = load(from + r * row_stride);
          transpose(block);
          MAMBA2_UNROLL
          for (Index r = 0; r < kLanes; ++r) store(into + r * pitch, block[r]);
        } else {
          for (Index r = 0; r < kLanes; ++r) {
            store(into + r * pitch, i + r < count ? load_some(from + r * stride, row_stride, rows - row) : Vec{});
          }
        }
      }
    }
  });
}

// Scratch to scratch.
inline void transpose(float* from, Index from_pitch, Index rows, Index count, float* to, Index to_pitch) {
  read_transposed(matrix(from, rows, count, from_pitch), 0, from_pitch, rows, count, to, to_pitch);
}

// Hints at rows that are too far apart for the processor to foresee.
inline void prefetch_rows(const Tensor& tensor, Index offset, Index row_stride, Index rows, Index count) {
  if (tensor.stride[tensor.rank - 1] != 1) return;
  with_elements(tensor, offset, [=](const auto* first) {
    for (Index row = 0; row < rows; ++row) {
      for (Index i = 0; i < count; i += 64 / sizeof(*first)) __builtin_prefetch(first + row * row_stride + i, 0, 2);
      asm volatile("");  // or GCC drops the loop as having no effect
    }
  });
}

}  // namespace mamba2::MAMBA2_ISA
