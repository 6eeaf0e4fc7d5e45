// A matrix of fp32 values in the unified buffer.
#pragma once

#include "common/work.h"

namespace mamba2 {

constexpr int32_t kBlock = 8;   // floats in a 32-byte block, on which every operand starts
constexpr int32_t kLanes = 64;  // floats in one repeat of a vector instruction
constexpr int32_t kMaxRepeats = 255;

// Rows start on a block in 16-bit types too, so that one Cast converts a whole tile.
__aicore__ inline int32_t pitch_for(int64_t cols) { return static_cast<int32_t>(round_up(cols, 2 * kBlock)); }

enum class Layout : int32_t {
  kDense,    // what lies between rows is padding, which may be computed on
  kStrided,  // what lies between rows belongs to others; a pitch of 0 repeats one row
  kSpread,   // a row is one block of equal values, which stands for every column
};

struct Tile {
  AscendC::LocalTensor<float> data;
  int32_t rows, cols, pitch;
  Layout layout;

  __aicore__ inline AscendC::LocalTensor<float> at(int64_t row, int64_t col) const {
    return data[static_cast<uint32_t>(row * pitch + (layout == Layout::kSpread ? 0 : col))];
  }
  // The elements from the first to the last, with the padding between them.
  __aicore__ inline int32_t extent() const { return rows == 0 ? 0 : (rows - 1) * pitch + cols; }

  __aicore__ inline Tile slice(int64_t first, int64_t count) const {
    return {at(first, 0), static_cast<int32_t>(count), cols, pitch, layout};
  }
  __aicore__ inline Tile row(int64_t index) const { return slice(index, 1); }
  // `first` is a multiple of kBlock.
  __aicore__ inline Tile columns(int64_t first, int64_t count) const {
    return {at(0, first), rows, static_cast<int32_t>(count), pitch, Layout::kStrided};
  }
  // The same memory as a dense tile of another size.
  __aicore__ inline Tile shaped(int64_t new_rows, int64_t new_cols) const {
    return {data, static_cast<int32_t>(new_rows), static_cast<int32_t>(new_cols), pitch_for(new_cols), Layout::kDense};
  }
  __aicore__ inline Tile like(const Tile& other) const { return shaped(other.rows, other.cols); }
};

// A tile with a buffer of its own, of which a kernel may have 64, queues included. Comparisons read whole repeats.
__aicore__ inline Tile allocate(int64_t rows, int64_t cols) {
  AscendC::TBuf<AscendC::TPosition::VECCALC> buffer;
  const int64_t floats = round_up(greatest(rows, 1) * pitch_for(cols), kLanes);
  GetTPipePtr()->InitBuffer(buffer, static_cast<uint32_t>(floats * sizeof(float)));
  return {buffer.Get<float>(), static_cast<int32_t>(rows), static_cast<int32_t>(cols), pitch_for(cols), Layout::kDense};
}

// Room for `spread` to spread `count` values in.
__aicore__ inline Tile allocate_spread(int64_t count) { return allocate(1, round_up(count, kBlock) * kBlock); }

// As an operand: `row` in every row.
__aicore__ inline Tile every_row(const Tile& row) { return {row.data, 1, row.cols, 0, Layout::kStrided}; }

// As an operand: element i of `row` in every column of row i.
__aicore__ inline Tile spread(const Tile& room, const Tile& row) {
  for (Steps blocks({0, ceil_div(row.cols, kBlock)}, kMaxRepeats); blocks.next();) {
    AscendC::Brcb(room.at(0, blocks.begin * kLanes), row.at(0, blocks.begin * kBlock),
                  static_cast<uint8_t>(blocks.size()), {1, kBlock});
  }
  AscendC::PipeBarrier<PIPE_V>();
  return {room.data, row.cols, kBlock, kBlock, Layout::kSpread};
}

}  // namespace mamba2
