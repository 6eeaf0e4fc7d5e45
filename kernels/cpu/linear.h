// Projections and their gradients. x is [R, I] and weight is [O, I].
#pragma once

#include "matmul.h"
#include "matvec.h"

namespace mamba2::MAMBA2_ISA {

// Up to here, packing the weights would cost more than it saves.
constexpr Index kMostMatvecRows = 24;

inline void linear_fwd(int threads, const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& y) {
  if (x.size[0] <= kMostMatvecRows && weight.stride[1] == 1) {
    matvec(threads, x, weight, bias, y);
  } else {
    matmul(threads, x, weight.transposed(), bias, y);
  }
}

inline void linear_bwd(int threads, const Tensor& dy, const Tensor& x, const Tensor& weight, bool need_dx,
                       bool need_dweight, const Tensor& dx, const Tensor& d_weight) {
  if (need_dx) matmul(threads, dy, weight, {}, dx);
  if (need_dweight) matmul(threads, dy.transposed(), x, {}, d_weight);
}

}  // namespace mamba2::MAMBA2_ISA
