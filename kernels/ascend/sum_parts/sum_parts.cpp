// Finishes up to four sums that another kernel's cores left in parts: fp32 [parts, columns] -> [columns].
#include "common/common.h"

using namespace mamba2;

struct Sum {
  int64_t parts, columns;  // no columns if it is absent
  int64_t strip_width, strips, tile_rows, dtype;
};

struct SumTiling {
  Sum a, b, c, d;
};

constexpr int64_t kTile = 4096;

// The strips of all sums are dealt out in turn. Returns this core's first strip of the next sum.
__aicore__ inline int64_t add_strips(Reader& reader, Writer& writer, const Tile& room, const Sum& sum, GM_ADDR from,
                                     GM_ADDR to, int64_t strip) {
  for (; strip < sum.strips; strip += AscendC::GetBlockNum()) {
    const int64_t first = strip * sum.strip_width, cols = least(sum.strip_width, sum.columns - first);
    // The first row carries the sum of the earlier tiles.
    for (Steps rows({0, sum.parts}, sum.tile_rows); rows.next();) {
      const int64_t carried = least(rows.begin, 1);
      const Tile parts = room.shaped(carried + rows.size(), cols);
      reader.load(parts.slice(carried, rows.size()), {from, kFloat32}, rows.begin * sum.columns + first, sum.columns);
      sum_rows(parts);
    }
    writer.store(room.shaped(1, cols), {to, sum.dtype}, first);
  }
  return strip - sum.strips;
}

extern "C" __global__ __aicore__ void sum_parts(GM_ADDR a_parts, GM_ADDR a, GM_ADDR b_parts, GM_ADDR b, GM_ADDR c_parts,
                                                GM_ADDR c, GM_ADDR d_parts, GM_ADDR d, SumTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  Reader reader(kTile);
  Writer writer(kTile);
  const Tile room = allocate(2, kTile);
  int64_t strip = add_strips(reader, writer, room, t.a, a_parts, a, AscendC::GetBlockIdx());
  strip = add_strips(reader, writer, room, t.b, b_parts, b, strip);
  strip = add_strips(reader, writer, room, t.c, c_parts, c, strip);
  add_strips(reader, writer, room, t.d, d_parts, d, strip);
}
