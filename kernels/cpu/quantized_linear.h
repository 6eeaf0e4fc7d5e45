// A projection by int8 or int4 weights. Each output adds up its groups in order, so a row's result does not depend on
// the other rows or on the number of threads.
#pragma once

#include "integer_dot.h"

namespace mamba2::MAMBA2_ISA {

// x [R, I] in bands of Dot::kRows rows, each laid out as [groups, kRows].
template <class Dot>
class RoundedRows {
 public:
  RoundedRows(int threads, const Tensor& x, Index bits)
      : groups_(x.size[1] / kGroup), values_(new InputGroup[round_up(x.size[0], Dot::kRows) * groups_]) {
    threads = threads_for(x.size[0] * x.size[1] / 2, threads);
    parallel_ranges(x.size[0], 2 * threads, threads, [&](Index, Index first, Index last) {
      const Floats row(x.size[1], Floats::kUninitialised);
      for (Index r = first; r < last; ++r) {
        read(x, x.offset(r), x.size[1], row);
        bits == 8 ? round_row<8>(row, at(r)) : round_row<4>(row, at(r));
      }
    });
  }

  InputGroup* at(Index row) const { return &values_[row / Dot::kRows * groups_ * Dot::kRows + row % Dot::kRows]; }

 private:
  template <int kBits>
  void round_row(const float* row, InputGroup* to) const {
    for (Index g = 0; g < groups_; ++g, to += Dot::kRows) {
      int32_t integers[kGroup];
      to->scale = round_group(row + g * kGroup, integers);
      Dot::template arrange<kBits>(integers, *to);
    }
  }

  const Index groups_;
  const std::unique_ptr<InputGroup[]> values_;
};

// R rows of x against V vectors of outputs: those of `panel`, and of further panels that lie `spacing` apart.
// Distant panels give the processor's prefetcher several long streams to follow.
template <class Dot, int kBits, int R, int V>
__attribute__((noinline)) void integer_tile(const QuantizedWeight& weight, Index panel, Index spacing,
                                            const InputGroup* x, float* y, Index y_pitch) {
  const Index groups = weight.groups;
  Vec totals[R][V] = {};
  for (Index g = 0; g < groups; ++g, x += Dot::kRows) {
    const uint32_t* words[V];
    const Float16* scales[V];
    MAMBA2_UNROLL
    for (int v = 0; v < V; ++v) {
      const Index group = (panel + v / kPanelVectors * spacing) * groups + g, lane = v % kPanelVectors * kLanes;
      words[v] = weight.words + group * kBits * kPanel + lane;
      scales[v] = weight.scales + group * kPanel + lane;
      if (!lane && kBits != 16) __builtin_prefetch(scales[v] + 16 * kPanel);
    }
    Ints sums[R][V];
    Dot::template sum_group<kBits>(words, x, sums);
    MAMBA2_UNROLL
    for (int v = 0; v < V; ++v) {
      const Vec scale = load(scales[v]);
      MAMBA2_UNROLL
      for (int r = 0; r < R; ++r) totals[r][v] += __builtin_convertvector(sums[r][v], Vec) * (scale * x[r].scale);
    }
  }
  MAMBA2_UNROLL
  for (int r = 0; r < R; ++r) {
    MAMBA2_UNROLL
    for (int v = 0; v < V; ++v) {
      store(y + r * y_pitch + v / kPanelVectors * spacing * kPanel + v % kPanelVectors * kLanes, totals[r][v]);
    }
  }
}

// y [rows, count * kPanel] for up to one band of rows and the first `count` panels.
template <class Dot, int kBits, int V>
void integer_band(const QuantizedWeight& weight, Index count, const InputGroup* x, Index rows, float* y,
                  Index y_pitch) {
  constexpr int kPanels = V / kPanelVectors;
  const Index spacing = count / kPanels;
  for (Index i = 0; i < spacing; ++i) {
    for (Index r = 0, height; r < rows; r += height) {
      const Index left = rows - r;
      height = left == Dot::kRows ? left : left >= 4 ? 4 : left >= 2 ? 2 : 1;
      const auto tile = height == 1   ? integer_tile<Dot, kBits, 1, V>
                        : height == 2 ? integer_tile<Dot, kBits, 2, V>
                        : height == 4 ? integer_tile<Dot, kBits, 4, V>
                                      : integer_tile<Dot, kBits, Dot::kRows, V>;
      tile(weight, i, spacing, x + r, y + r * y_pitch + i * kPanel, y_pitch);
    }
  }
  if constexpr (kPanels > 1) {  // the last panel goes with itself
    const Index last = count - 1;
    for (Index r = 0; count % kPanels && r < rows; ++r) {
      integer_tile<Dot, kBits, 1, V>(weight, last, 0, x + r, y + r * y_pitch + last * kPanel, y_pitch);
    }
  }
}

// y [R, count * kPanel] for so few rows that they only wait for memory: in as many streams as fit, and then in fewer.
template <class Dot, int kBits, int R, int kStreams = row_streams(kBits, R)>
void integer_rows(const QuantizedWeight& weight, Index count, const InputGroup* x, float* y, Index y_pitch) {
  const Index spacing = count / kStreams, done = spacing * kStreams;
  for (Index i = 0; i < spacing; ++i) {
    integer_tile<Dot, kBits, R, kStreams * kPanelVectors>(weight, i, spacing, x, y + i * kPanel, y_pitch);
  }
  if constexpr (kStreams > 1) {
    if (done == count) return;
    integer_rows<Dot, kBits, R, kStreams / 2>(weight.from_panel(done), count - done, x, y + done * kPanel, y_pitch);
  }
}

// The columns of y that `count` panels from `first` on give. `block` starts at that panel.
template <class Dot, int kBits>
void integer_block(const RoundedRows<Dot>& inputs, const QuantizedWeight& block, Index first, Index count,
                   const Tensor& bias, const Tensor& y) {
  const Index rows = y.size[0], pitch = count * kPanel, columns = std::min(pitch, y.size[1] - first * kPanel);
  const Floats results((Dot::kRows + 1) * pitch, Floats::kUninitialised);
  float* const offsets = results + Dot::kRows * pitch;
  if (bias.present()) read(bias, bias.offset(first * kPanel), columns, offsets);
  for (Index top = 0; top < rows; top += Dot::kRows) {
    const Index height = std::min<Index>(Dot::kRows, rows - top), offset = y.offset(top, first * kPanel);
    if (kBits == 16) prefetch_rows(y, offset, y.stride[0], height, columns);
    if constexpr (kBits != 16) {
      if (rows == 1) integer_rows<Dot, kBits, 1>(block, count, inputs.at(top), results, pitch);
      if (rows == 2) integer_rows<Dot, kBits, 2>(block, count, inputs.at(top), results, pitch);
    }
    if (rows > 2) integer_band<Dot, kBits, Dot::kVectors>(block, count, inputs.at(top), height, results, pitch);
    for (Index r = 0; bias.present() && r < height; ++r) {
      for (Index i = 0; i < columns; i += kLanes) add_to(results + r * pitch + i, load(offsets + i));
    }
    write_rows(y, offset, y.stride[0], height, columns, results, pitch);
  }
}

template <class Dot>
void integer_matmul(int threads, const Tensor& x, const QuantizedWeight& weight, const Tensor& bias, const Tensor& y) {
  const Index rows = x.size[0];
  // Many rows pay for widening the weights to 16 bits once, which each tile would otherwise do for itself.
  const bool widens = Dot::kWidens && rows >= 8 * Dot::kRows;
  const RoundedRows<Dot> inputs(threads, x, weight.bits);
  threads = threads_for(rows * y.size[1] * x.size[1] / 16, threads);
  // A block stays in the second-level cache while the rows pass. With many rows, small ones keep the threads even.
  // One or two rows need no cache, and read long streams faster.
  const Index block_bytes = (widens      ? 96
                             : rows <= 2 ? 4096
                                         : 256)
                            << 10,
              panel_words = weight.groups * (widens ? 16 : weight.bits) * kPanel;
  const Index blocks = round_up(ceil_div(weight.panels * panel_words * 4, block_bytes), threads);
  parallel_ranges(ceil_div(weight.panels, 2), blocks, threads, [&](Index, Index first_pair, Index last_pair) {
    const Index first = 2 * first_pair, count = std::min(2 * last_pair, weight.panels) - first;
    QuantizedWeight block = weight.from_panel(first);
    if constexpr (Dot::kWidens) {
      if (widens) {
        const Floats memory(count * panel_words, Floats::kUninitialised);
        uint32_t* const wide = reinterpret_cast<uint32_t*>(memory + 0);
        const auto widen = weight.bits == 8 ? Dot::template widen<8> : Dot::template widen<4>;
        widen(block.words, count * weight.groups * weight.bits, wide);
        block.words = wide, block.bits = 16;
        return integer_block<Dot, 16>(inputs, block, first, count, bias, y);
      }
    }
    (weight.bits == 8 ? integer_block<Dot, 8> : integer_block<Dot, 4>)(inputs, block, first, count, bias, y);
  });
}

// y [R, O] = x [R, I] weight^T + bias
template <class Dot>
void quantized_linear_fwd(int threads, const Tensor& x, const Tensor& packed, const Tensor& scales, const Tensor& bias,
                          Index outputs, const Tensor& y) {
  if (!QuantizedWeight::fits(packed, scales, outputs, x.size[1])) throw std::invalid_argument("not a packed weight");
  integer_matmul<Dot>(threads, x, QuantizedWeight(packed, scales), bias, y);
}

}  // namespace mamba2::MAMBA2_ISA
