// Which part of a problem this core does, and the loop over its tiles.
#pragma once

// We never ask a tensor for its shape. Without room for one it is a third of the size, and tiles are passed by value.
#define K_MAX_SHAPE_DIM 0
#include "kernel_operator.h"

namespace mamba2 {

__aicore__ inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
__aicore__ inline int64_t greatest(int64_t a, int64_t b) { return a > b ? a : b; }
__aicore__ inline int64_t clamp(int64_t value, int64_t low, int64_t high) { return least(greatest(value, low), high); }
__aicore__ inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
__aicore__ inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

struct Range {
  int64_t begin, end;

  __aicore__ inline int64_t size() const { return end - begin; }
};

__aicore__ inline Range overlap(const Range& a, const Range& b) {
  const int64_t begin = greatest(a.begin, b.begin);
  return {begin, greatest(begin, least(a.end, b.end))};
}

// One of `parts` ranges that cover [0, total) and differ in size by at most 1.
__aicore__ inline Range part_of(int64_t total, int64_t part, int64_t parts) {
  return {total * part / parts, total * (part + 1) / parts};
}

// This core's part of [0, total).
__aicore__ inline Range share_of(int64_t total) {
  return part_of(total, AscendC::GetBlockIdx(), AscendC::GetBlockNum());
}

// The tile loop: `for (Steps rows(range, 16); rows.next();)` visits the range in pieces of at most 16.
struct Steps : Range {
  int64_t limit, step;

  __aicore__ inline Steps(const Range& whole, int64_t most)
      : Range{whole.begin, whole.begin}, limit(whole.end), step(most) {}
  __aicore__ inline bool next() {
    begin = end;
    end = least(begin + step, limit);
    return begin < end;
  }
};

// A matrix cut into strips of columns, and each strip into `parts` runs of rows. Made by `tiling.grid`.
struct Grid {
  int64_t rows, columns, strip_width, parts;
};

// Visits this core's cells of a grid. A sum over rows is kept per `part`, and the launcher adds the parts.
struct Cells {
  Grid grid;
  int64_t index, part;
  Range rows, columns;

  __aicore__ inline explicit Cells(const Grid& whole, int64_t block = AscendC::GetBlockIdx())
      : grid(whole), index(block - AscendC::GetBlockNum()), part(0), rows{0, 0}, columns{0, 0} {}
  __aicore__ inline bool next() {
    index += AscendC::GetBlockNum();
    part = index % grid.parts;
    rows = part_of(grid.rows, part, grid.parts);
    columns.begin = index / grid.parts * grid.strip_width;
    columns.end = least(columns.begin + grid.strip_width, grid.columns);
    return columns.begin < grid.columns;
  }
};

// Makes the second pipe of `event` wait for all that the first has been given so far.
template <AscendC::HardEvent event>
__aicore__ inline void sync() {
  const int32_t id = GetTPipePtr()->FetchEventID(event);
  AscendC::SetFlag<event>(id);
  AscendC::WaitFlag<event>(id);
}

}  // namespace mamba2
