// The depthwise causal convolution with SiLU, forward and backward:
//
//   y[t] = silu(bias + sum over k of weight[k] * x[t - (K - 1) + k])
//
// where x is the incoming state at negative positions, and 0 outside t's document.
// A tile is some tokens of one document by a strip of channels. It follows the K - 1 rows before it in a window.
#include "causal_conv/window.h"

namespace mamba2 {

// The gradients of one strip of channels.
class ConvGradients {
 public:
  __aicore__ inline ConvGradients(Convolution& conv, GM_ADDR dy, GM_ADDR d_final, GM_ADDR dx, GM_ADDR d_state)
      : c_(conv),
        dy_{dy, conv.t.x_dtype},
        d_final_{d_final, kFloat32},
        dx_{dx, conv.t.x_dtype},
        d_state_{d_state, kFloat32},
        sums_(allocate(conv.t.taps + 1, conv.t.grid.strip_width)),
        d_window_(allocate(conv.window.rows, conv.t.grid.strip_width)),
        first_(allocate(conv.t.tile_rows, conv.t.grid.strip_width)),
        second_(allocate(conv.t.tile_rows, conv.t.grid.strip_width)),
        third_(allocate(conv.t.tile_rows, conv.t.grid.strip_width)) {}

  __aicore__ inline void start() {
    sums_ = sums_.shaped(sums_.rows, c_.channels.size());
    d_window_ = d_window_.like(c_.window);
    fill(sums_, 0.0f);
  }

  // An input's gradient needs those of the K - 1 outputs after it, so the walk runs that far past the span, and the
  // gradients that it finishes lag by as much.
  __aicore__ inline void run(const Spans& span) {
    const int64_t history = c_.history;
    fill(d_window_.slice(0, history), 0.0f);
    for (Steps outputs({span.tokens.begin, span.tokens.end + history}, c_.t.tile_rows); outputs.next();) {
      if (outputs.begin > span.tokens.begin)
        copy(d_window_.slice(0, history), d_window_.slice(c_.t.tile_rows, history));
      const int64_t real = overlap(outputs, span.document).size();
      fill(d_window_.slice(history + real, outputs.size() - real), 0.0f);
      if (real > 0) {
        c_.advance(span, outputs.begin, real);
        load_output_gradient(span.batch, outputs.begin, real);
        add_parameter_gradients(overlap(outputs, span.tokens).size());
      }
      finish_inputs(span, {outputs.begin - history, outputs.end - history});
    }
  }

  __aicore__ inline Tile d_weight() const { return sums_.slice(0, c_.t.taps); }
  __aicore__ inline Tile d_bias() const { return sums_.row(c_.t.taps); }

 private:
  // The gradient before the activation, which is computed again rather than stored.
  __aicore__ inline void load_output_gradient(int64_t batch, int64_t first, int64_t count) {
    const Tile d_sum = d_window_.slice(c_.history, count);
    c_.load_tokens(d_sum, dy_, c_.t.dy_strides, batch, first);
    if (!c_.t.applies_silu) return;
    const Tile slope = first_.like(d_sum);
    c_.filter.convolve(slope, c_.window);
    silu_with_slope(second_.like(d_sum), slope, third_.like(d_sum));
    mul(d_sum, d_sum, slope);
  }

  __aicore__ inline void add_parameter_gradients(int64_t count) {
    if (count == 0) return;
    const Tile d_sum = d_window_.slice(c_.history, count), product = first_.like(d_sum);
    for (int64_t k = 0; k < c_.t.taps; ++k) {
      mul(product, d_sum, c_.window.slice(k, count));
      add(sums_.row(k), sums_.row(k), sum_rows(product));
    }
    copy(product, d_sum);
    add(d_bias(), d_bias(), sum_rows(product));
  }

  __aicore__ inline void finish_inputs(const Spans& span, const Range& inputs) {
    const int64_t width = c_.t.grid.columns, final_begin = span.length - c_.history;
    const Tile d_input = first_.shaped(inputs.size(), c_.channels.size());
    c_.filter.convolve_backwards(d_input, d_window_);

    const Range kept = overlap(inputs, {final_begin, span.length});
    if (d_final_.present() && span.document.end == span.length && kept.size() > 0) {
      const Tile rows = d_input.slice(kept.begin - inputs.begin, kept.size()), addend = second_.like(rows);
      c_.reader.load(addend, d_final_, c_.state_offset(span.batch, kept.begin - final_begin), width);
      add(rows, rows, addend);
    }

    const Range own = overlap(inputs, span.tokens);
    if (own.size() > 0) {
      c_.writer.store(d_input.slice(own.begin - inputs.begin, own.size()), dx_, c_.token_offset(span.batch, own.begin),
                      width);
    }
    if (d_state_.present() && inputs.begin == -c_.history) {
      const Tile carried = d_input.slice(0, c_.history);
      if (span.document.begin == 0) fill(carried, 0.0f);  // the row starts a new document
      c_.writer.store(carried, d_state_, c_.state_offset(span.batch, 0), width);
    }
  }

  Convolution& c_;
  Global dy_, d_final_, dx_, d_state_;
  Tile sums_, d_window_, first_, second_, third_;
};

}  // namespace mamba2

using namespace mamba2;

extern "C" __global__ __aicore__ void causal_conv_fwd(GM_ADDR x, GM_ADDR weight, GM_ADDR bias, GM_ADDR state,
                                                      GM_ADDR seq_idx, GM_ADDR lengths, GM_ADDR y, GM_ADDR final_state,
                                                      ConvTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  Convolution c(x, weight, bias, state, t);
  const Tile output_room = allocate(t.tile_rows, t.grid.strip_width),
             scratch = allocate(t.tile_rows, t.grid.strip_width);

  for (Cells cell(t.grid); cell.next();) {
    c.start(cell.columns);
    for (Spans span(cell.rows, t.length, c.history, seq_idx, lengths); span.next();) {
      if (span.padding) {
        c.store_zeros(span.batch, span.tokens, y);
        continue;
      }
      for (Steps tokens(span.tokens, t.tile_rows); tokens.next();) {
        const Tile output = output_room.shaped(tokens.size(), cell.columns.size());
        c.advance(span, tokens.begin, tokens.size());
        c.filter.convolve(output, c.window);
        if (t.applies_silu) silu(output, scratch.like(output));
        c.writer.store(output, {y, t.x_dtype}, c.token_offset(span.batch, tokens.begin), t.grid.columns);
      }
      if (span.tokens.end == span.length) c.store_final_state(span, final_state);
    }
  }
}

// d_weight is [parts, K, W] and d_bias [parts, W].
extern "C" __global__ __aicore__ void causal_conv_bwd(GM_ADDR x, GM_ADDR weight, GM_ADDR bias, GM_ADDR state,
                                                      GM_ADDR seq_idx, GM_ADDR lengths, GM_ADDR dy, GM_ADDR d_final,
                                                      GM_ADDR dx, GM_ADDR d_weight, GM_ADDR d_bias, GM_ADDR d_state,
                                                      ConvTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  Convolution c(x, weight, bias, state, t);
  ConvGradients gradients(c, dy, d_final, dx, d_state);
  const int64_t width = t.grid.columns;

  for (Cells cell(t.grid); cell.next();) {
    c.start(cell.columns);
    gradients.start();
    for (Spans span(cell.rows, t.length, c.history, seq_idx, lengths); span.next();) {
      if (span.padding) {
        c.store_zeros(span.batch, span.tokens, dx);
      } else {
        gradients.run(span);
      }
    }
    c.writer.store(gradients.d_weight(), {d_weight, kFloat32}, cell.part * t.taps * width + cell.columns.begin, width);
    if (d_bias != nullptr)
      c.writer.store(gradients.d_bias(), {d_bias, kFloat32}, cell.part * width + cell.columns.begin);
  }
}
