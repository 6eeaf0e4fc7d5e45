// Rounding and packing weights. The kernels give the very bits of their portable forms: every product that is added to
// something is exact, so fusing the two changes nothing, and each lane is a row of its own, so sums keep their order.
#pragma once

#include "parallel.h"

namespace mamba2::MAMBA2_ISA {

// For values below 2^22. A tie goes to the even integer.
MAMBA2_INLINE Vec nearest_integer(Vec x) { return (x + 12582912.0f) - 12582912.0f; }

// body(first row, number of rows, x) for each kLanes rows of [O, I], with input i of those rows at x + i * kLanes.
template <class Body>
void parallel_lanes(const Tensor& rows, int threads, const Body& body) {
  const Index outputs = rows.size[0], inputs = rows.size[1];
  threads = threads_for(outputs * inputs, threads);
  parallel_ranges(padded(outputs) / kLanes, threads, threads, [&](Index, Index first, Index last) {
    const Floats x(padded(inputs) * kLanes, Floats::kUninitialised);
    for (Index row = first * kLanes; row < last * kLanes; row += kLanes) {
      const Index count = std::min(kLanes, outputs - row);
      read_transposed(rows, rows.offset(row), rows.stride[0], count, inputs, x, kLanes);
      body(row, count, static_cast<float*>(x));
    }
  });
}

// For values without a sign. Their bits are in the order of their sizes, with NaN above all.
inline Vec larger_size(Vec a, Vec b) {
  const Bits x = reinterpret_cast<Bits>(a), y = reinterpret_cast<Bits>(b);
  return reinterpret_cast<Vec>(x > y ? x : y);
}

MAMBA2_INLINE Vec size_of(Vec x) { return reinterpret_cast<Vec>(reinterpret_cast<Bits>(x) & 0x7FFFFFFF); }

// rows [O, I] -> each group's largest absolute value, fp32 [O, groups]. Groups are whole vectors.
inline void largest_sizes(int threads, const Tensor& rows, const Tensor& sizes) {
  const Index inputs = rows.size[1], group = inputs / sizes.size[1];
  if (group % kLanes) throw std::invalid_argument("a group is no whole number of vectors");
  parallel_rows(rows, inputs, threads, [&](Index row, float* scratch) {
    const float* x = source(rows, rows.offset(row), inputs, scratch);
    for (Index g = 0; g < sizes.size[1]; ++g, x += group) {
      Vec largest = {};
      for (Index i = 0; i < group; i += kLanes) largest = larger_size(largest, size_of(load(x + i)));
      *sizes.at<float>(sizes.offset(row, g)) = reduce<larger_size>(largest);
    }
  });
}

// rows [O, I] -> the sum of each column's absolute values, as the bytes [8 I] of fp64. Rows are whole vectors.
inline void column_sizes(int threads, const Tensor& rows, const Tensor& sums) {
  typedef double Doubles __attribute__((vector_size(8 * kLanes), aligned(8), may_alias));
  const Index inputs = rows.size[1];
  if (inputs % kLanes) throw std::invalid_argument("a row is no whole number of vectors");
  threads = threads_for(rows.size[0] * inputs, threads);
  parallel_ranges(inputs / kLanes, threads, threads, [&](Index, Index first, Index last) {
    const Index count = (last - first) * kLanes;
    const Floats scratch(count, Floats::kUninitialised);
    double* totals = sums.at<double>(first * kLanes);
    std::fill_n(totals, count, 0.0);
    for (Index row = 0; row < rows.size[0]; ++row) {
      const float* x = source(rows, rows.offset(row, first * kLanes), count, scratch);
      for (Index i = 0; i < count; i += kLanes) {
        *reinterpret_cast<Doubles*>(totals + i) += __builtin_convertvector(size_of(load(x + i)), Doubles);
      }
    }
  });
}

// The scales of one group of each lane's row. It overwrites x.
inline Vec best_scales(float* x, const float* importance, Index group, const Tensor& extremes) {
  constexpr float kUnit = 2048;
  Vec low = load(x), high = low;
  for (Index i = 1; i < group; ++i) {
    const Vec value = load(x + i * kLanes);
    low = value < low ? value : low, high = larger(value, high);
  }
  const Vec extreme = -low > high ? low : high, divisor = extreme == 0.0f ? splat(1) : extreme;
  Vec total = {}, weights[128];
  for (Index i = 0; i < group; ++i) {
    const Vec units = nearest_integer(load(x + i * kLanes) / divisor * kUnit);
    store(x + i * kLanes, units);
    total += weights[i] = larger(units, -units);
  }
  for (Index i = 0; i < group; ++i) {
    const Vec weight = (weights[i] + total * (2.0f / group)) * importance[i];
    weights[i] = reinterpret_cast<Vec>(reinterpret_cast<Bits>(weight) & 0xFFFF0000);
  }
  Vec best = {}, explained = {};
  for (Index k = 0; k < extremes.size[0]; ++k) {
    const float factor = *extremes.at<float>(extremes.offset(k)) / kUnit;
    Vec overlap = {}, norm = {};
    for (Index i = 0; i < group; ++i) {
      const Vec units = load(x + i * kLanes), integers = clamp(nearest_integer(units * factor), -8, 7);
      const Vec weighted = weights[i] * integers;
      overlap += weighted * units, norm += weighted * integers;
    }
    const Vec scale = overlap / norm, gain = scale * overlap;
    best = gain > explained ? scale : best, explained = larger(gain, explained);
  }
  return best * (1 / kUnit) * extreme;
}

// rows [O, I], importance [I] and fp32 extremes [K] -> fp32 scales [O, groups].
inline void int4_scales(int threads, const Tensor& rows, const Tensor& importance, const Tensor& extremes,
                        const Tensor& scales) {
  const Index inputs = rows.size[1], group = inputs / scales.size[1];
  if (group > 128) throw std::invalid_argument("a group is too long");
  const Floats columns = read_parameter(importance, inputs);
  parallel_lanes(rows, threads, [&](Index row, Index count, float* x) {
    for (Index g = 0; g < scales.size[1]; ++g) {
      const Vec best = best_scales(x + g * group * kLanes, columns + g * group, group, extremes);
      for (Index r = 0; r < count; ++r) *scales.at<float>(scales.offset(row + r, g)) = best[r];
    }
  });
}

// rows [O, I] and fp32 scales [O, groups] -> the nearest integers, as words [O, I * bits / 32].
inline void nearest_words(int threads, const Tensor& rows, const Tensor& scales, const Tensor& words) {
  const Index per_word = rows.size[1] / words.size[1], bits = 32 / per_word, per_group = words.size[1] / scales.size[1];
  const float half = 1 << (bits - 1);
  parallel_lanes(rows, threads, [&](Index row, Index count, const float* x) {
    for (Index g = 0; g < scales.size[1]; ++g) {
      const Vec scale = load_some(scales.at<float>(scales.offset(row, g)), scales.stride[0], count);
      const Vec divisor = scale == 0.0f ? splat(1) : scale;
      for (Index w = g * per_group; w < (g + 1) * per_group; ++w) {
        Bits word = {};
        for (Index i = 0; i < per_word; ++i, x += kLanes) {
          // The sum's lowest bits are the nearest integer, made unsigned.
          const Vec shifted = clamp(load(x) / divisor, -half, half - 1) + (12582912.0f + half);
          word |= (reinterpret_cast<Bits>(shifted) & 0xFF) << (i * bits);
        }
        for (Index r = 0; r < count; ++r) *words.at<uint32_t>(words.offset(row + r, w)) = word[r];
      }
    }
  });
}

template <class T>
void copy_to_panel(const Tensor& rows, Index first, Index count, const Tensor& panel) {
  const Index width = panel.size[1];
  T* to = panel.at<T>(0);
  for (Index column = 0; column < rows.size[1]; ++column, to += width) {
    const T* from = rows.at<T>(rows.offset(first, column));
    for (Index r = 0; r < count; ++r) to[r] = from[r * rows.stride[0]];
  }
}

// Words or scale lines [O, columns] -> [panels, columns, width], filled up with zeros.
inline void write_panels(int threads, const Tensor& rows, const Tensor& panels) {
  const Index outputs = rows.size[0], columns = rows.size[1], width = panels.size[2], bytes = rows.element_bytes();
  if (rows.dtype != panels.dtype || !panels.is_contiguous() || width % kLanes || panels.size[1] != columns ||
      panels.size[0] != ceil_div(outputs, width)) {
    throw std::invalid_argument("the rows do not fit the panels");
  }
  threads = threads_for(outputs * columns, threads);
  parallel_ranges(panels.size[0], threads, threads, [&](Index, Index first, Index last) {
    for (Index p = first; p < last; ++p) {
      const Index row = p * width, count = std::min(width, outputs - row);
      const Tensor panel = panels[p];
      if (count < width) std::memset(panel.data, 0, columns * width * bytes);
      if (bytes == 1) {
        copy_to_panel<uint8_t>(rows, row, count, panel);
      } else if (bytes == 2) {
        copy_to_panel<uint16_t>(rows, row, count, panel);
      } else {
        // Whole vectors move as floats, whatever their bits.
        const Index whole = columns / kLanes * kLanes;
        Tensor floats = rows;
        floats.dtype = Dtype::kFloat32;
        read_transposed(floats, rows.offset(row), rows.stride[0], count, whole, panel.at<float>(0), width);
        copy_to_panel<uint32_t>(rows.narrowed(1, whole, columns - whole), row, count,
                                panel.narrowed(0, whole, columns - whole));
      }
    }
  });
}

}  // namespace mamba2::MAMBA2_ISA
