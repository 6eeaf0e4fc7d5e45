// Elementwise arithmetic on tiles. The destination gives the shape; a source is the destination or is clear of it.
#pragma once

#include "common/tile.h"

namespace mamba2 {
namespace detail {

enum class Op { kAdd, kSub, kMul, kDiv, kMin, kMax, kMulAdd, kExp, kSqrt, kAbs, kFill };

// `extent` is a count, or a mask, a number of repeats and strides.
template <Op op, class... Extent>
__aicore__ inline void issue(const Floats& dst, const Floats& a, const Floats& b, const Extent&... extent) {
  if constexpr (op == Op::kAdd) AscendC::Add(dst, a, b, extent...);
  if constexpr (op == Op::kSub) AscendC::Sub(dst, a, b, extent...);
  if constexpr (op == Op::kMul) AscendC::Mul(dst, a, b, extent...);
  if constexpr (op == Op::kDiv) AscendC::Div(dst, a, b, extent...);
  if constexpr (op == Op::kMin) AscendC::Min(dst, a, b, extent...);
  if constexpr (op == Op::kMax) AscendC::Max(dst, a, b, extent...);
  if constexpr (op == Op::kMulAdd) AscendC::MulAddDst(dst, a, b, extent...);
}

__aicore__ inline void duplicate(const Floats& dst, float value, int32_t count) {
  AscendC::Duplicate(dst, value, count);
}
__aicore__ inline void duplicate(const Floats& dst, float value, uint64_t mask, uint8_t repeats,
                                 const AscendC::UnaryRepeatParams& strides) {
  AscendC::Duplicate(dst, value, mask, repeats, strides.dstBlkStride, strides.dstRepStride);
}

template <Op op, class... Extent>
__aicore__ inline void issue(const Floats& dst, const Floats& a, const float& b, const Extent&... extent) {
  if constexpr (op == Op::kAdd) AscendC::Adds(dst, a, b, extent...);
  if constexpr (op == Op::kMul) AscendC::Muls(dst, a, b, extent...);
  if constexpr (op == Op::kMin) AscendC::Mins(dst, a, b, extent...);
  if constexpr (op == Op::kMax) AscendC::Maxs(dst, a, b, extent...);
  if constexpr (op == Op::kMulAdd) AscendC::Axpy(dst, a, b, extent...);
  if constexpr (op == Op::kExp) AscendC::Exp(dst, a, extent...);
  if constexpr (op == Op::kSqrt) AscendC::Sqrt(dst, a, extent...);
  if constexpr (op == Op::kAbs) AscendC::Abs(dst, a, extent...);
  if constexpr (op == Op::kFill) duplicate(dst, b, extent...);
}

// A scalar operand.
struct Scalar {
  static constexpr bool kDense = true;
  static constexpr int32_t pitch = 0;
  float value;

  __aicore__ inline float at(int64_t, int64_t) const { return value; }
};

template <class Operand>
__aicore__ inline uint8_t repeat_stride(const Operand& operand, bool down) {
  return static_cast<uint8_t>(down ? operand.pitch >> 3 : Operand::kBlockStride * kBlock);
}

template <class A, class B>
__aicore__ inline AscendC::BinaryRepeatParams strides(const View& dst, const A& a, const B& b, bool down) {
  return {
      1, A::kBlockStride, B::kBlockStride, repeat_stride(dst, down), repeat_stride(a, down), repeat_stride(b, down)};
}
template <class A>
__aicore__ inline AscendC::UnaryRepeatParams strides(const View& dst, const A& a, const Scalar&, bool down) {
  return {1, A::kBlockStride, repeat_stride(dst, down), repeat_stride(a, down)};
}

// An instruction has up to 255 repeats of 64 lanes, with strides of 8 bits. Here they run down a strip of columns.
template <Op op, class A, class B>
__aicore__ inline void apply_down(const View& dst, const A& a, const B& b, int32_t rows) {
  const auto params = strides(dst, a, b, true);
  const uint8_t repeats = static_cast<uint8_t>(rows);
  int32_t col = 0;
  for (; col + kLanes <= dst.cols; col += kLanes) {
    issue<op>(dst.at(0, col), a.at(0, col), b.at(0, col), uint64_t{kLanes}, repeats, params);
  }
  if (col < dst.cols) {
    issue<op>(dst.at(0, col), a.at(0, col), b.at(0, col), static_cast<uint64_t>(dst.cols & (kLanes - 1)), repeats,
              params);
  }
}

// Here they run along each row.
template <Op op, class A, class B>
__aicore__ inline void apply_along(const View& dst, const A& a, const B& b, int32_t first_row) {
  const auto params = strides(dst, a, b, false);
  const int32_t whole = dst.cols & -kLanes;
  for (int32_t row = first_row; row < dst.rows; ++row) {
    if (whole > 0) {
      issue<op>(dst.at(row, 0), a.at(row, 0), b.at(row, 0), uint64_t{kLanes}, static_cast<uint8_t>(whole >> 6), params);
    }
    if (whole < dst.cols) {
      issue<op>(dst.at(row, whole), a.at(row, whole), b.at(row, whole), static_cast<uint64_t>(dst.cols & (kLanes - 1)),
                uint8_t{1}, params);
    }
  }
}

// Takes the way with fewer instructions. No tile has more than a few rows past the 255th.
template <Op op, class A, class B>
__aicore__ inline void apply_in_strips(const View& dst, const A& a, const B& b) {
  int32_t done = 0;
  if (dst.cols <= dst.rows * kLanes && (dst.pitch | a.pitch | b.pitch) <= kMaxRepeats * kBlock) {
    done = dst.rows < kMaxRepeats ? dst.rows : kMaxRepeats;
    apply_down<op>(dst, a, b, done);
  }
  if (done < dst.rows) apply_along<op>(dst, a, b, done);
}

template <Op op, class Dst, class A, class B>
__aicore__ inline void apply(const Dst& dst, const A& a, const B& b) {
  if constexpr (Dst::kDense && A::kDense && B::kDense) {
    if (dst.rows == 0) return;
    issue<op>(dst.data, a.data, b.at(0, 0), dst.extent());
  } else {
    apply_in_strips<op>(dst, a, b);
  }
  AscendC::PipeBarrier<PIPE_V>();
}

template <Op op, class Dst, class A>
__aicore__ inline void apply(const Dst& dst, const A& a, const float& b = 0.0f) {
  apply<op>(dst, a, Scalar{b});
}

}  // namespace detail

// `dst` is a Tile or a View. A source may also be a Spread, and in the first five `b` may be a float.
template <class Dst, class A, class B>
__aicore__ inline void add(const Dst& dst, const A& a, const B& b) {
  detail::apply<detail::Op::kAdd>(dst, a, b);
}
template <class Dst, class A, class B>
__aicore__ inline void mul(const Dst& dst, const A& a, const B& b) {
  detail::apply<detail::Op::kMul>(dst, a, b);
}
template <class Dst, class A, class B>
__aicore__ inline void minimum(const Dst& dst, const A& a, const B& b) {
  detail::apply<detail::Op::kMin>(dst, a, b);
}
template <class Dst, class A, class B>
__aicore__ inline void maximum(const Dst& dst, const A& a, const B& b) {
  detail::apply<detail::Op::kMax>(dst, a, b);
}
// sum += a * b
template <class Dst, class A, class B>
__aicore__ inline void mul_add(const Dst& sum, const A& a, const B& b) {
  detail::apply<detail::Op::kMulAdd>(sum, a, b);
}

template <class Dst, class A, class B>
__aicore__ inline void sub(const Dst& dst, const A& a, const B& b) {
  detail::apply<detail::Op::kSub>(dst, a, b);
}
template <class Dst>
__aicore__ inline void divide(const Dst& dst, const Dst& a, const Dst& b) {
  detail::apply<detail::Op::kDiv>(dst, a, b);
}
__aicore__ inline void exponential(const Tile& dst, const Tile& a) { detail::apply<detail::Op::kExp>(dst, a); }
__aicore__ inline void square_root(const Tile& dst, const Tile& a) { detail::apply<detail::Op::kSqrt>(dst, a); }
__aicore__ inline void absolute(const Tile& dst, const Tile& a) { detail::apply<detail::Op::kAbs>(dst, a); }
__aicore__ inline void fill(const Tile& dst, float value) { detail::apply<detail::Op::kFill>(dst, dst, value); }
template <class A>
__aicore__ inline void copy(const Tile& dst, const A& a) {
  mul(dst, a, 1.0f);
}

// x = (test `mode` threshold) ? x : 0, which unlike a product also clears a NaN.
// `x` and `test` have one shape, and `test` starts where its buffer does.
__aicore__ inline void keep_where(const Tile& x, const Tile& test, AscendC::CMPMODE mode, float threshold,
                                  const Tile& scratch) {
  const AscendC::LocalTensor<uint8_t> bits = scratch.data.ReinterpretCast<uint8_t>();
  AscendC::CompareScalar(bits, test.data, threshold, mode, static_cast<uint32_t>(round_up(x.extent(), kLanes)));
  AscendC::PipeBarrier<PIPE_V>();
  AscendC::Select(x.data, bits, x.data, 0.0f, AscendC::SELMODE::VSEL_TENSOR_SCALAR_MODE, x.extent());
  AscendC::PipeBarrier<PIPE_V>();
}

}  // namespace mamba2
