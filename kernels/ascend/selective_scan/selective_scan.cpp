// Mamba-1's scan, on the vector cores alone: each element of its state has a decay of its own.
//
// The backward recomputes a strip's states: first those that enter each span of chunks, then those that enter each of
// a span's chunks, then all of a chunk's. The first two wait in the core's own part of a scratch tensor.
#include "selective_scan/recurrence.h"

namespace mamba2 {

struct SelectiveTiling {
  SelectiveSizes sizes;
  int64_t dy_batch, dy_token, span_chunks, spans;  // for the backward
};

// These are fp32, and still to be summed: dA [batch, N, W], dD and d_bias [batch, W], dBC [2, parts, batch, G, T, N].
struct SelectiveGradients {
  GM_ADDR dx;
  GM_ADDR d_dt;
  GM_ADDR dA;
  GM_ADDR dBC;
  GM_ADDR dD;
  GM_ADDR dz;
  GM_ADDR d_bias;
  GM_ADDR d_state;
};

class Backward {
 public:
  __aicore__ inline Backward(Recurrence& recurrence, GM_ADDR dy, GM_ADDR scratch, const SelectiveGradients& out,
                             const SelectiveTiling& t)
      : r_(recurrence),
        t_(t),
        out_(out),
        dy_{dy, t.sizes.dtype},
        scratch_{scratch, kFloat32},
        carried_(allocate(1, kStateFloats)),
        dA_(allocate(1, kStateFloats)),
        dD_(allocate(kMostTokens, kLanes)),
        d_bias_(allocate(kMostTokens, kLanes)),
        d_output_(allocate(kMostTokens, kLanes)),
        sums_(allocate(2, kMostRows)),
        block_sums_(allocate(kBlock, kMostRows)) {}

  __aicore__ inline void take_back_strip(GM_ADDR state, GM_ADDR d_final) {
    const Tile carried = carried_.like(r_.A), dA = dA_.like(r_.A);
    const Tile dD = dD_.shaped(kMostTokens, dA.cols), d_bias = d_bias_.like(dD);
    const int64_t size = r_.t.chunk_length, length = r_.t.length, span_length = t_.span_chunks * size;
    fill(dA, 0.0f), fill(dD, 0.0f), fill(d_bias, 0.0f);
    r_.reader.load_or_zero(carried, {d_final, kFloat32}, r_.state_offset(), r_.width);
    r_.reader.load_or_zero(r_.entering(), {state, kFloat32}, r_.state_offset(), r_.width);
    // The first turn finds the states that enter the spans, and each later one takes a span back.
    for (int64_t span = t_.spans; span >= 0; --span) {
      const bool of_spans = span == t_.spans;
      const int64_t first = of_spans ? 0 : span * span_length,
                    end = of_spans ? length : least(first + span_length, length);
      const int64_t spacing = of_spans ? t_.span_chunks : 1, first_slot = of_spans ? 0 : t_.spans;
      const int64_t last = (ceil_div(end - first, size) - 1) / spacing * spacing;
      // Out to the last chunk whose entering state is kept, and then back. One loop goes both ways, since the device
      // compiler inlines every call, and a second `advance` would not fit the instruction cache.
      for (int64_t turn = 0; turn <= 2 * last; ++turn) {
        const int64_t chunk = turn <= last ? turn : 2 * last - turn;
        if (turn > last || (turn == 0 && !of_spans)) {
          r_.reader.load(r_.entering(), scratch_, slot_offset(turn == 0 ? span : first_slot + chunk), dA.cols);
        }
        if (turn <= last && chunk % spacing == 0 && (of_spans || turn < last)) {
          r_.writer.store(r_.entering(), scratch_, slot_offset(first_slot + chunk / spacing), dA.cols);
        }
        if (turn == last) sync<AscendC::HardEvent::MTE3_MTE2>();  // for those, and for the last strip's dB and dC
        if (turn == last && of_spans) break;
        r_.advance({first + chunk * size, least(first + (chunk + 1) * size, end)});
        if (turn < last) {
          r_.pass_state_on();
        } else {
          take_back_chunk();
        }
      }
    }
    if (state != nullptr) r_.writer.store(carried, {out_.d_state, kFloat32}, r_.state_offset(), r_.width);
    r_.writer.store(dA, {out_.dA, kFloat32}, r_.state_offset(), r_.width);
    const int64_t offset = r_.strip.row * r_.width + r_.strip.channels.begin;
    r_.writer.store(sum_rows(dD), {out_.dD, kFloat32}, offset);
    r_.writer.store(sum_rows(d_bias), {out_.d_bias, kFloat32}, offset);
  }

 private:
  using R = Recurrence;

  __aicore__ inline int64_t slot_offset(int64_t slot) const {
    return (AscendC::GetBlockIdx() * (t_.spans + t_.span_chunks) + slot) * kStateFloats;
  }

  // room[token] = the token's rows of `values`, times its row of `factors`
  __aicore__ inline void scale_tokens(const Tile& room, const Tile& values, int32_t first, const Tile& factors) const {
    for (int32_t token = 0; token < factors.rows; ++token) {
      by_rows<detail::Op::kMul>(r_.of_token(room, token), r_.of_token(values, first + token),
                                every_row(factors.row(token)));
    }
    end_rows();
  }

  // sums[i] = the sum of the chunk's row i in `room`
  __aicore__ inline void sum_over_channels(const Tile& sums, const Tile& room) const {
    const Tile terms = r_.of_chunk(room);
    if (terms.cols == kLanes) return sum_each_row(sums, terms, block_sums_);
    AscendC::WholeReduceSum(sums.data, terms.data, terms.cols, terms.rows, 1, 1, terms.pitch >> 3);
    end_rows();
  }

  // Adds the chunk's dB and dC, which are the rows of `sums`, to those of the task's earlier strips.
  __aicore__ inline void add_to_task(const Tile& sums) {
    const SelectiveSizes& s = r_.t;
    const int64_t row = (r_.strip.part * s.batch + r_.strip.row) * s.groups + r_.strip.group;
    const int64_t offset = (row * s.length + r_.tokens.begin) * s.d_state;
    const int64_t stride = s.parts * s.batch * s.groups * s.length * s.d_state;
    if (!r_.strip.is_first) {
      r_.reader.load(block_sums_.like(sums), {out_.dBC, kFloat32}, offset, stride);
      add(sums, sums, block_sums_.like(sums));
    }
    r_.writer.store(sums, {out_.dBC, kFloat32}, offset, stride);
  }

  __aicore__ inline void take_back_chunk() {
    r_.read_out();
    const Tile x = r_.tile(R::kX), steps = r_.tile(R::kSteps), y = r_.tile(R::kY), scratch = r_.tile(R::kScratch);
    const Tile d_output = d_output_.like(x), gate = r_.tile(R::kGate);
    r_.reader.load(d_output, dy_, r_.offset(t_.dy_batch, t_.dy_token), t_.dy_token);
    if (r_.in.z != nullptr) {
      const Tile opened = r_.products.like(x);
      silu_with_slope(opened, gate, scratch);
      mul(y, y, gate);
      mul(y, y, d_output);
      r_.store(y, out_.dz);
      mul(d_output, d_output, opened);
    }
    scale_tokens(r_.products, r_.history, 1, d_output);
    const Tile sums = sums_.shaped(2, x.rows * r_.A.rows);
    sum_over_channels(sums.row(1), r_.products);
    take_back_states(d_output);

    // `history` is free from here on.
    scale_tokens(r_.history, r_.products, 0, r_.tile(R::kInputs));
    sum_over_channels(sums.row(0), r_.history);
    add_to_task(sums);
    for (int32_t token = 0; token < x.rows; ++token) {
      by_rows<detail::Op::kMulAdd>(dA_.like(r_.A), r_.of_token(r_.decays, token), every_row(steps.row(token)));
      by_rows<detail::Op::kMul>(r_.of_token(r_.history, token), r_.of_token(r_.decays, token), r_.A);
      end_rows();
    }
    by_rows<detail::Op::kMul>(r_.of_chunk(r_.products), r_.of_chunk(r_.products), r_.B(0));
    end_rows();
    const Tile dx = y, d_dt = gate;
    r_.sum_over_state(dx, r_.products);
    r_.sum_over_state(d_dt, r_.history);

    mul_add(d_dt, dx, x);
    if (r_.t.softplus) {
      inverse_sigmoid(scratch, r_.tile(R::kBiased));
      divide(d_dt, d_dt, scratch);
    }
    r_.clear_masked(d_dt);
    r_.store(d_dt, out_.d_dt);
    mul(dx, dx, steps);
    by_rows<detail::Op::kMulAdd>(dx, d_output, every_row(r_.D()));
    end_rows();
    r_.store(dx, out_.dx);
    add(d_bias_.like(x), d_bias_.like(x), d_dt);
    mul_add(dD_.like(x), d_output, x);
  }

  // Leaves the gradients of the states in `products`, and those of the log decays in `decays`.
  __aicore__ inline void take_back_states(const Tile& d_output) const {
    const int32_t last = d_output.rows - 1;
    for (int32_t token = 0; token <= last; ++token) {
      by_rows<detail::Op::kMul>(r_.of_token(r_.products, token), r_.C(token), every_row(d_output.row(token)));
    }
    end_rows();
    Tile carried = carried_.like(r_.A);
    for (int32_t token = last; token >= 0; --token) {
      const Tile d_state = r_.of_token(r_.products, token);
      add(d_state, d_state, carried);
      carried = r_.of_token(r_.decays, token);
      if (r_.restarts(token)) {
        fill(carried, 0.0f), fill(r_.of_token(r_.history, token), 0.0f);  // a product would keep a NaN
      } else {
        mul(carried, carried, d_state);
      }
    }
    copy(carried_.like(r_.A), carried);
    mul(r_.of_chunk(r_.decays), r_.of_chunk(r_.decays), r_.of_chunk(r_.history));
  }

  Recurrence& r_;
  const SelectiveTiling& t_;
  const SelectiveGradients out_;
  const Global dy_, scratch_;
  const Tile carried_, dA_, dD_, d_bias_, d_output_;  // dD and d_bias have a row for each of a chunk's tokens
  const Tile sums_, block_sums_;
};

}  // namespace mamba2

using namespace mamba2;

extern "C" __global__ __aicore__ void selective_scan_fwd(GM_ADDR x, GM_ADDR dt, GM_ADDR A, GM_ADDR B, GM_ADDR C,
                                                         GM_ADDR D, GM_ADDR z, GM_ADDR dt_bias, GM_ADDR state,
                                                         GM_ADDR dt_mask, GM_ADDR seq_idx, GM_ADDR y, GM_ADDR last,
                                                         SelectiveTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  Recurrence r({x, dt, A, B, C, D, z, dt_bias, dt_mask, seq_idx}, t.sizes);
  while (r.next_strip()) {
    r.reader.load_or_zero(r.entering(), {state, kFloat32}, r.state_offset(), r.width);
    for (Steps chunk({0, t.sizes.length}, t.sizes.chunk_length); chunk.next();) {
      r.advance(chunk);
      r.read_out();
      const Tile output = r.tile(Recurrence::kY), gate = r.tile(Recurrence::kGate);
      if (z != nullptr) {
        silu(gate, r.tile(Recurrence::kScratch));
        mul(output, output, gate);
      }
      r.store(output, y);
      r.pass_state_on();
    }
    r.writer.store(r.entering(), {last, kFloat32}, r.state_offset(), r.width);
  }
}

extern "C" __global__ __aicore__ void selective_scan_bwd(GM_ADDR x, GM_ADDR dt, GM_ADDR A, GM_ADDR B, GM_ADDR C,
                                                         GM_ADDR D, GM_ADDR z, GM_ADDR dt_bias, GM_ADDR state,
                                                         GM_ADDR dt_mask, GM_ADDR seq_idx, GM_ADDR dy, GM_ADDR d_final,
                                                         GM_ADDR scratch, GM_ADDR dx, GM_ADDR d_dt, GM_ADDR dA,
                                                         GM_ADDR dBC, GM_ADDR dD, GM_ADDR dz, GM_ADDR d_bias,
                                                         GM_ADDR d_state, SelectiveTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  Recurrence r({x, dt, A, B, C, D, z, dt_bias, dt_mask, seq_idx}, t.sizes);
  Backward backward(r, dy, scratch, {dx, d_dt, dA, dBC, dD, dz, d_bias, d_state}, t);
  while (r.next_strip()) backward.take_back_strip(state, d_final);
}
