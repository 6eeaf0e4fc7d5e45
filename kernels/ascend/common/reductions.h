// Sums along the rows or columns of a tile. All add as trees, so rounding grows with the logarithm of the length.
#pragma once

#include "common/arithmetic.h"

namespace mamba2 {

// The sum of the rows. It is left in the first row, and the others are spoilt.
__aicore__ inline Tile sum_rows(const Tile& x) {
  for (int32_t rows = x.rows; rows > 1; rows -= rows / 2) {
    const Tile first = x.slice(0, rows / 2);
    add(first, first, x.slice(rows - rows / 2, rows / 2));
  }
  return x.row(0);
}

// Element i of the row `sums` becomes the sum of row i of `x`, which is spoilt.
// Summing a repeat takes 7 cycles and an Add 1, so rows are folded to one repeat first.
__aicore__ inline void sum_columns(const Tile& sums, const Tile& x) {
  int32_t cols = x.cols;
  while (cols > kLanes) {
    const int32_t kept = (((cols + 1) >> 1) + kLanes - 1) & -kLanes;
    const View first = x.columns(0, cols - kept);
    add(first, first, x.columns(kept, cols - kept));
    cols = kept;
  }
  constexpr int32_t kMostRows = kMaxRepeats / kBlock * kBlock;
  for (int32_t row = 0; row < x.rows; row += kMostRows) {
    const int32_t rows = x.rows - row < kMostRows ? x.rows - row : kMostRows;
    AscendC::WholeReduceSum(sums.at(0, row), x.at(row, 0), cols, rows, 1, 1, x.pitch >> 3);
  }
  AscendC::PipeBarrier<PIPE_V>();
}

// The same for a multiple of 8 rows of up to 8 whole blocks, which stay as they are, in a sixth of the time. `room`
// holds 8 per row.
__aicore__ inline void sum_each_row(const Tile& sums, const Tile& x, const Tile& room) {
  if (x.cols < kLanes) fill(room.part(0, x.rows * kBlock), 0.0f);
  AscendC::BlockReduceSum(room.data, x.data, x.rows, x.cols, 1, 1, x.pitch >> 3);
  AscendC::PipeBarrier<PIPE_V>();
  AscendC::BlockReduceSum(sums.data, room.data, x.rows / kBlock, kLanes, 1, 1, kBlock);
  AscendC::PipeBarrier<PIPE_V>();
}

// Kernels have a copy of the running sum for this many rows, in which the compiler settles the levels of its tree.
constexpr int32_t kUsualChunk = 128;

enum class Towards { kLastRow, kFirstRow };

namespace detail {

// Counted in `direction`, row `first` and every (2 << level)th after it take the row (1 << level) before them.
template <bool narrow>
__aicore__ inline void add_earlier_rows(const Tile& x, Towards direction, int32_t first, int32_t level) {
  const int32_t distance = 1 << level, later = x.rows - 1 - first, count = (later >> (level + 1)) + 1;
  const bool down = direction == Towards::kLastRow;
  const int32_t top = down ? first : later & (2 * distance - 1), pitch = 2 * distance * x.pitch;
  const View target{x.at(top, 0), count, x.cols, pitch},
      earlier{x.at(down ? top - distance : top + distance, 0), count, x.cols, pitch};
  if constexpr (narrow) {
    AscendC::Add(target.data, target.data, earlier.data, static_cast<uint64_t>(x.cols), static_cast<uint8_t>(count),
                 strides(target, target, earlier, true));
    AscendC::PipeBarrier<PIPE_V>();
  } else {
    add(target, target, earlier);
  }
}

// No repeat may read what an earlier one wrote, hence Brent and Kung's tree.
template <bool narrow>
__aicore__ inline void cumsum_rows(const Tile& x, Towards direction) {
  int32_t level = 0;
  for (; 2 << level <= x.rows; ++level) add_earlier_rows<narrow>(x, direction, (2 << level) - 1, level);
  while (level > 0 && 3 << (level - 1) > x.rows) --level;
  while (level-- > 0) add_earlier_rows<narrow>(x, direction, (3 << level) - 1, level);
}

}  // namespace detail

// The running sum of the rows, in place. In a narrow tile each level is one instruction, since a stride that overflows
// its 8 bits is never stepped.
__aicore__ inline void cumsum_rows(const Tile& x, Towards direction) {
  if (x.cols <= kLanes && x.rows * x.pitch <= (kMaxRepeats + 1) * kBlock)
    return detail::cumsum_rows<true>(x, direction);
  detail::cumsum_rows<false>(x, direction);
}

}  // namespace mamba2
