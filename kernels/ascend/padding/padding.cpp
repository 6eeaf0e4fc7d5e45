// Moves sequences between flat tokens, or the slots of a state, and the padded rows that the other kernels take.
// Their bounds and slots are read here, so the host need not know them.
#include "common/common.h"

namespace mamba2 {

struct PaddingTiling {
  Grid grid;  // the padded rows of all sequences, by width
  int64_t tile_rows, length;
  int64_t flat_rows, flat_stride, flat_dtype, padded_dtype;
  int64_t slot_count, idle_slot, by_slot, to_padded;
};

// The rows of the flat tensor that belong to a sequence. An idle or empty one has none.
__aicore__ inline Range own_rows(GM_ADDR cu_seqlens, GM_ADDR slots, int64_t sequence, const PaddingTiling& t) {
  const int64_t slot = read_int(slots, sequence);
  const Range tokens{read_int(cu_seqlens, sequence), read_int(cu_seqlens, sequence + 1)};
  if (slot < 0 || slot >= t.slot_count || slot == t.idle_slot || tokens.size() <= 0) return {0, 0};
  if (t.by_slot) return {slot, slot + 1};
  return overlap(tokens, {0, t.flat_rows});
}

}  // namespace mamba2

using namespace mamba2;

// The padding is written as zeros, and never read. A null `flat` stands for ones.
extern "C" __global__ __aicore__ void move_sequences(GM_ADDR flat_data, GM_ADDR padded_data, GM_ADDR cu_seqlens,
                                                     GM_ADDR slots, PaddingTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  Reader reader(t.tile_rows * pitch_for(t.grid.strip_width));
  Writer writer(t.tile_rows * pitch_for(t.grid.strip_width));
  const Tile room = allocate(t.tile_rows, t.grid.strip_width);
  const Global flat{flat_data, t.flat_dtype}, padded{padded_data, t.padded_dtype};

  for (Cells cell(t.grid); cell.next();) {
    for (int64_t row = cell.rows.begin; row < cell.rows.end;) {
      const int64_t place = row % t.length, count = least(least(t.tile_rows, t.length - place), cell.rows.end - row);
      const Range own = own_rows(cu_seqlens, slots, row / t.length, t);
      const Tile tile = room.shaped(count, cell.columns.size());
      const Tile real = tile.slice(0, clamp(own.size() - place, 0, count));
      const int64_t in_flat = (own.begin + place) * t.flat_stride + cell.columns.begin;
      const int64_t in_padded = row * t.grid.columns + cell.columns.begin;
      if (t.to_padded) {
        if (real.rows < count) fill(tile, 0.0f);
        if (flat.present()) {
          reader.load(real, flat, in_flat, t.flat_stride);
        } else {
          fill(real, 1.0f);
        }
        writer.store(tile, padded, in_padded, t.grid.columns);
      } else {
        reader.load(real, padded, in_padded, t.grid.columns);
        writer.store(real, flat, in_flat, t.flat_stride);
      }
      row += count;
    }
  }
}
