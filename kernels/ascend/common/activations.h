// Softplus and SiLU. Every tile here is distinct from the others and has the same shape.
#pragma once

#include "common/arithmetic.h"

namespace mamba2 {

// y = log(1 + exp(x)) = max(x, 0) + log(1 + u), with u = exp(-|x|).
// Step sizes are near 1e-3, where 1 + u would lose half of u's digits. So log(1 + u) is summed as 2 atanh(s), with
// s = u / (2 + u) <= 1/3; eight terms reach fp32's precision. Above 20, y rounds to x.
__aicore__ inline void softplus(const Tile& y, const Tile& x, const Tile& s, const Tile& s_squared) {
  absolute(s, x);
  mul(s, s, -1.0f);
  exponential(s, s);
  add(y, s, 2.0f);
  divide(s, s, y);
  mul(s_squared, s, s);
  fill(y, 2.0f / 15.0f);
  for (int32_t power = 13; power > 0; power -= 2) {
    mul(y, y, s_squared);
    add(y, y, 2.0f / static_cast<float>(power));
  }
  mul(y, y, s);
  maximum(s, x, 0.0f);
  add(y, y, s);
}

// y = 1 + exp(-x). It may overflow: dividing by it then gives the right limit, 0.
__aicore__ inline void inverse_sigmoid(const Tile& y, const Tile& x) {
  mul(y, x, -1.0f);
  exponential(y, y);
  add(y, y, 1.0f);
}

// x = x * sigmoid(x)
__aicore__ inline void silu(const Tile& x, const Tile& scratch) {
  inverse_sigmoid(scratch, x);
  divide(x, x, scratch);
}

// y = silu(x), and x becomes its slope, (1 + x - y) * sigmoid(x).
__aicore__ inline void silu_with_slope(const Tile& y, const Tile& x, const Tile& scratch) {
  inverse_sigmoid(scratch, x);
  divide(y, x, scratch);
  sub(x, x, y);
  add(x, x, 1.0f);
  divide(x, x, scratch);
}

}  // namespace mamba2
