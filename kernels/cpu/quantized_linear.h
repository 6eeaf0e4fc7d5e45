// A projection by a quantised weight: how its rows and outputs are divided into tiles, and among the threads.
#pragma once

#include "quantized_tile.h"

namespace mamba2::MAMBA2_ISA {

// x [R, I] as a tile takes it: in bands that are each one tile high, and laid out as [groups, the band's rows].
template <class Tile>
class PreparedRows {
 public:
  using Input = typename Tile::Input;

  PreparedRows(int threads, const Tensor& x, const Encoding& encoding)
      : groups_(x.size[1] / kGroup), values_(new Input[x.size[0] * groups_]) {
    const Index rows = x.size[0];
    threads = threads_for(rows * x.size[1] / 2, threads);
    parallel_ranges(rows, 2 * threads, threads, [&](Index, Index first, Index last) {
      const Floats scratch(x.size[1], Floats::kUninitialised);
      for (Index top = 0, height; top < last; top += height) {
        height = Tile::height(rows - top);
        if (top < first) continue;
        Input* const band = &values_[top * groups_];
        for (Index r = 0; r < height; ++r) {
          const float* const row = source(x, x.offset(top + r), x.size[1], scratch);
          for (Index g = 0; g < groups_; ++g) Tile::prepare(row + g * kGroup, encoding, band[g * height + r]);
        }
        for (Index g = 0; g < groups_; ++g) Tile::Dot::join_rows(band + g * height, height);
      }
    });
  }

  const Input* data() const { return values_.get(); }

 private:
  const Index groups_;
  const std::unique_ptr<Input[]> values_;
};

// y [rows, count * kPanel] for one band of up to R rows and the first `count` panels.
template <class Tile, int R = Tile::kRows>
void quantized_band(const QuantizedWeight& weight, Index count, const typename Tile::Input* x, Index rows, float* y,
                    Index y_pitch) {
  if constexpr (R > 1) {
    if (rows < R) return quantized_band<Tile, Tile::height(R - 1)>(weight, count, x, rows, y, y_pitch);
  }
  constexpr int V = Tile::Dot::kVectors, kPanels = V / kPanelVectors;
  const Index spacing = count / kPanels, last = count - 1;
  for (Index i = 0; i < spacing; ++i) Tile::template run<R, V>(weight, i, spacing, x, y + i * kPanel, y_pitch);
  // A last panel goes with itself.
  if (count % kPanels) Tile::template run<R, V>(weight, last, 0, x, y + last * kPanel, y_pitch);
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
  constexpr bool kIsWide = std::is_same_v<Tile, typename Tile::Wide>;
  const Index rows = y.size[0], width = count * kPanel, columns = std::min(width, y.size[1] - first * kPanel);
  // Waiting for y's lines, which another core may hold, then overlaps with the arithmetic.
  const bool in_place = !kIsWide && columns == width && is_vectors(y, columns);
  const Floats offsets((in_place ? 1 : 1 + Tile::kRows) * width, Floats::kUninitialised);
  if (bias.present()) read(bias, bias.offset(first * kPanel), columns, offsets);
  for (Index top = 0, height; top < rows; top += height, x += height * block.groups) {
    height = Tile::height(rows - top);
    const Index offset = y.offset(top, first * kPanel), pitch = in_place ? y.stride[0] : width;
    float* const results = in_place ? y.at<float>(offset) : offsets + width;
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
    if (!in_place) write_rows(y, offset, y.stride[0], height, columns, results, pitch);
  }
}

// body(first panel, count) for blocks of about `block_bytes`, or smaller ones that keep the threads even.
template <class Body>
void parallel_panels(int threads, Index panels, Index panel_bytes, Index block_bytes, const Body& body) {
  const Index blocks = round_up(ceil_div(panels * panel_bytes, block_bytes), threads);
  parallel_ranges(ceil_div(panels, 2), blocks, threads, [&](Index, Index first_pair, Index last_pair) {
    body(2 * first_pair, std::min(2 * last_pair, panels) - 2 * first_pair);
  });
}

template <class Tile>
void tiled_matmul(int threads, const Tensor& x, const QuantizedWeight& weight, const Tensor& bias, const Tensor& y) {
  using Dot = typename Tile::Dot;
  const Index rows = x.size[0], line_bytes = weight.groups * kPanel * 4,
              panel_bytes = line_bytes * bits_of(Tile::kCode);
  if (!rows) return;
  threads = threads_for(rows * y.size[1] * x.size[1] / 16, threads);
  if (Tile::height(rows) == rows) {
    // One band needs no cache, and reads long streams faster. Preparing it takes less time than getting it from
    // another core.
    return parallel_panels(threads, weight.panels, panel_bytes, 4096 << 10, [&](Index first, Index count) {
      const PreparedRows<Tile> inputs(1, x, weight.encoding);
      quantized_block<Tile>(inputs.data(), weight.from_panel(first), first, count, bias, y);
    });
  }
  // A block stays in the second-level cache while the bands pass. With many rows, small ones keep the threads even.
  const PreparedRows<Tile> inputs(threads, x, weight.encoding);
  if constexpr (Dot::kWidens) {
    // Many rows pay for widening the weights once, which each tile would otherwise do for itself.
    if (rows >= 8 * Dot::kRows) {
      const Index wide_bytes = line_bytes * bits_of(Tile::Wide::kCode);
      return parallel_panels(threads, weight.panels, wide_bytes, 96 << 10, [&](Index first, Index count) {
        const Floats memory(count * wide_bytes / 4, Floats::kUninitialised);
        uint32_t* const wide = reinterpret_cast<uint32_t*>(memory + 0);
        QuantizedWeight block = weight.from_panel(first);
        Dot::template widen<Tile::kCode>(block.words, count * weight.groups, table_of(weight.encoding.code), wide);
        block.words = wide;
        quantized_block<typename Tile::Wide>(inputs.data(), block, first, count, bias, y);
      });
    }
  }
  parallel_panels(threads, weight.panels, panel_bytes, 256 << 10, [&](Index first, Index count) {
    quantized_block<Tile>(inputs.data(), weight.from_panel(first), first, count, bias, y);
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
