// The MLPs' activations, with or without a gate.
#pragma once

#include "parallel.h"

namespace mamba2::MAMBA2_ISA {

enum class Activation { kSilu, kGelu, kGeluTanh, kRelu, kReluSquared };  // as in backends/portable/activation.py

// The normal distribution function, by Abramowitz and Stegun's formula 7.1.26 for erf, which is within 1.5e-7.
MAMBA2_INLINE Vec normal_cdf(Vec x) {
  const Vec z = (x < 0.0f ? -x : x) * 0.707106781f, t = 1.0f / (1.0f + 0.3275911f * z);
  const Vec series = 0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
  const Vec tail = 0.5f * t * series * exp(-z * z);
  return x < 0.0f ? tail : 1.0f - tail;
}

struct Activated {
  Vec value, slope;
};

// The compiler drops the slope where it is not used.
MAMBA2_INLINE Activated activated(Activation kind, Vec x) {
  if (kind == Activation::kSilu) return {silu(x), silu_slope(x, sigmoid(x))};
  if (kind == Activation::kGelu) {
    const Vec share = normal_cdf(x);
    return {x * share, share + x * 0.398942280f * exp(-0.5f * x * x)};
  }
  if (kind == Activation::kGeluTanh) {
    const Vec share = sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    return {x * share, share + x * share * (1.0f - share) * 1.59576912f * (1.0f + 3 * 0.044715f * x * x)};
  }
  const Vec positive = x < 0.0f ? Vec{} : x;  // which keeps a NaN
  if (kind == Activation::kReluSquared) return {positive * positive, 2.0f * positive};
  return {positive, x <= 0.0f ? Vec{} : splat(1)};
}

// to = activation(x * scale), times `other` if there is one.
inline void activate(Activation kind, const float* x, float scale, const float* other, Index count, float* to) {
  for (Index i = 0; i < count; i += kLanes) {
    const Vec value = activated(kind, load(x + i) * scale).value;
    store(to + i, other ? value * load(other + i) : value);
  }
}

// x, other and y: [R, W].
inline void activation(int threads, const Tensor& x, const Tensor& other, int kind, float scale, const Tensor& y) {
  const Index count = x.size[1], width = padded(count);
  parallel_rows(x, 2 * width, threads, [&](Index row, float* scratch) {
    const float* factors = other.present() ? source(other, other.offset(row), count, scratch + width) : nullptr;
    float* const output = destination(y, y.offset(row), count, scratch);
    activate(static_cast<Activation>(kind), source(x, x.offset(row), count, scratch), scale, factors, count, output);
    deliver(y, y.offset(row), count, output);
  });
}

inline void activation_bwd(int threads, const Tensor& dy, const Tensor& x, const Tensor& other, int kind, float scale,
                           const Tensor& dx, const Tensor& d_other) {
  const Index count = x.size[1], width = padded(count);
  const bool gated = other.present();
  parallel_rows(x, 3 * width, threads, [&](Index row, float* scratch) {
    const float *inputs = source(x, x.offset(row), count, scratch),
                *gradients = source(dy, dy.offset(row), count, scratch + width),
                *factors = gated ? source(other, other.offset(row), count, scratch + 2 * width) : nullptr;
    float *const of_x = destination(dx, dx.offset(row), count, scratch), *const of_other =
                                                                             gated ? destination(d_other,
                                                                                                 d_other.offset(row),
                                                                                                 count, scratch + width)
                                                                                   : nullptr;
    for (Index i = 0; i < count; i += kLanes) {
      const Activated y = activated(static_cast<Activation>(kind), load(inputs + i) * scale);
      const Vec gradient = load(gradients + i);
      store(of_x + i, (gated ? gradient * load(factors + i) : gradient) * y.slope * scale);
      if (gated) store(of_other + i, gradient * y.value);
    }
    deliver(dx, dx.offset(row), count, of_x);
    if (gated) deliver(d_other, d_other.offset(row), count, of_other);
  });
}

}  // namespace mamba2::MAMBA2_ISA
