// The weights of a depthwise convolution over a strip of channels, for the sequence and the decode step alike.
#pragma once

#include "common/transfer.h"

namespace mamba2 {

class Filter {
 public:
  // weight: [W, K], contiguous. bias: [W] or absent.
  __aicore__ inline Filter(const Global& weight, const Global& bias, int64_t taps, int64_t strip_width)
      : weight_(weight),
        bias_source_(bias),
        by_channel_(allocate(1, strip_width * taps)),
        by_tap_(allocate(taps, strip_width)),
        bias_(allocate(1, strip_width)),
        byte_offsets_(allocate(1, strip_width).data.ReinterpretCast<int32_t>()) {
    AscendC::CreateVecIndex(byte_offsets_, int32_t{0}, static_cast<uint32_t>(strip_width));
    AscendC::PipeBarrier<PIPE_V>();
    AscendC::Muls(byte_offsets_, byte_offsets_, static_cast<int32_t>(taps * sizeof(float)),
                  static_cast<int32_t>(strip_width));
    AscendC::PipeBarrier<PIPE_V>();
  }

  // Loads the weights and transposes them, so that each tap is a row.
  __aicore__ inline void load(Reader& reader, const Range& channels) {
    by_tap_ = by_tap_.shaped(taps(), channels.size());
    bias_ = bias_.shaped(1, channels.size());
    reader.load(by_channel_.shaped(1, channels.size() * taps()), weight_, channels.begin * taps());
    reader.load_or_zero(bias_, bias_source_, channels.begin);
    for (int32_t k = 0; k < taps(); ++k) {
      AscendC::Gather(by_tap_.at(k, 0), by_channel_.data, byte_offsets_.ReinterpretCast<uint32_t>(),
                      static_cast<uint32_t>(k * sizeof(float)), static_cast<uint32_t>(by_tap_.cols));
    }
    AscendC::PipeBarrier<PIPE_V>();
  }

  __aicore__ inline int32_t taps() const { return by_tap_.rows; }

  // As operands.
  __aicore__ inline View tap(int32_t k) const { return every_row(by_tap_.row(k)); }
  __aicore__ inline View bias() const { return every_row(bias_); }

  // y[t] = bias + sum over k of weight[k] * window[t + k]
  __aicore__ inline void convolve(const Tile& y, const Tile& window) const {
    mul(y, window.slice(0, y.rows), tap(0));
    add(y, y, bias());
    for (int32_t k = 1; k < taps(); ++k) mul_add(y, window.slice(k, y.rows), tap(k));
  }

  // The same for one token. Single rows are dense, so each instruction needs only a count.
  __aicore__ inline void convolve_token(const Tile& y, const Tile& window) const {
    mul(y, window.row(0), by_tap_.row(0));
    add(y, y, bias_);
    for (int32_t k = 1; k < taps(); ++k) mul_add(y, window.row(k), by_tap_.row(k));
  }

  // The transpose of `convolve`: dx[t] = sum over k of weight[k] * dy[t + K - 1 - k]
  __aicore__ inline void convolve_backwards(const Tile& dx, const Tile& dy) const {
    const int32_t last = taps() - 1;
    mul(dx, dy.slice(0, dx.rows), tap(last));
    for (int32_t k = 0; k < last; ++k) mul_add(dx, dy.slice(last - k, dx.rows), tap(k));
  }

 private:
  Global weight_, bias_source_;
  Tile by_channel_, by_tap_, bias_;
  AscendC::LocalTensor<int32_t> byte_offsets_;
};

}  // namespace mamba2
