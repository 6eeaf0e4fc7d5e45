// Loads and stores between global memory, in any of the three dtypes, and fp32 tiles.
//
// Both go through a ring of buffers. A load holds its buffer only until the cast, so the copies for the next tile run
// while this one is computed on, and a store's copy runs during the next.
//
// Copies move every dtype as 16-bit words, and only the casts differ. The device compiler inlines each call, so a
// copy per dtype would fill the core's 32 KiB instruction cache.
#pragma once

#include "common/arithmetic.h"

namespace mamba2 {

constexpr int64_t kFloat32 = 0, kFloat16 = 1, kBFloat16 = 2;

template <class T>
struct Stored;
template <>
struct Stored<float> {
  static constexpr int64_t kDtype = kFloat32;
};
template <>
struct Stored<half> {
  static constexpr int64_t kDtype = kFloat16;
};
template <>
struct Stored<bfloat16_t> {
  static constexpr int64_t kDtype = kBFloat16;
};

// A tensor in global memory. Offsets and strides count elements.
struct Global {
  GM_ADDR address;
  int64_t dtype;

  __aicore__ inline bool present() const { return address != nullptr; }
};

template <class T>
__aicore__ inline AscendC::GlobalTensor<T> tensor_at(GM_ADDR address, int64_t offset) {
  AscendC::GlobalTensor<T> tensor;
  tensor.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(address) + offset);
  return tensor;
}

// One element, read by the scalar unit. The launch must not write it.
__aicore__ inline int32_t read_int(GM_ADDR address, int64_t index) {
  return tensor_at<int32_t>(address, index).GetValue(0);
}

namespace detail {

using Words = AscendC::LocalTensor<half>;

template <bool to_global>
__aicore__ inline void copy_once(const Words& staged, GM_ADDR address, int32_t rows, uint32_t bytes,
                                 uint32_t global_gap, uint32_t local_gap) {
  const uint16_t count = static_cast<uint16_t>(rows);
  if constexpr (to_global) {
    AscendC::DataCopyPad(tensor_at<half>(address, 0), staged,
                         AscendC::DataCopyExtParams{count, bytes, local_gap, global_gap, 0});
  } else {
    AscendC::DataCopyPad(staged, tensor_at<half>(address, 0),
                         AscendC::DataCopyExtParams{count, bytes, global_gap, local_gap, 0},
                         AscendC::DataCopyPadExtParams<half>{});
  }
}

// Copies a tile's rows between global memory and a buffer in which they have the tile's pitch.
// One copy takes all rows if the gap between them is an unsigned 32-bit number of bytes. Else each takes its own.
template <bool to_global>
__aicore__ inline void copy_rows(const Words& staged, const Tile& tile, const Global& tensor, int64_t offset,
                                 int64_t row_stride) {
  const int32_t size = tensor.dtype == kFloat32 ? 4 : 2;
  const uint32_t bytes = static_cast<uint32_t>(tile.cols * size);
  GM_ADDR address = tensor.address + offset * size;
  if (tile.rows == 1) return copy_once<to_global>(staged, address, 1, bytes, 0, 0);
  const int64_t gap = row_stride * size - bytes;
  if (gap >> 32 == 0) {
    const uint32_t local_gap = static_cast<uint32_t>((tile.pitch - tile.cols) * size) >> 5;
    return copy_once<to_global>(staged, address, tile.rows, bytes, static_cast<uint32_t>(gap), local_gap);
  }
  for (int32_t row = 0; row < tile.rows; ++row) {
    copy_once<to_global>(staged[row * tile.pitch * size / 2], address + row * row_stride * size, 1, bytes, 0, 0);
  }
}

}  // namespace detail

class Reader {
 public:
  // Each buffer holds `capacity` floats, a multiple of 16, or twice as many 16-bit values. A tile must fit in one.
  __aicore__ inline explicit Reader(int64_t capacity, int32_t buffers = 2)
      : ring_(buffers),
        words_(static_cast<uint32_t>(2 * capacity)),
        staging_(allocate_at<AscendC::TPosition::VECIN, half>(buffers * words_)) {}

  // tile[r, c] = from[offset + r * row_stride + c]
  __aicore__ inline void load(const Tile& tile, const Global& from, int64_t offset, int64_t row_stride = 0) {
    if (tile.rows == 0) return;
    const detail::Words staged = acquire();
    detail::copy_rows<false>(staged, tile, from, offset, row_stride);
    ring_.hand_over();
    if (from.dtype == kBFloat16) {
      AscendC::Cast(tile.data, staged.ReinterpretCast<bfloat16_t>(), AscendC::RoundMode::CAST_NONE, tile.extent());
    } else if (from.dtype == kFloat16) {
      AscendC::Cast(tile.data, staged, AscendC::RoundMode::CAST_NONE, tile.extent());
    } else {
      AscendC::Muls(tile.data, staged.ReinterpretCast<float>(), 1.0f, tile.extent());
    }
    release();
  }

  // The same, or zeros if the tensor is absent.
  __aicore__ inline void load_or_zero(const Tile& tile, const Global& from, int64_t offset, int64_t row_stride = 0) {
    if (from.present()) {
      load(tile, from, offset, row_stride);
    } else {
      fill(tile, 0.0f);
    }
  }

  // row[i] = from[offset + i * stride], in fp32. Each element takes a block of a buffer.
  __aicore__ inline void load_column(const Tile& row, GM_ADDR from, int64_t offset, int64_t stride) {
    const Floats staged = acquire().ReinterpretCast<float>();
    const AscendC::DataCopyExtParams rows{static_cast<uint16_t>(row.cols), sizeof(float),
                                          static_cast<uint32_t>((stride - 1) * sizeof(float)), 0, 0};
    AscendC::DataCopyPad(staged, tensor_at<float>(from, offset), rows,
                         AscendC::DataCopyPadExtParams<float>{true, 0, kBlock - 1, 0.0f});
    ring_.hand_over();
    const int32_t repeats = row.cols / kBlock, rest = row.cols % kBlock;
    if (repeats > 0) AscendC::BlockReduceSum(row.data, staged, repeats, kLanes, 1, 1, kBlock);
    if (rest > 0) {
      AscendC::BlockReduceSum(row.at(0, repeats * kBlock), staged[repeats * kLanes], 1, rest * kBlock, 1, 1, kBlock);
    }
    release();
  }

  // row[i] is 0 where the int32 from[offset + i] equals the one `lag` before it, and else at least 1. With `starts`,
  // the first `lag` have none before them and give 0; the row must be longer than that. It takes twice its room.
  __aicore__ inline void load_changes(const Tile& row, GM_ADDR from, int64_t offset, int32_t lag, bool starts) {
    const uint8_t skipped = static_cast<uint8_t>(starts ? lag : 0);
    const AscendC::LocalTensor<int32_t> values = acquire().ReinterpretCast<int32_t>(), earlier = values[row.pitch];
    const AscendC::DataCopyExtParams rows{1, static_cast<uint32_t>((row.cols - skipped) * sizeof(int32_t)), 0, 0, 0};
    const AscendC::DataCopyPadExtParams<int32_t> padding{starts, skipped, 0, 0};
    AscendC::DataCopyPad(values, tensor_at<int32_t>(from, offset + skipped), rows, padding);
    AscendC::DataCopyPad(earlier, tensor_at<int32_t>(from, offset + skipped - lag), rows, padding);
    ring_.hand_over();
    AscendC::Sub(values, values, earlier, row.cols);
    AscendC::PipeBarrier<PIPE_V>();
    AscendC::Cast(row.data, values, AscendC::RoundMode::CAST_NONE, row.cols);
    release();
    absolute(row, row);
  }

 private:
  __aicore__ inline detail::Words acquire() const { return staging_[ring_.acquire() * words_]; }
  __aicore__ inline void release() {
    AscendC::PipeBarrier<PIPE_V>();
    ring_.release();
  }

  Ring<AscendC::HardEvent::MTE2_V, AscendC::HardEvent::V_MTE2> ring_;
  uint32_t words_;
  detail::Words staging_;
};

class Writer {
 public:
  __aicore__ inline explicit Writer(int64_t capacity, int32_t buffers = 2)
      : ring_(buffers),
        words_(static_cast<uint32_t>(2 * capacity)),
        staging_(allocate_at<AscendC::TPosition::VECOUT, half>(buffers * words_)) {}

  // to[offset + r * row_stride + c] = tile[r, c], rounded to nearest even
  __aicore__ inline void store(const Tile& tile, const Global& to, int64_t offset, int64_t row_stride = 0) {
    if (tile.rows == 0) return;
    detail::copy_rows<true>(stage(tile, to.dtype), tile, to, offset, row_stride);
    ring_.release();
  }

  // to[offset + c] = row[c], as int32
  __aicore__ inline void store_integers(const Tile& row, GM_ADDR to, int64_t offset) {
    const detail::Words staged = staging_[ring_.acquire() * words_];
    AscendC::Cast(staged.ReinterpretCast<int32_t>(), row.data, AscendC::RoundMode::CAST_RINT, row.cols);
    AscendC::PipeBarrier<PIPE_V>();
    ring_.hand_over();
    detail::copy_rows<true>(staged, row, {to, kFloat32}, offset, 0);
    ring_.release();
  }

  // Stores a tile without padding in the 16-bit type T, contiguously. `rest` becomes what that rounding lost.
  template <class T>
  __aicore__ inline void store_high(const Tile& tile, const Tile& rest, GM_ADDR to, int64_t offset) {
    const detail::Words staged = stage(tile, Stored<T>::kDtype);
    detail::copy_rows<true>(staged, tile.part(0, tile.extent()), {to, Stored<T>::kDtype}, offset, 0);
    ring_.release();
    AscendC::Cast(rest.data, staged.ReinterpretCast<T>(), AscendC::RoundMode::CAST_NONE, tile.extent());
    AscendC::PipeBarrier<PIPE_V>();
    sub(rest, tile, rest);
  }

  // With `is_lower`, the upper right quarter is left out, and the upper left one is packed.
  __aicore__ inline void store_square(const Tile& square, const Global& to, int64_t offset, bool is_lower) {
    const detail::Words staged = stage(square, to.dtype);
    const int32_t side = square.rows / 2, first = is_lower ? side * square.cols : 0;
    if (is_lower) detail::copy_rows<true>(staged, {square.slice(0, side).columns(0, side)}, to, offset, side);
    detail::copy_rows<true>(staged[to.dtype == kFloat32 ? 2 * first : first], square.part(0, square.extent() - first),
                            to, offset + first, 0);
    ring_.release();
  }

 private:
  __aicore__ inline detail::Words stage(const Tile& tile, int64_t dtype) const {
    const detail::Words staged = staging_[ring_.acquire() * words_];
    if (dtype == kBFloat16) {
      AscendC::Cast(staged.ReinterpretCast<bfloat16_t>(), tile.data, AscendC::RoundMode::CAST_RINT, tile.extent());
    } else if (dtype == kFloat16) {
      AscendC::Cast(staged, tile.data, AscendC::RoundMode::CAST_RINT, tile.extent());
    } else {
      AscendC::Muls(staged.ReinterpretCast<float>(), tile.data, 1.0f, tile.extent());
    }
    AscendC::PipeBarrier<PIPE_V>();
    ring_.hand_over();
    return staged;
  }

  Ring<AscendC::HardEvent::V_MTE3, AscendC::HardEvent::MTE3_V> ring_;
  uint32_t words_;
  detail::Words staging_;
};

}  // namespace mamba2
