// The small operations between a decoder's other kernels. torch's would take a launch for each step and each cast.
#include "common/common.h"

namespace mamba2 {

constexpr int64_t kSilu = 0, kRelu = 1, kSquaredRelu = 2;

struct PointwiseTiling {
  Grid grid;  // rows by width
  int64_t tile_rows, kind;
  int64_t x_dtype, other_dtype, third_dtype, y_dtype;  // the third input is the gains, or the gradient of y
  int64_t x_stride, other_stride, third_stride;
  float scale;
};

class Pointwise {
 public:
  __aicore__ inline explicit Pointwise(const PointwiseTiling& t)
      : reader(t.tile_rows * pitch_for(t.grid.strip_width)),
        value(allocate(t.tile_rows, t.grid.strip_width)),
        second(allocate(t.tile_rows, t.grid.strip_width)),
        t_(t),
        writer_(t.tile_rows * pitch_for(t.grid.strip_width)) {}

  __aicore__ inline void load_scaled(GM_ADDR x, const Range& rows, const Range& cols) {
    value = value.shaped(rows.size(), cols.size());
    second = second.like(value);
    reader.load(value, {x, t_.x_dtype}, rows.begin * t_.x_stride + cols.begin, t_.x_stride);
    mul(value, value, t_.scale);
  }
  __aicore__ inline void load_second(GM_ADDR other, const Range& rows, const Range& cols) {
    reader.load(second, {other, t_.other_dtype}, rows.begin * t_.other_stride + cols.begin, t_.other_stride);
  }
  __aicore__ inline void store(const Tile& tile, GM_ADDR y, const Range& rows, const Range& cols) {
    writer_.store(tile, {y, t_.y_dtype}, rows.begin * t_.grid.columns + cols.begin, t_.grid.columns);
  }

  Reader reader;
  Tile value, second;

 private:
  const PointwiseTiling& t_;
  Writer writer_;
};

}  // namespace mamba2

using namespace mamba2;

// y = x * scale * gains + other. `gains`, which is one row, and `other` may be null.
extern "C" __global__ __aicore__ void scaled_add(GM_ADDR x, GM_ADDR other, GM_ADDR gains, GM_ADDR y,
                                                 PointwiseTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  Pointwise p(t);
  const Tile gains_room = allocate(1, t.grid.strip_width);

  for (Cells cell(t.grid); cell.next();) {
    const Tile factors = gains_room.shaped(1, cell.columns.size());
    if (gains != nullptr) p.reader.load(factors, {gains, t.third_dtype}, cell.columns.begin);
    for (Steps rows(cell.rows, t.tile_rows); rows.next();) {
      p.load_scaled(x, rows, cell.columns);
      if (gains != nullptr) mul(p.value, p.value, every_row(factors));
      if (other != nullptr) {
        p.load_second(other, rows, cell.columns);
        add(p.value, p.value, p.second);
      }
      p.store(p.value, y, rows, cell.columns);
    }
  }
}

// y = activation(x * scale) * other. `other` may be null.
extern "C" __global__ __aicore__ void activate(GM_ADDR x, GM_ADDR other, GM_ADDR y, PointwiseTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  Pointwise p(t);

  for (Cells cell(t.grid); cell.next();) {
    for (Steps rows(cell.rows, t.tile_rows); rows.next();) {
      p.load_scaled(x, rows, cell.columns);
      if (t.kind == kSilu) silu(p.value, p.second);
      if (t.kind == kRelu || t.kind == kSquaredRelu) maximum(p.value, p.value, 0.0f);
      if (t.kind == kSquaredRelu) mul(p.value, p.value, p.value);
      if (other != nullptr) {
        p.load_second(other, rows, cell.columns);
        mul(p.value, p.value, p.second);
      }
      p.store(p.value, y, rows, cell.columns);
    }
  }
}

// The gradients of x and `other` in `activate`. `other` and `d_other` may be null.
extern "C" __global__ __aicore__ void activate_bwd(GM_ADDR x, GM_ADDR other, GM_ADDR dy, GM_ADDR dx, GM_ADDR d_other,
                                                   PointwiseTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  Pointwise p(t);
  const Tile activated_room = allocate(t.tile_rows, t.grid.strip_width);
  const Tile gradient_room = allocate(t.tile_rows, t.grid.strip_width);

  for (Cells cell(t.grid); cell.next();) {
    for (Steps rows(cell.rows, t.tile_rows); rows.next();) {
      p.load_scaled(x, rows, cell.columns);
      const Tile activated = activated_room.like(p.value), gradient = gradient_room.like(p.value);
      p.reader.load(gradient, {dy, t.third_dtype}, rows.begin * t.third_stride + cell.columns.begin, t.third_stride);
      // `value` becomes the slope, except for ReLU, whose slope is a choice.
      if (t.kind == kSilu) {
        silu_with_slope(activated, p.value, p.second);
      } else {
        maximum(activated, p.value, 0.0f);
      }
      if (t.kind == kSquaredRelu) {
        mul(p.value, activated, 2.0f);
        mul(activated, activated, activated);
      }
      if (other != nullptr) {
        mul(activated, activated, gradient);
        p.store(activated, d_other, rows, cell.columns);
        p.load_second(other, rows, cell.columns);
        mul(gradient, gradient, p.second);
      }
      if (t.kind == kRelu) {
        keep_where(gradient, p.value, AscendC::CMPMODE::GT, 0.0f, p.second);
      } else {
        mul(gradient, gradient, p.value);
      }
      mul(gradient, gradient, t.scale);
      p.store(gradient, dx, rows, cell.columns);
    }
  }
}
