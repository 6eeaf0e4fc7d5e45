// The scan's gradient. A task takes a few heads at a time: forward to recompute the states that enter each chunk, then
// backward. So the forward saves no states, and only those heads' are in memory.
#pragma once

#include "scan_chunk.h"

namespace mamba2::MAMBA2_ISA {

class ScanBackward {
 public:
  // B, C and their gradients outgrow the second-level cache. This many heads use a chunk of them while it is there.
  static constexpr Index kHeads = 4;

  // dB_columns and dC_columns collect this task's part of dB and dC as [N, tokens], chunk c's at first + c.
  ScanBackward(const ScanInputs& in, const ScanTask& task, const Matrices& dB_columns, const Matrices& dC_columns,
               Index first)
      : in_(in),
        b_(task.b),
        L(in.chunk_length),
        P(in.headdim),
        N(in.d_state),
        first_(first),
        dB_(dB_columns),
        dC_(dC_columns),
        B_(in.chunks, N, L, Floats::kUninitialised),
        C_(in.chunks, N, L, Floats::kUninitialised),
        scores_(in.chunks, L, L, Floats::kUninitialised),
        d_scores_(in.chunks, L, L),
        states_(in.chunks * std::min(kHeads, task.last_head - task.first_head), N, P, Floats::kUninitialised),
        d_states_(kHeads, N, P),
        head_(in),
        dy_(L, P),
        d_read_(L, P),
        d_written_(L, P),
        dx_(L, P),
        columns_(P, L),
        dC_head_(N, L),
        d_mixing_(L, L),
        state_scratch_(P, N),
        d_sums_(padded(L)),
        d_dt_(padded(L)),
        d_spans_(padded(L)) {
    for (Index chunk = 0; chunk < in.chunks; ++chunk) {
      in.read_group(b_, chunk, task.g, B_[chunk], C_[chunk], scores_[chunk]);
      for (const Rows& total : {dB_[first + chunk], dC_[first + chunk]})
        std::fill_n(total.data, padded(N) * total.pitch, 0.0f);
    }
  }

  // For `count` heads from `first` on: writes dx, d_dt, d_dacs and d_state, and adds to d_rates [H] and d_skips [H, P].
  void run_heads(Index first, Index count, const Tensor& dy, const Tensor& d_final, const Tensor& state,
                 const Tensor& dx, const Tensor& d_dt, const Tensor& d_dacs, const Tensor& d_state, float* d_rates,
                 Rows d_skips) {
    for (Index i = 0; i < count; ++i) {
      in_.read_state(state, b_, first + i, states_[i]);
      in_.read_state(d_final, b_, first + i, d_states_[i]);
    }
    // An item is one head in one chunk.
    const Index items = in_.chunks * count;
    const auto upcoming = [&](const Tensor& of, Index item) {
      return item < 0 ? Upcoming{} : in_.upcoming_head(of, b_, item / count, first + item % count);
    };
    for (Index item = 0; item + count < items; ++item) {
      head_.read(b_, item / count, first + item % count);
      head_.advance(B_[item / count], states_[item], states_[item + count], upcoming(in_.x, item + 1));
    }
    double d_rate[kHeads] = {};
    for (Index item = items - 1; item >= 0; --item) {
      const Index chunk = item / count, i = item % count, h = first + i;
      head_.read(b_, chunk, h);
      in_.read_head(dy, b_, chunk, h, dy_);
      head_.mix(scores_[chunk]);
      through_leaving_state(chunk, d_states_[i], {reinterpret_cast<char*>(states_[item].data), 4 * padded(P), N, 4 * P},
                            upcoming(dy, item - 1));
      through_entering_state(chunk, states_[item], d_states_[i], upcoming(in_.x, item - 1), upcoming(dx, item));
      d_rate[i] += within_chunk(chunk, in_.rates[h]);
      if (in_.D.present()) through_skip(in_.skips[0][h], d_skips[h]);
      in_.write_head(dx, b_, chunk, h, dx_);
      for (Index t = 0; t < head_.tokens; ++t) {
        *d_dt.at<float>(d_dt.offset(b_, chunk, t, h)) = d_dt_[t];
        *d_dacs.at<float>(d_dacs.offset(b_, chunk, t, h)) = d_sums_[t];
      }
    }
    for (Index i = 0; i < count; ++i) {
      if (state.present()) in_.write_state(d_state, b_, first + i, d_states_[i], state_scratch_);
      d_rates[first + i] += static_cast<float>(d_rate[i]);
    }
  }

  // The scores' gradient, summed over the heads, goes to B and C once.
  void finish() {
    for (Index chunk = 0; chunk < in_.chunks; ++chunk) {
      const Index tokens = in_.tokens_in(chunk);
      const Rows d_scores = d_scores_[chunk], dB = dB_[first_ + chunk], dC = dC_[first_ + chunk];
      gemm(N, tokens, tokens, C_[chunk].left(), d_scores, dB, plus(dB));
      transpose(d_scores.data, d_scores.pitch, tokens, tokens, d_mixing_.data, d_mixing_.pitch);
      gemm(N, tokens, tokens, B_[chunk].left(), d_mixing_, dC, plus(dC));
    }
  }

 private:
  Rows columns_of(Rows rows) const {
    transpose(rows.data, rows.pitch, head_.tokens, P, columns_.data, columns_.pitch);
    return columns_;
  }

  // leaving = ... + B^T written, with dS the leaving state's gradient.
  void through_leaving_state(Index chunk, Rows dS, const Upcoming& state, const Upcoming& next_dy) {
    const Index tokens = head_.tokens;
    const Rows dB = dB_[first_ + chunk];
    gemm(tokens, P, N, B_[chunk].left_transposed(), dS, d_written_, {}, state);
    gemm(N, tokens, P, dS.left(), columns_of(head_.written), dB, plus(dB), next_dy);
    for (Index s = 0; s < padded(tokens); ++s) {
      d_dt_[s] = s < tokens ? head_.to_end[s] * dot(d_written_[s], head_.x[s], padded(P)) : 0;
      d_spans_[s] = d_dt_[s] * head_.dt[s];
    }
  }

  // y = from_start * (C S) + ... and leaving = from_start[last] * S + ...; turns dS into the gradient of S.
  void through_entering_state(Index chunk, Rows S, Rows dS, const Upcoming& next_x, const Upcoming& dx) {
    const Index tokens = head_.tokens;
    const Rows C = C_[chunk], dC = dC_[first_ + chunk], dC_head = dC_head_;
    scale_rows(dy_, head_.from_start, tokens, P, d_read_);
    gemm(N, tokens, P, S.left(), columns_of(d_read_), dC_head, {}, next_x);
    float* const d_sums = d_sums_;
    std::fill_n(d_sums, padded(tokens), 0.0f);
    Vec overlap = {};
    for (Index n = 0, rows = N, columns = P; n < rows; ++n) {
      for (Index t = 0; t < tokens; t += kLanes) {
        const Vec part = load(dC_head[n] + t);
        add_to(d_sums + t, part * load(C[n] + t));
        add_to(dC[n] + t, part);
      }
      Vec row = {};
      for (Index p = 0; p < columns; p += kLanes) row += load(dS[n] + p) * load(S[n] + p);
      overlap += row;
    }
    const float* chunk_decay = head_.from_start + tokens - 1;
    d_sums_[tokens - 1] += *chunk_decay * sum(overlap);
    gemm(N, P, tokens, C.left(), d_read_, dS, {dS, chunk_decay, 0}, dx);
  }

  // y = ... + mixing x. Returns the chunk's gradient of A.
  float within_chunk(Index chunk, float rate) {
    const Index tokens = head_.tokens;
    gemm(tokens, P, tokens, head_.mixing.left_transposed(), dy_, dx_, {d_written_, head_.weights, 1}, {},
         Shape::kUpper);
    const Rows x_columns = columns_of(head_.x), d_mixing = d_mixing_;
    for (Index s = 0; s < tokens; s += kTileColumns) {  // only what is on or below the diagonal
      gemm(tokens - s, std::min(kTileColumns, tokens - s), P, {dy_[s], dy_.pitch, 1},
           {x_columns.data + s, x_columns.pitch}, {d_mixing[s] + s, d_mixing.pitch});
    }

    // Step k's log decay is in every span from a token s < k to an output t >= k, or to the leaving state.
    const Rows decay = head_.decay, scores = scores_[chunk], d_scores = d_scores_[chunk];
    float *const d_dt = d_dt_, *const d_spans = d_spans_, d_rate = 0;
    const float* dt = head_.dt;
    for (Index t = tokens - 1; t >= 0; --t) {
      Vec d_log_decay = {};
      for (Index s = 0; s <= t; s += kLanes) {
        const Vec decayed = load(d_mixing[t] + s) * load(decay[t] + s), scored = decayed * load(scores[t] + s);
        const Vec spans = load(d_spans + s) + scored * load(dt + s);
        add_to(d_scores[t] + s, decayed * load(dt + s));
        add_to(d_dt + s, scored);
        store(d_spans + s, spans);
        d_log_decay += counting_from(s) < static_cast<float>(t) ? spans : Vec{};
      }
      d_mixing[t][0] = sum(d_log_decay);  // this row is done with
    }
    for (Index t = 0; t < tokens; ++t) {
      d_dt[t] += d_mixing[t][0] * rate;
      d_rate += d_mixing[t][0] * dt[t];
    }
    return d_rate;
  }

  void through_skip(const float* skip, float* d_skip) {
    const Rows dy = dy_, dx = dx_, x = head_.x;
    for (Index p = 0; p < P; p += kLanes) {
      Vec total = {};
      for (Index t = 0, tokens = head_.tokens; t < tokens; ++t) {
        total += load(dy[t] + p) * load(x[t] + p);
        add_to(dx[t] + p, load(dy[t] + p) * load(skip + p));
      }
      add_to(d_skip + p, total);
    }
  }

  const ScanInputs& in_;
  const Index b_, L, P, N, first_;
  const Matrices &dB_, &dC_;
  const Matrices B_, C_, scores_, d_scores_, states_, d_states_;
  HeadChunk head_;
  const Matrix dy_, d_read_, d_written_, dx_, columns_, dC_head_, d_mixing_, state_scratch_;
  const Floats d_sums_, d_dt_, d_spans_;
};

// Adds up the parts of one chunk's dB or dC, which lie `in.chunks` apart from `first` on, and stores them.
inline void write_group_gradient(const ScanInputs& in, const Matrices& parts, Index first, const ScanTask& task,
                                 Index chunk, Rows scratch, const Tensor& to) {
  const Rows total = parts[first + chunk];
  for (Index share = 1; share < in.shares; ++share) {
    const float* part = parts[first + share * in.chunks + chunk].data;
    for (Index i = 0; i < in.d_state * total.pitch; i += kLanes) add_to(total.data + i, load(part + i));
  }
  const Index tokens = in.tokens_in(chunk);
  transpose(total.data, total.pitch, in.d_state, tokens, scratch.data, scratch.pitch);
  write_rows(to, to.offset(task.b, chunk * in.chunk_length, task.g), to.stride[1], tokens, in.d_state, scratch.data,
             scratch.pitch);
}

inline void scan_bwd(int threads, const Tensor& dy, const Tensor& d_final, const Tensor& x, const Tensor& dt,
                     const Tensor& dacs, const Tensor& A, const Tensor& B, const Tensor& C, const Tensor& D,
                     const Tensor& state, const Tensor& seq_idx, const Tensor& dx, const Tensor& d_dt,
                     const Tensor& d_dacs, const Tensor& dA, const Tensor& dB, const Tensor& dC, const Tensor& dD,
                     const Tensor& d_state) {
  const ScanInputs in(threads, x, dt, dacs, A, B, C, D, seq_idx);
  const Index skip_pitch = padded(in.headdim), steps = dt.size[1] * dt.size[2];
  const Matrices dB_parts(in.tasks() * in.chunks, in.d_state, in.chunk_length, Floats::kUninitialised);
  const Matrices dC_parts(in.tasks() * in.chunks, in.d_state, in.chunk_length, Floats::kUninitialised);
  PartialSums d_rates(in.batch, in.heads), d_skips(in.batch, in.heads * skip_pitch);

  parallel_for(in.tasks(), threads, [&](Index number) {
    const ScanTask task(in, number);
    ScanBackward backward(in, task, dB_parts, dC_parts, number * in.chunks);
    for (Index h = task.first_head; h < task.last_head; h += ScanBackward::kHeads) {
      backward.run_heads(h, std::min(ScanBackward::kHeads, task.last_head - h), dy, d_final, state, dx, d_dt, d_dacs,
                         d_state, d_rates[task.b], {d_skips[task.b], skip_pitch});
    }
    backward.finish();
  });
  parallel_ranges(in.batch * in.groups * in.chunks, threads, threads, [&](Index, Index first, Index last) {
    const Matrix scratch(in.chunk_length, in.d_state);
    for (Index item = first; item < last; ++item) {
      const Index number = item / in.chunks * in.shares, chunk = item % in.chunks;
      write_group_gradient(in, dB_parts, number * in.chunks, ScanTask(in, number), chunk, scratch, dB);
      write_group_gradient(in, dC_parts, number * in.chunks, ScanTask(in, number), chunk, scratch, dC);
    }
  });

  for (Index b = 0; b < in.batch; ++b) {
    for (const Tensor* unread : {&d_dt, &d_dacs}) {
      std::fill_n(unread->at<float>((b * steps + in.length) * in.heads), (steps - in.length) * in.heads, 0.0f);
    }
  }
  write(dA, 0, in.heads, d_rates.total());
  const float* d_skip = d_skips.total();
  if (D.rank == 2) write_rows(dD, 0, in.headdim, in.heads, in.headdim, d_skip, skip_pitch);
  for (Index h = 0; D.rank == 1 && h < in.heads; ++h) {
    *dD.at<float>(h) = std::accumulate(d_skip + h * skip_pitch, d_skip + h * skip_pitch + in.headdim, 0.0f);
  }
}

}  // namespace mamba2::MAMBA2_ISA
