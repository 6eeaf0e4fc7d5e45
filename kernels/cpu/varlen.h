// The convolution and the scan over the flat tokens of many sequences, each of which advances its slot of a state.
#pragma once

#include "causal_conv.h"
#include "scan_forward.h"

namespace mamba2::MAMBA2_ISA {

// Without cu_seqlens each token is a sequence, and without slots each sequence has the slot of its own number.
struct Sequences {
  Tensor cu_seqlens, slots, has_state, num_accepted;
  Index tokens, slot_count, idle_slot;
  Index room = 1;  // of how many tokens of a speculative step the state is kept

  Index count() const { return cu_seqlens.present() ? cu_seqlens.size[0] - 1 : tokens; }
  Index start(Index s) const { return cu_seqlens.present() ? cu_seqlens.integer(s) : s; }
  Index length(Index s) const { return start(s + 1) - start(s); }
  bool continues(Index s) const { return !has_state.present() || has_state.integer(s); }
  bool is_speculative() const { return num_accepted.present(); }
  // Which of the last step's tokens this one follows.
  Index last_accepted(Index s) const { return is_speculative() ? std::max(num_accepted.integer(s) - 1, 0) : 0; }

  // -1 for an idle one.
  Index slot(Index s, Index column = 0) const {
    const Index slot = column >= room ? -1 : slots.present() ? slots.integer(s, column) : s;
    return slot < 0 || slot >= slot_count || slot == idle_slot ? -1 : slot;
  }

  void check() const {
    bool fits = start(0) == 0 && start(count()) <= tokens;
    for (Index s = 0; s < count(); ++s) {
      const bool has_room = !is_speculative() || room == 1 || length(s) <= room;
      fits = fits && length(s) >= 0 && last_accepted(s) < room && has_room;
    }
    if (!fits) throw std::invalid_argument("cu_seqlens or num_accepted does not fit the tokens and the state");
  }
};

// Fills `count` rows of a contiguous output.
inline void write_zeros(const Tensor& y, Index first, Index count) {
  if (count) std::memset(y.narrowed(0, first, count).data, 0, count * y.stride[0] * y.element_bytes());
}

// x and y: [T, W]. state: [slots, M, W].
inline void convolve(int threads, const Sequences& sequences, const Tensor& x, const Tensor& state,
                     const Tensor& weight, const Tensor& bias, bool use_silu, const Tensor& y) {
  const Index width = x.size[1], history = weight.size[1] - 1;
  const Index blocks =
      x.size[0] > 4 * sequences.count() ? round_up(ceil_div(width, ConvWindow::kChannels), threads) : threads;
  parallel_ranges(ceil_div(width, kLanes), blocks, threads, [&](Index, Index first_vector, Index last_vector) {
    const Index first = first_vector * kLanes, channels = std::min(last_vector * kLanes, width) - first;
    const ConvTaps taps(weight, bias, first, channels);
    const Floats rows((taps.count + 1) * taps.pitch, Floats::kUninitialised);
    float* const scratch = rows + taps.count * taps.pitch;
    std::vector<float*> window(taps.count);
    std::vector<const float*> weights(taps.count);
    for (Index k = 0; k < taps.count; ++k) window[k] = rows + k * taps.pitch, weights[k] = taps.tap(k);

    for (Index s = 0; s < sequences.count(); ++s) {
      const Index slot = sequences.slot(s), start = sequences.start(s), length = sequences.length(s);
      if (slot < 0 || !length) continue;
      const auto keep = [&](Index row, const float* input) {
        write_strided(state, state.offset(slot, row, first), state.stride[2], channels, input);
      };
      for (Index k = 0; k < history; ++k) {
        if (sequences.continues(s)) {
          read(state, state.offset(slot, sequences.last_accepted(s) + k, first), channels, window[k]);
        } else {
          std::fill_n(window[k], taps.pitch, 0.0f);
        }
      }
      // A speculative step keeps the window after its first token, and then each further token that has room.
      const Index kept_after = sequences.is_speculative() ? 0 : length - 1;
      for (Index t = 0; t < length; ++t) {
        read(x, x.offset(start + t, first), channels, window[history]);
        if (t + 2 < length) prefetch_rows(x, x.offset(start + t + 2, first), 0, 1, channels);
        float* const output = destination(y, y.offset(start + t, first), channels, scratch);
        sum_of_products(taps.bias(), window.data(), weights.data(), taps.count, taps.pitch, output);
        if (use_silu) apply_silu(output, taps.pitch);
        deliver(y, y.offset(start + t, first), channels, output);
        std::rotate(window.begin(), window.begin() + 1, window.end());
        for (Index k = 0; t == kept_after && k < history; ++k) keep(k, window[k]);
        if (t > kept_after && t < sequences.room && history) keep(history - 1 + t, window[history - 1]);
      }
    }
  });
}

// S [P, N] = decay * before + outer(x * dt, B), and y [P] = S C, from S before it is rounded to its dtype.
template <class T>
inline void advance_head(const T* before, T* S, Index P, Index N, float decay, float dt, const float* x, const float* B,
                         const float* C, float* y) {
  constexpr Index kAhead = 2048 / sizeof(T);  // the processor's own prefetcher stops at each page
  const Index whole = N / kLanes * kLanes;
  for (Index p = 0; p < P; ++p, before += N, S += N) {
    const float input = x[p] * dt;
    Vec totals = {};
    for (Index n = 0; n < whole; n += kLanes) {
      __builtin_prefetch(before + n + kAhead, 1);
      const Vec value = load(before + n) * decay + load(B + n) * input;
      store(S + n, value);
      totals += value * load(C + n);
    }
    float total = sum(totals);
    if constexpr (std::is_same_v<T, float>) {  // 16-bit states come here only in whole vectors
      for (Index n = whole; n < N; ++n) {
        S[n] = before[n] * decay + B[n] * input;
        total += S[n] * C[n];
      }
    }
    y[p] = total;
  }
}

// x and y: [T, H, P]. B and C: [T, G, N]. state: [slots, H, P, N], with each head's part contiguous.
class VarlenScan {
 public:
  VarlenScan(const Sequences& sequences, const Tensor& x, const Tensor& state, const Tensor& dt, const float* rates,
             const Tensor& B, const Tensor& C, const Tensor& D, const Tensor& dt_bias, float dt_min, float dt_max,
             const Tensor& y)
      : sequences_(sequences),
        x_(x),
        state_(state),
        B_(B),
        C_(C),
        D_(D),
        y_(y),
        heads_(x.size[1]),
        pitch_(padded(heads_)),
        rates_(rates),
        sizes_(x.size[0] * pitch_, Floats::kUninitialised),
        decays_(x.size[0] * pitch_, Floats::kUninitialised) {
    const Floats bias = read_parameter(dt_bias, heads_);
    read_rows(dt, 0, dt.stride[0], x.size[0], heads_, sizes_, pitch_);
    for (Index i = 0; i < x.size[0] * pitch_; i += kLanes) {
      store(sizes_ + i, clamp(softplus(load(sizes_ + i) + load(bias + i % pitch_)), dt_min, dt_max));
    }
  }

  // Sequences of more than `longest_recurrence` tokens are scanned in chunks, which rounds in another way.
  void run(int threads, Index longest_recurrence = 4) const {
    std::vector<Index> short_ones;
    for (Index s = 0; s < sequences_.count(); ++s) {
      if (sequences_.slot(s, sequences_.last_accepted(s)) < 0) {
        write_zeros(y_, sequences_.start(s), sequences_.length(s));
      } else if (sequences_.length(s) > longest_recurrence && !sequences_.is_speculative()) {
        by_chunks(threads, s);
      } else if (sequences_.length(s)) {
        short_ones.push_back(s);
      }
    }
    by_tokens(threads, short_ones);
  }

 private:
  static constexpr Index kChunk = 32;

  void by_chunks(int threads, Index s) const {
    const Index start = sequences_.start(s), length = sequences_.length(s);
    float *const sizes = sizes_ + start * pitch_, *const sums = decays_ + start * pitch_;
    for (Index t = 0; t < length; ++t) {
      for (Index h = 0, i = t * pitch_; h < heads_; h += kLanes, i += kLanes) {
        store(sums + i, load(sizes + i) * load(rates_ + h) + (t % kChunk ? load(sums + i - pitch_) : Vec{}));
      }
    }
    const auto chunks = [&](float* values) -> Tensor {
      return {
          values, Dtype::kFloat32, 4, {1, ceil_div(length, kChunk), kChunk, heads_}, {0, kChunk * pitch_, pitch_, 1}};
    };
    const auto tokens = [&](const Tensor& flat) { return flat.narrowed(0, start, length).batched(); };
    const Tensor slot = state_.narrowed(0, sequences_.slot(s), 1);
    scan_fwd(threads, tokens(x_), chunks(sizes), chunks(sums), matrix(const_cast<float*>(rates_), 1, heads_, 0)[0],
             tokens(B_), tokens(C_), D_, sequences_.continues(s) ? slot : Tensor{}, {}, tokens(y_), slot);
  }

  void by_tokens(int threads, const std::vector<Index>& chosen) const {
    const Index P = x_.size[2], N = B_.size[2], per_group = heads_ / B_.size[1], items = chosen.size() * heads_;
    Index tokens = 0;
    for (const Index s : chosen) {
      tokens += sequences_.length(s);
      for (Index i = sequences_.start(s) * pitch_; i < sequences_.start(s + 1) * pitch_; i += kLanes) {
        store(decays_ + i, exp(load(sizes_ + i) * load(rates_ + i % pitch_)));
      }
    }
    const Floats head_skips = read_parameter(D_.rank == 1 ? D_ : Tensor{}, heads_);
    const bool is_fp32 = state_.dtype == Dtype::kFloat32;
    threads = threads_for(tokens * heads_ * P * N / 4, threads);
    parallel_ranges(items, threads, threads, [&](Index, Index first, Index last) {
      const Floats scratch(3 * padded(P) + 2 * padded(N) + padded(P * N), Floats::kUninitialised);
      float *const output = scratch, *const skip = output + padded(P), *const x_row = skip + padded(P),
                   *const B_row = x_row + padded(P), *const C_row = B_row + padded(N), *const copy = C_row + padded(N);
      std::fill_n(output, padded(P), 0.0f);
      for (Index item = first; item < last; ++item) {
        const Index s = chosen[item / heads_], h = item % heads_;
        const Index start = sequences_.start(s), end = sequences_.start(s + 1);
        const Index from = state_.offset(sequences_.slot(s, sequences_.last_accepted(s)), h);
        const bool is_speculative = sequences_.is_speculative(), continues = sequences_.continues(s);
        // A 16-bit state is rounded only after a sequence's last token.
        const bool rounds_in_place = !is_fp32 && !is_speculative && end - start == 1 && continues && N % kLanes == 0;
        const float* before = is_fp32 && continues ? state_.at<float>(from) : copy;
        if (!continues) {
          std::fill_n(copy, P * N, 0.0f);
        } else if (!is_fp32 && !rounds_in_place) {
          read_flat(from, P * N, copy);
        }
        if (D_.rank == 2) read(D_, D_.offset(h), P, skip);
        for (Index t = start; t < end; ++t) {
          const float* x = source(x_, x_.offset(t, h), P, x_row);
          const float* B = source(B_, B_.offset(t, h / per_group), N, B_row);
          const float* C = source(C_, C_.offset(t, h / per_group), N, C_row);
          const auto advance = [&](const auto* old_values, auto* values) {
            advance_head(old_values, values, P, N, decays_[t * pitch_ + h], sizes_[t * pitch_ + h], x, B, C, output);
          };
          if (rounds_in_place) {
            with_elements(state_, from, [&](auto* values) { advance(values, values); });
          } else {
            const Index slot = sequences_.slot(s, is_speculative ? t - start : 0);
            float* const S = is_fp32 && slot >= 0 ? state_.at<float>(state_.offset(slot, h)) : copy;
            advance(std::exchange(before, S), S);
            if (!is_fp32 && slot >= 0 && (is_speculative || t + 1 == end))
              write(state_, state_.offset(slot, h), P * N, S);
          }
          for (Index p = 0; D_.present() && p < P; ++p) output[p] += x[p] * (D_.rank == 2 ? skip[p] : head_skips[h]);
          write(y_, y_.offset(t, h), P, output);
        }
      }
    });
  }

  // An axis of size 1 may have any stride.
  void read_flat(Index offset, Index count, float* to) const {
    read({state_.data, state_.dtype, 1, {count}, {1}}, offset, count, to);
  }

  const Sequences& sequences_;
  const Tensor x_, state_, B_, C_, D_, y_;
  const Index heads_, pitch_;
  const float* const rates_;
  const Floats sizes_, decays_;  // [T, padded(H)]. The chunked scan keeps its decays as running sums of logarithms
};

inline void causal_conv_varlen(int threads, const Tensor& x, const Tensor& state, const Tensor& weight,
                               const Tensor& bias, bool use_silu, const Tensor& cu_seqlens, const Tensor& slots,
                               const Tensor& has_state, const Tensor& num_accepted, Index idle_slot,
                               Index /*num_decodes*/, Index /*max_seqlen*/, const Tensor& y) {
  const Sequences sequences{cu_seqlens, slots,         has_state, num_accepted,
                            x.size[0],  state.size[0], idle_slot, state.size[1] - weight.size[1] + 2};
  sequences.check();
  const Index end = sequences.start(sequences.count());
  write_zeros(y, end, x.size[0] - end);
  for (Index s = 0; s < sequences.count(); ++s) {
    if (sequences.slot(s) < 0) write_zeros(y, sequences.start(s), sequences.length(s));
  }
  convolve(threads_for(4 * x.size[0] * x.size[1], threads), sequences, x, state, weight, bias, use_silu, y);
}

inline void ssd_varlen(int threads, const Tensor& x, const Tensor& state, const Tensor& dt, const Tensor& A,
                       const Tensor& B, const Tensor& C, const Tensor& D, const Tensor& dt_bias, float dt_min,
                       float dt_max, const Tensor& cu_seqlens, const Tensor& slots, const Tensor& has_state,
                       const Tensor& num_accepted, Index idle_slot, Index /*num_decodes*/, Index /*max_seqlen*/,
                       const Tensor& y) {
  const Sequences sequences{cu_seqlens, slots,         has_state, num_accepted,
                            x.size[0],  state.size[0], idle_slot, num_accepted.present() ? slots.size[1] : 1};
  sequences.check();
  const Index end = sequences.start(sequences.count());
  write_zeros(y, end, x.size[0] - end);
  const Floats rates = read_parameter(A, x.size[1]);
  VarlenScan(sequences, x, state, dt, rates, B, C, D, dt_bias, dt_min, dt_max, y).run(threads);
}

// A few tokens of each sequence through both, one after another.
inline void step_varlen(int threads, const Tensor& xBC, const Tensor& dt, const Tensor& conv_state,
                        const Tensor& ssm_state, const Tensor& conv_weight, const Tensor& conv_bias,
                        const Tensor& A_log, const Tensor& dt_bias, const Tensor& D, const Tensor& slots, float dt_min,
                        float dt_max, const Tensor& cu_seqlens, const Tensor& num_accepted, Index /*max_seqlen*/,
                        const Tensor& y) {
  const Index tokens = xBC.size[0], width = xBC.size[1], heads = ssm_state.size[1], P = ssm_state.size[2],
              N = ssm_state.size[3], groups = (width - heads * P) / (2 * N);
  const Sequences sequences{cu_seqlens, slots, {}, num_accepted, tokens, ssm_state.size[0], -1};
  sequences.check();
  const Index end = sequences.start(sequences.count());
  write_zeros(y, end, tokens - end);
  threads = threads_for(tokens * heads * P * N / 4, threads);
  const Floats convolved(tokens * padded(width), Floats::kUninitialised), rates = read_parameter(A_log, heads);
  convolve(threads_for(4 * tokens * width, threads), sequences, xBC, conv_state, conv_weight, conv_bias, true,
           matrix(convolved, tokens, width, padded(width)));
  for (Index h = 0; h < heads; h += kLanes) store(rates + h, -exp(load(rates + h)));
  const auto part = [&](Index first, Index count, Index size) -> Tensor {
    return {convolved + first, Dtype::kFloat32, 3, {tokens, count, size}, {padded(width), size, 1}};
  };
  VarlenScan(sequences, part(0, heads, P), ssm_state, dt, rates, part(heads * P, groups, N),
             part(heads * P + groups * N, groups, N), D, dt_bias, dt_min, dt_max,
             {y.data, y.dtype, 3, {tokens, heads, P}, {heads * P, P, 1}})
      .run(threads, tokens);
}

inline void step(int threads, const Tensor& xBC, const Tensor& dt, const Tensor& conv_state, const Tensor& ssm_state,
                 const Tensor& conv_weight, const Tensor& conv_bias, const Tensor& A_log, const Tensor& dt_bias,
                 const Tensor& D, const Tensor& slots, float dt_min, float dt_max, const Tensor& y) {
  step_varlen(threads, xBC, dt, conv_state, ssm_state, conv_weight, conv_bias, A_log, dt_bias, D, slots, dt_min, dt_max,
              {}, {}, 1, y);
}

}  // namespace mamba2::MAMBA2_ISA
