// A projection by a quantised weight: how its rows and outputs are divided into tiles, and among the threads.
#pragma once

#include "quantized_tile.h"

namespace mamba2::MAMBA2_ISA {

// x [R, I] as a tile takes it, in bands of kRows rows, each laid out as [groups, kRows].
template <class Tile>
class PreparedRows {
 public:
  using Input = typename Tile::Input;
  static constexpr Index kRows = Tile::Dot::kRows;

  PreparedRows(int threads, const Tensor& x, const Encoding& encoding)
      : groups_(x.size[1] / kGroup), values_(new Input[round_up(x.size[0], kRows) * groups_]) {
    threads = threads_for(x.size[0] * x.size[1] / 2, threads);
    parallel_ranges(x.size[0], 2 * threads, threads, [&](Index, Index first, Index last) {
      const Floats row(x.size[1], Floats::kUninitialised);
      for (Index r = first; r < last; ++r) {
        read(x, x.offset(r), x.size[1], row);
        Input* const to = &values_[r / kRows * groups_ * kRows + r % kRows];
        for (Index g = 0; g < groups_; ++g) Tile::prepare(row + g * kGroup, encoding, to[g * kRows]);
      }
    });
  }

  const Input* data() const { return values_.get(); }

 private:
  const Index groups_;
  const std::unique_ptr<Input[]> values_;
};

// y [rows, count * kPanel] for up to one band of rows and the first `count` panels.
template <class Tile>
void quantized_band(const QuantizedWeight& weight, Index count, const typename Tile::Input* x, Index rows, float* y,
                    Index y_pitch) {
  constexpr int kRows = Tile::Dot::kRows, V = Tile::Dot::kVectors, kPanels = V / kPanelVectors;
  const Index spacing = count / kPanels;
  for (Index i = 0; i < spacing; ++i) {
    for (Index r = 0, height; r < rows; r += height) {
      const Index left = rows - r;
      height = left == kRows ? left : left >= 4 ? 4 : left >= 2 ? 2 : 1;
      const auto tile = height == 1   ? Tile::template run<1, V>
                        : height == 2 ? Tile::template run<2, V>
                        : height == 4 ? Tile::template run<4, V>
                                      : Tile::template run<kRows, V>;
      tile(weight, i, spacing, x + r, y + r * y_pitch + i * kPanel, y_pitch);
    }
  }
  if constexpr (kPanels > 1) {  // the last panel goes with itself
    const Index last = count - 1;
    for (Index r = 0; count % kPanels && r < rows; ++r) {
      Tile::template run<1, V>(weight, last, 0, x + r, y + r * y_pitch + last * kPanel, y_pitch);
    }
  }
}

// y [R, count * kPanel] for so few rows that they only wait for memory: in as many streams as fit, and then in fewer.
template <class Tile, int R, int kStreams = row_streams(bits_of(Tile::kCode), R)>
void quantized_rows(const QuantizedWeight& weight, Index count, const typename Tile::Input* x, float* y,
                    Index y_pitch) {
  const Index spacing = count / kStreams, done = spacing * kStreams;
  for (Index i = 0; i < spacing; ++i) {
    Tile::template run<R, kStreams * kPanelVectors>(weight, i, spacing, x, y + i * kPanel, y_pitch);
  }
  if constexpr (kStreams > 1) {
    if (done == count) return;
    quantized_rows<Tile, R, kStreams / 2>(weight.from_panel(done), count - done, x, y + done * kPanel, y_pitch);
  }
}

// The columns of y that `count` panels from `first` on give. `block` starts at that panel.
template <class Tile>
void quantized_block(const typename Tile::Input* x, const QuantizedWeight& block, Index first, Index count,
                     const Tensor& bias, const Tensor& y) {
  constexpr Index kRows = Tile::Dot::kRows;
  constexpr bool kIsWide = std::is_same_v<Tile, typename Tile::Wide>;
  const Index rows = y.size[0], pitch = count * kPanel, columns = std::min(pitch, y.size[1] - first * kPanel);
  const Floats results((kRows + 1) * pitch, Floats::kUninitialised);
  float* const offsets = results + kRows * pitch;
  if (bias.present()) read(bias, bias.offset(first * kPanel), columns, offsets);
  for (Index top = 0; top < rows; top += kRows, x += kRows * block.groups) {
    const Index height = std::min(kRows, rows - top), offset = y.offset(top, first * kPanel);
    if constexpr (kIsWide) {
      prefetch_rows(y, offset, y.stride[0], height, columns);
    } else {
      if (rows == 1) quantized_rows<Tile, 1>(block, count, x, results, pitch);
      if (rows == 2) quantized_rows<Tile, 2>(block, count, x, results, pitch);
    }
    if (rows > 2) quantized_band<Tile>(block, count, x, height, results, pitch);
    for (Index r = 0; bias.present() && r < height; ++r) {
      for (Index i = 0; i < columns; i += kLanes) add_to(results + r * pitch + i, load(offsets + i));
    }
    write_rows(y, offset, y.stride[0], height, columns, results, pitch);
  }
}

template <class Tile>
void tiled_matmul(int threads, const Tensor& x, const QuantizedWeight& weight, const Tensor& bias, const Tensor& y) {
  using Dot = typename Tile::Dot;
  const Index rows = x.size[0];
  // Many rows pay for widening the weights once, which each tile would otherwise do for itself.
  const bool widens = Dot::kWidens && rows >= 8 * Dot::kRows;
  const PreparedRows<Tile> inputs(threads, x, weight.encoding);
  threads = threads_for(rows * y.size[1] * x.size[1] / 16, threads);
  // A block stays in the second-level cache while the rows pass. With many rows, small ones keep the threads even.
  // One or two rows need no cache, and read long streams faster.
  const Index block_bytes = (widens      ? 96
                             : rows <= 2 ? 4096
                                         : 256)
                            << 10,
              panel_words = weight.groups * bits_of(widens ? Tile::Wide::kCode : Tile::kCode) * kPanel;
  const Index blocks = round_up(ceil_div(weight.panels * panel_words * 4, block_bytes), threads);
  parallel_ranges(ceil_div(weight.panels, 2), blocks, threads, [&](Index, Index first_pair, Index last_pair) {
    const Index first = 2 * first_pair, count = std::min(2 * last_pair, weight.panels) - first;
    QuantizedWeight block = weight.from_panel(first);
    if constexpr (Dot::kWidens) {
      if (widens) {
        const Floats memory(count * panel_words, Floats::kUninitialised);
        uint32_t* const wide = reinterpret_cast<uint32_t*>(memory + 0);
        Dot::template widen<Tile::kCode>(block.words, count * weight.groups, table_of(weight.encoding.code), wide);
        block.words = wide;
        return quantized_block<typename Tile::Wide>(inputs.data(), block, first, count, bias, y);
      }
    }
    quantized_block<Tile>(inputs.data(), block, first, count, bias, y);
  });
}

// Dot multiplies the codes that are integers.
template <class Dot>
void quantized_matmul(int threads, const Tensor& x, const QuantizedWeight& weight, const Tensor& bias,
                      const Tensor& y) {
  if (weight.encoding.is_plain) {
    const bool is_int8 = weight.encoding.code == Code::kInt8;
    const auto matmul = is_int8 ? tiled_matmul<PlainTile<Dot, Code::kInt8>> : tiled_matmul<PlainTile<Dot, Code::kInt4>>;
    return matmul(threads, x, weight, bias, y);
  }
  with_code(weight.encoding.code, [&](auto code) {
    tiled_matmul<GeneralTile<std::conditional_t<is_float(code()), FloatDot, Dot>, code()>>(threads, x, weight, bias, y);
  });
}

// y [R, O] = x [R, I] weight^T + bias
template <class Dot>
void quantized_linear_fwd(int threads, const Tensor& x, const Tensor& packed, const Tensor& scales, const Tensor& bias,
                          Index outputs, Index encoding, const Tensor& y) {
  if (!QuantizedWeight::fits(packed, scales, encoding, outputs, x.size[1])) {
    throw std::invalid_argument("not a packed weight");
  }
  quantized_matmul<Dot>(threads, x, QuantizedWeight(packed, scales, encoding), bias, y);
}

}  // namespace mamba2::MAMBA2_ISA
