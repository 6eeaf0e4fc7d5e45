// Moves flat tokens to one row of chunks, in which each sequence starts a chunk, and back.
#include "common/common.h"
#include "common/sequences.h"

using namespace mamba2;

struct PaddingTiling {
  Grid grid;  // the tokens of all chunks, by width
  SequencesTiling sequences;
  int64_t tile_rows, chunk;
  int64_t flat_stride, flat_dtype, padded_dtype, to_padded;
};

// The padding and the tokens of idle sequences are written as zeros, and never read. A null `flat` stands for ones.
extern "C" __global__ __aicore__ void move_sequences(GM_ADDR flat_data, GM_ADDR padded_data, GM_ADDR cu_seqlens,
                                                     GM_ADDR slots, PaddingTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  Reader reader(t.tile_rows * pitch_for(t.grid.strip_width));
  Writer writer(t.tile_rows * pitch_for(t.grid.strip_width));
  const Tile room = allocate(t.tile_rows, t.grid.strip_width);
  const Global flat{flat_data, t.flat_dtype}, padded{padded_data, t.padded_dtype};
  const Sequences sequences{cu_seqlens, slots, nullptr, nullptr, t.sequences};

  for (Cells cell(t.grid); cell.next();) {
    for (int64_t chunk = cell.rows.begin / t.chunk; chunk * t.chunk < cell.rows.end; ++chunk) {
      const int64_t s = sequences.holding(chunk, t.chunk), first_row = sequences.first_chunk(s, t.chunk) * t.chunk;
      const Range own = sequences.slot(s) < 0 ? Range{0, 0} : sequences.tokens(s);
      for (Steps rows(overlap(cell.rows, {chunk * t.chunk, (chunk + 1) * t.chunk}), t.tile_rows); rows.next();) {
        const int64_t place = rows.begin - first_row;
        const Tile tile = room.shaped(rows.size(), cell.columns.size());
        const Tile real = tile.slice(0, place < 0 ? 0 : clamp(own.size() - place, 0, tile.rows));
        const int64_t in_flat = (own.begin + place) * t.flat_stride + cell.columns.begin;
        const int64_t in_padded = rows.begin * t.grid.columns + cell.columns.begin;
        if (t.to_padded) {
          if (real.rows < tile.rows) fill(tile, 0.0f);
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
      }
    }
  }
}
