// Loads and stores between global memory, in any of the three dtypes, and fp32 tiles.
//
// Both go through a queue with two or more buffers. A load holds its buffer only until the cast, so the copies for
// the next tile run while this one is computed on, and a store's copy runs during the next.
#pragma once

#include "common/arithmetic.h"

namespace mamba2 {

constexpr int64_t kFloat32 = 0, kFloat16 = 1, kBFloat16 = 2;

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

// One copy takes all rows if the gap between them is an unsigned 32-bit number of bytes. Else each takes its own.
template <class T>
__aicore__ inline int64_t rows_per_copy(const Tile& tile, int64_t row_stride) {
  const int64_t gap = (row_stride - tile.cols) * static_cast<int64_t>(sizeof(T));
  return gap >= 0 && gap <= 0xffffffffLL ? 4095 : 1;
}

template <class T>
__aicore__ inline AscendC::DataCopyExtParams copy_of(int64_t rows, int64_t cols, int64_t row_stride, bool to_global) {
  constexpr int64_t size = sizeof(T);
  const uint32_t global_gap = rows == 1 ? 0 : static_cast<uint32_t>((row_stride - cols) * size);
  const uint32_t local_gap = static_cast<uint32_t>((pitch_for(cols) - cols) * size / 32);
  return {static_cast<uint16_t>(rows), static_cast<uint32_t>(cols * size), to_global ? local_gap : global_gap,
          to_global ? global_gap : local_gap, 0};
}

// A tile and its staged copy line up as a whole, or else row by row.
__aicore__ inline int64_t rows_per_cast(const Tile& tile) { return tile.layout == Layout::kDense ? tile.rows : 1; }

// Visits a tile in pieces that fit a queue's buffer: whole rows, or parts of a row that is longer than the buffer.
struct Pieces {
  Tile tile;       // the current piece
  int64_t offset;  // of its first element in global memory

  __aicore__ inline Pieces(const Tile& whole, int64_t first, int64_t row_stride, int64_t capacity)
      : tile(whole), offset(first), whole_(whole), first_(first), row_stride_(row_stride), capacity_(capacity) {}
  __aicore__ inline bool next() {
    if (row_ == whole_.rows) row_ = 0, col_ += capacity_;
    if (row_ == whole_.rows || col_ >= whole_.cols) return false;
    const Tile strip = whole_.cols <= capacity_ ? whole_ : whole_.columns(col_, least(capacity_, whole_.cols - col_));
    tile = strip.slice(row_, least(capacity_ / pitch_for(strip.cols), whole_.rows - row_));
    offset = first_ + row_ * row_stride_ + col_;
    row_ += tile.rows;
    return true;
  }

 private:
  Tile whole_;
  int64_t first_, row_stride_, capacity_, row_ = 0, col_ = 0;
};

}  // namespace detail

class Reader {
 public:
  // Each buffer holds `capacity` elements, a multiple of 16. Larger tiles pass in several pieces.
  __aicore__ inline explicit Reader(int64_t capacity, uint8_t buffers = 2) : capacity_(capacity) {
    GetTPipePtr()->InitBuffer(queue_, buffers, static_cast<uint32_t>(capacity * sizeof(float)));
  }

  // tile[r, c] = from[offset + r * row_stride + c]
  __aicore__ inline void load(const Tile& tile, const Global& from, int64_t offset, int64_t row_stride = 0) {
    for (detail::Pieces piece(tile, offset, row_stride, capacity_); piece.next();) {
      if (from.dtype == kFloat32) load_as<float>(piece.tile, from.address, piece.offset, row_stride);
      if (from.dtype == kFloat16) load_as<half>(piece.tile, from.address, piece.offset, row_stride);
      if (from.dtype == kBFloat16) load_as<bfloat16_t>(piece.tile, from.address, piece.offset, row_stride);
    }
  }

  // The same, or zeros if the tensor is absent.
  __aicore__ inline void load_or_zero(const Tile& tile, const Global& from, int64_t offset, int64_t row_stride = 0) {
    if (from.present()) {
      load(tile, from, offset, row_stride);
    } else {
      fill(tile, 0.0f);
    }
  }

 private:
  template <class T>
  __aicore__ inline void load_as(const Tile& tile, GM_ADDR address, int64_t offset, int64_t row_stride) {
    const int32_t pitch = pitch_for(tile.cols);
    AscendC::LocalTensor<T> staged = queue_.template AllocTensor<T>();
    for (Steps rows({0, tile.rows}, detail::rows_per_copy<T>(tile, row_stride)); rows.next();) {
      AscendC::DataCopyPad(staged[rows.begin * pitch], tensor_at<T>(address, offset + rows.begin * row_stride),
                           detail::copy_of<T>(rows.size(), tile.cols, row_stride, false),
                           AscendC::DataCopyPadExtParams<T>{});
    }
    queue_.EnQue(staged);
    staged = queue_.template DeQue<T>();
    if constexpr (sizeof(T) == sizeof(float)) {
      copy(tile, Tile{staged, tile.rows, tile.cols, pitch, Layout::kDense});
    } else {
      for (Steps rows({0, tile.rows}, detail::rows_per_cast(tile)); rows.next();) {
        const Tile part = tile.slice(rows.begin, rows.size());
        AscendC::Cast(part.data, staged[rows.begin * pitch], AscendC::RoundMode::CAST_NONE, part.extent());
      }
      AscendC::PipeBarrier<PIPE_V>();
    }
    queue_.FreeTensor(staged);
  }

  AscendC::TQue<AscendC::TPosition::VECIN, 1> queue_;
  int64_t capacity_;
};

class Writer {
 public:
  __aicore__ inline explicit Writer(int64_t capacity, uint8_t buffers = 2) : capacity_(capacity) {
    GetTPipePtr()->InitBuffer(queue_, buffers, static_cast<uint32_t>(capacity * sizeof(float)));
  }

  // to[offset + r * row_stride + c] = tile[r, c], rounded to nearest even
  __aicore__ inline void store(const Tile& tile, const Global& to, int64_t offset, int64_t row_stride = 0) {
    for (detail::Pieces piece(tile, offset, row_stride, capacity_); piece.next();) {
      if (to.dtype == kFloat32) store_as<float>(piece.tile, to.address, piece.offset, row_stride);
      if (to.dtype == kFloat16) store_as<half>(piece.tile, to.address, piece.offset, row_stride);
      if (to.dtype == kBFloat16) store_as<bfloat16_t>(piece.tile, to.address, piece.offset, row_stride);
    }
  }

 private:
  template <class T>
  __aicore__ inline void store_as(const Tile& tile, GM_ADDR address, int64_t offset, int64_t row_stride) {
    const int32_t pitch = pitch_for(tile.cols);
    AscendC::LocalTensor<T> staged = queue_.template AllocTensor<T>();
    if constexpr (sizeof(T) == sizeof(float)) {
      copy(Tile{staged, tile.rows, tile.cols, pitch, Layout::kDense}, tile);
    } else {
      for (Steps rows({0, tile.rows}, detail::rows_per_cast(tile)); rows.next();) {
        const Tile part = tile.slice(rows.begin, rows.size());
        AscendC::Cast(staged[rows.begin * pitch], part.data, AscendC::RoundMode::CAST_RINT, part.extent());
      }
      AscendC::PipeBarrier<PIPE_V>();
    }
    queue_.EnQue(staged);
    staged = queue_.template DeQue<T>();
    for (Steps rows({0, tile.rows}, detail::rows_per_copy<T>(tile, row_stride)); rows.next();) {
      AscendC::DataCopyPad(tensor_at<T>(address, offset + rows.begin * row_stride), staged[rows.begin * pitch],
                           detail::copy_of<T>(rows.size(), tile.cols, row_stride, true));
    }
    queue_.FreeTensor(staged);
  }

  AscendC::TQue<AscendC::TPosition::VECOUT, 1> queue_;
  int64_t capacity_;
};

}  // namespace mamba2
