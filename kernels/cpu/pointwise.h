// The small operations between a decoder's other kernels. They compute in fp32 and round once, to the output's dtype.
#pragma once

#include "parallel.h"

namespace mamba2::MAMBA2_ISA {

// y [R, W] = x * scale * gains + other, where gains is [W].
inline void scaled_add(int threads, const Tensor& x, float scale, const Tensor& gains, const Tensor& other,
                       const Tensor& y) {
  const Index count = x.size[1], width = padded(count);
  parallel_rows(x, 3 * width, threads, [&](Index row, float* scratch) {
    const float* values = source(x, x.offset(row), count, scratch);
    const float* factors = gains.present() ? source(gains, 0, count, scratch + width) : nullptr;
    const float* terms = other.present() ? source(other, other.offset(row), count, scratch + 2 * width) : nullptr;
    float* const output = destination(y, y.offset(row), count, scratch);
    for (Index i = 0; i < width; i += kLanes) {
      store(output + i, load(values + i) * (factors ? load(factors + i) * scale : splat(scale)) +
                            (terms ? load(terms + i) : Vec{}));
    }
    deliver(y, y.offset(row), count, output);
  });
}

// y [R, V + W] = left [R, V] beside right [R, W].
inline void concat(int threads, const Tensor& left, const Tensor& right, const Tensor& y) {
  scaled_add(threads, left, 1, {}, {}, y.narrowed(1, 0, left.size[1]));
  scaled_add(threads, right, 1, {}, {}, y.narrowed(1, left.size[1], right.size[1]));
}

// y [R, W] = x, but for the columns int32 [K], which get values [R, K].
inline void replace_columns(int threads, const Tensor& x, const Tensor& columns, const Tensor& values,
                            const Tensor& y) {
  for (Index k = 0; k < columns.size[0]; ++k) {
    if (columns.integer(k) < 0 || columns.integer(k) >= x.size[1]) throw std::invalid_argument("no such column");
  }
  const Index width = padded(x.size[1]);
  parallel_rows(x, width + padded(values.size[1]), threads, [&](Index row, float* scratch) {
    read(x, x.offset(row), x.size[1], scratch);
    read(values, values.offset(row), values.size[1], scratch + width);
    for (Index k = 0; k < columns.size[0]; ++k) scratch[columns.integer(k)] = scratch[width + k];
    write(y, y.offset(row), x.size[1], scratch);
  });
}

}  // namespace mamba2::MAMBA2_ISA
