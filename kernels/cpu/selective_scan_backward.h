// The backward of Mamba-1's scan. It recomputes the states of one run of channels at a time: first those that enter
// each span of tokens, then those that enter each of a span's chunks, then all of a chunk's.
#pragma once

#include "selective_scan.h"

namespace mamba2::MAMBA2_ISA {

// dB and dC are one task's sums, [T, depth]. dA, dD and d_bias have a row for each batch row.
struct SelectiveGradients {
  const Tensor &dy, &d_final, &dx, &d_dt, &dz, &d_state, &dA;
  float *dB, *dC, *dD, *d_bias;
};

class SelectiveBackward {
 public:
  static constexpr Index kSpan = 4096;

  SelectiveBackward(SelectiveRun& run, const SelectiveGradients& out)
      : run_(run),
        out_(out),
        token_size_(run.depth * kLanes),
        carried_(run.state_size, Floats::kUninitialised),
        dA_(run.state_size),
        dD_(run.width),
        d_bias_(run.width),
        tiles_(4 * kTile, Floats::kUninitialised),
        history_((2 * kTokens + 1) * token_size_, Floats::kUninitialised),
        by_lane_(2 * kTokens * token_size_) {}

  void operator()() {
    const Index length = run_.in.x.size[1], spans = ceil_div(length, kSpan), size = run_.state_size;
    const Floats of_spans(spans * size, Floats::kUninitialised);
    const Floats of_chunks(ceil_div(std::min(length, kSpan), kTokens) * size, Floats::kUninitialised);
    run_.read_state(run_.in.state, of_spans);
    find_entering(of_spans, 0, spans, kSpan);
    run_.read_state(out_.d_final, carried_);
    for (Index span = spans - 1; span >= 0; --span) {
      const Index chunks = ceil_div(std::min(length - span * kSpan, kSpan), kTokens);
      std::copy_n(of_spans + span * size, size, +of_chunks);
      find_entering(of_chunks, span * kSpan, chunks, kTokens);
      for (Index c = chunks - 1; c >= 0; --c) take_back_chunk(span * kSpan + c * kTokens, of_chunks + c * size);
    }
    if (run_.in.state.present()) run_.write_state(out_.d_state, carried_);
    run_.write_state(out_.dA, dA_);
    std::copy_n(+dD_, run_.channels, out_.dD + run_.first);
    std::copy_n(+d_bias_, run_.channels, out_.d_bias + run_.first);
  }

 private:
  static constexpr Index kTokens = SelectiveRun::kTokens, kChannels = SelectiveRun::kChannels;
  static constexpr Index kTile = SelectiveRun::kTile;

  float* d_output() const { return tiles_; }  // before the gate
  float* d_gate() const { return tiles_ + kTile; }
  float* d_inputs() const { return tiles_ + 2 * kTile; }  // of step * x, and later of x
  float* d_steps() const { return tiles_ + 3 * kTile; }

  // Given the first of `count` states, which enters token t, finds the others, `spacing` tokens apart.
  void find_entering(float* state, Index t, Index count, Index spacing) {
    while (--count) {
      state = std::copy_n(state, run_.state_size, state + run_.state_size) - run_.state_size;
      for (const Index end = t + spacing; t < end; t += kTokens) {
        run_.move_to(t);
        for (Index i = 0; i < run_.width; i += kLanes) {
          run_.prefetch(run_.in.x, t + kTokens, i), run_.prefetch(run_.in.dt, t + kTokens, i);
          run_.advance<SelectiveRun::kLastState>(i, state + i * run_.pitch);
        }
      }
    }
  }

  void take_back_chunk(Index t, const float* entering) {
    const SelectiveOperands& in = run_.in;
    run_.move_to(t);
    run_.read_tile(out_.dy, d_output());
    if (in.z.present()) {
      run_.read_tile(in.z, run_.gates());
      run_.for_each([gates = run_.gates(), dy = d_output(), dz = d_gate()](Index at, Index) {
        const Vec raw = load(gates + at), opening = sigmoid(raw), incoming = load(dy + at);
        store(dz + at, incoming * silu_slope(raw, opening)), store(dy + at, incoming * raw * opening);
      });
    }
    float* const decays = history_ + (kTokens + 1) * token_size_;
    for (Index i = 0; i < run_.width; i += kLanes) {
      for (const Tensor* tensor : {&in.x, &in.dt, &in.z, &out_.dy}) run_.prefetch(*tensor, t - kTokens, i);
      for (const Tensor* tensor : {&out_.dx, &out_.d_dt}) run_.prefetch(*tensor, t, i);
      for (Index n = 0; n < token_size_; n += kLanes) store(history_ + n, load(entering + i * run_.pitch + n));
      run_.advance<SelectiveRun::kHistory>(i, history_, decays);
      take_back_vector(i, decays);
    }
    add_lanes(by_lane_, out_.dB + t * run_.depth);
    add_lanes(by_lane_ + kTokens * token_size_, out_.dC + t * run_.depth);
    write_tiles();
  }

  void take_back_vector(Index i, const float* all_decays) {
    const Index depth = run_.depth, size = token_size_;
    float *const carried = carried_ + i * run_.pitch, *const dA = dA_ + i * run_.pitch;
    const float* const rates = run_.rates + i * run_.pitch;
    for (Index t = run_.tokens - 1; t >= 0; --t) {
      const Index at = t * kChannels + i;
      const float *const after = history_ + (t + 1) * size, *const decays = all_decays + t * size;
      const float* const before = run_.restarts[t] ? run_.zeros : after - size;
      const float *const writes = run_.B() + t * run_.pitch, *const reads = run_.C() + t * run_.pitch;
      float *const dB = by_lane_ + t * size, *const dC = dB + kTokens * size;
      const Vec step = load(run_.steps() + at), input = step * load(run_.x() + at), dy = load(d_output() + at);
      Vec d_input = {}, d_step = {};
      for (Index first = 0; first < depth; first += SelectiveRun::kAtOnce) {
        MAMBA2_UNROLL
        for (int j = 0; j < SelectiveRun::kAtOnce; ++j) {
          const Index n = first + j, place = n * kLanes;
          const Vec d_after = load(carried + place) + dy * reads[n], d_before = d_after * load(decays + place);
          const Vec d_log_decay = d_before * load(before + place);
          d_input += d_after * writes[n], d_step += d_log_decay * load(rates + place);
          store(carried + place, d_before);
          add_to(dA + place, d_log_decay * step);
          add_to(dB + place, d_after * input), add_to(dC + place, dy * load(after + place));
        }
      }
      store(d_inputs() + at, d_input), store(d_steps() + at, d_step * 0.693147181f);
      if (run_.restarts[t]) std::fill_n(carried, size, 0.0f);
    }
  }

  // Adds the sum of each of the chunk's vectors to a float of `to`, and clears them.
  void add_lanes(float* vectors, float* to) const {
    for (Index first = 0; first < kTokens * run_.depth; first += kLanes) {
      Vec block[kLanes], total = {};
      MAMBA2_UNROLL
      for (Index j = 0; j < kLanes; ++j) {
        block[j] = load(vectors + (first + j) * kLanes), store(vectors + (first + j) * kLanes, Vec{});
      }
      transpose(block);
      MAMBA2_UNROLL
      for (Index j = 0; j < kLanes; ++j) total += block[j];
      add_to(to + first, total);
    }
  }

  void write_tiles() {
    const SelectiveOperands& in = run_.in;
    float *const dx = d_inputs(), *const d_dt = d_steps(), *const dD = dD_, *const d_bias = d_bias_;
    const float *const x = run_.x(), *const steps = run_.steps(), *const biased = run_.biased(), *const dy = d_output();
    run_.for_each([=, skip = +run_.skip, is_soft = in.softplus](Index at, Index i) {
      const Vec d_input = load(dx + at), d_step = load(d_dt + at) + d_input * load(x + at);
      store(dx + at, d_input * load(steps + at) + load(dy + at) * load(skip + i));
      store(d_dt + at, is_soft ? d_step * sigmoid(load(biased + at)) : d_step);
      add_to(dD + i, load(dy + at) * load(x + at));
    });
    for (Index t = 0; t < run_.tokens; ++t) {
      if (in.is_masked(run_.b, run_.start + t)) std::fill_n(d_dt + t * kChannels, run_.width, 0.0f);
    }
    run_.for_each([=](Index at, Index i) { add_to(d_bias + i, load(d_dt + at)); });
    run_.write_tile(out_.dx, dx), run_.write_tile(out_.d_dt, d_dt);
    if (!in.z.present()) return;
    run_.for_each([dz = d_gate(), y = run_.y()](Index at, Index) { store(dz + at, load(dz + at) * load(y + at)); });
    run_.write_tile(out_.dz, d_gate());
  }

  SelectiveRun& run_;
  const SelectiveGradients& out_;
  const Index token_size_;  // of one vector of channels' state
  const Floats carried_, dA_, dD_, d_bias_, tiles_;
  const Floats history_;  // one vector's states, from the one that enters the chunk, and then its decays
  const Floats by_lane_;  // the chunk's dB and then its dC, not yet summed over the lanes
};

inline void selective_scan_bwd(int threads, const Tensor& dy, const Tensor& d_final, const Tensor& x, const Tensor& dt,
                               const Tensor& A, const Tensor& B, const Tensor& C, const Tensor& D, const Tensor& z,
                               const Tensor& dt_bias, const Tensor& state, const Tensor& dt_mask, const Tensor& seq_idx,
                               bool softplus, const Tensor& dx, const Tensor& d_dt, const Tensor& dA, const Tensor& dB,
                               const Tensor& dC, const Tensor& dD, const Tensor& dz, const Tensor& d_bias,
                               const Tensor& d_state) {
  const SelectiveOperands in{x, dt, A, B, C, D, z, dt_bias, state, dt_mask, seq_idx, softplus};
  const SelectiveTasks tasks(in, threads);
  const Index batch = x.size[0], length = x.size[1], channels = x.size[2], N = A.size[1];
  const Index depth = round_up(N, SelectiveRun::kAtOnce), size = round_up(length, SelectiveRun::kTokens) * depth;
  PartialSums dAs(batch, channels * N), dDs(batch, channels), d_biases(batch, channels);
  const Tensor dA_rows{dAs[0], Dtype::kFloat32, 3, {batch, channels, N}, {dAs[1] - dAs[0], N, 1}};
  const Floats sums(2 * tasks.count * size + kLanes);  // each task's dB and then its dC

  tasks.for_each_run(in, [&](Index task, SelectiveRun& run) {
    float* const own = sums + 2 * task * size;
    const SelectiveGradients out{dy,  d_final,    dx,         d_dt,           dz, d_state, dA_rows,
                                 own, own + size, dDs[run.b], d_biases[run.b]};
    SelectiveBackward(run, out)();
  });

  parallel_for(2 * batch * tasks.groups, tasks.threads, [&](Index item) {
    const Index row = item / 2;
    float* const total = sums + (2 * row * tasks.parts + item % 2) * size;
    for (Index part = 1; part < tasks.parts; ++part) {
      for (Index i = 0; i < size; i += kLanes) add_to(total + i, load(total + 2 * part * size + i));
    }
  });
  parallel_for(2 * batch * tasks.groups, tasks.threads, [&](Index item) {  // apart, as this reads past a row's end
    const Tensor& to = item % 2 ? dC : dB;
    const Index row = item / 2, offset = to.offset(row / tasks.groups, 0, row % tasks.groups);
    write_rows(to, offset, to.stride[1], length, N, sums + (2 * row * tasks.parts + item % 2) * size, depth);
  });
  write(dA, 0, channels * N, dAs.total());
  if (D.present()) write(dD, 0, channels, dDs.total());
  if (dt_bias.present()) write(d_bias, 0, channels, d_biases.total());
}

}  // namespace mamba2::MAMBA2_ISA
