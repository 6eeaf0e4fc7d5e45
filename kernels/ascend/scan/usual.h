// The usual sizes. They have copies of the inner loops, in which the compiler settles each layout and cast.
#pragma once

#include "scan/geometry.h"

namespace mamba2 {

constexpr int32_t kUsualHeaddim = 64, kUsualState = 128;
constexpr int32_t kUsualTokens = kTile / kUsualHeaddim;  // in a [l p] tile

using Address = GM_ADDR;  // of a tensor whose dtype `dispatch` gives

struct Dtypes {
  int64_t activation, operand;
};

// Calls `stage.process(tile, dtypes, place...)`, with constants if the tile has this size. 0 rows is any number.
template <int32_t cols, int32_t rows = 0, class Stage, class... Place>
__aicore__ inline void dispatch(Stage& stage, const Tile& tile, const Place&... place) {
  const int32_t height = rows > 0 ? rows : tile.rows;
  const Geometry& shape = stage.shape;
  if (tile.rows == height && tile.cols == cols) {
    if (shape.dtype == kFloat32) return stage.process(tile.shaped(height, cols), {kFloat32, kFloat32}, place...);
    if (shape.dtype == kFloat16) return stage.process(tile.shaped(height, cols), {kFloat16, kFloat32}, place...);
    if (shape.dtype == kBFloat16) return stage.process(tile.shaped(height, cols), {kBFloat16, kBFloat16}, place...);
  }
  stage.process(tile, {shape.dtype, shape.operand_dtype}, place...);
}

}  // namespace mamba2
