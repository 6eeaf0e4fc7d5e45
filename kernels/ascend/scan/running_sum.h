// The running sum of a tile's rows in two passes and no scratch (Brent and Kung's tree).
#pragma once

#include "common/common.h"

namespace mamba2 {
namespace detail {

// Counted in `direction`, row `first` and every (2 * distance)th after it take the row `distance` before them.
__aicore__ inline void add_earlier_rows(const Tile& x, Towards direction, int32_t first, int32_t distance) {
  if (first >= x.rows) return;
  const int32_t count = (x.rows - 1 - first) / (2 * distance) + 1, pitch = 2 * distance * x.pitch;
  const bool down = direction == Towards::kLastRow;
  const int32_t top = down ? first : (x.rows - 1 - first) % (2 * distance);
  const Tile target{x.at(top, 0), count, x.cols, pitch, Layout::kStrided};
  add(target, target, Tile{x.at(down ? top - distance : top + distance, 0), count, x.cols, pitch, Layout::kStrided});
}

}  // namespace detail

__aicore__ inline void running_sum(const Tile& x, Towards direction) {
  int32_t distance = 1;
  for (; 2 * distance <= x.rows; distance *= 2) detail::add_earlier_rows(x, direction, 2 * distance - 1, distance);
  for (distance /= 2; distance > 0; distance /= 2) detail::add_earlier_rows(x, direction, 3 * distance - 1, distance);
}

}  // namespace mamba2
