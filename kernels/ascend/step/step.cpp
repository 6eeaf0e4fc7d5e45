// One decoded token, in place on the states, in two launches: every head reads B and C, so the convolution of all
// channels has to finish first.
//
//   x, B, C = silu(conv(conv_state, xBC))
//   state   = exp(dt * A) * state + dt * x (outer) B,   with dt = clamp(softplus(dt + dt_bias)), A = -exp(A_log)
//   y       = state . C + D * x
#include "common/common.h"
#include "common/convolution.h"

namespace mamba2 {

struct StepConvTiling {
  Grid grid;  // batch by channels
  int64_t slot_count, taps;
  int64_t xBC_dtype, weight_dtype, bias_dtype;
  int64_t xBC_stride;
};

struct StepScanTiling {
  int64_t batch, slot_count, heads, headdim, groups, d_state, tile_rows;
  int64_t dt_dtype, A_log_dtype, dt_bias_dtype, D_dtype, y_dtype;
  int64_t dt_stride, D_per_channel;
  float dt_min, dt_max;
};

// The row of the states that a batch row advances, or -1 if it is idle.
__aicore__ inline int64_t slot_of(GM_ADDR slots, int64_t row, int64_t slot_count) {
  const int64_t slot = slots == nullptr ? row : read_int(slots, row);
  return slot >= 0 && slot < slot_count ? slot : -1;
}

// The step size, decay and skip weight of a few heads, computed as vectors and read as scalars.
class HeadScalars {
 public:
  __aicore__ inline HeadScalars(GM_ADDR dt, GM_ADDR A_log, GM_ADDR dt_bias, GM_ADDR D, const StepScanTiling& t)
      : t_(t),
        dt_{dt, t.dt_dtype},
        A_log_{A_log, t.A_log_dtype},
        dt_bias_{dt_bias, t.dt_bias_dtype},
        D_{t.D_per_channel ? nullptr : D, t.D_dtype},
        rows_(allocate(5, kLanes)) {}

  __aicore__ inline void compute(Reader& reader, int64_t batch_row, const Range& heads) {
    sync<AscendC::HardEvent::S_V>();
    rows_ = rows_.shaped(5, heads.size());
    const Tile step_size = rows_.row(0), decay = rows_.row(1), skip = rows_.row(2), biased = rows_.row(3),
               scratch = rows_.row(4);
    reader.load(biased, dt_, batch_row * t_.dt_stride + heads.begin);
    reader.load(scratch, dt_bias_, heads.begin);
    add(biased, biased, scratch);
    softplus(step_size, biased, decay, scratch);
    maximum(step_size, step_size, t_.dt_min);
    minimum(step_size, step_size, t_.dt_max);

    reader.load(decay, A_log_, heads.begin);
    exponential(decay, decay);
    mul(decay, decay, step_size);
    mul(decay, decay, -1.0f);
    exponential(decay, decay);
    reader.load_or_zero(skip, D_, heads.begin);
    sync<AscendC::HardEvent::V_S>();
  }

  __aicore__ inline float step_size(int64_t index) const { return rows_.at(0, 0).GetValue(index); }
  __aicore__ inline float decay(int64_t index) const { return rows_.at(1, 0).GetValue(index); }
  __aicore__ inline float skip(int64_t index) const { return rows_.at(2, 0).GetValue(index); }

 private:
  const StepScanTiling& t_;
  Global dt_, A_log_, dt_bias_, D_;
  Tile rows_;
};

// The recurrence. A tile is some of one head's channels by d_state.
class Recurrence {
 public:
  __aicore__ inline Recurrence(GM_ADDR convolved, GM_ADDR ssm_state, GM_ADDR D, GM_ADDR y, HeadScalars& scalars,
                               const StepScanTiling& t, int64_t d_state)
      : t_(t),
        d_state_(d_state),
        scalars_(scalars),
        convolved_{convolved, kFloat32},
        ssm_state_{ssm_state, kFloat32},
        D_{D, t.D_dtype},
        y_{y, t.y_dtype},
        reader_(greatest(t.tile_rows * pitch_for(d_state), kLanes), 4),
        writer_(t.tile_rows * pitch_for(d_state)),
        state_(allocate(t.tile_rows, d_state)),
        BC_(allocate(2, d_state)),
        vectors_(allocate(3, t.tile_rows)),
        spread_room_(allocate_spread(t.tile_rows)) {}

  // Advances `channels`, of H * P, for one batch row.
  __aicore__ inline void advance(int64_t row, int64_t slot, const Range& channels) {
    const int64_t inner = t_.heads * t_.headdim, group_width = t_.groups * d_state_;
    const int64_t x_offset = row * (inner + 2 * group_width);
    int64_t loaded_group = -1;
    for (Steps heads({channels.begin / t_.headdim, ceil_div(channels.end, t_.headdim)}, kLanes); heads.next();) {
      scalars_.compute(reader_, row, heads);
      for (int64_t head = heads.begin; head < heads.end; ++head) {
        const int64_t group = head / (t_.heads / t_.groups);
        for (int32_t of_C = 0; group != loaded_group && of_C < 2; ++of_C) {
          reader_.load(BC_.row(of_C), convolved_, x_offset + inner + of_C * group_width + group * d_state_);
        }
        loaded_group = group;
        for (Steps tile(overlap(channels, {head * t_.headdim, (head + 1) * t_.headdim}), t_.tile_rows); tile.next();) {
          advance_tile(tile, head - heads.begin, x_offset, slot * inner, row * inner);
        }
      }
    }
  }

  __aicore__ inline void store_zeros(int64_t row) {
    const int64_t inner = t_.heads * t_.headdim;
    const Tile zeros = state_.shaped(1, t_.tile_rows * state_.pitch);
    fill(zeros, 0.0f);
    for (Steps part({0, inner}, zeros.cols); part.next();)
      writer_.store(zeros.shaped(1, part.size()), y_, row * inner + part.begin);
  }

 private:
  __aicore__ inline void advance_tile(const Range& channels, int64_t scalar, int64_t x_offset, int64_t state_row,
                                      int64_t y_offset) {
    const Tile state = state_.slice(0, channels.size()), vectors = vectors_.shaped(3, channels.size());
    const Tile x = vectors.row(0), y = vectors.row(1), scratch = vectors.row(2);
    const int64_t state_offset = (state_row + channels.begin) * d_state_;
    reader_.load(x, convolved_, x_offset + channels.begin);
    reader_.load(state, ssm_state_, state_offset, d_state_);

    mul(state, state, scalars_.decay(scalar));
    mul(scratch, x, scalars_.step_size(scalar));
    mul_add(state, spread(spread_room_, scratch), every_row(BC_.row(0)));
    writer_.store(state, ssm_state_, state_offset, d_state_);

    mul(state, state, every_row(BC_.row(1)));
    sum_columns(y, state);
    if (t_.D_per_channel) {
      reader_.load(scratch, D_, channels.begin);
      mul_add(y, x, scratch);
    } else if (D_.present()) {
      mul_add(y, x, scalars_.skip(scalar));
    }
    writer_.store(y, y_, y_offset + channels.begin);
  }

  const StepScanTiling& t_;
  const int64_t d_state_;
  HeadScalars& scalars_;
  Global convolved_, ssm_state_, D_, y_;
  Reader reader_;
  Writer writer_;
  Tile state_, BC_, vectors_, spread_room_;
};

// convolved: [B, W] in fp32. Its idle rows are not written.
__aicore__ inline void convolve_rows(GM_ADDR xBC, GM_ADDR conv_state, GM_ADDR weight, GM_ADDR bias, GM_ADDR slots,
                                     GM_ADDR convolved, const StepConvTiling& t, int64_t taps) {
  const int64_t width = t.grid.columns, strip = t.grid.strip_width, history = taps - 1;
  Reader reader(taps * pitch_for(strip), 4);
  Writer writer(taps * pitch_for(strip));
  Filter filter({weight, t.weight_dtype}, {bias, t.bias_dtype}, taps, strip);
  const Tile window_room = allocate(taps, strip), output_room = allocate(1, strip), scratch = allocate(1, strip);

  for (Cells cell(t.grid); cell.next();) {
    filter.load(reader, cell.columns);
    const Tile window = window_room.shaped(taps, cell.columns.size()), output = output_room.shaped(1, window.cols);
    for (int64_t row = cell.rows.begin; row < cell.rows.end; ++row) {
      const int64_t slot = slot_of(slots, row, t.slot_count);
      if (slot < 0) continue;
      const int64_t state_offset = slot * history * width + cell.columns.begin;
      reader.load(window.slice(0, history), {conv_state, kFloat32}, state_offset, width);
      reader.load(window.row(history), {xBC, t.xBC_dtype}, row * t.xBC_stride + cell.columns.begin);
      writer.store(window.slice(1, history), {conv_state, kFloat32}, state_offset, width);
      filter.convolve_token(output, window);
      silu(output, scratch.like(output));
      writer.store(output, {convolved, kFloat32}, row * width + cell.columns.begin);
    }
  }
}

// The cores share the channels of the active rows equally, whichever rows those are.
__aicore__ inline void advance_rows(GM_ADDR convolved, GM_ADDR dt, GM_ADDR ssm_state, GM_ADDR A_log, GM_ADDR dt_bias,
                                    GM_ADDR D, GM_ADDR slots, GM_ADDR y, const StepScanTiling& t, int64_t d_state) {
  HeadScalars scalars(dt, A_log, dt_bias, D, t);
  Recurrence recurrence(convolved, ssm_state, D, y, scalars, t, d_state);

  const int64_t inner = t.heads * t.headdim;
  int64_t active = 0;
  for (int64_t row = 0; row < t.batch; ++row) active += slot_of(slots, row, t.slot_count) >= 0 ? 1 : 0;
  Range own = share_of(active * inner);  // counted from the start of the next active row

  for (int64_t row = 0; row < t.batch; ++row) {
    const int64_t slot = slot_of(slots, row, t.slot_count);
    if (slot >= 0) {
      const Range channels = overlap(own, {0, inner});
      if (channels.size() > 0) recurrence.advance(row, slot, channels);
      own = {own.begin - inner, own.end - inner};
    } else if (row % AscendC::GetBlockNum() == AscendC::GetBlockIdx()) {
      recurrence.store_zeros(row);
    }
  }
}

}  // namespace mamba2

using namespace mamba2;

// Each kernel has a copy for the usual size, in which the compiler settles how instructions cover a tile.
constexpr int64_t kUsualTaps = 4, kUsualDState = 128;

extern "C" __global__ __aicore__ void step_conv(GM_ADDR xBC, GM_ADDR conv_state, GM_ADDR weight, GM_ADDR bias,
                                                GM_ADDR slots, GM_ADDR convolved, StepConvTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  if (t.taps == kUsualTaps) {
    convolve_rows(xBC, conv_state, weight, bias, slots, convolved, t, kUsualTaps);
  } else {
    convolve_rows(xBC, conv_state, weight, bias, slots, convolved, t, t.taps);
  }
}

extern "C" __global__ __aicore__ void step_scan(GM_ADDR convolved, GM_ADDR dt, GM_ADDR ssm_state, GM_ADDR A_log,
                                                GM_ADDR dt_bias, GM_ADDR D, GM_ADDR slots, GM_ADDR y,
                                                StepScanTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  if (t.d_state == kUsualDState) {
    advance_rows(convolved, dt, ssm_state, A_log, dt_bias, D, slots, y, t, kUsualDState);
  } else {
    advance_rows(convolved, dt, ssm_state, A_log, dt_bias, D, slots, y, t, t.d_state);
  }
}
