// The depthwise causal convolution. x is [B, T, W]; the lanes run along W.
// Positions count from the start of x, so the K - 1 rows of the state are at negative ones.
#pragma once

#include "parallel.h"

namespace mamba2::MAMBA2_ISA {

// weight [W, K] and bias [W] for a run of channels, as K + 1 rows.
class ConvTaps {
 public:
  ConvTaps(const Tensor& weight, const Tensor& bias, Index first, Index channels)
      : count(weight.size[1]), pitch(padded(channels)), rows_((count + 1) * pitch) {
    const bool is_usual = count == 4 && weight.is_contiguous();
    const Index whole = is_usual ? channels / kLanes * kLanes : 0;
    with_elements(weight, weight.offset(first), [&](const auto* from) {
      for (Index i = 0; i < whole; i += kLanes)
        read_four_taps(from + 4 * i, rows_ + i, std::make_index_sequence<kLanes>());
    });
    read_rows(weight.transposed(), weight.offset(first + whole), weight.stride[1], count, channels - whole,
              rows_ + whole, pitch);
    if (bias.present()) read(bias, bias.offset(first), channels, rows_ + count * pitch);
  }
  const float* tap(Index k) const { return rows_ + k * pitch; }
  const float* bias() const { return tap(count); }
  const Index count, pitch;

 private:
  // One vector of channels. A decoded token would otherwise spend longer on its taps than on its convolution.
  template <class T, size_t... I>
  MAMBA2_INLINE void read_four_taps(const T* from, float* to, std::index_sequence<I...>) const {
    const Vec a = load(from), b = load(from + kLanes), c = load(from + 2 * kLanes), d = load(from + 3 * kLanes);
    const Vec even[] = {pick<2 * I...>(a, b), pick<2 * I...>(c, d)};
    const Vec odd[] = {pick<2 * I + 1 ...>(a, b), pick<2 * I + 1 ...>(c, d)};
    store(to, pick<2 * I...>(even[0], even[1]));
    store(to + pitch, pick<2 * I...>(odd[0], odd[1]));
    store(to + 2 * pitch, pick<2 * I + 1 ...>(even[0], even[1]));
    store(to + 3 * pitch, pick<2 * I + 1 ...>(odd[0], odd[1]));
  }

  Floats rows_;
};

// One batch row's inputs and documents.
struct ConvSequence {
  ConvSequence(const Tensor& x, const Tensor& state, const Tensor& seq_idx, const Tensor& lengths, Index taps, Index b)
      : x(x),
        state(state),
        seq_idx(seq_idx),
        history(taps - 1),
        b(b),
        length(lengths.present() ? std::clamp<Index>(lengths.integer(b), 0, x.size[1]) : x.size[1]) {}

  int32_t document(Index position) const {
    return position < 0 || !seq_idx.present() ? 0 : seq_idx.integer(b, position);
  }

  // How many of the inputs just before this position are in its document, up to K - 1.
  Index visible_history(Index position) const {
    Index count = 0;
    while (count < history && document(position - count - 1) == document(position)) ++count;
    return count;
  }

  // Whether the input at this position becomes part of the final state.
  bool is_carried(Index position) const {
    return position >= length - history && document(position) == document(length - 1);
  }

  void read_input(Index position, Index first, Index channels, float* to) const {
    if (position >= 0) {
      read(x, x.offset(b, position, first), channels, to);
    } else if (state.present()) {
      read(state, state.offset(b, position + history, first), channels, to);
    } else {
      std::fill_n(to, padded(channels), 0.0f);
    }
  }

  const Tensor &x, &state, &seq_idx;
  const Index history, b, length;
};

// The last K rows of a run of channels, by position.
class RowRing {
 public:
  RowRing(Index taps, Index pitch) : count_(power_of_two_from(taps)), pitch_(pitch), rows_(count_ * pitch) {}
  float* operator[](Index position) const { return rows_ + (position & (count_ - 1)) * pitch_; }

 private:
  static Index power_of_two_from(Index least) { return least <= 1 ? 1 : 2 * power_of_two_from(ceil_div(least, 2)); }
  Index count_, pitch_;
  Floats rows_;
};

// to = start + the sum of a[k] * b[k]: `count` products of whole rows.
inline void sum_of_products(const float* start, const float* const* a, const float* const* b, Index count, Index width,
                            float* to) {
  for (; count >= 4; count -= 4, a += 4, b += 4, start = to) {
    const float *a0 = a[0], *a1 = a[1], *a2 = a[2], *a3 = a[3], *b0 = b[0], *b1 = b[1], *b2 = b[2], *b3 = b[3];
    for (Index i = 0; i < width; i += kLanes) {
      store(to + i, load(start + i) + load(a0 + i) * load(b0 + i) + load(a1 + i) * load(b1 + i) +
                        load(a2 + i) * load(b2 + i) + load(a3 + i) * load(b3 + i));
    }
  }
  for (; count > 0; --count, ++a, ++b, start = to) {
    const float *a0 = a[0], *b0 = b[0];
    for (Index i = 0; i < width; i += kLanes) store(to + i, load(start + i) + load(a0 + i) * load(b0 + i));
  }
}

// A run of channels moving along one sequence, from position `start` on.
class ConvWindow {
 public:
  static constexpr Index kChannels = 512;  // its rows then stay in the first-level cache
  static constexpr Index kPositions = 128;

  ConvWindow(const ConvSequence& sequence, const ConvTaps& taps, Index first, Index channels, Index start)
      : width(padded(channels)),
        inputs(taps.count, width),
        output(width),
        sequence_(sequence),
        taps_(taps),
        first_(first),
        channels_(channels),
        seen_(taps.count),
        weights_(taps.count) {
    for (Index t = start - sequence.history; t < std::min(start, sequence.length); ++t)
      sequence.read_input(t, first, channels, inputs[t]);
  }

  // Takes in position t and leaves its sum in `output`. Returns how many earlier inputs it saw.
  Index advance(Index t) {
    sequence_.read_input(t, first_, channels_, inputs[t]);
    const Index visible = sequence_.visible_history(t);
    for (Index back = 0; back <= visible; ++back) {
      seen_[back] = inputs[t - back];
      weights_[back] = taps_.tap(sequence_.history - back) + first_;
    }
    sum_of_products(taps_.bias() + first_, seen_.data(), weights_.data(), visible + 1, width, output);
    return visible;
  }

  const Index width;
  const RowRing inputs;
  const Floats output;

 private:
  const ConvSequence& sequence_;
  const ConvTaps& taps_;
  const Index first_, channels_;
  std::vector<const float*> seen_, weights_;
};

// The tiles of positions and channels that x is cut into.
struct ConvTile {
  static Index count(const Tensor& x) {
    return x.size[0] * ceil_div(x.size[1], ConvWindow::kPositions) * ceil_div(x.size[2], ConvWindow::kChannels);
  }

  ConvTile(const Tensor& x, Index number) {
    const Index across = ceil_div(x.size[2], ConvWindow::kChannels),
                along = ceil_div(x.size[1], ConvWindow::kPositions);
    b = number / across / along;
    start = number / across % along * ConvWindow::kPositions;
    end = std::min(start + ConvWindow::kPositions, x.size[1]);
    first = number % across * ConvWindow::kChannels;
    channels = std::min(ConvWindow::kChannels, x.size[2] - first);
  }
  Index b, start, end, first, channels;
};

inline void apply_silu(float* values, Index width) {
  for (Index i = 0; i < width; i += kLanes) store(values + i, silu(load(values + i)));
}

inline void causal_conv_fwd(int threads, const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& state,
                            const Tensor& seq_idx, const Tensor& lengths, bool use_silu, const Tensor& y,
                            const Tensor& final_state) {
  const ConvTaps taps(weight, bias, 0, x.size[2]);
  parallel_for(ConvTile::count(x), threads_for(x.size[0] * x.size[1] * x.size[2], threads), [&](Index number) {
    const ConvTile tile(x, number);
    const ConvSequence sequence(x, state, seq_idx, lengths, taps.count, tile.b);
    ConvWindow window(sequence, taps, tile.first, tile.channels, tile.start);
    float* const row = window.output;
    for (Index t = tile.start, width = window.width; t < tile.end; ++t) {
      float* const output = destination(y, y.offset(tile.b, t, tile.first), tile.channels, row);
      if (t < sequence.length) {
        window.advance(t);
        const Ahead next_x(x, x.offset(tile.b, t + 2, tile.first)), next_y(y, y.offset(tile.b, t + 2, tile.first));
        for (Index i = 0; i < width; i += kLanes) {
          next_x.fetch(i), next_y.fetch(i);
          store(output + i, use_silu ? silu(load(row + i)) : load(row + i));
        }
      } else {
        std::fill_n(output, width, 0.0f);
      }
      deliver(y, y.offset(tile.b, t, tile.first), tile.channels, output);
    }
    for (Index k = 0; tile.start == 0 && k < sequence.history; ++k) {
      const Index position = sequence.length - sequence.history + k;
      std::fill_n(row, window.width, 0.0f);
      if (sequence.is_carried(position)) sequence.read_input(position, tile.first, tile.channels, row);
      write(final_state, final_state.offset(tile.b, k, tile.first), tile.channels, row);
    }
  });
}

inline void causal_conv_bwd(int threads, const Tensor& dy, const Tensor& d_final, const Tensor& x, const Tensor& weight,
                            const Tensor& bias, const Tensor& state, const Tensor& seq_idx, const Tensor& lengths,
                            bool use_silu, const Tensor& dx, const Tensor& d_weight, const Tensor& d_bias,
                            const Tensor& d_state) {
  const ConvTaps taps(weight, bias, 0, x.size[2]);
  const Index history = taps.count - 1;
  threads = threads_for(x.size[0] * x.size[1] * x.size[2], threads);
  const Index parts = 4 * threads;
  PartialSums d_taps(parts, (taps.count + 1) * taps.pitch);

  const auto run_tile = [&](const ConvTile& tile, float* d_part) {
    const ConvSequence sequence(x, state, seq_idx, lengths, taps.count, tile.b);
    ConvWindow window(sequence, taps, tile.first, tile.channels, tile.start);
    const Index width = window.width;
    const RowRing gradients(taps.count, width);
    const Floats zeros(width), d_tile((taps.count + 1) * width);
    float *const totals = window.output, *const d_offset = d_tile + taps.count * width;
    std::vector<const float*> seen_by(taps.count), weights(taps.count);
    for (Index back = 0; back <= history; ++back) weights[back] = taps.tap(history - back) + tile.first;

    // An input's gradient is whole once the K - 1 positions after it are in, so the walk runs past the tile's end.
    for (Index t = tile.start; t < tile.end + history; ++t) {
      if (t < sequence.length) {
        const Index visible = window.advance(t);
        float* const gradient = gradients[t];
        const float* d_output = source(dy, dy.offset(tile.b, t, tile.first), tile.channels, gradient);
        const Ahead next_x(x, x.offset(tile.b, t + 2, tile.first)), next_dy(dy, dy.offset(tile.b, t + 2, tile.first)),
            next_dx(dx, dx.offset(tile.b, t, tile.first));
        for (Index i = 0; i < width; i += kLanes) {
          next_x.fetch(i), next_dy.fetch(i), next_dx.fetch(i);
          const Vec total = load(totals + i);
          store(gradient + i, use_silu ? load(d_output + i) * silu_slope(total, sigmoid(total)) : load(d_output + i));
        }
        for (Index back = 0; t < tile.end && back <= visible; ++back) {
          const float* input = window.inputs[t - back];
          float* d_tap = d_tile + (history - back) * width;
          for (Index i = 0; i < width; i += kLanes) add_to(d_tap + i, load(gradient + i) * load(input + i));
        }
        for (Index i = 0; t < tile.end && i < width; i += kLanes) add_to(d_offset + i, load(gradient + i));
      }

      const Index done = t - history;
      if (done < tile.start && !(tile.start == 0 && state.present())) continue;
      // The outputs that saw this input follow it, up to the end of its document.
      const Index nearest = std::max<Index>(0, -done);
      Index back = nearest;
      for (; done + back <= std::min(t, sequence.length - 1); ++back) {
        if (sequence.document(done + back) != sequence.document(done)) break;
        seen_by[back] = gradients[done + back];
      }
      const float* d_input = zeros;
      if (d_final.present() && done < sequence.length && sequence.is_carried(done)) {
        d_input = source(d_final, d_final.offset(tile.b, done - sequence.length + history, tile.first), tile.channels,
                         totals);
      }
      const Tensor& to = done < 0 ? d_state : dx;
      const Index offset = to.offset(tile.b, done < 0 ? t : done, tile.first);
      float* const output = destination(to, offset, tile.channels, totals);
      if (back == nearest) std::memmove(output, d_input, width * sizeof(float));
      sum_of_products(d_input, &seen_by[nearest], &weights[nearest], back - nearest, width, output);
      deliver(to, offset, tile.channels, output);
    }
    for (Index k = 0; k <= taps.count; ++k) {
      for (Index i = 0; i < width; i += kLanes)
        add_to(d_part + k * taps.pitch + tile.first + i, load(d_tile + k * width + i));
    }
  };
  parallel_ranges(ConvTile::count(x), parts, threads, [&](Index part, Index first, Index last) {
    for (Index number = first; number < last; ++number) run_tile(ConvTile(x, number), d_taps[part]);
  });

  const float* total = d_taps.total();
  for (Index c = 0; c < x.size[2]; ++c) {
    for (Index k = 0; k < taps.count; ++k) *d_weight.at<float>(c * taps.count + k) = total[k * taps.pitch + c];
  }
  if (bias.present()) write(d_bias, 0, x.size[2], total + taps.count * taps.pitch);
}

}  // namespace mamba2::MAMBA2_ISA
