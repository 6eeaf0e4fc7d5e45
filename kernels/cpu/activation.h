// The MLPs' activations, with or without a gate.
#pragma once

#include "parallel.h"

namespace mamba2::MAMBA2_ISA {

enum class Activation { kSilu, kGelu, kGeluTanh, kRelu, kReluSquared };  // as in backends/portable/activation.py

// By Abramowitz and Stegun's formula 7.1.26 for erf, which is within 1.5e-7.
MAMBA2_INLINE Vec gelu(Vec x) {
  const Vec z = (x < 0.0f ? -x : x) * 0.707106781f, t = 1.0f / (1.0f + 0.3275911f * z);
  const Vec series = 0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
  const Vec tail = 0.5f * t * series * exp(-z * z);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

// to = activation(x * scale), times `other` if there is one.
inline void activate(Activation kind, const float* x, float scale, const float* other, Index count, float* to) {
  for (Index i = 0; i < count; i += kLanes) {
    Vec value = load(x + i) * scale;
    if (kind == Activation::kSilu) {
      value = silu(value);
    } else if (kind == Activation::kGelu) {
      value = gelu(value);
    } else if (kind == Activation::kGeluTanh) {
      value *= sigmoid(1.59576912f * (value + 0.044715f * value * value * value));
    } else {
      value = value < 0.0f ? Vec{} : value;  // which keeps a NaN
      if (kind == Activation::kReluSquared) value *= value;
    }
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

}  // namespace mamba2::MAMBA2_ISA
