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
// Summing a repeat takes 7 cycles, and an Add or the sums of 8 blocks take 1. So rows are folded first: to one repeat,
// or to one block if there are enough of them to pay for the further instructions.
__aicore__ inline void sum_columns(const Tile& sums, const Tile& x) {
  const bool by_block = x.rows >= 32 && x.cols >= kBlock;
  int64_t cols = x.cols;
  while (cols > (by_block ? kBlock : kLanes)) {
    const int64_t kept = round_up(ceil_div(cols, 2), cols > kLanes ? kLanes : kBlock);
    const Tile first = x.columns(0, cols - kept);
    add(first, first, x.columns(kept, cols - kept));
    cols = kept;
  }

  const int32_t stride = x.pitch / kBlock, block_rows = by_block ? x.rows / kBlock * kBlock : 0;
  for (Steps rows({0, block_rows}, kMaxRepeats * kBlock); rows.next();) {
    AscendC::BlockReduceSum(sums.at(0, rows.begin), x.at(rows.begin, 0), static_cast<int32_t>(rows.size() / kBlock),
                            kLanes, 1, stride, stride * kBlock);
  }
  for (Steps rows({block_rows, x.rows}, kMaxRepeats / kBlock * kBlock); rows.next();) {
    AscendC::WholeReduceSum(sums.at(0, rows.begin), x.at(rows.begin, 0), static_cast<int32_t>(cols),
                            static_cast<int32_t>(rows.size()), 1, 1, stride);
  }
  AscendC::PipeBarrier<PIPE_V>();
}

enum class Towards { kLastRow, kFirstRow };

namespace detail {

// Counted in `direction`, row `first` and every (2 * distance)th after it take the row `distance` before them.
__aicore__ inline void add_earlier_rows(const Tile& x, Towards direction, int32_t first, int32_t distance) {
  if (first >= x.rows) return;
  const int32_t count = (x.rows - 1 - first) / (2 * distance) + 1, pitch = 2 * distance * x.pitch;
  const bool down = direction == Towards::kLastRow;
  const int32_t top = down ? first : (x.rows - 1 - first) % (2 * distance);
  const int32_t cols = x.layout == Layout::kDense ? static_cast<int32_t>(round_up(x.cols, kBlock)) : x.cols;
  const Tile target{x.at(top, 0), count, cols, pitch, Layout::kStrided};
  add(target, target, Tile{x.at(down ? top - distance : top + distance, 0), count, cols, pitch, Layout::kStrided});
}

}  // namespace detail

// The running sum of the rows, in place. No repeat may read what an earlier one wrote, hence Brent and Kung's tree.
__aicore__ inline void cumsum_rows(const Tile& x, Towards direction) {
  int32_t distance = 1;
  for (; 2 * distance <= x.rows; distance *= 2) detail::add_earlier_rows(x, direction, 2 * distance - 1, distance);
  for (distance /= 2; distance > 0; distance /= 2) detail::add_earlier_rows(x, direction, 3 * distance - 1, distance);
}

}  // namespace mamba2
