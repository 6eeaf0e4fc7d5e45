// Mamba-1's scan. x, dt and z are [batch, T, W], and B and C [batch, T, G, N]; the lanes run along W.
#pragma once

#include "parallel.h"

namespace mamba2::MAMBA2_ISA {

struct SelectiveOperands {
  const Tensor &x, &dt, &A, &B, &C, &D, &z, &dt_bias, &state, &dt_mask, &seq_idx;
  bool softplus;

  bool is_masked(Index b, Index t) const { return dt_mask.present() && !dt_mask.integer(b, t); }
  bool restarts(Index b, Index t) const {
    return seq_idx.present() && t > 0 && seq_idx.integer(b, t) != seq_idx.integer(b, t - 1);
  }
};

// 2 ^ (step * rates[j]), within 2 ulp, and 0 from -127 down. These are most of the scan's work, so they are cheaper
// than `exp`, and are written side by side: one alone is a chain too long for the processor to overlap with the next.
template <int kCount>
MAMBA2_INLINE void powers_of_two(Vec step, const float* rates, Vec (&powers)[kCount]) {
  constexpr float kRounder = 12582912.0f + 127;  // adding it leaves the nearest integer, biased, in the low bits
  constexpr float kSeries[] = {9.67151299e-3f, 5.55073358e-2f, 2.40222424e-1f, 6.93147004e-1f, 1.0f};
  Vec fractions[kCount], scales[kCount];
  MAMBA2_UNROLL
  for (int j = 0; j < kCount; ++j) {
    const Vec power = clamp(step * load(rates + j * kLanes), -127.0f, 128.0f), shifted = power + kRounder;
    fractions[j] = power + (kRounder - shifted);
    scales[j] = reinterpret_cast<Vec>(reinterpret_cast<Bits>(shifted) << 23);
    powers[j] = splat(1.32647273e-3f);
  }
  MAMBA2_UNROLL
  for (const float term : kSeries) {
    MAMBA2_UNROLL
    for (int j = 0; j < kCount; ++j) powers[j] = powers[j] * fractions[j] + term, keep_in_register(powers[j]);
  }
  MAMBA2_UNROLL
  for (int j = 0; j < kCount; ++j) powers[j] *= scales[j];
}

// A run of one group's channels in one batch row, which moves along the tokens a chunk at a time.
// A tile is [kTokens, kChannels]. A state is [vectors of channels, pitch, kLanes]: that of channel i starts at i *
// pitch.
class SelectiveRun {
 public:
  static constexpr Index kChannels = 128, kTokens = std::max<Index>(8, kLanes), kTile = kChannels * kTokens;
  static constexpr int kAtOnce = 4;  // of the N elements, which are filled up with zeros to a multiple of this

  SelectiveRun(const SelectiveOperands& operands, Index b, Index first, Index channels)
      : in(operands),
        b(b),
        first(first),
        channels(channels),
        width(padded(channels)),
        d_state(in.A.size[1]),
        depth(round_up(d_state, kAtOnce)),
        pitch(padded(d_state)),
        state_size(width * pitch),
        rates(state_size, Floats::kUninitialised),
        zeros(pitch * kLanes),
        skip(read_parameter(in.D.narrowed(0, first, channels), channels)),
        bias(read_parameter(in.dt_bias.narrowed(0, first, channels), channels)),
        scratch_(5 * kTile + 2 * kTokens * pitch, Floats::kUninitialised) {
    read_state(in.A.batched(), rates);
    for (Index i = 0; i < state_size; i += kLanes) store(rates + i, load(rates + i) * 1.44269504f);
  }

  // From [batch, W, N]; zeros if it is absent.
  void read_state(const Tensor& tensor, float* to) const {
    if (!tensor.present()) return void(std::fill_n(to, state_size, 0.0f));
    for (Index i = 0; i < channels; i += kLanes) {
      read_transposed(tensor, tensor.offset(b, first + i), tensor.stride[1], std::min(kLanes, channels - i), d_state,
                      to + i * pitch, kLanes);
    }
  }

  void write_state(const Tensor& tensor, float* from) const {
    const Floats rows(kLanes * pitch, Floats::kUninitialised);
    for (Index i = 0; i < channels; i += kLanes) {
      transpose(from + i * pitch, kLanes, pitch, kLanes, rows, pitch);
      write_rows(tensor, tensor.offset(b, first + i), d_state, std::min(kLanes, channels - i), d_state, rows, pitch);
    }
  }

  void read_tile(const Tensor& tensor, float* to) const {
    const Index offset = tensor.offset(b, start, first);
    if (tensor.stride[1] == 1 && tensor.stride[2] != 1) {  // channels before time, as mamba_ssm's callers have them
      read_transposed(tensor[0].transposed(), offset, tensor.stride[2], channels, tokens, to, kChannels);
    } else {
      read_rows(tensor, offset, tensor.stride[1], tokens, channels, to, kChannels);
    }
  }

  void write_tile(const Tensor& tensor, const float* from) const {
    write_rows(tensor, tensor.offset(b, start, first), tensor.stride[1], tokens, channels, from, kChannels);
  }

  // Hints at the channels from i on, in the chunk that starts at token t.
  MAMBA2_INLINE void prefetch(const Tensor& tensor, Index t, Index i) const {
    if (i % 16 || !tensor.present()) return;
    const Ahead rows(tensor, tensor.offset(b, t, first + i));
    MAMBA2_UNROLL
    for (Index row = 0; row < kTokens; ++row) rows.fetch(row * tensor.stride[1]);
  }

  // body(at, i) for each vector of the chunk: its place in a tile, and its first channel.
  template <class Body>
  MAMBA2_INLINE void for_each(const Body& body) const {
    const Index rows = tokens, columns = width;
    for (Index t = 0; t < rows; ++t) {
      for (Index i = 0; i < columns; i += kLanes) body(t * kChannels + i, i);
    }
  }

  // Reads the chunk that starts at token t.
  void move_to(Index t) {
    start = t, tokens = std::min(kTokens, in.x.size[1] - t);
    read_tile(in.x, x()), read_tile(in.dt, biased());
    const Index group = first / (in.x.size[2] / in.B.size[2]);
    read_rows(in.B, in.B.offset(b, t, group), in.B.stride[1], tokens, d_state, B(), pitch);
    read_rows(in.C, in.C.offset(b, t, group), in.C.stride[1], tokens, d_state, C(), pitch);
    for_each([raw = biased(), to = steps(), added = +bias, is_soft = in.softplus](Index at, Index i) {
      const Vec value = load(raw + at) + load(added + i);
      store(raw + at, value), store(to + at, is_soft ? softplus(value) : value);
    });
    for (Index row = 0; row < tokens; ++row) {
      restarts[row] = in.restarts(b, t + row);
      if (in.is_masked(b, t + row)) std::fill_n(steps() + row * kChannels, width, 0.0f);
    }
  }

  enum Keeps { kLastState, kOutputs, kHistory };

  // Takes the vector of channels at i through the chunk. kOutputs fills its part of y(), before any gate.
  // kHistory does too, and writes each token's state after the one before, and each token's decays.
  template <Keeps kKeeps>
  void advance(Index i, float* state, float* decays = nullptr) const {
    const Index count = depth, next = kKeeps == kHistory ? count * kLanes : 0;
    const float* const own_rates = rates + i * pitch;
    for (Index t = 0; t < tokens; ++t, state += next, decays += next) {
      const Index at = t * kChannels + i;
      const float *const before = restarts[t] ? zeros : state, *const writes = B() + t * pitch,
                         *const reads = C() + t * pitch;
      const Vec step = load(steps() + at), value = load(x() + at), input = step * value;
      Vec totals[2] = {value * load(skip + i)};
      for (Index n = 0; n < count; n += kAtOnce) {
        Vec decay[kAtOnce];
        powers_of_two(step, own_rates + n * kLanes, decay);
        MAMBA2_UNROLL
        for (int j = 0; j < kAtOnce; ++j) {
          const Index place = (n + j) * kLanes;
          const Vec after = decay[j] * load(before + place) + input * writes[n + j];
          store(state + next + place, after);
          if constexpr (kKeeps == kHistory) store(decays + place, decay[j]);
          if constexpr (kKeeps != kLastState) totals[j % 2] += after * reads[n + j];
        }
      }
      if constexpr (kKeeps != kLastState) store(y() + at, totals[0] + totals[1]);
    }
  }

  float* x() const { return scratch_; }
  float* biased() const { return scratch_ + kTile; }
  float* steps() const { return scratch_ + 2 * kTile; }
  float* y() const { return scratch_ + 3 * kTile; }
  float* gates() const { return scratch_ + 4 * kTile; }
  float* B() const { return scratch_ + 5 * kTile; }  // [kTokens, pitch], as C is
  float* C() const { return B() + kTokens * pitch; }

  const SelectiveOperands& in;
  const Index b, first, channels, width, d_state, depth, pitch, state_size;
  const Floats rates, zeros, skip, bias;  // rates: A in base 2, laid out as a state
  Index start = 0, tokens = 0;
  bool restarts[kTokens] = {};

 private:
  const Floats scratch_;
};

// Shares out the channels: a task is one of `parts` parts of one group in one batch row.
struct SelectiveTasks {
  SelectiveTasks(const SelectiveOperands& in, int available)
      : threads(threads_for(in.x.size[0] * in.x.size[1] * in.x.size[2] * in.A.size[1], available)),
        groups(in.B.size[2]),
        group_size(in.x.size[2] / groups),
        parts(std::min(ceil_div(4 * threads, in.x.size[0] * groups), ceil_div(group_size, 64))),
        count(in.x.size[0] * groups * parts) {}

  // body(task, run) for the runs of each task in turn.
  template <class Body>
  void for_each_run(const SelectiveOperands& in, const Body& body) const {
    parallel_for(count, threads, [&](Index task) {
      const Index part = task % parts, group = task / parts % groups, lines = ceil_div(group_size, 16);
      const Index end = std::min(group_size, lines * (part + 1) / parts * 16);
      for (Index i = lines * part / parts * 16; i < end; i += SelectiveRun::kChannels) {
        SelectiveRun run(in, task / parts / groups, group * group_size + i, std::min(SelectiveRun::kChannels, end - i));
        body(task, run);
      }
    });
  }

  const int threads;
  const Index groups, group_size, parts, count;
};

inline void selective_scan_fwd(int threads, const Tensor& x, const Tensor& dt, const Tensor& A, const Tensor& B,
                               const Tensor& C, const Tensor& D, const Tensor& z, const Tensor& dt_bias,
                               const Tensor& state, const Tensor& dt_mask, const Tensor& seq_idx, bool softplus,
                               const Tensor& y, const Tensor& final) {
  const SelectiveOperands in{x, dt, A, B, C, D, z, dt_bias, state, dt_mask, seq_idx, softplus};
  SelectiveTasks(in, threads).for_each_run(in, [&](Index, SelectiveRun& run) {
    const Floats current(run.state_size, Floats::kUninitialised);
    run.read_state(state, current);
    for (Index t = 0; t < x.size[1]; t += run.kTokens) {
      run.move_to(t);
      for (Index i = 0; i < run.width; i += kLanes) {
        run.prefetch(x, t + run.kTokens, i), run.prefetch(dt, t + run.kTokens, i);
        run.prefetch(z, t, i), run.prefetch(y, t, i);
        run.advance<SelectiveRun::kOutputs>(i, current + i * run.pitch);
      }
      if (z.present()) {
        run.read_tile(z, run.gates());
        run.for_each([to = run.y(), gates = run.gates()](Index at, Index) {
          store(to + at, load(to + at) * silu(load(gates + at)));
        });
      }
      run.write_tile(y, run.y());
    }
    run.write_state(final, current);
  });
}

}  // namespace mamba2::MAMBA2_ISA
