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
__aicore__ inline void sum_columns(const Tile& sums, const Tile& x) {
  int64_t cols = x.cols;
  while (cols > kLanes) {  // an Add is seven times as fast as a reduction
    const int64_t kept = round_up(ceil_div(cols, 2), kLanes);
    const Tile first = x.columns(0, cols - kept);
    add(first, first, x.columns(kept, cols - kept));
    cols = kept;
  }
  for (Steps rows({0, x.rows}, kMaxRepeats / kBlock * kBlock); rows.next();) {
    AscendC::WholeReduceSum(sums.at(0, rows.begin), x.at(rows.begin, 0), static_cast<int32_t>(cols),
                            static_cast<int32_t>(rows.size()), 1, 1, x.pitch / kBlock);
  }
  AscendC::PipeBarrier<PIPE_V>();
}

enum class Towards { kLastRow, kFirstRow };

// The running sum of the rows, in place. No repeat may read what an earlier one wrote, hence the doubling steps.
__aicore__ inline void cumsum_rows(const Tile& x, Towards direction, const Tile& scratch) {
  for (int32_t shift = 1; shift < x.rows; shift *= 2) {
    const Tile early = x.slice(0, x.rows - shift), late = x.slice(shift, x.rows - shift);
    const Tile& target = direction == Towards::kLastRow ? late : early;
    const Tile addend = scratch.like(target);
    copy(addend, direction == Towards::kLastRow ? early : late);
    add(target, target, addend);
  }
}

}  // namespace mamba2
