// The small operations between a model's kernels, for captured decode steps. Like torch, they compute in fp32 and round
// once, to the output's dtype.
#pragma once

#include "rows.h"

namespace mamba2::MAMBA2_ISA {

enum class Pointwise {
  kCopy,
  kAdd,
  kMultiply,
  kDivide,
  kSilu,
  kRelu,
  kInverseRoot
};  // as in backends/cpu/pointwise.py

constexpr Index kPointwiseRun = 512;

// `count` elements along the last axis. A number, or an axis of stride 0, is repeated.
inline void read_operand(const Tensor& operand, Index offset, Index count, float* to) {
  if (operand.rank && operand.stride[operand.rank - 1] != 0) return read(operand, offset, count, to);
  if (operand.rank) read(operand, offset, 1, to);
  const Vec value = splat(operand.rank ? to[0] : static_cast<float>(operand.number));
  for (Index i = 0; i < count; i += kLanes) store(to + i, value);
}

inline void apply(Pointwise operation, float* a, const float* b, Index count) {
  const auto each = [=](const auto& function) {
    for (Index i = 0; i < count; i += kLanes) store(a + i, function(i));
  };
  switch (operation) {
    case Pointwise::kCopy:
      return;
    case Pointwise::kAdd:
      return each([=](Index i) { return load(a + i) + load(b + i); });
    case Pointwise::kMultiply:
      return each([=](Index i) { return load(a + i) * load(b + i); });
    case Pointwise::kDivide:
      return each([=](Index i) { return load(a + i) / load(b + i); });
    case Pointwise::kSilu:
      return each([=](Index i) { return silu(load(a + i)); });
    case Pointwise::kRelu:
      return each([=](Index i) { return load(a + i) < 0.0f ? Vec{} : load(a + i); });
    case Pointwise::kInverseRoot:
      for (Index i = 0; i < count; ++i) a[i] = 1 / std::sqrt(a[i]);
  }
}

// body(i, j, k) for each run of y's last axis. The index of an axis that y does not have before its last is 0.
template <class Body>
void for_each_row(const Tensor& y, const Body& body) {
  const auto size = [&](Index axis) { return axis < y.rank - 1 ? y.size[axis] : 1; };
  for (Index i = 0; i < size(0); ++i) {
    for (Index j = 0; j < size(1); ++j) {
      for (Index k = 0; k < size(2); ++k) body(i, j, k);
    }
  }
}

// y = operation(a, b). a and b have y's shape, or are numbers; y's last axis is contiguous.
inline void pointwise(int, int operation, const Tensor& a, const Tensor& b, const Tensor& y) {
  const Index last = y.rank - 1, width = y.size[last];
  alignas(64) float left[kPointwiseRun], right[kPointwiseRun];
  for_each_row(y, [&](Index i, Index j, Index k) {
    for (Index first = 0; first < width; first += kPointwiseRun) {
      const Index count = std::min(kPointwiseRun, width - first);
      read_operand(a, a.offset(i, j, k) + first * a.stride[last], count, left);
      if (b.present()) read_operand(b, b.offset(i, j, k) + first * b.stride[last], count, right);
      apply(static_cast<Pointwise>(operation), left, right, count);
      write(y, y.offset(i, j, k) + first, count, left);
    }
  });
}

// y [..., 1] = the mean of x [..., W].
inline void row_mean(int, const Tensor& x, const Tensor& y) {
  const Index width = x.size[x.rank - 1];
  const Floats row(padded(width), Floats::kUninitialised);
  for_each_row(y, [&](Index i, Index j, Index k) {
    read(x, x.offset(i, j, k), width, row);
    Vec totals = {};
    for (Index n = 0; n < width; n += kLanes) totals += load(row + n);
    store(row, splat(sum(totals) / width));
    write(y, y.offset(i, j, k), 1, row);
  });
}

}  // namespace mamba2::MAMBA2_ISA
