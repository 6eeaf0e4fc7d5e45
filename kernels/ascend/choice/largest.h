// The search that the router and the sampler share. Their rows are short, so the scalar unit does it.
#pragma once

#include "common/common.h"

namespace mamba2 {

// The first place of a row's largest value. It lies in the row whatever that holds. The vector unit must have finished.
__aicore__ inline int32_t place_of_largest(const Tile& row) {
  int32_t place = 0;
  float largest = row.data.GetValue(0);
  for (int32_t col = 1; col < row.cols; ++col) {
    const float value = row.data.GetValue(col);
    if (value > largest) {
      largest = value;
      place = col;
    }
  }
  return place;
}

}  // namespace mamba2
