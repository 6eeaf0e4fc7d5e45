// Loads and stores between global memory, in any of the three dtypes, and fp32 tiles.
//
// Both go through a queue with two or more buffers. A load holds its buffer only until the cast, so the copies for
// the next tile run while this one is computed on, and a store's copy runs during the next.
//
// Copies move every dtype as 16-bit words, and only the casts differ. The device compiler inlines each call, so a
// copy per dtype would fill the core's 32 KiB instruction cache.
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

using Words = AscendC::LocalTensor<half>;

// The copies between a tile's rows in global memory and a queue's buffer, in which they have the pitch of a dense tile.
// One copy takes all rows if the gap between them is an unsigned 32-bit number of bytes. Else each takes its own.
class Copies {
 public:
  __aicore__ inline Copies(const Tile& tile, const Global& tensor, int64_t offset, int64_t row_stride)
      : address_(tensor.address),
        words_(tensor.dtype == kFloat32 ? 2 : 1),
        offset_(offset),
        row_stride_(row_stride),
        cols_(tile.cols),
        rows_({0, tile.rows}, gap() >= 0 && gap() <= 0xffffffffLL ? 4095 : 1) {}

  __aicore__ inline bool next() { return rows_.next(); }

  __aicore__ inline AscendC::GlobalTensor<half> global() const {
    return tensor_at<half>(address_, (offset_ + rows_.begin * row_stride_) * words_);
  }
  __aicore__ inline Words local(const Words& staged) const {
    return staged[static_cast<uint32_t>(rows_.begin * pitch_for(cols_) * words_)];
  }
  __aicore__ inline AscendC::DataCopyExtParams shape(bool to_global) const {
    const uint32_t global_gap = rows_.size() == 1 ? 0 : static_cast<uint32_t>(gap());
    const uint32_t local_gap = static_cast<uint32_t>(bytes(pitch_for(cols_) - cols_) / 32);
    return {static_cast<uint16_t>(rows_.size()), static_cast<uint32_t>(bytes(cols_)),
            to_global ? local_gap : global_gap, to_global ? global_gap : local_gap, 0};
  }

 private:
  __aicore__ inline int64_t bytes(int64_t elements) const { return elements * words_ * 2; }
  __aicore__ inline int64_t gap() const { return bytes(row_stride_ - cols_); }

  GM_ADDR address_;
  int64_t words_, offset_, row_stride_, cols_;  // `words_` in an element
  Steps rows_;
};

// A queue's buffer that holds fp32 values, as a tile like `tile`.
__aicore__ inline Tile as_floats(const Words& staged, const Tile& tile) {
  return {staged.ReinterpretCast<float>(), tile.rows, tile.cols, pitch_for(tile.cols), Layout::kDense};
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
      load_piece(piece.tile, from, piece.offset, row_stride);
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
  __aicore__ inline void load_piece(const Tile& tile, const Global& from, int64_t offset, int64_t row_stride) {
    detail::Words staged = queue_.AllocTensor<half>();
    for (detail::Copies rows(tile, from, offset, row_stride); rows.next();) {
      AscendC::DataCopyPad(rows.local(staged), rows.global(), rows.shape(false), AscendC::DataCopyPadExtParams<half>{});
    }
    queue_.EnQue(staged);
    staged = queue_.DeQue<half>();
    if (from.dtype == kFloat32) {
      copy(tile, detail::as_floats(staged, tile));
    } else {
      for (Steps rows({0, tile.rows}, detail::rows_per_cast(tile)); rows.next();) {
        const Tile part = tile.slice(rows.begin, rows.size());
        const detail::Words narrow = staged[rows.begin * pitch_for(tile.cols)];
        if (from.dtype == kFloat16) {
          AscendC::Cast(part.data, narrow, AscendC::RoundMode::CAST_NONE, part.extent());
        } else {
          AscendC::Cast(part.data, narrow.ReinterpretCast<bfloat16_t>(), AscendC::RoundMode::CAST_NONE, part.extent());
        }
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
      store_piece(piece.tile, to, piece.offset, row_stride);
    }
  }

 private:
  __aicore__ inline void store_piece(const Tile& tile, const Global& to, int64_t offset, int64_t row_stride) {
    detail::Words staged = queue_.AllocTensor<half>();
    if (to.dtype == kFloat32) {
      copy(detail::as_floats(staged, tile), tile);
    } else {
      for (Steps rows({0, tile.rows}, detail::rows_per_cast(tile)); rows.next();) {
        const Tile part = tile.slice(rows.begin, rows.size());
        const detail::Words narrow = staged[rows.begin * pitch_for(tile.cols)];
        if (to.dtype == kFloat16) {
          AscendC::Cast(narrow, part.data, AscendC::RoundMode::CAST_RINT, part.extent());
        } else {
          AscendC::Cast(narrow.ReinterpretCast<bfloat16_t>(), part.data, AscendC::RoundMode::CAST_RINT, part.extent());
        }
      }
      AscendC::PipeBarrier<PIPE_V>();
    }
    queue_.EnQue(staged);
    staged = queue_.DeQue<half>();
    for (detail::Copies rows(tile, to, offset, row_stride); rows.next();) {
      AscendC::DataCopyPad(rows.global(), rows.local(staged), rows.shape(true));
    }
    queue_.FreeTensor(staged);
  }

  AscendC::TQue<AscendC::TPosition::VECOUT, 1> queue_;
  int64_t capacity_;
};

}  // namespace mamba2
