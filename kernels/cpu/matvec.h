// A projection of a few rows, where the time goes to streaming the weights: each is read once, in its own dtype.
#pragma once

#include "parallel.h"

namespace mamba2::MAMBA2_ISA {

template <class T>
constexpr Index kLine = std::max<Index>(64 / sizeof(T), kLanes);

// In assembly, or the compiler would load a factor again for each product, or spill the totals.
MAMBA2_INLINE Vec add_product(Vec total, Vec a, Vec b) {
#ifdef MAMBA2_AVX2
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(total) : "x"(a), "x"(b));
  return total;
#else
  return multiply_add(a, b, total);
#endif
}

// What a tile asks for as it goes: the weights from `first` on, relative to its own, and `step` more for each line.
struct Fetches {
  Index first, step;
};

// Dot products of kRows fp32 rows of x with kStreams weight rows that lie `spacing` rows apart. Distant rows give the
// processor's prefetcher several long streams to follow. Every shape of tile adds in the same order.
template <int kStreams, int kRows, class T>
MAMBA2_INLINE void dot_tile(const T* weights, Index weight_pitch, Index spacing, Fetches fetches, const float* x,
                            Index depth, float* y, Index y_pitch) {
  const Index x_pitch = padded(depth), stream = spacing * weight_pitch;
  Vec totals[kStreams][kRows] = {};
  Index k = 0;
  for (Index ahead = fetches.first; k + kLine<T> <= depth; k += kLine<T>, ahead += fetches.step) {
    MAMBA2_UNROLL
    for (int s = 0; s < kStreams; ++s) __builtin_prefetch(weights + s * stream + ahead);
    MAMBA2_UNROLL
    for (Index lane = 0; lane < kLine<T>; lane += kLanes) {
      Vec values[kStreams];
      MAMBA2_UNROLL
      for (int s = 0; s < kStreams; ++s) values[s] = load(weights + s * stream + k + lane);
      MAMBA2_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Vec input = load(x + r * x_pitch + k + lane);
        MAMBA2_UNROLL
        for (int s = 0; s < kStreams; ++s) totals[s][r] = add_product(totals[s][r], values[s], input);
      }
    }
  }
  for (; k < depth; k += kLanes) {
    MAMBA2_UNROLL
    for (int s = 0; s < kStreams; ++s) {
      const Vec value = load_some(weights + s * stream + k, 1, depth - k);
      MAMBA2_UNROLL
      for (int r = 0; r < kRows; ++r) totals[s][r] = multiply_add(value, load(x + r * x_pitch + k), totals[s][r]);
    }
  }
  MAMBA2_UNROLL
  for (int s = 0; s < kStreams; ++s) {
    MAMBA2_UNROLL
    for (int r = 0; r < kRows; ++r) y[r * y_pitch + s * spacing] = sum(totals[s][r]);
  }
}

// The same for `rows` of up to kRows rows.
template <int kStreams, int kRows, class T>
MAMBA2_INLINE void dot_band(const T* weights, Index pitch, Index spacing, Fetches fetches, const float* x, Index rows,
                            Index depth, float* y, Index y_pitch) {
  if constexpr (kRows > 1) {
    if (rows < kRows)
      return dot_band<kStreams, kRows - 1>(weights, pitch, spacing, fetches, x, rows, depth, y, y_pitch);
  }
  dot_tile<kStreams, kRows>(weights, pitch, spacing, fetches, x, depth, y, y_pitch);
}

// y [rows, count] for `count` consecutive weight rows, in as many streams as fit and then singly. The rows of x go in
// even bands of up to kRows.
template <int kStreams, int kRows, class T>
void dot_rows(const T* weights, Index pitch, Index count, const float* x, Index rows, Index depth, float* y,
              Index y_pitch) {
  const Index spacing = count / kStreams, bands = ceil_div(rows, kRows), height = ceil_div(rows, bands);
  // Each band asks for its share of the next weight rows, or only the first band would keep the memory busy.
  const Index ahead = bands == 1 ? 256 / sizeof(T) : pitch, step = ceil_div(kLine<T>, bands), share = depth / bands;
  for (Index i = 0; i < spacing; ++i) {
    for (Index r = 0, first = ahead; r < rows; r += height, first += share) {
      dot_band<kStreams, kRows>(weights + i * pitch, pitch, spacing, {first, step}, x + r * padded(depth),
                                std::min(height, rows - r), depth, y + r * y_pitch + i, y_pitch);
    }
  }
  if constexpr (kStreams > 1) {
    const Index done = spacing * kStreams;
    if (done < count) dot_rows<1, 1>(weights + done * pitch, pitch, count - done, x, rows, depth, y + done, y_pitch);
  }
}

// y [R, O] = x [R, I] weight^T + bias, for a weight [O, I] with contiguous rows.
inline void matvec(int threads, const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& y) {
  const Index rows = x.size[0], depth = x.size[1], outputs = weight.size[0];
  if (!rows) return;
  const Floats inputs(rows * padded(depth), Floats::kUninitialised);
  read_rows(x, 0, x.stride[0], rows, depth, inputs, padded(depth));
  threads = threads_for(outputs * depth / 4, threads);
  parallel_ranges(outputs, threads, threads, [&](Index, Index first, Index last) {
    const Index count = last - first, pitch = padded(count);
    const Floats results((rows + 1) * pitch);
    with_elements(weight, weight.offset(first), [&](const auto* weights) {
      if (rows <= 2) {
        dot_rows<4, 2>(weights, weight.stride[0], count, inputs, rows, depth, results, pitch);
      } else if (rows == 5 && sizeof *weights == 2) {  // one band converts the weights once
        dot_rows<2, 5>(weights, weight.stride[0], count, inputs, rows, depth, results, pitch);
      } else {
        dot_rows<3, 4>(weights, weight.stride[0], count, inputs, rows, depth, results, pitch);
      }
    });
    if (bias.present()) {
      float* offsets = results + rows * pitch;
      read(bias, bias.offset(first), count, offsets);
      for (Index i = 0; i < rows * pitch; i += kLanes) add_to(results + i, load(offsets + i % pitch));
    }
    write_rows(y, first, y.stride[0], rows, count, results, pitch);
  });
}

}  // namespace mamba2::MAMBA2_ISA
