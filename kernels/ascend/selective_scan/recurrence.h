// Mamba-1's recurrence over a strip of one group's channels in one batch row, a chunk of tokens at a time.
//
// A state is a tile [N, channels], and a chunk's states lie one below the other, so that only one multiply-add per
// token waits for the token before. In global memory, A and the states are fp32 with N before the channels too.
#pragma once

#include "common/common.h"

namespace mamba2 {

// N is a multiple of 16. A chunk's states have at most kMostRows rows, and a strip at most kLanes channels.
struct SelectiveSizes {
  int64_t batch, length, groups, group_size, d_state;
  int64_t strip_width, chunk_length, parts;  // a task is one of `parts` shares of a group's strips, in one row
  int64_t dtype, D_dtype, dt_bias_dtype, softplus;
  int64_t x_batch, x_token, dt_batch, dt_token, z_batch, z_token;  // strides
  int64_t B_batch, B_token, B_group, C_batch, C_token, C_group;
};

struct SelectiveOperands {
  GM_ADDR x;
  GM_ADDR dt;
  GM_ADDR A;
  GM_ADDR B;
  GM_ADDR C;
  GM_ADDR D;
  GM_ADDR z;
  GM_ADDR dt_bias;
  GM_ADDR dt_mask;
  GM_ADDR seq_idx;
};

constexpr int32_t kMostRows = 128, kStateFloats = 1024, kMostTokens = 8;

// One instruction with a repeat for each row, and no barrier: a chunk's tokens need none between them.
template <detail::Op op, class A, class B>
__aicore__ inline void by_rows(const View& dst, const A& a, const B& b) {
  detail::issue<op>(dst.data, a.data, b.data, static_cast<uint64_t>(dst.cols), static_cast<uint8_t>(dst.rows),
                    detail::strides(dst, a, b, true));
}

__aicore__ inline void end_rows() { AscendC::PipeBarrier<PIPE_V>(); }

// Visits this core's strips.
struct Strips {
  const SelectiveSizes& t;
  int64_t task, part, row, group, index, end;
  Range channels;
  bool is_first;  // of its task

  __aicore__ inline explicit Strips(const SelectiveSizes& sizes)
      : t(sizes), task(AscendC::GetBlockIdx() - AscendC::GetBlockNum()), index(0), end(0) {}
  __aicore__ inline bool next() {
    is_first = ++index >= end;
    if (is_first) {
      task += AscendC::GetBlockNum();
      part = task % t.parts, group = task / t.parts % t.groups, row = task / t.parts / t.groups;
      const Range own = part_of(ceil_div(t.group_size, t.strip_width), part, t.parts);
      index = own.begin, end = own.end;
    }
    const int64_t first = group * t.group_size + index * t.strip_width;
    channels = {first, least(first + t.strip_width, (group + 1) * t.group_size)};
    return row < t.batch;
  }
};

class Recurrence {
 public:
  __aicore__ inline Recurrence(const SelectiveOperands& operands, const SelectiveSizes& sizes)
      : in(operands),
        t(sizes),
        width(sizes.groups * sizes.group_size),
        strip(sizes),
        reader(kStateFloats, 4),
        writer(kStateFloats),
        A(allocate(1, kStateFloats)),
        history(allocate(kMostTokens + 1, kStateFloats)),
        decays(allocate(kMostTokens, kStateFloats)),
        products(allocate(kMostTokens, kStateFloats)),
        parameters_(allocate(2, kLanes)),
        chunk_(allocate(kChunkTiles * kMostTokens, kLanes)),
        row_(allocate(1, kMostRows)),
        B_room_(allocate_spread(kMostRows)),
        C_room_(allocate_spread(kMostRows)) {}

  __aicore__ inline bool next_strip() {
    if (!strip.next()) return false;
    A = A.shaped(t.d_state, strip.channels.size());
    parameters_ = parameters_.shaped(2, A.cols);
    reader.load(A, {in.A, kFloat32}, strip.channels.begin, width);
    reader.load_or_zero(D(), {in.D, t.D_dtype}, strip.channels.begin);
    reader.load_or_zero(parameters_.row(1), {in.dt_bias, t.dt_bias_dtype}, strip.channels.begin);
    return true;
  }

  // In a tensor [batch, N, W], and in one [batch, T, W].
  __aicore__ inline int64_t state_offset() const { return strip.row * t.d_state * width + strip.channels.begin; }
  __aicore__ inline int64_t offset(int64_t batch_stride, int64_t token_stride) const {
    return strip.row * batch_stride + tokens.begin * token_stride + strip.channels.begin;
  }
  __aicore__ inline void store(const Tile& tile, GM_ADDR to) {
    writer.store(tile, {to, t.dtype}, offset(t.length * width, width), width);
  }

  __aicore__ inline bool is_masked(int32_t token) const {
    return in.dt_mask != nullptr && read_int(in.dt_mask, strip.row * t.length + tokens.begin + token) == 0;
  }
  __aicore__ inline bool restarts(int32_t token) const {
    if (in.seq_idx == nullptr || tokens.begin + token == 0) return false;
    const int64_t at = strip.row * t.length + tokens.begin + token;
    return read_int(in.seq_idx, at) != read_int(in.seq_idx, at - 1);
  }
  __aicore__ inline void clear_masked(const Tile& tile) const {
    for (int32_t token = 0; in.dt_mask != nullptr && token < tile.rows; ++token) {
      if (is_masked(token)) fill(tile.row(token), 0.0f);
    }
  }

  // One token's state in `history`, `decays` or `products`, and those of all the chunk's tokens from `first` on.
  __aicore__ inline Tile of_token(const Tile& room, int32_t token) const {
    return room.like(A).slice(token * A.rows, A.rows);
  }
  __aicore__ inline Tile of_chunk(const Tile& room, int32_t first = 0) const {
    return room.like(A).slice(first * A.rows, tokens.size() * A.rows);
  }
  __aicore__ inline Tile entering() const { return of_token(history, 0); }

  // Tiles [tokens, channels].
  enum Name { kX, kBiased, kSteps, kInputs, kY, kGate, kScratch, kChunkTiles };
  __aicore__ inline Tile tile(Name name) const {
    return Tile{{chunk_.at(name * kMostTokens, 0), static_cast<int32_t>(tokens.size()), A.cols, A.pitch}};
  }
  __aicore__ inline Tile D() const { return parameters_.row(0); }

  // Fills `history` and `decays` for these tokens, from the state that enters them.
  __aicore__ inline void advance(const Range& chunk) {
    tokens = chunk;
    const Tile x = tile(kX), biased = tile(kBiased), steps = tile(kSteps), inputs = tile(kInputs);
    reader.load(x, {in.x, t.dtype}, offset(t.x_batch, t.x_token), t.x_token);
    reader.load(biased, {in.dt, t.dtype}, offset(t.dt_batch, t.dt_token), t.dt_token);
    by_rows<detail::Op::kAdd>(biased, biased, every_row(parameters_.row(1)));
    end_rows();
    if (t.softplus) {
      softplus(steps, biased, inputs, tile(kScratch));
    } else {
      copy(steps, biased);
    }
    clear_masked(steps);
    mul(inputs, steps, x);
    load_spread(B_room_, in.B, t.B_batch, t.B_token, t.B_group);
    for (int32_t token = 0; token < x.rows; ++token) {
      by_rows<detail::Op::kMul>(of_token(decays, token), A, every_row(steps.row(token)));
      by_rows<detail::Op::kMul>(of_token(history, token + 1), B(token), every_row(inputs.row(token)));
    }
    end_rows();
    exponential(of_chunk(decays), of_chunk(decays));
    for (int32_t token = 0; token < x.rows; ++token) {
      if (!restarts(token)) mul_add(of_token(history, token + 1), of_token(decays, token), of_token(history, token));
    }
  }

  __aicore__ inline void pass_state_on() const {
    copy(entering(), of_token(history, static_cast<int32_t>(tokens.size())));
  }

  // Fills the tile kY, without the gate, and loads z into kGate.
  __aicore__ inline void read_out() {
    load_spread(C_room_, in.C, t.C_batch, t.C_token, t.C_group);
    by_rows<detail::Op::kMul>(of_chunk(products), of_chunk(history, 1), C(0));
    end_rows();
    sum_over_state(tile(kY), products);
    by_rows<detail::Op::kMulAdd>(tile(kY), tile(kX), every_row(D()));
    end_rows();
    if (in.z != nullptr) reader.load(tile(kGate), {in.z, t.dtype}, offset(t.z_batch, t.z_token), t.z_token);
  }

  // sums[token] = the sum of that token's N rows of `room`, which is spoilt.
  __aicore__ inline void sum_over_state(const Tile& sums, const Tile& room) const {
    const int32_t size = A.rows * A.pitch;
    for (int32_t rows = A.rows; rows > 2; rows -= rows / 2) {
      const int32_t added = rows / 2 * A.pitch, distance = rows * A.pitch - added;
      for (int32_t col = 0; col < added; col += kLanes) {
        const View first{room.data[col], sums.rows, added - col < kLanes ? added - col : kLanes, size};
        by_rows<detail::Op::kAdd>(first, first, View{room.data[col + distance], first.rows, first.cols, size});
      }
      end_rows();
    }
    by_rows<detail::Op::kAdd>(sums, View{room.data, sums.rows, A.cols, size},
                              View{room.data[A.pitch], sums.rows, A.cols, size});
    end_rows();
  }

  // As operands, from this token on.
  __aicore__ inline Spread B(int32_t token) const { return {B_room_.at(0, token * A.rows * kBlock)}; }
  __aicore__ inline Spread C(int32_t token) const { return {C_room_.at(0, token * A.rows * kBlock)}; }

  const SelectiveOperands in;
  const SelectiveSizes& t;
  const int64_t width;
  Strips strip;
  Range tokens{0, 0};
  Reader reader;
  Writer writer;
  Tile A;
  const Tile history, decays, products;  // history: the entering state, and that after each token

 private:
  __aicore__ inline void load_spread(const Tile& room, GM_ADDR from, int64_t batch_stride, int64_t token_stride,
                                     int64_t group_stride) {
    const int64_t first = strip.row * batch_stride + tokens.begin * token_stride + strip.group * group_stride;
    reader.load(row_.shaped(tokens.size(), A.rows), {from, t.dtype}, first, token_stride);
    spread(room, row_.shaped(1, tokens.size() * A.rows));
  }

  Tile parameters_;  // D and dt_bias
  const Tile chunk_, row_, B_room_, C_room_;
};

}  // namespace mamba2
