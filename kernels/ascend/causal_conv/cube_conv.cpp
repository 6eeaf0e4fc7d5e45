// The convolution of bf16 or fp16 activations with four taps and SiLU, on cube and vector cores together.
//
// For 16 channels, a tap is a diagonal matrix. The cube core lays the four shifted copies of some tokens side by side,
// and multiplies them by the four diagonals one above the other. With g, the gradient before the activation:
//
//   sums[t] = sum over k of x[t - 3 + k] diag(weight[k])
//   dx[s] = sum over k of g[s + 3 - k] diag(weight[k])
//   d_weight[k] = the diagonal of the sum over s of g[s + 3 - k]^T x[s]
//
// The vector cores turn the sums into y or g, half of a tile's tokens each. g is the sum of a high and a low part in
// the activations' type T, and weights in another dtype are that of three parts, so that neither is rounded to T.
#include "causal_conv/window.h"
#include "common/cube.h"

using namespace mamba2;

struct CubeConvTiling {
  ConvTiling conv;
  int64_t weight_parts, block_scratch;
};

// The launcher mirrors these.
constexpr int32_t kTaps = 4, kHistory = kTaps - 1;
constexpr int32_t kRows = 192, kWidth = 64;  // of a tile, at most
constexpr int32_t kStrip = Matrix<half>::kStrip, kDepth = kTaps * kStrip;
constexpr int32_t kSlots = 4;  // tiles under way

constexpr uint16_t kDiagonalsReady = 0, kSumsReady = 1, kTileDone = 2;

// Visits this block's cells, and their spans in tiles that do not depend on each other.
class Tiles {
 public:
  // A tile also finds the `reach` sums after its own tokens.
  __aicore__ inline Tiles(const CubeConvTiling& t, GM_ADDR seq_idx, GM_ADDR lengths, int64_t reach)
      : cell(t.conv.grid, block_index()),
        span({0, 0}, t.conv.length, kHistory, seq_idx, lengths),
        t_(t),
        reach_(reach) {}

  __aicore__ inline bool next() {
    ++turn_;
    starts_cell = false;
    if (tokens.end == span.tokens.end) {
      if (span.is_last()) {
        if (!cell.next()) return false;
        span.restart(cell.rows);
        starts_cell = true;
        ++cell_turn_;
      }
      span.next();
      tokens.end = span.tokens.begin;
    }
    tokens = {tokens.end, least(tokens.end + kRows - reach_, span.tokens.end)};
    outputs = {tokens.begin, span.padding ? tokens.begin : least(tokens.end + reach_, span.document.end)};
    return true;
  }
  __aicore__ inline bool ends_cell() const { return tokens.end == span.tokens.end && span.is_last(); }
  __aicore__ inline int64_t width() const { return cell.columns.size(); }

  // Offsets in the scratch, which count 16-bit elements. A slot has the fp32 sums, and then the two parts of g.
  __aicore__ inline int64_t sums(int64_t token) const { return slot() + 2 * (token - tokens.begin) * width(); }
  __aicore__ inline int64_t gradient(int32_t part, int64_t token) const {
    return slot() + (2 + part) * kRows * kWidth + (token - tokens.begin) * width();
  }
  __aicore__ inline int64_t diagonals() const { return diagonals_of(t_, cell_turn_); }
  __aicore__ inline static int64_t diagonals_of(const CubeConvTiling& t, int64_t cell_turn) {
    return block_index() * t.block_scratch + kSlots * kSlot + cell_turn * t.weight_parts * kDepth * kWidth;
  }

  Cells cell;
  Spans span;
  Range tokens{0, 0}, outputs{0, 0};
  bool starts_cell = false;

 private:
  static constexpr int32_t kSlot = 4 * kRows * kWidth;
  __aicore__ inline int64_t slot() const { return block_index() * t_.block_scratch + (turn_ & (kSlots - 1)) * kSlot; }

  const CubeConvTiling& t_;
  int64_t reach_, turn_ = -1, cell_turn_ = -1;
};

// The cube core's work.
template <class T>
class TapProducts {
  using Factor = Matrix<T>;

 public:
  __aicore__ inline TapProducts(GM_ADDR x, GM_ADDR scratch, const CubeConvTiling& t)
      : t_(t.conv),
        weight_parts_(static_cast<int32_t>(t.weight_parts)),
        x_(x),
        scratch_(scratch),
        operands_(4 * (kRows + kHistory) * kWidth, 3),
        product_(2, kRows * kWidth),
        factors_(2),
        left_(allocate_at<AscendC::TPosition::A2, T>(2 * kFactor)),
        right_(allocate_at<AscendC::TPosition::B2, T>(2 * kFactor)) {}

  // Of the next tile, if there is one.
  __aicore__ inline void find_sums(Tiles& tile) {
    if (!tile.next()) return;
    if (tile.outputs.size() > 0) {
      const int32_t rows = pitch_for(tile.outputs.size());
      const int64_t first = tile.tokens.begin - kHistory;
      operands_.open();
      const Factor diagonals = load_diagonals(tile), inputs = operands_.add(rows + kHistory, tile.width());
      load_inputs(inputs, tile, first, overlap({greatest(first, 0), tile.outputs.end}, tile.span.document));
      operands_.hand_over();
      product_.open();
      add_taps(inputs, 0, 1, diagonals);
      operands_.close();
      product_.hand_over();
      product_.store<float>(scratch_, tile.sums(tile.tokens.begin) / 2, tile.width(), {0, tile.outputs.size()},
                            {0, tile.width()});
      product_.close();
    }
    AscendC::CrossCoreSetFlag<kInBlock, PIPE_FIX>(kSumsReady);
  }

  // dx, and the tile's share of the cell's `squares`, which go to d_weight [parts, K, 16, W]. Padding has a g of 0.
  __aicore__ inline void find_gradients(const Tiles& tile, Sums& squares, GM_ADDR dx, GM_ADDR d_weight) {
    const int32_t rows = pitch_for(greatest(tile.tokens.size(), 1));
    const Range columns{0, tile.width()};
    operands_.open();
    const Factor diagonals = load_diagonals(tile), inputs = operands_.add(rows, tile.width());
    load_inputs(inputs, tile, tile.tokens.begin, overlap(tile.tokens, tile.outputs));
    const Factor parts[2] = {operands_.add(rows + kHistory, tile.width()),
                             operands_.add(rows + kHistory, tile.width())};
    for (int32_t part = 0; part < 2; ++part) {
      load(parts[part], scratch_, tile.gradient(part, tile.tokens.begin), tile.width(), {0, tile.outputs.size()});
    }
    operands_.hand_over();

    product_.open();
    for (int32_t part = 0; part < 2; ++part) add_taps(parts[part], kHistory, -1, diagonals);
    product_.hand_over();
    if (tile.tokens.size() > 0) {
      const int64_t token = tile.span.batch * t_.length + tile.tokens.begin;
      product_.store<T>(dx, token * t_.grid.columns + tile.cell.columns.begin, t_.grid.columns, {0, tile.tokens.size()},
                        columns);
    }
    product_.close();

    if (tile.starts_cell) squares.open();
    for (int32_t part = 0; part < 2; ++part) add_squares(squares, parts[part], inputs);
    operands_.close();
    if (!tile.ends_cell()) return;
    squares.hand_over();
    squares.store<float>(d_weight, tile.cell.part * kDepth * t_.grid.columns + tile.cell.columns.begin, t_.grid.columns,
                         {0, kDepth}, columns);
    squares.close();
  }

 private:
  static constexpr int32_t kFactor = kRows * kDepth, kFractal = 16 * kStrip;

  __aicore__ inline static void load(const Factor& matrix, GM_ADDR from, int64_t offset, int64_t pitch,
                                     const Range& filled) {
    if (filled.size() == 0) return matrix.clear({0, matrix.rows});
    matrix.load(from, offset, pitch, filled);
  }
  // Row 0 is position `first`. Those outside `real` are 0.
  __aicore__ inline void load_inputs(const Factor& inputs, const Tiles& tile, int64_t first, const Range& real) const {
    const TokenStrides& strides = t_.x_strides;
    load(inputs, x_, tile.span.batch * strides.batch + real.begin * strides.token + tile.cell.columns.begin,
         strides.token, {real.begin - first, real.end - first});
  }
  __aicore__ inline Factor load_diagonals(const Tiles& tile) {
    const Factor diagonals = operands_.add(weight_parts_ * kDepth, tile.width());
    diagonals.load(scratch_, tile.diagonals());
    return diagonals;
  }

  // Tap k meets the rows from `first + k * step`.
  __aicore__ inline void add_taps(const Factor& tokens, int32_t first, int32_t step, const Factor& diagonals) {
    const int32_t rows = tokens.rows - kHistory;
    for (int32_t col = 0; col < tokens.cols; col += kStrip) {
      const int32_t slot = factors_.acquire() * kFactor;
      for (int32_t k = 0; k < kTaps; ++k) {
        move(left_[slot + k * kFractal], tokens, first + k * step, col, rows, kTaps - 1, false);
      }
      move(right_[slot], diagonals, 0, col, diagonals.rows, 0, false);  // a diagonal is its own transpose
      factors_.hand_over();
      for (int32_t part = 0; part < weight_parts_; ++part) {
        multiply(product_.data[col * rows], left_[slot], right_[slot + part * kDepth * kStrip], rows, kDepth, kStrip,
                 product_.rows != 0 || part > 0);
      }
      factors_.release();
    }
    product_.rows = static_cast<uint16_t>(rows);
  }

  __aicore__ inline void add_squares(Sums& squares, const Factor& gradient, const Factor& inputs) {
    for (int32_t col = 0; col < inputs.cols; col += kStrip) {
      const int32_t slot = factors_.acquire() * kFactor;
      for (int32_t k = 0; k < kTaps; ++k) {
        move(left_[slot + k * inputs.rows * kStrip], gradient, kHistory - k, col, inputs.rows, 0, true);
      }
      move(right_[slot], inputs, 0, col, inputs.rows, 0, true);
      factors_.hand_over();
      multiply(squares.data[col * kDepth], left_[slot], right_[slot], kDepth, inputs.rows, kStrip, squares.rows != 0);
      factors_.release();
    }
    squares.rows = kDepth;
  }

  // The fractals of `rows` rows of one strip, with `gap` others between them. They may start at any row.
  __aicore__ inline static void move(const AscendC::LocalTensor<T>& to, const Factor& from, int32_t row, int32_t col,
                                     int32_t rows, uint16_t gap, bool transposes) {
    AscendC::LoadData2DParams fractals;
    fractals.repeatTimes = static_cast<uint8_t>(rows >> 4);
    fractals.srcStride = 1;
    fractals.dstGap = gap;
    fractals.ifTranspose = transposes;
    AscendC::LoadData(to, from.data[col * from.rows + row * kStrip], fractals);
  }

  const ConvTiling& t_;
  int32_t weight_parts_;
  GM_ADDR x_;
  GM_ADDR scratch_;
  Operands<T> operands_;
  Sums product_;
  Ring<AscendC::HardEvent::MTE1_M, AscendC::HardEvent::M_MTE1> factors_;
  AscendC::LocalTensor<T> left_, right_;
};

// What a vector core has in both directions. Its window is also a working tile.
template <class T>
struct TapTiles : Convolution {
  Global scratch;
  Tile first, second;

  __aicore__ inline TapTiles(GM_ADDR x, GM_ADDR weight, GM_ADDR bias, GM_ADDR state, GM_ADDR scratch_data,
                             const CubeConvTiling& tiling)
      : Convolution(x, weight, bias, state, tiling.conv),
        scratch{scratch_data, Stored<T>::kDtype},
        first(allocate(kRows / 2, kWidth)),
        second(allocate(kRows / 2, kWidth)) {
    store_diagonals(tiling);
    AscendC::CrossCoreSetFlag<kInBlock, PIPE_MTE3>(kDiagonalsReady);
  }

  // Of all the block's cells, which the two cores take in turn: [part, K, 16, width].
  __aicore__ inline void store_diagonals(const CubeConvTiling& tiling) {
    const Tile identities = window.shaped(kStrip, kWidth);
    fill(identities, 0.0f);
    sync<AscendC::HardEvent::V_S>();
    for (int32_t col = 0; col < kWidth; ++col) identities.data.SetValue(col % kStrip * kWidth + col, 1.0f);
    sync<AscendC::HardEvent::S_V>();
    int64_t turn = 0;
    for (Cells cell(t.grid, block_index()); cell.next(); ++turn) {
      if ((turn & 1) != AscendC::GetSubBlockIdx()) continue;
      filter.load(reader, cell.columns);
      Tile diagonals = first.shaped(kDepth, cell.columns.size()), rest = second.like(diagonals);
      for (int32_t k = 0; k < kTaps; ++k) mul(diagonals.slice(k * kStrip, kStrip), View{identities}, filter.tap(k));
      for (int64_t part = 0; part < tiling.weight_parts; ++part) {
        writer.store_high<T>(diagonals, rest, scratch.address,
                             Tiles::diagonals_of(tiling, turn) + part * rest.extent());
        const Tile spare = diagonals;
        diagonals = rest;
        rest = spare;
      }
    }
  }

  // Those of some of the tile's outputs, with the bias.
  __aicore__ inline Tile load_sums(const Tiles& tile, const Range& own) {
    const Tile sums = first.shaped(own.size(), tile.width());
    reader.load(sums.part(0, sums.extent()), {scratch.address, kFloat32}, tile.sums(own.begin) / 2);
    add(sums, sums, filter.bias());
    return sums;
  }
};

template <class T>
__aicore__ inline void forward(GM_ADDR x, GM_ADDR weight, GM_ADDR bias, GM_ADDR state, GM_ADDR seq_idx, GM_ADDR lengths,
                               GM_ADDR y, GM_ADDR final_state, GM_ADDR scratch, const CubeConvTiling& t) {
  AscendC::TPipe pipe;
  Tiles tile(t, seq_idx, lengths, 0);
  if ASCEND_IS_AIC {
    TapProducts<T> products(x, scratch, t);
    Tiles ahead = tile;
    AscendC::CrossCoreWaitFlag(kDiagonalsReady);
    for (int64_t turn = -kSlots; turn < 0 || tile.next(); ++turn) {
      if (turn >= 0) AscendC::CrossCoreWaitFlag(kTileDone);
      products.find_sums(ahead);
    }
  } else {
    TapTiles<T> v(x, weight, bias, state, scratch, t);
    const int64_t width = t.conv.grid.columns;
    while (tile.next()) {
      const Spans& span = tile.span;
      const Range own = half_of(tile.tokens, AscendC::GetSubBlockIdx());
      if (tile.starts_cell) v.start(tile.cell.columns);
      AscendC::CrossCoreWaitFlag(kSumsReady);
      if (span.padding) {
        v.store_zeros(span.batch, own, y);
      } else if (own.size() > 0) {
        const Tile output = v.load_sums(tile, own);
        if (state != nullptr && own.begin < kHistory) {  // the state is fp32, and so no operand of the cube core's
          const int64_t count = least(own.end, kHistory) - own.begin;
          v.load_history(span, own.begin);
          v.load_tokens(v.window.slice(kHistory, count), {x, Stored<T>::kDtype}, t.conv.x_strides, span.batch,
                        own.begin);
          v.filter.convolve(output.slice(0, count), v.window);
        }
        silu(output, v.second.like(output));
        v.writer.store(output, {y, Stored<T>::kDtype}, v.token_offset(span.batch, own.begin), width);
      }
      AscendC::CrossCoreSetFlag<kInBlock, PIPE_MTE3>(kTileDone);
      if (!span.padding && tile.tokens.end == span.length && AscendC::GetSubBlockIdx() == 1) {
        v.store_final_state(span, final_state);
      }
    }
  }
}

// d_bias is [parts, 2, W].
template <class T>
__aicore__ inline void backward(GM_ADDR x, GM_ADDR weight, GM_ADDR bias, GM_ADDR seq_idx, GM_ADDR lengths, GM_ADDR dy,
                                GM_ADDR dx, GM_ADDR d_weight, GM_ADDR d_bias, GM_ADDR scratch,
                                const CubeConvTiling& t) {
  AscendC::TPipe pipe;
  Tiles tile(t, seq_idx, lengths, kHistory);
  if ASCEND_IS_AIC {
    TapProducts<T> products(x, scratch, t);
    Sums squares(1, kDepth * kWidth);
    Tiles ahead = tile;
    AscendC::CrossCoreWaitFlag(kDiagonalsReady);
    for (int64_t turn = -kSlots; turn < 0 || tile.next(); ++turn) {
      if (turn >= 0) {
        AscendC::CrossCoreWaitFlag(kTileDone);
        products.find_gradients(tile, squares, dx, d_weight);
      }
      products.find_sums(ahead);
    }
  } else {
    TapTiles<T> v(x, weight, bias, nullptr, scratch, t);
    const Tile total = allocate(1, kWidth);
    while (tile.next()) {
      const Range own = half_of(tile.outputs, AscendC::GetSubBlockIdx());
      const Tile gradient = v.second.shaped(own.size(), tile.width()), bias_sum = total.shaped(1, tile.width());
      if (tile.starts_cell) {
        v.start(tile.cell.columns);
        fill(total, 0.0f);
      }
      AscendC::CrossCoreWaitFlag(kSumsReady);
      if (own.size() > 0) {
        const Tile slope = v.load_sums(tile, own), low = slope;
        silu_with_slope(gradient, slope, v.window.like(slope));
        v.load_tokens(gradient, {dy, Stored<T>::kDtype}, t.conv.dy_strides, tile.span.batch, own.begin);
        mul(gradient, gradient, slope);
        v.writer.template store_high<T>(gradient, low, scratch, tile.gradient(0, own.begin));
        v.writer.store(low.part(0, low.extent()), v.scratch, tile.gradient(1, own.begin));
      }
      AscendC::CrossCoreSetFlag<kInBlock, PIPE_MTE3>(kTileDone);
      if (d_bias == nullptr) continue;
      const int64_t counted = overlap(own, tile.tokens).size();
      if (counted > 0) add(bias_sum, bias_sum, sum_rows(gradient.slice(0, counted)));
      if (tile.ends_cell()) {
        const int64_t row = 2 * tile.cell.part + AscendC::GetSubBlockIdx();
        v.writer.store(bias_sum, {d_bias, kFloat32}, row * t.conv.grid.columns + tile.cell.columns.begin);
      }
    }
  }
}

extern "C" __global__ __aicore__ void cube_conv_fwd_bf16(GM_ADDR x, GM_ADDR weight, GM_ADDR bias, GM_ADDR state,
                                                         GM_ADDR seq_idx, GM_ADDR lengths, GM_ADDR y,
                                                         GM_ADDR final_state, GM_ADDR scratch, CubeConvTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  forward<bfloat16_t>(x, weight, bias, state, seq_idx, lengths, y, final_state, scratch, t);
}

extern "C" __global__ __aicore__ void cube_conv_fwd_fp16(GM_ADDR x, GM_ADDR weight, GM_ADDR bias, GM_ADDR state,
                                                         GM_ADDR seq_idx, GM_ADDR lengths, GM_ADDR y,
                                                         GM_ADDR final_state, GM_ADDR scratch, CubeConvTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  forward<half>(x, weight, bias, state, seq_idx, lengths, y, final_state, scratch, t);
}

extern "C" __global__ __aicore__ void cube_conv_bwd_bf16(GM_ADDR x, GM_ADDR weight, GM_ADDR bias, GM_ADDR seq_idx,
                                                         GM_ADDR lengths, GM_ADDR dy, GM_ADDR dx, GM_ADDR d_weight,
                                                         GM_ADDR d_bias, GM_ADDR scratch, CubeConvTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  backward<bfloat16_t>(x, weight, bias, seq_idx, lengths, dy, dx, d_weight, d_bias, scratch, t);
}

extern "C" __global__ __aicore__ void cube_conv_bwd_fp16(GM_ADDR x, GM_ADDR weight, GM_ADDR bias, GM_ADDR seq_idx,
                                                         GM_ADDR lengths, GM_ADDR dy, GM_ADDR dx, GM_ADDR d_weight,
                                                         GM_ADDR d_bias, GM_ADDR scratch, CubeConvTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  backward<half>(x, weight, bias, seq_idx, lengths, dy, dx, d_weight, d_bias, scratch, t);
}
