// Step sizes and the running sum of the log decay within each chunk, forward and backward:
//
//   dt_out = clamp(softplus(dt + dt_bias), dt_min, dt_max) * dt_mask
//   dacs   = cumsum(dt_out * A) over the chunk's steps;  dacs_chunk is its last row
//
// A tile is some steps of one chunk by some heads. A chunk longer than a tile carries its sum from tile to tile.
#include "common/common.h"

namespace mamba2 {

struct ChunkStrides {
  int64_t batch, chunk, step;
};

struct CumsumTiling {
  Grid grid;  // batch * chunks by heads
  int64_t chunks, chunk_length, tile_rows;
  int64_t A_dtype, dt_dtype, dt_bias_dtype;
  ChunkStrides dt_strides, mask_strides;
  int64_t mask_per_head;  // else one value per step, and the steps are consecutive
  float dt_min, dt_max;
};

// The part that both directions compute: from dt to the step size.
class StepSizes {
 public:
  __aicore__ inline StepSizes(GM_ADDR A_data, GM_ADDR dt, GM_ADDR dt_bias, GM_ADDR dt_mask, const CumsumTiling& tiling)
      : t(tiling),
        reader(t.tile_rows * pitch_for(t.grid.strip_width)),
        writer(t.tile_rows * pitch_for(t.grid.strip_width)),
        A(allocate_row()),
        biased(allocate_tile()),
        unclamped(allocate_tile()),
        clamped(allocate_tile()),
        scratch(allocate_tile()),
        A_{A_data, t.A_dtype},
        dt_{dt, t.dt_dtype},
        dt_bias_{dt_bias, t.dt_bias_dtype},
        dt_mask_{dt_mask, kFloat32},
        bias_(allocate_row()),
        mask_(allocate_tile()),
        spread_room_(allocate_spread(t.tile_rows)) {}

  __aicore__ inline Tile allocate_row() const { return allocate(1, t.grid.strip_width); }
  __aicore__ inline Tile allocate_tile() const { return allocate(t.tile_rows, t.grid.strip_width); }

  __aicore__ inline void start(const Range& heads) {
    heads_ = heads;
    A = A.shaped(1, heads.size());
    bias_ = bias_.like(A);
    reader.load(A, A_, heads.begin);
    reader.load(bias_, dt_bias_, heads.begin);
  }

  // Fills `biased`, `unclamped` and `clamped`. Returns the tile's offset in a contiguous [B, C, L, H] tensor.
  __aicore__ inline int64_t compute(int64_t chunk, const Range& steps) {
    biased = biased.shaped(steps.size(), heads_.size());
    unclamped = unclamped.like(biased);
    clamped = clamped.like(biased);
    scratch = scratch.like(biased);
    reader.load(biased, dt_, offset(t.dt_strides, chunk, steps.begin) + heads_.begin, t.dt_strides.step);
    add(biased, biased, every_row(bias_));
    softplus(unclamped, biased, clamped, scratch);
    maximum(clamped, unclamped, t.dt_min);
    minimum(clamped, clamped, t.dt_max);
    if (dt_mask_.present()) load_mask(offset(t.mask_strides, chunk, steps.begin));
    return (chunk * t.chunk_length + steps.begin) * t.grid.columns + heads_.begin;
  }

  // x *= dt_mask, and exactly 0 where that is 0.
  __aicore__ inline void apply_mask(const Tile& x) {
    if (!dt_mask_.present()) return;
    mul(x, x, mask_);
    keep_where(x, mask_, AscendC::CMPMODE::NE, 0.0f, scratch);
  }

  const CumsumTiling& t;
  Reader reader;
  Writer writer;
  Tile A, biased, unclamped, clamped, scratch;

 private:
  __aicore__ inline int64_t offset(const ChunkStrides& strides, int64_t chunk, int64_t step) const {
    return chunk / t.chunks * strides.batch + chunk % t.chunks * strides.chunk + step * strides.step;
  }

  __aicore__ inline void load_mask(int64_t first) {
    mask_ = mask_.like(biased);
    if (t.mask_per_head) {
      reader.load(mask_, dt_mask_, first + heads_.begin, t.mask_strides.step);
    } else {
      const Tile per_step = scratch.shaped(1, mask_.rows);
      reader.load(per_step, dt_mask_, first);
      copy(mask_, spread(spread_room_, per_step));
    }
  }

  Global A_, dt_, dt_bias_, dt_mask_;
  Tile bias_, mask_, spread_room_;
  Range heads_{0, 0};
};

}  // namespace mamba2

using namespace mamba2;

extern "C" __global__ __aicore__ void chunk_cumsum_fwd(GM_ADDR A, GM_ADDR dt, GM_ADDR dt_bias, GM_ADDR dt_mask,
                                                       GM_ADDR dt_out, GM_ADDR dacs, GM_ADDR dacs_chunk,
                                                       CumsumTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  StepSizes s(A, dt, dt_bias, dt_mask, t);
  const Tile total_room = s.allocate_row();
  const int64_t heads = t.grid.columns;

  for (Cells cell(t.grid); cell.next();) {
    s.start(cell.columns);
    const Tile total = total_room.like(s.A);
    for (int64_t chunk = cell.rows.begin; chunk < cell.rows.end; ++chunk) {
      fill(total, 0.0f);
      for (Steps steps({0, t.chunk_length}, t.tile_rows); steps.next();) {
        const int64_t offset = s.compute(chunk, steps);
        s.apply_mask(s.clamped);
        s.writer.store(s.clamped, {dt_out, kFloat32}, offset, heads);

        const Tile& sums = s.clamped;
        mul(sums, s.clamped, every_row(s.A));
        add(sums.row(0), sums.row(0), total);
        if (sums.rows == kUsualChunk) {
          cumsum_rows(sums.slice(0, kUsualChunk), Towards::kLastRow);
        } else {
          cumsum_rows(sums, Towards::kLastRow);
        }
        s.writer.store(sums, {dacs, kFloat32}, offset, heads);
        copy(total, sums.row(sums.rows - 1));
      }
      s.writer.store(total, {dacs_chunk, kFloat32}, chunk * heads + cell.columns.begin);
    }
  }
}

// The three incoming gradients are contiguous and may be absent. dA and d_dt_bias are [parts, H].
extern "C" __global__ __aicore__ void chunk_cumsum_bwd(GM_ADDR A, GM_ADDR dt, GM_ADDR dt_bias, GM_ADDR dt_mask,
                                                       GM_ADDR d_dt_out, GM_ADDR d_dacs, GM_ADDR d_dacs_chunk,
                                                       GM_ADDR dA, GM_ADDR d_dt, GM_ADDR d_dt_bias, CumsumTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  StepSizes s(A, dt, dt_bias, dt_mask, t);
  const Tile row_room = allocate(3, t.grid.strip_width), d_decay_room = s.allocate_tile(),
             d_step_room = s.allocate_tile();
  const int64_t heads = t.grid.columns;

  for (Cells cell(t.grid); cell.next();) {
    s.start(cell.columns);
    const Tile rows = row_room.shaped(3, cell.columns.size());
    const Tile dA_sum = rows.row(0), d_bias_sum = rows.row(1), d_later = rows.row(2);
    fill(rows, 0.0f);
    for (int64_t chunk = cell.rows.begin; chunk < cell.rows.end; ++chunk) {
      s.reader.load_or_zero(d_later, {d_dacs_chunk, kFloat32}, chunk * heads + cell.columns.begin);
      for (Steps back({0, t.chunk_length}, t.tile_rows); back.next();) {
        const int64_t offset = s.compute(chunk, {t.chunk_length - back.end, t.chunk_length - back.begin});

        // A step's log decay is in every later sum.
        const Tile d_decay = d_decay_room.like(s.biased), last = d_decay.row(d_decay.rows - 1);
        s.reader.load_or_zero(d_decay, {d_dacs, kFloat32}, offset, heads);
        add(last, last, d_later);
        cumsum_rows(d_decay, Towards::kFirstRow);
        copy(d_later, d_decay.row(0));

        const Tile d_step = d_step_room.like(s.biased);
        s.reader.load_or_zero(d_step, {d_dt_out, kFloat32}, offset, heads);
        mul_add(d_step, d_decay, every_row(s.A));
        keep_where(d_step, s.unclamped, AscendC::CMPMODE::GE, t.dt_min, s.scratch);
        keep_where(d_step, s.unclamped, AscendC::CMPMODE::LE, t.dt_max, s.scratch);
        inverse_sigmoid(s.scratch, s.biased);  // softplus has the sigmoid as its slope
        divide(d_step, d_step, s.scratch);
        s.apply_mask(d_step);
        s.writer.store(d_step, {d_dt, t.dt_dtype}, offset, heads);
        add(d_bias_sum, d_bias_sum, sum_rows(d_step));

        mul(d_decay, d_decay, s.clamped);
        s.apply_mask(d_decay);
        add(dA_sum, dA_sum, sum_rows(d_decay));
      }
    }
    s.writer.store(dA_sum, {dA, kFloat32}, cell.part * heads + cell.columns.begin);
    s.writer.store(d_bias_sum, {d_dt_bias, kFloat32}, cell.part * heads + cell.columns.begin);
  }
}
