// The convolution over flat tokens, in place on the slots of its state, [slots, inputs, W].
//
// The core that has a sequence's first token computes all of its first tile, and is the only one to touch its slot.
// Later tiles find the inputs before them among the tokens.
#include "common/common.h"
#include "common/convolution.h"
#include "common/sequences.h"

namespace mamba2 {

struct StepConvTiling {
  Grid grid;  // tokens by channels
  SequencesTiling sequences;
  int64_t taps, tile_rows;  // a tile holds a whole sequence, or else at least taps - 1 tokens
  int64_t x_dtype, weight_dtype, bias_dtype, y_dtype;
  int64_t x_stride, use_silu;
};

class SlotConvolution {
 public:
  __aicore__ inline SlotConvolution(GM_ADDR x, GM_ADDR state, GM_ADDR weight, GM_ADDR bias, GM_ADDR y,
                                    const StepConvTiling& t, int64_t taps, int64_t tile_rows)
      : t_(t),
        history_(taps - 1),
        tile_rows_(tile_rows),
        x_{x, t.x_dtype},
        state_{state, t.sequences.state_dtype},
        y_{y, t.y_dtype},
        reader_((history_ + tile_rows) * pitch_for(t.grid.strip_width), tile_rows == 1 ? 4 : 3),
        writer_((history_ + tile_rows) * pitch_for(t.grid.strip_width)),
        filter_({weight, t.weight_dtype}, {bias, t.bias_dtype}, taps, t.grid.strip_width),
        window_(allocate(history_ + tile_rows, t.grid.strip_width)),
        output_(allocate(tile_rows, t.grid.strip_width)),
        scratch_(allocate(tile_rows, t.grid.strip_width)) {}

  __aicore__ inline void run(const Sequences& sequences) {
    for (Cells cell(t_.grid); cell.next();) {
      filter_.load(reader_, cell.columns);
      for (int64_t s = sequences.holding(cell.rows.begin); sequences.start(s) < cell.rows.end; ++s) {
        const Range tokens = sequences.tokens(s);
        const int64_t slot = sequences.slot(s);
        const int64_t lead = slot < 0 ? 0 : least(tokens.size(), tile_rows_);
        if (lead > 0 && tokens.begin >= cell.rows.begin) begin(sequences, s, slot, lead, cell.columns);
        if (lead == tokens.size()) continue;
        for (Steps tile(overlap({tokens.begin + lead, tokens.end}, cell.rows), tile_rows_); tile.next();) {
          const Tile output = output_.shaped(tile.size(), cell.columns.size());
          if (slot < 0) {
            fill(output, 0.0f);
          } else if (sequences.cu_seqlens != nullptr) {  // lets the compiler drop this for single tokens
            const Tile window = window_.shaped(history_ + output.rows, output.cols);
            load_inputs(window, tile.begin - history_, cell.columns);
            convolve(output, window);
          }
          store(output, tile.begin, cell.columns);
        }
      }
    }
  }

 private:
  // The first `count` tokens of a sequence, and its new state.
  __aicore__ inline void begin(const Sequences& sequences, int64_t s, int64_t slot, int64_t count,
                               const Range& channels) {
    const Range tokens = sequences.tokens(s);
    const Tile window = window_.shaped(history_ + count, channels.size()), output = output_.shaped(count, window.cols);
    const Global earlier{sequences.continues(s) ? state_.address : nullptr, state_.dtype};
    if (history_ > 0) {
      reader_.load_or_zero(window.slice(0, history_), earlier,
                           sequences.in_state(slot, sequences.last_accepted(s)) + channels.begin,
                           t_.sequences.part_stride);
    }
    load_inputs(window.slice(history_, count), tokens.begin, channels);

    Tile kept = window.slice(count, history_);
    if (sequences.is_speculative()) {  // the window after the first token, and then each further token that has room
      kept = window.slice(1, history_ > 0 ? history_ - 1 + least(count, t_.sequences.room) : 0);
    } else if (count < tokens.size()) {
      kept = scratch_.shaped(history_, window.cols);
      load_inputs(kept, tokens.end - history_, channels);
    }
    writer_.store(kept, state_, sequences.in_state(slot, 0) + channels.begin, t_.sequences.part_stride);
    convolve(output, window);
    store(output, tokens.begin, channels);
  }

  __aicore__ inline void load_inputs(const Tile& inputs, int64_t token, const Range& channels) {
    reader_.load(inputs, x_, token * t_.x_stride + channels.begin, t_.x_stride);
  }

  __aicore__ inline void convolve(const Tile& output, const Tile& window) const {
    if (tile_rows_ == 1) {
      filter_.convolve_token(output, window);
    } else {
      filter_.convolve(output, window);
    }
    if (t_.use_silu) silu(output, scratch_.like(output));
  }

  __aicore__ inline void store(const Tile& output, int64_t token, const Range& channels) {
    writer_.store(output, y_, token * t_.grid.columns + channels.begin, t_.grid.columns);
  }

  const StepConvTiling& t_;
  const int64_t history_, tile_rows_;
  Global x_, state_, y_;
  Reader reader_;
  Writer writer_;
  Filter filter_;
  Tile window_, output_, scratch_;
};

}  // namespace mamba2

using namespace mamba2;

constexpr int64_t kUsualTaps = 4;

// The usual decode step has an entry of its own, in which the compiler settles how instructions cover a tile.
extern "C" __global__ __aicore__ void step_conv(GM_ADDR x, GM_ADDR state, GM_ADDR weight, GM_ADDR bias, GM_ADDR y,
                                                GM_ADDR slots, StepConvTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  SlotConvolution(x, state, weight, bias, y, t, kUsualTaps, 1).run({nullptr, slots, nullptr, nullptr, t.sequences});
}

extern "C" __global__ __aicore__ void varlen_conv(GM_ADDR x, GM_ADDR state, GM_ADDR weight, GM_ADDR bias, GM_ADDR y,
                                                  GM_ADDR cu_seqlens, GM_ADDR slots, GM_ADDR has_state,
                                                  GM_ADDR num_accepted, StepConvTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  SlotConvolution(x, state, weight, bias, y, t, t.taps, t.tile_rows)
      .run({cu_seqlens, slots, has_state, num_accepted, t.sequences});
}
