// Grouped RMSNorm with a SiLU gate before or after it. x and z are [R, W].
#pragma once

#include "parallel.h"

namespace mamba2::MAMBA2_ISA {

// weight [W] with each group starting on a whole vector.
inline Floats read_groups(const Tensor& weight, Index width, Index group_size) {
  Floats values(width / group_size * padded(group_size), Floats::kUninitialised);
  if (weight.present())
    read_rows(weight, 0, weight.offset(group_size), width / group_size, group_size, values, padded(group_size));
  return values;
}

inline float inverse_rms(const float* values, Index group_size, float eps) {
  return 1 / std::sqrt(dot(values, values, padded(group_size)) / group_size + eps);
}

inline void gated_norm_fwd(int threads, const Tensor& x, const Tensor& z, const Tensor& weight, float eps,
                           Index group_size, bool norm_before_gate, const Tensor& y) {
  const Index groups = x.size[1] / group_size, width = padded(group_size);
  const Floats weights = read_groups(weight, x.size[1], group_size);
  threads = threads_for(x.size[0] * x.size[1], threads);
  parallel_ranges(x.size[0] * groups, 4 * threads, threads, [&, width](Index, Index first, Index last) {
    const Floats scratch(2 * width, Floats::kUninitialised);
    const bool gate_last = z.present() && weight.present() && norm_before_gate, gate_first = z.present() && !gate_last;
    for (Index item = first; item < last; ++item) {
      const Index row = item / groups, column = item % groups * group_size;
      const float* values = source(x, x.offset(row, column), group_size, scratch);
      const float* gates = z.present() ? source(z, z.offset(row, column), group_size, scratch + width) : nullptr;
      float* const output = destination(y, y.offset(row, column), group_size, scratch);
      if (gate_first) {
        const Ahead next_x(x, x.offset(row + 1, column)), next_z(z, z.offset(row + 1, column)),
            next_y(y, y.offset(row + 1, column));
        for (Index i = 0; i < width; i += kLanes) {
          next_x.fetch(i), next_z.fetch(i), next_y.fetch(i);
          store(output + i, load(values + i) * silu(load(gates + i)));
        }
        values = output;
      }
      if (weight.present()) {
        const float scale = inverse_rms(values, group_size, eps), *gains = weights + item % groups * width;
        for (Index i = 0; i < width; i += kLanes) {
          const Vec normed = load(values + i) * scale * load(gains + i);
          store(output + i, gate_last ? normed * silu(load(gates + i)) : normed);
        }
      }
      deliver(y, y.offset(row, column), group_size, output);
    }
  });
}

// total = x * scale + residual, and y = rms_norm(total) * weight. All are [R, W].
// The norm sees the total as it was stored, and with `round_input` rounded to y's dtype too.
inline void add_rms_norm(int threads, const Tensor& x, const Tensor& residual, const Tensor& weight, float eps,
                         float scale, bool /*residual_in_fp32*/, bool round_input, const Tensor& y,
                         const Tensor& total) {
  const Index count = x.size[1], width = padded(count);
  const Floats weights(width, Floats::kUninitialised);
  const float* gains = source(weight, 0, count, weights);
  parallel_rows(x, 2 * width, threads, [&](Index row, float* sums) {
    const float* values = source(x, x.offset(row), count, sums);
    const float* earlier = residual.present() ? source(residual, residual.offset(row), count, sums + width) : nullptr;
    for (Index i = 0; i < width; i += kLanes) {
      store(sums + i, load(values + i) * scale + (earlier ? load(earlier + i) : Vec{}));
    }
    write(total, total.offset(row), count, sums);
    if (total.dtype != Dtype::kFloat32) {
      read(total, total.offset(row), count, sums);
    } else if (round_input && y.dtype != Dtype::kFloat32) {
      write(y, y.offset(row), count, sums);
      read(y, y.offset(row), count, sums);
    }
    const float factor = inverse_rms(sums, count, eps);
    float* const output = destination(y, y.offset(row), count, sums);
    for (Index i = 0; i < width; i += kLanes) store(output + i, load(sums + i) * factor * load(gains + i));
    deliver(y, y.offset(row), count, output);
  });
}

inline void gated_norm_bwd(int threads, const Tensor& dy, const Tensor& x, const Tensor& z, const Tensor& weight,
                           float eps, Index group_size, bool norm_before_gate, const Tensor& dx, const Tensor& dz,
                           const Tensor& d_weight) {
  const Index groups = x.size[1] / group_size, width = padded(group_size);
  const Floats weights = read_groups(weight, x.size[1], group_size);
  const bool gate_last = z.present() && weight.present() && norm_before_gate, gate_first = z.present() && !gate_last;
  threads = threads_for(x.size[0] * x.size[1], threads);
  const Index parts = 4 * threads;
  PartialSums d_weights(parts, groups * width);

  parallel_ranges(x.size[0] * groups, parts, threads, [&, width, gate_last](Index part, Index first, Index last) {
    const Floats scratch(4 * width, Floats::kUninitialised);
    float *const gated = scratch, *const gates = gated + width;
    for (Index item = first; item < last; ++item) {
      const Index row = item / groups, column = item % groups * group_size;
      float *const gradient = destination(dx, dx.offset(row, column), group_size, gates + width), *d_gates = nullptr;
      const float* values = source(x, x.offset(row, column), group_size, gated);
      const float* d_output = source(dy, dy.offset(row, column), group_size, gradient);
      if (z.present()) {
        const float* raw_gates = source(z, z.offset(row, column), group_size, gates);
        d_gates = destination(dz, dz.offset(row, column), group_size, gates + 2 * width);
        const Ahead next[] = {{x, x.offset(row + 1, column)},
                              {z, z.offset(row + 1, column)},
                              {dy, dy.offset(row, column)},
                              {dx, dx.offset(row, column)},
                              {dz, dz.offset(row + 1, column)}};
        for (Index i = 0; i < width; i += kLanes) {
          MAMBA2_UNROLL
          for (const Ahead& run : next) run.fetch(i);
          const Vec raw = load(raw_gates + i), opening = sigmoid(raw), value = load(values + i);
          store(gates + i, raw * opening);
          store(d_gates + i, silu_slope(raw, opening) * value);
          store(gated + i, gate_last ? value : value * raw * opening);
        }
        values = gated;
      }
      if (weight.present()) {
        const float scale = inverse_rms(values, group_size, eps), *gains = weights + item % groups * width;
        float* d_gains = d_weights[part] + item % groups * width;
        for (Index i = 0; i < width; i += kLanes) {
          Vec incoming = load(d_output + i) * scale;
          if (gate_last) {
            store(d_gates + i, load(d_gates + i) * incoming * load(gains + i));
            incoming *= load(gates + i);
          }
          add_to(d_gains + i, incoming * load(values + i));
          store(gradient + i, incoming * load(gains + i));
        }
        const float along_output = dot(gradient, values, width) * scale * scale / group_size;
        for (Index i = 0; i < width; i += kLanes) add_to(gradient + i, load(values + i) * -along_output);
        d_output = gradient;
      }
      if (gate_first) {
        for (Index i = 0; i < width; i += kLanes) {
          store(d_gates + i, load(d_gates + i) * load(d_output + i));
          store(gradient + i, load(d_output + i) * load(gates + i));
        }
      }
      deliver(dx, dx.offset(row, column), group_size, gradient);
      if (z.present()) deliver(dz, dz.offset(row, column), group_size, d_gates);
    }
  });
  if (weight.present()) write_rows(d_weight, 0, group_size, groups, group_size, d_weights.total(), width);
}

}  // namespace mamba2::MAMBA2_ISA
