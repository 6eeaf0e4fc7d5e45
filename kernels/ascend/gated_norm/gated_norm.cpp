// Grouped RMSNorm with an optional SiLU gate before or after it, forward and backward:
//
//   y = norm(x * silu(z)) * weight    or    y = norm(x) * weight * silu(z),    norm(u) = u / sqrt(mean(u^2) + eps)
//
// A tile is some rows of one group. A group wider than a tile is read twice, in pieces: for its sums, then its output.
#include "common/common.h"

namespace mamba2 {

struct NormTiling {
  Grid grid;  // rows by width; a strip is a group
  int64_t tile_rows, tile_cols, copy_elements;
  int64_t x_dtype, z_dtype, weight_dtype;
  int64_t x_stride, z_stride, dy_stride;
  int64_t norm_before_gate;
  float eps, inverse_group_size;
};

struct AddNormTiling {
  NormTiling norm;
  int64_t total_dtype, other_stride, residual_stride, rounds_total;
  float x_scale, other_scale;
};

// What both directions hold: the group's weight, and one piece of its rows.
class Norm {
 public:
  __aicore__ inline Norm(GM_ADDR x, GM_ADDR z, GM_ADDR weight_data, const NormTiling& tiling, int32_t inputs)
      : t(tiling),
        gates_first(z != nullptr && !t.norm_before_gate),
        gates_last(z != nullptr && t.norm_before_gate),
        one_piece(t.tile_cols >= t.grid.strip_width),
        reader(t.copy_elements, inputs),
        writer(t.copy_elements),
        u(allocate_tile()),
        gate(allocate_tile()),
        scratch(allocate_tile()),
        weight(allocate(1, t.tile_cols)),
        x_{x, t.x_dtype},
        z_{z, t.z_dtype},
        weight_{weight_data, t.weight_dtype},
        row_sums_(allocate(1, t.tile_rows)) {}

  __aicore__ inline Tile allocate_tile() const { return allocate(t.tile_rows, t.tile_cols); }

  // A tile of several rows fits a buffer of the reader or the writer. A single row may take several.
  __aicore__ inline void load(const Tile& tile, const Global& from, int64_t offset, int64_t row_stride) {
    if (tile.cols <= t.copy_elements) return reader.load(tile, from, offset, row_stride);
    for (Steps cols({0, tile.cols}, t.copy_elements); cols.next();) {
      reader.load(tile.part(cols.begin, cols.size()), from, offset + cols.begin);
    }
  }
  __aicore__ inline void store(const Tile& tile, const Global& to, int64_t row, int64_t col) {
    const int64_t offset = row * t.grid.columns + col;
    if (tile.cols <= t.copy_elements) return writer.store(tile, to, offset, t.grid.columns);
    for (Steps cols({0, tile.cols}, t.copy_elements); cols.next();) {
      writer.store(tile.part(cols.begin, cols.size()), to, offset + cols.begin);
    }
  }

  __aicore__ inline void load_weight(const Range& cols) {
    if (cols.begin == weight_begin_) return;
    weight_begin_ = cols.begin;
    weight = weight.shaped(1, cols.size());
    load(weight, weight_, cols.begin, 0);
  }

  // Loads x into `u`, and z, if there is one, into the memory of `z_room`.
  __aicore__ inline void load_inputs(const Range& rows, const Range& cols, const Tile& z_room) {
    u = u.shaped(rows.size(), cols.size());
    gate = gate.like(u);
    scratch = scratch.like(u);
    load(u, x_, rows.begin * t.x_stride + cols.begin, t.x_stride);
    if (z_.present()) load(z_room.like(u), z_, rows.begin * t.z_stride + cols.begin, t.z_stride);
  }

  // Adds what each row of `scratch` contributes to its mean over the group.
  __aicore__ inline void add_scratch_to(const Tile& means) {
    sum_columns(row_sums_, scratch);
    mul_add(means, row_sums_.like(means), t.inverse_group_size);
  }

  // Turns mean squares into 1 / sqrt(mean square + eps). The chip's Rsqrt is too coarse for fp32.
  __aicore__ inline void to_scale(const Tile& values) const {
    const Tile ones = row_sums_.like(values);
    fill(ones, 1.0f);
    add(values, values, t.eps);
    square_root(values, values);
    divide(values, ones, values);
  }

  const NormTiling& t;
  const bool gates_first, gates_last, one_piece;
  Reader reader;
  Writer writer;
  Tile u, gate, scratch, weight;

 private:
  Global x_, z_, weight_;
  Tile row_sums_;
  int64_t weight_begin_ = -1;
};

// u becomes the norm's input.
__aicore__ inline void load_forward(Norm& n, const Range& rows, const Range& cols) {
  n.load_inputs(rows, cols, n.gate);
  if (n.gates_first || n.gates_last) silu(n.gate, n.scratch);
  if (n.gates_first) mul(n.u, n.u, n.gate);
}

__aicore__ inline void add_mean_squares(Norm& n, const Range& rows, const Range& cols, const Tile& means) {
  load_forward(n, rows, cols);
  mul(n.scratch, n.u, n.u);
  n.add_scratch_to(means);
}

__aicore__ inline void store_forward(Norm& n, const Range& rows, const Range& cols, const Spread& scale, GM_ADDR y) {
  n.load_weight(cols);
  mul(n.u, n.u, scale);
  mul(n.u, n.u, every_row(n.weight));
  if (n.gates_last) mul(n.u, n.u, n.gate);
  n.store(n.u, {y, n.t.x_dtype}, rows.begin, cols.begin);
}

// u becomes the norm's input and d the gradient of its weighted output. dz gets the factors that are known already.
__aicore__ inline void load_backward(Norm& n, const Global& dy, const Range& rows, const Range& cols, Tile& d,
                                     Tile& dz) {
  n.load_weight(cols);
  n.load_inputs(rows, cols, dz);
  d = d.like(n.u);
  dz = dz.like(n.u);
  n.load(d, dy, rows.begin * n.t.dy_stride + cols.begin, n.t.dy_stride);
  if (!n.gates_first && !n.gates_last) return;
  silu_with_slope(n.gate, dz, n.scratch);
  const Tile& gated = n.gates_first ? n.u : d;
  mul(dz, dz, gated);
  mul(gated, gated, n.gate);
}

// u += scale * from, if there is such a tensor.
__aicore__ inline void add_rows(Norm& n, const Global& from, const Range& rows, int64_t stride, float scale) {
  if (!from.present()) return;
  n.load(n.scratch, from, rows.begin * stride, stride);
  mul_add(n.u, n.scratch, scale);
}

template <class Narrow>
__aicore__ inline void round_to(const Tile& x, const Tile& scratch) {
  const AscendC::LocalTensor<Narrow> narrow = scratch.data.ReinterpretCast<Narrow>();
  AscendC::Cast(narrow, x.data, AscendC::RoundMode::CAST_RINT, x.extent());
  AscendC::PipeBarrier<PIPE_V>();
  AscendC::Cast(x.data, narrow, AscendC::RoundMode::CAST_NONE, x.extent());
  AscendC::PipeBarrier<PIPE_V>();
}

}  // namespace mamba2

using namespace mamba2;

extern "C" __global__ __aicore__ void gated_norm_fwd(GM_ADDR x, GM_ADDR z, GM_ADDR weight, GM_ADDR y, NormTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  Norm n(x, z, weight, t, 2);
  const Tile scale_room = allocate(1, t.tile_rows), spread_room = allocate_spread(t.tile_rows);

  for (Cells cell(t.grid); cell.next();) {
    for (Steps rows(cell.rows, t.tile_rows); rows.next();) {
      const Tile scale = scale_room.shaped(1, rows.size());
      fill(scale, 0.0f);
      if (n.one_piece) {
        add_mean_squares(n, rows, cell.columns, scale);
        n.to_scale(scale);
        store_forward(n, rows, cell.columns, spread(spread_room, scale), y);
        continue;
      }
      for (Steps cols(cell.columns, t.tile_cols); cols.next();) add_mean_squares(n, rows, cols, scale);
      n.to_scale(scale);
      const Spread row_scale = spread(spread_room, scale);
      for (Steps cols(cell.columns, t.tile_cols); cols.next();) {
        load_forward(n, rows, cols);
        store_forward(n, rows, cols, row_scale, y);
      }
    }
  }
}

// total = x * x_scale + other * other_scale + residual, and y = norm(total) * weight, for rows that fit a tile.
extern "C" __global__ __aicore__ void add_rms_norm(GM_ADDR x, GM_ADDR other, GM_ADDR residual, GM_ADDR weight,
                                                   GM_ADDR y, GM_ADDR total, AddNormTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  Norm n(x, nullptr, weight, t.norm, 2);
  const Tile scale_room = allocate(1, t.norm.tile_rows), spread_room = allocate_spread(t.norm.tile_rows);

  for (Cells cell(t.norm.grid); cell.next();) {
    for (Steps rows(cell.rows, t.norm.tile_rows); rows.next();) {
      const Tile scale = scale_room.shaped(1, rows.size());
      fill(scale, 0.0f);
      n.load_inputs(rows, cell.columns, n.gate);
      mul(n.u, n.u, t.x_scale);
      add_rows(n, {other, t.norm.x_dtype}, rows, t.other_stride, t.other_scale);
      add_rows(n, {residual, t.total_dtype}, rows, t.residual_stride, 1.0f);
      n.store(n.u, {total, t.total_dtype}, rows.begin, 0);
      if (t.rounds_total && t.norm.x_dtype == kBFloat16) round_to<bfloat16_t>(n.u, n.scratch);
      if (t.rounds_total && t.norm.x_dtype == kFloat16) round_to<half>(n.u, n.scratch);
      mul(n.scratch, n.u, n.u);
      n.add_scratch_to(scale);
      n.to_scale(scale);
      store_forward(n, rows, cell.columns, spread(spread_room, scale), y);
    }
  }
}

// With v = u * scale and dv = d * weight:  du = (dv - v * mean(dv * v)) * scale.  d_weight is [parts, W].
extern "C" __global__ __aicore__ void gated_norm_bwd(GM_ADDR x, GM_ADDR z, GM_ADDR weight, GM_ADDR dy, GM_ADDR dx,
                                                     GM_ADDR dz_data, GM_ADDR d_weight, NormTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  Norm n(x, z, weight, t, 3);
  Tile d = n.allocate_tile(), dz = n.allocate_tile();
  const Tile d_weight_sum = allocate(1, t.grid.strip_width), means_room = allocate(2, t.tile_rows);
  const Tile scale_room = allocate_spread(t.tile_rows), along_room = allocate_spread(t.tile_rows);

  for (Cells cell(t.grid); cell.next();) {
    fill(d_weight_sum, 0.0f);
    for (Steps rows(cell.rows, t.tile_rows); rows.next();) {
      const Tile means = means_room.shaped(2, rows.size()), scale = means.row(0), along = means.row(1);
      fill(means, 0.0f);
      for (Steps cols(cell.columns, t.tile_cols); cols.next();) {
        load_backward(n, {dy, t.x_dtype}, rows, cols, d, dz);
        mul(n.scratch, n.u, n.u);
        n.add_scratch_to(scale);
        mul(n.scratch, d, every_row(n.weight));
        mul(n.scratch, n.scratch, n.u);
        n.add_scratch_to(along);
      }
      n.to_scale(scale);
      mul(along, along, scale);
      const Spread row_scale = spread(scale_room, scale), row_along = spread(along_room, along);

      for (Steps cols(cell.columns, t.tile_cols); cols.next();) {
        if (!n.one_piece) load_backward(n, {dy, t.x_dtype}, rows, cols, d, dz);
        const Tile& v = n.u;
        mul(v, n.u, row_scale);
        mul(n.scratch, d, v);
        const Tile sum = d_weight_sum.part(cols.begin - cell.columns.begin, cols.size());
        add(sum, sum, sum_rows(n.scratch));

        mul(d, d, every_row(n.weight));
        mul(n.scratch, v, row_along);
        sub(d, d, n.scratch);
        mul(d, d, row_scale);
        if (n.gates_first) {
          mul(dz, dz, d);
          mul(d, d, n.gate);
        } else if (n.gates_last) {
          mul(dz, dz, v);
          mul(dz, dz, every_row(n.weight));
        }
        n.store(d, {dx, t.x_dtype}, rows.begin, cols.begin);
        if (z != nullptr) n.store(dz, {dz_data, t.z_dtype}, rows.begin, cols.begin);
      }
    }
    n.store(d_weight_sum, {d_weight, kFloat32}, cell.part, cell.columns.begin);
  }
}

// The gate without a norm, y = x * silu(z). A strip is any run of columns that fits a tile.
extern "C" __global__ __aicore__ void gate_fwd(GM_ADDR x, GM_ADDR z, GM_ADDR y, NormTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  Norm n(x, z, nullptr, t, 2);

  for (Cells cell(t.grid); cell.next();) {
    for (Steps rows(cell.rows, t.tile_rows); rows.next();) {
      load_forward(n, rows, cell.columns);
      n.store(n.u, {y, t.x_dtype}, rows.begin, cell.columns.begin);
    }
  }
}

extern "C" __global__ __aicore__ void gate_bwd(GM_ADDR x, GM_ADDR z, GM_ADDR dy, GM_ADDR dx, GM_ADDR dz_data,
                                               NormTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  Norm n(x, z, nullptr, t, 3);
  const Tile d_room = n.allocate_tile(), dz_room = n.allocate_tile();

  for (Cells cell(t.grid); cell.next();) {
    for (Steps rows(cell.rows, t.tile_rows); rows.next();) {
      n.load_inputs(rows, cell.columns, dz_room);
      const Tile d = d_room.like(n.u), dz = dz_room.like(n.u);
      n.load(d, {dy, t.x_dtype}, rows.begin * t.dy_stride + cell.columns.begin, t.dy_stride);
      silu_with_slope(n.gate, dz, n.scratch);
      mul(dz, dz, n.u);
      mul(dz, dz, d);
      mul(d, d, n.gate);
      n.store(d, {dx, t.x_dtype}, rows.begin, cell.columns.begin);
      n.store(dz, {dz_data, t.z_dtype}, rows.begin, cell.columns.begin);
    }
  }
}
