// A projection of a few rows, where the time goes to streaming the weights: each is read once, in its own dtype.
#pragma once

#include "parallel.h"

namespace mamba2::MAMBA2_ISA {

constexpr int kMatvecRows = 4;

// Dot products of kRows fp32 rows of x with kStreams weight rows that lie `spacing` rows apart. Distant rows give the
// processor's prefetcher several long streams to follow. `ahead` is what to fetch meanwhile, relative to the weights.
template <int kStreams, int kRows, class T>
MAMBA2_INLINE void dot_tile(const T* weights, Index weight_pitch, Index spacing, Index ahead, const float* x,
                            Index depth, float* y, Index y_pitch) {
  constexpr Index kLine = std::max<Index>(64 / sizeof(T), kLanes);
  const Index x_pitch = padded(depth), stream = spacing * weight_pitch;
  Vec totals[kStreams][kRows] = {};
  Index k = 0;
  for (; k + kLine <= depth; k += kLine) {
    MAMBA2_UNROLL
    for (int s = 0; s < kStreams; ++s) __builtin_prefetch(weights + s * stream + k + ahead);
    MAMBA2_UNROLL
    for (Index lane = 0; lane < kLine; lane += kLanes) {
      Vec values[kStreams];
      MAMBA2_UNROLL
      for (int s = 0; s < kStreams; ++s) values[s] = load(weights + s * stream + k + lane);
      MAMBA2_UNROLL
      for (int r = 0; r < kRows; ++r) {
        Vec input = load(x + r * x_pitch + k + lane);
        keep_in_register(input);
        MAMBA2_UNROLL
        for (int s = 0; s < kStreams; ++s) totals[s][r] += values[s] * input;
      }
    }
  }
  for (; k < depth; k += kLanes) {
    MAMBA2_UNROLL
    for (int s = 0; s < kStreams; ++s) {
      const Vec value = load_some(weights + s * stream + k, 1, depth - k);
      MAMBA2_UNROLL
      for (int r = 0; r < kRows; ++r) totals[s][r] += value * load(x + r * x_pitch + k);
    }
  }
  MAMBA2_UNROLL
  for (int s = 0; s < kStreams; ++s) {
    MAMBA2_UNROLL
    for (int r = 0; r < kRows; ++r) y[r * y_pitch + s * spacing] = sum(totals[s][r]);
  }
}

// y [rows, count] for `count` consecutive weight rows, in as many streams as fit and then singly.
template <int kStreams, class T>
void dot_rows(const T* weights, Index pitch, Index count, const float* x, Index rows, Index depth, float* y,
              Index y_pitch) {
  const Index spacing = count / kStreams, ahead = rows == 1 ? 256 / sizeof(T) : pitch;
  for (Index i = 0; i < spacing; ++i) {
    for (Index r = 0, height; r < rows; r += height) {
      height = kStreams <= 3 && rows - r >= kMatvecRows ? kMatvecRows : rows - r >= 2 ? 2 : 1;
      const T* row = weights + i * pitch;
      const float* input = x + r * padded(depth);
      float* output = y + r * y_pitch + i;
      if (height == kMatvecRows) {
        if constexpr (kStreams <= 3)
          dot_tile<kStreams, kMatvecRows>(row, pitch, spacing, ahead, input, depth, output, y_pitch);
      } else if (height == 2) {
        dot_tile<kStreams, 2>(row, pitch, spacing, ahead, input, depth, output, y_pitch);
      } else {
        dot_tile<kStreams, 1>(row, pitch, spacing, ahead, input, depth, output, y_pitch);
      }
    }
  }
  if constexpr (kStreams > 1) {
    const Index done = spacing * kStreams;
    if (done < count) dot_rows<1>(weights + done * pitch, pitch, count - done, x, rows, depth, y + done, y_pitch);
  }
}

// y [R, O] = x [R, I] weight^T + bias, for a weight [O, I] with contiguous rows.
inline void matvec(int threads, const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& y) {
  const Index rows = x.size[0], depth = x.size[1], outputs = weight.size[0];
  const Floats inputs(rows * padded(depth), Floats::kUninitialised);
  read_rows(x, 0, x.stride[0], rows, depth, inputs, padded(depth));
  threads = threads_for(outputs * depth / 4, threads);
  parallel_ranges(outputs, threads, threads, [&](Index, Index first, Index last) {
    const Index count = last - first, pitch = padded(count);
    const Floats results((rows + 1) * pitch);
    with_elements(weight, weight.offset(first), [&](const auto* weights) {
      if (rows < kMatvecRows) {
        dot_rows<4>(weights, weight.stride[0], count, inputs, rows, depth, results, pitch);
      } else {
        dot_rows<3>(weights, weight.stride[0], count, inputs, rows, depth, results, pitch);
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
