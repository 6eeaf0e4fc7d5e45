// A vector core's window on the convolution's input: some tokens of a strip of channels, after the K - 1 before them.
#pragma once

#include "causal_conv/spans.h"
#include "common/common.h"
#include "common/convolution.h"

namespace mamba2 {

struct TokenStrides {
  int64_t batch, token;
};

struct ConvTiling {
  Grid grid;                        // batch * length by channels
  int64_t length, taps, tile_rows;  // a tile has at least taps - 1 rows
  int64_t x_dtype, weight_dtype, bias_dtype;
  TokenStrides x_strides, dy_strides;
  int64_t applies_silu;
};

// What both directions do: walk a window along the input.
class Convolution {
 public:
  __aicore__ inline Convolution(GM_ADDR x, GM_ADDR weight, GM_ADDR bias, GM_ADDR state, const ConvTiling& tiling)
      : t(tiling),
        history(t.taps - 1),
        reader(greatest(t.tile_rows, t.taps) * pitch_for(t.grid.strip_width)),
        writer(greatest(t.tile_rows, t.taps) * pitch_for(t.grid.strip_width)),
        filter({weight, t.weight_dtype}, {bias, t.bias_dtype}, t.taps, t.grid.strip_width),
        window(allocate(history + t.tile_rows, t.grid.strip_width)),
        x_{x, t.x_dtype},
        state_{state, kFloat32} {}

  __aicore__ inline void start(const Range& strip) {
    channels = strip;
    window = window.shaped(window.rows, strip.size());
    filter.load(reader, strip);
  }

  // Offsets in contiguous [B, T, W] and [B, K - 1, W] tensors.
  __aicore__ inline int64_t token_offset(int64_t batch, int64_t position) const {
    return (batch * t.length + position) * t.grid.columns + channels.begin;
  }
  __aicore__ inline int64_t state_offset(int64_t batch, int64_t row) const {
    return (batch * history + row) * t.grid.columns + channels.begin;
  }

  __aicore__ inline void load_tokens(const Tile& tile, const Global& from, const TokenStrides& strides, int64_t batch,
                                     int64_t first) {
    reader.load(tile, from, batch * strides.batch + first * strides.token + channels.begin, strides.token);
  }

  // The window's first rows become the K - 1 inputs before `position`.
  __aicore__ inline void load_history(const Spans& span, int64_t position) {
    const int64_t first = position - history;
    const Range seen = overlap({first, position}, span.document);
    const Range carried = overlap(seen, {first, 0}), real = overlap(seen, {0, position});
    fill(window.slice(0, history), 0.0f);
    if (carried.size() > 0 && state_.present()) {
      reader.load(window.slice(carried.begin - first, carried.size()), state_,
                  state_offset(span.batch, history + carried.begin), t.grid.columns);
    }
    if (real.size() > 0)
      load_tokens(window.slice(real.begin - first, real.size()), x_, t.x_strides, span.batch, real.begin);
  }

  // Brings `count` inputs from `position` into the window, after the history of the tile before.
  __aicore__ inline void advance(const Spans& span, int64_t position, int64_t count) {
    if (position == span.tokens.begin) {
      load_history(span, position);
    } else {
      copy(window.slice(0, history), window.slice(t.tile_rows, history));
    }
    load_tokens(window.slice(history, count), x_, t.x_strides, span.batch, position);
  }

  __aicore__ inline void store_zeros(int64_t batch, const Range& padding, GM_ADDR output) {
    fill(window, 0.0f);
    for (Steps tokens(padding, t.tile_rows); tokens.next();) {
      writer.store(window.slice(0, tokens.size()), {output, t.x_dtype}, token_offset(batch, tokens.begin),
                   t.grid.columns);
    }
  }

  __aicore__ inline void store_final_state(const Spans& span, GM_ADDR final_state) {
    load_history(span, span.length);
    writer.store(window.slice(0, history), {final_state, kFloat32}, state_offset(span.batch, 0), t.grid.columns);
  }

  const ConvTiling& t;
  const int64_t history;
  Reader reader;
  Writer writer;
  Filter filter;
  Tile window;
  Range channels{0, 0};

 private:
  Global x_, state_;
};

}  // namespace mamba2
