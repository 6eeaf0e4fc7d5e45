// Elementwise arithmetic on tiles. The destination gives the shape; a source is the destination or is clear of it.
#pragma once

#include "common/tile.h"

namespace mamba2 {
namespace detail {

using Floats = AscendC::LocalTensor<float>;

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

// Whether one run of consecutive elements covers `dst` and the matching elements of `src`, and is not half padding.
__aicore__ inline bool one_run(const Tile& dst, const Tile& src) {
  if (src.layout == Layout::kSpread) return false;
  return dst.rows == 1 || (dst.layout == Layout::kDense && src.pitch == dst.pitch && dst.cols > kBlock);
}

// Covers a tile with instructions, whose repeats each take 8 blocks and whose strides have 8 bits.
class Instructions {
 public:
  __aicore__ inline Instructions(const Tile& dst, int64_t longest_pitch) : rows_(dst.rows), cols_(dst.cols) {
    const bool whole_blocks = dst.layout == Layout::kDense || cols_ % kBlock == 0;
    if (whole_blocks && cols_ <= 2 * kBlock && cols_ <= rows_ && longest_pitch <= kMaxRepeats) {
      repeat_ = kBlockOfEightRows;
    } else if (cols_ <= rows_ * kLanes && longest_pitch <= kMaxRepeats * kBlock) {
      repeat_ = kDownTheRows;
    }
  }

  __aicore__ inline bool next() {
    int32_t left = 0;  // repeats with this mask
    if (repeat_ == kAlongOneRow) {
      col_ += repeats * kLanes;
      if (col_ >= cols_) col_ = 0, ++row_;
      mask = least(cols_ - col_, kLanes);
      left = (cols_ - col_) / kLanes;
    } else if (repeat_ == kDownTheRows) {
      row_ += repeats;
      if (row_ >= rows_) row_ = 0, col_ += kLanes;
      mask = least(cols_ - col_, kLanes);
      left = rows_ - row_;
    } else {
      row_ += repeats * kBlocks;
      if (row_ >= rows_) row_ = 0, col_ += kBlock;
      mask = least(rows_ - row_, kBlocks) * kBlock;
      left = (rows_ - row_) / kBlocks;
    }
    repeats = static_cast<uint8_t>(clamp(left, 1, kMaxRepeats));
    return row_ < rows_ && col_ < cols_;
  }

  __aicore__ inline Floats start(const Tile& tile) const { return tile.at(row_, col_); }
  __aicore__ inline uint8_t block_stride(const Tile& tile) const {
    if (repeat_ == kBlockOfEightRows) return static_cast<uint8_t>(tile.pitch / kBlock);
    return tile.layout == Layout::kSpread ? 0 : 1;
  }
  __aicore__ inline uint8_t repeat_stride(const Tile& tile) const {
    return static_cast<uint8_t>(repeat_ == kDownTheRows ? tile.pitch / kBlock : block_stride(tile) * kBlocks);
  }

  uint64_t mask = 0;
  uint8_t repeats = 0;

 private:
  static constexpr int32_t kBlocks = kLanes / kBlock;
  // A narrow tile would leave most lanes idle if a repeat were one row.
  enum Repeat { kAlongOneRow, kDownTheRows, kBlockOfEightRows };

  int32_t rows_, cols_, row_ = 0, col_ = 0;
  Repeat repeat_ = kAlongOneRow;
};

template <Op op>
__aicore__ inline void apply(const Tile& dst, const Tile& a, const Tile& b) {
  if (dst.rows == 0) return;
  if (one_run(dst, a) && one_run(dst, b)) {
    issue<op>(dst.data, a.data, b.data, dst.extent());
  } else {
    for (Instructions i(dst, greatest(dst.pitch, greatest(a.pitch, b.pitch))); i.next();) {
      const AscendC::BinaryRepeatParams strides{i.block_stride(dst),  i.block_stride(a),  i.block_stride(b),
                                                i.repeat_stride(dst), i.repeat_stride(a), i.repeat_stride(b)};
      issue<op>(i.start(dst), i.start(a), i.start(b), i.mask, i.repeats, strides);
    }
  }
  AscendC::PipeBarrier<PIPE_V>();
}

template <Op op>
__aicore__ inline void apply(const Tile& dst, const Tile& a, float b = 0.0f) {
  if (dst.rows == 0) return;
  if (one_run(dst, a)) {
    issue<op>(dst.data, a.data, b, dst.extent());
  } else {
    for (Instructions i(dst, greatest(dst.pitch, a.pitch)); i.next();) {
      const AscendC::UnaryRepeatParams strides{i.block_stride(dst), i.block_stride(a), i.repeat_stride(dst),
                                               i.repeat_stride(a)};
      issue<op>(i.start(dst), i.start(a), b, i.mask, i.repeats, strides);
    }
  }
  AscendC::PipeBarrier<PIPE_V>();
}

}  // namespace detail

// In these, `b` is a Tile or a float.
template <class B>
__aicore__ inline void add(const Tile& dst, const Tile& a, const B& b) {
  detail::apply<detail::Op::kAdd>(dst, a, b);
}
template <class B>
__aicore__ inline void mul(const Tile& dst, const Tile& a, const B& b) {
  detail::apply<detail::Op::kMul>(dst, a, b);
}
template <class B>
__aicore__ inline void minimum(const Tile& dst, const Tile& a, const B& b) {
  detail::apply<detail::Op::kMin>(dst, a, b);
}
template <class B>
__aicore__ inline void maximum(const Tile& dst, const Tile& a, const B& b) {
  detail::apply<detail::Op::kMax>(dst, a, b);
}
// sum += a * b
template <class B>
__aicore__ inline void mul_add(const Tile& sum, const Tile& a, const B& b) {
  detail::apply<detail::Op::kMulAdd>(sum, a, b);
}

__aicore__ inline void sub(const Tile& dst, const Tile& a, const Tile& b) {
  detail::apply<detail::Op::kSub>(dst, a, b);
}
__aicore__ inline void divide(const Tile& dst, const Tile& a, const Tile& b) {
  detail::apply<detail::Op::kDiv>(dst, a, b);
}
__aicore__ inline void exponential(const Tile& dst, const Tile& a) { detail::apply<detail::Op::kExp>(dst, a); }
__aicore__ inline void square_root(const Tile& dst, const Tile& a) { detail::apply<detail::Op::kSqrt>(dst, a); }
__aicore__ inline void absolute(const Tile& dst, const Tile& a) { detail::apply<detail::Op::kAbs>(dst, a); }
__aicore__ inline void fill(const Tile& dst, float value) { detail::apply<detail::Op::kFill>(dst, dst, value); }
__aicore__ inline void copy(const Tile& dst, const Tile& a) { mul(dst, a, 1.0f); }

// x = (test `mode` threshold) ? x : 0, which unlike a product also clears a NaN.
// `x` and `test` are dense and of one shape, and `test` starts where its buffer does.
__aicore__ inline void keep_where(const Tile& x, const Tile& test, AscendC::CMPMODE mode, float threshold,
                                  const Tile& scratch) {
  const AscendC::LocalTensor<uint8_t> bits = scratch.data.ReinterpretCast<uint8_t>();
  AscendC::CompareScalar(bits, test.data, threshold, mode, static_cast<uint32_t>(round_up(x.extent(), kLanes)));
  AscendC::PipeBarrier<PIPE_V>();
  AscendC::Select(x.data, bits, x.data, 0.0f, AscendC::SELMODE::VSEL_TENSOR_SCALAR_MODE, x.extent());
  AscendC::PipeBarrier<PIPE_V>();
}

}  // namespace mamba2
