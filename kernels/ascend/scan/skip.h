// D, the weight of x itself in y.
#pragma once

#include "common/common.h"

namespace mamba2 {

struct SkipLayout {
  int64_t dtype, width;  // D is [h width], with one value or headdim values per head
};

struct Skip {
  Global D;
  int64_t width;
  Tile values, room;

  __aicore__ inline Skip(GM_ADDR address, const SkipLayout& layout, int64_t headdim)
      : D{address, layout.dtype}, width(layout.width), values(allocate(1, headdim)), room(allocate_spread(1)) {}

  // As an operand of a [l p] tile.
  __aicore__ inline View load(Reader& reader, int64_t head) const { return load(reader, head, 0, width); }
  // The same for `count` channels from `first`.
  __aicore__ inline View load(Reader& reader, int64_t head, int64_t first, int64_t count) const {
    if (D.present()) reader.load(values.shaped(1, least(width, count)), D, head * width + least(first, width - 1));
    if (width == 1) copy(values, spread(room, values.shaped(1, 1)));
    return every_row(values);
  }
};

}  // namespace mamba2
