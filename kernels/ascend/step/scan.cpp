// The scan of a few tokens for each sequence, one token after another, in place on the slots of its state:
//
//   state = exp(dt * A) * state + dt * x (outer) B,   with dt = clamp(softplus(dt + dt_bias))
//   y     = state . C + D * x
//
// A tile of the state stays in fp32 through all of a sequence's tokens. Every head reads B and C, so the convolution
// is a launch of its own.
#include "common/common.h"
#include "common/sequences.h"

namespace mamba2 {

struct StepScanTiling {
  SequencesTiling sequences;
  int64_t heads, headdim, groups, d_state, tile_rows;
  int64_t x_dtype, dt_dtype, A_dtype, dt_bias_dtype, D_dtype, y_dtype;
  int64_t x_stride, B_stride, C_stride, dt_stride;
  int64_t D_per_channel, is_A_log;  // if so, A is -exp of what is given
  float dt_min, dt_max;
};

struct ScanTensors {
  GM_ADDR x;
  GM_ADDR state;
  GM_ADDR dt;
  GM_ADDR A;
  GM_ADDR B;
  GM_ADDR C;
  GM_ADDR D;
  GM_ADDR dt_bias;
  GM_ADDR y;
};

// The step sizes, decays and skip weights of a few heads, computed as vectors and read as scalars.
class HeadScalars {
 public:
  __aicore__ inline HeadScalars(const ScanTensors& in, const StepScanTiling& t, int64_t longest)
      : t_(t),
        dt_{in.dt, t.dt_dtype},
        A_{in.A, t.A_dtype},
        dt_bias_{in.dt_bias, t.dt_bias_dtype},
        D_{t.D_per_channel ? nullptr : in.D, t.D_dtype},
        rows_(allocate(kShared + 2 * longest, kLanes)) {}

  __aicore__ inline void compute(Reader& reader, const Range& tokens, const Range& heads) {
    sync<AscendC::HardEvent::S_V>();
    const Tile rows{rows_.columns(0, heads.size())};
    const Tile rate = rows.row(1), biased = rows.row(2), scratch = rows.row(3);
    reader.load_or_zero(rows.row(0), D_, heads.begin);
    reader.load(rate, A_, heads.begin);
    if (t_.is_A_log) {
      exponential(rate, rate);
      mul(rate, rate, -1.0f);
    }
    for (int64_t place = 0; place < tokens.size(); ++place) {
      const Tile step_size = rows.row(kShared + 2 * place), decay = rows.row(kShared + 2 * place + 1);
      reader.load(biased, dt_, (tokens.begin + place) * t_.dt_stride + heads.begin);
      reader.load_or_zero(scratch, dt_bias_, heads.begin);
      add(biased, biased, scratch);
      softplus(step_size, biased, decay, scratch);
      maximum(step_size, step_size, t_.dt_min);
      minimum(step_size, step_size, t_.dt_max);
      mul(decay, rate, step_size);
      exponential(decay, decay);
    }
    sync<AscendC::HardEvent::V_S>();
  }

  __aicore__ inline float skip(int64_t head) const { return rows_.at(0, 0).GetValue(head); }
  __aicore__ inline float step_size(int64_t place, int64_t head) const {
    return rows_.at(kShared + 2 * place, 0).GetValue(head);
  }
  __aicore__ inline float decay(int64_t place, int64_t head) const {
    return rows_.at(kShared + 2 * place + 1, 0).GetValue(head);
  }

 private:
  static constexpr int64_t kShared = 4;  // rows before those of the tokens

  const StepScanTiling& t_;
  Global dt_, A_, dt_bias_, D_;
  const Tile rows_;
};

// The recurrence. A tile is some of one head's channels by d_state.
class Recurrence {
 public:
  __aicore__ inline Recurrence(const ScanTensors& in, const Sequences& sequences, const StepScanTiling& t,
                               int64_t d_state, int64_t longest, int64_t x_dtype, int64_t state_dtype)
      : in_(in),
        sequences_(sequences),
        t_(t),
        d_state_(d_state),
        inner_(t.heads * t.headdim),
        x_dtype_(x_dtype),
        state_dtype_(state_dtype),
        scalars_(in, t, longest),
        reader_(greatest(greatest(t.tile_rows, longest) * pitch_for(d_state), kLanes), 4),
        writer_(t.tile_rows * pitch_for(d_state)),
        state_(allocate(t.tile_rows, d_state)),
        products_(longest > 1 ? allocate(t.tile_rows, d_state) : state_),
        BC_(allocate(2 * longest, d_state)),
        vectors_(allocate(3, t.tile_rows)),
        spread_room_(allocate_spread(t.tile_rows)) {}

  // The cores share the channels of the active sequences equally, whichever those are.
  __aicore__ inline void run() {
    const int64_t count = t_.sequences.count + (sequences_.cu_seqlens != nullptr ? 1 : 0);
    int64_t active = 0;
    for (int64_t s = 0; s < count; ++s) active += source(s) >= 0 ? 1 : 0;
    Range own = share_of(active * inner_);  // counted from the start of the next active sequence

    for (int64_t s = 0; s < count; ++s) {
      const int64_t slot = source(s);
      if (slot >= 0) {
        const Range channels = overlap(own, {0, inner_});
        if (channels.size() > 0) advance(s, slot, channels);
        own = {own.begin - inner_, own.end - inner_};
      } else {
        store_zeros(sequences_.tokens(s));
      }
    }
  }

 private:
  __aicore__ inline int64_t source(int64_t s) const { return sequences_.slot(s, sequences_.last_accepted(s)); }

  // Advances `channels`, of H * P, for one sequence.
  __aicore__ inline void advance(int64_t s, int64_t slot, const Range& channels) {
    const Range tokens = sequences_.tokens(s);
    int64_t loaded_group = -1;
    for (Steps heads({channels.begin / t_.headdim, ceil_div(channels.end, t_.headdim)}, kLanes); heads.next();) {
      scalars_.compute(reader_, tokens, heads);
      for (int64_t head = heads.begin; head < heads.end; ++head) {
        const int64_t group = head / (t_.heads / t_.groups);
        if (group != loaded_group) {
          const int64_t count = tokens.size(), in_row = group * d_state_;
          reader_.load(BC_.slice(0, count), {in_.B, x_dtype_}, tokens.begin * t_.B_stride + in_row, t_.B_stride);
          reader_.load(BC_.slice(count, count), {in_.C, x_dtype_}, tokens.begin * t_.C_stride + in_row, t_.C_stride);
        }
        loaded_group = group;
        const int64_t of_head = sequences_.in_state(0, head) - head * t_.headdim * d_state_;
        for (Steps tile(overlap(channels, {head * t_.headdim, (head + 1) * t_.headdim}), t_.tile_rows); tile.next();) {
          advance_tile(s, slot, tokens, tile, head - heads.begin, of_head + tile.begin * d_state_);
        }
      }
    }
  }

  __aicore__ inline void advance_tile(int64_t s, int64_t slot, const Range& tokens, const Range& channels, int64_t head,
                                      int64_t in_slot) {
    const Tile state = state_.slice(0, channels.size()), products = products_.like(state);
    const Tile vectors{vectors_.columns(0, channels.size())};
    // Without padding between its rows, it moves as one.
    const Tile moved = state.pitch == d_state_ ? state.part(0, state.rows * d_state_) : state;
    const Tile x = vectors.row(0), y = vectors.row(1), scratch = vectors.row(2);
    if (sequences_.continues(s)) {
      reader_.load(moved, {in_.state, state_dtype_}, sequences_.in_state(slot, 0) + in_slot, d_state_);
    } else {
      fill(state, 0.0f);
    }

    for (int64_t place = 0; place < tokens.size(); ++place) {
      const int64_t token = tokens.begin + place;
      reader_.load(x, {in_.x, x_dtype_}, token * t_.x_stride + channels.begin);
      mul(state, state, scalars_.decay(place, head));
      mul(scratch, x, scalars_.step_size(place, head));
      mul_add(state, spread(spread_room_, scratch), every_row(BC_.row(place)));

      // A speculative step leaves the state after each token in that token's slot, if it has one.
      int64_t target = place + 1 == tokens.size() ? slot : -1;
      if (sequences_.is_speculative()) target = place < t_.sequences.room ? sequences_.slot(s, place) : -1;
      if (target >= 0)
        writer_.store(moved, {in_.state, state_dtype_}, sequences_.in_state(target, 0) + in_slot, d_state_);

      mul(products, state, every_row(BC_.row(tokens.size() + place)));
      sum_columns(y, products);
      if (t_.D_per_channel) {
        reader_.load(scratch, {in_.D, t_.D_dtype}, channels.begin);
        mul_add(y, x, scratch);
      } else if (in_.D != nullptr) {
        mul_add(y, x, scalars_.skip(head));
      }
      writer_.store(y, {in_.y, t_.y_dtype}, token * inner_ + channels.begin);
    }
  }

  __aicore__ inline void store_zeros(const Range& tokens) {
    const Tile zeros = state_.shaped(1, t_.tile_rows * state_.pitch);
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      if (token % AscendC::GetBlockNum() != AscendC::GetBlockIdx()) continue;
      fill(zeros, 0.0f);
      for (Steps part({0, inner_}, zeros.cols); part.next();) {
        writer_.store(zeros.shaped(1, part.size()), {in_.y, t_.y_dtype}, token * inner_ + part.begin);
      }
    }
  }

  const ScanTensors in_;
  const Sequences sequences_;
  const StepScanTiling& t_;
  const int64_t d_state_, inner_, x_dtype_, state_dtype_;
  HeadScalars scalars_;
  Reader reader_;
  Writer writer_;
  Tile state_, products_, BC_, vectors_, spread_room_;
};

}  // namespace mamba2

using namespace mamba2;

constexpr int64_t kUsualDState = 128;

// The usual decode step has an entry of its own, in which the compiler settles how instructions cover a tile.
extern "C" __global__ __aicore__ void step_scan(GM_ADDR x, GM_ADDR state, GM_ADDR dt, GM_ADDR A, GM_ADDR B, GM_ADDR C,
                                                GM_ADDR D, GM_ADDR dt_bias, GM_ADDR y, GM_ADDR slots,
                                                StepScanTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  const Sequences sequences{nullptr, slots, nullptr, nullptr, t.sequences};
  const ScanTensors in{x, state, dt, A, B, C, D, dt_bias, y};
  if (t.x_dtype == kFloat32 &&
      t.sequences.state_dtype == kFloat32) {  // as in the op `step`, whatever the model's dtype
    Recurrence(in, sequences, t, kUsualDState, 1, kFloat32, kFloat32).run();
  } else {
    Recurrence(in, sequences, t, kUsualDState, 1, t.x_dtype, t.sequences.state_dtype).run();
  }
}

extern "C" __global__ __aicore__ void varlen_scan(GM_ADDR x, GM_ADDR state, GM_ADDR dt, GM_ADDR A, GM_ADDR B, GM_ADDR C,
                                                  GM_ADDR D, GM_ADDR dt_bias, GM_ADDR y, GM_ADDR cu_seqlens,
                                                  GM_ADDR slots, GM_ADDR has_state, GM_ADDR num_accepted,
                                                  StepScanTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  const Sequences sequences{cu_seqlens, slots, has_state, num_accepted, t.sequences};
  Recurrence({x, state, dt, A, B, C, D, dt_bias, y}, sequences, t, t.d_state, t.sequences.longest, t.x_dtype,
             t.sequences.state_dtype)
      .run();
}
