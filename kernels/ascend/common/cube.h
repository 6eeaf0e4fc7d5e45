// Matrix products on a cube core: operands from global memory to L1, sums in fp32, and results back to global memory.
// Sizes are multiples of 16, a result is at most 128 by 128, and a depth past 64 is a multiple of 128. T is bfloat16_t
// or float.
#pragma once

#include "common/transfer.h"

namespace mamba2 {

// A block is one cube core and two vector cores.
__aicore__ inline int64_t block_index() { return AscendC::GetBlockIdx() / AscendC::GetSubBlockNum(); }

// One vector core's half of a block's work. It may be empty.
__aicore__ inline Range half_of(const Range& all, int64_t core) {
  const int64_t middle = (all.begin + all.end + 1) >> 1;
  return {core == 0 ? all.begin : middle, core == 0 ? middle : all.end};
}

// The mode of a flag from a cube core to both of its vector cores, or from both of them to it.
constexpr uint8_t kInBlock = 2;

template <class T>
struct Operand;
template <>
struct Operand<float> : Stored<float> {
  static constexpr QuantMode_t kRounding = QuantMode_t::NoQuant;
};
template <>
struct Operand<half> : Stored<half> {
  static constexpr QuantMode_t kRounding = QuantMode_t::F322F16;
};
template <>
struct Operand<bfloat16_t> : Stored<bfloat16_t> {
  static constexpr QuantMode_t kRounding = QuantMode_t::F322BF16;
};

// A matrix in L1. It is stored as strips of columns, each 32 bytes wide.
template <class T>
struct Matrix {
  static constexpr int32_t kStrip = 32 / sizeof(T);
  AscendC::LocalTensor<T> data;
  uint16_t rows, cols;

  __aicore__ inline Matrix columns(int32_t first, int32_t count) const {
    return {data[first * rows], rows, static_cast<uint16_t>(count)};
  }

  // Rows `filled` come from global memory, `pitch` elements apart (1 to 65535), and the others are 0.
  __aicore__ inline void load(GM_ADDR from, int64_t offset, int64_t pitch, const Range& filled) const {
    clear({0, filled.begin});
    clear({filled.end, rows});
    load_strips(from, offset, pitch, filled, rows);
  }
  __aicore__ inline void load(GM_ADDR from, int64_t offset) const { load(from, offset, cols, {0, rows}); }

  // From row `first`, a lower square from `Writer::store_square`, and the whole rows that follow it. The rest is 0.
  __aicore__ inline void load_lower(GM_ADDR from, int64_t offset, int32_t first = 0) const {
    const int32_t side = cols / 2;
    columns(0, side).clear({0, first});
    columns(side, side).clear({0, first + side});
    columns(0, side).load_strips(from, offset, side, {first, first + side}, rows);
    load_strips(from, offset + side * cols, cols, {first + side, rows}, rows);
  }

  // Only the squares of kStrip on the diagonal, which lie side by side in global memory.
  __aicore__ inline void load_diagonal(GM_ADDR from, int64_t offset, int64_t pitch) const {
    load_strips(from, offset, pitch, {0, kStrip}, rows + kStrip);
  }

  __aicore__ inline void clear(const Range& cleared) const {
    if (cleared.size() == 0) return;
    AscendC::InitConstValueParams<uint16_t> params;
    params.repeatTimes = static_cast<uint16_t>(cols / kStrip);
    params.blockNum = static_cast<uint16_t>(cleared.size());
    params.dstGap = static_cast<uint16_t>(rows - cleared.size());
    params.initValue = 0;
    AscendC::InitConstValue(data[static_cast<uint32_t>(cleared.begin * kStrip)].template ReinterpretCast<uint16_t>(),
                            params);
  }

  // Each strip lands `distance` rows after the one before.
  __aicore__ inline void load_strips(GM_ADDR from, int64_t offset, int64_t pitch, const Range& filled,
                                     int32_t distance) const {
    AscendC::Nd2NzParams params;
    params.ndNum = 1;
    params.nValue = static_cast<uint16_t>(filled.size());
    params.dValue = cols;
    params.srcDValue = static_cast<uint16_t>(pitch);
    params.dstNzC0Stride = static_cast<uint16_t>(distance);
    params.dstNzNStride = 1;
    AscendC::DataCopy(data[static_cast<uint32_t>(filled.begin * kStrip)], tensor_at<T>(from, offset), params);
  }
};

// Slots of L1, each for the matrices that some products need: `open`, `add` and load each, `hand_over`, multiply,
// `close`. Several may be open, and they close in the order in which they opened.
template <class T>
class Operands {
 public:
  __aicore__ inline Operands(int32_t capacity, int32_t slots)
      : ring_(slots), capacity_(capacity), memory_(allocate_at<AscendC::TPosition::A1, T>(slots * capacity)) {}

  __aicore__ inline void open() {
    newest_ = ring_.acquire(ring_.after(newest_));
    used_ = newest_ * capacity_;
  }
  // From here on, `add` gives the oldest open slot's matrices again.
  __aicore__ inline void revisit() { used_ = ring_.oldest() * capacity_; }
  __aicore__ inline Matrix<T> add(int64_t rows, int64_t cols) {
    const Matrix<T> matrix{memory_[used_], static_cast<uint16_t>(rows), static_cast<uint16_t>(cols)};
    used_ += static_cast<int32_t>(rows * cols);
    return matrix;
  }
  __aicore__ inline void hand_over() const { ring_.hand_over(newest_); }
  __aicore__ inline void close() { ring_.release(); }

 private:
  Ring<AscendC::HardEvent::MTE2_MTE1, AscendC::HardEvent::MTE1_MTE2> ring_;
  int32_t capacity_, used_ = 0, newest_ = -1;
  AscendC::LocalTensor<T> memory_;
};

constexpr bool kAsStored = false, kTransposed = true;

// Slots of L0C, which holds two of 128 by 128 in all. Each is for one sum of products: `open`, `Cube::add_product` any
// number of times, `hand_over`, `store`, `close`.
class Sums {
 public:
  __aicore__ inline explicit Sums(int32_t slots, int32_t capacity = 128 * 128)
      : capacity_(capacity), ring_(slots), memory_(allocate_at<AscendC::TPosition::CO1, float>(slots * capacity)) {}

  __aicore__ inline void open() {
    data = memory_[ring_.acquire() * capacity_];
    rows = 0;
  }
  __aicore__ inline void hand_over() const { ring_.hand_over(); }

  // These rows and columns of the sum. Both ranges start on a multiple of 16.
  template <class Out>
  __aicore__ inline void store(GM_ADDR to, int64_t offset, int64_t pitch, const Range& stored,
                               const Range& cols) const {
    AscendC::Fixpipe(tensor_at<Out>(to, offset), data[static_cast<uint32_t>(cols.begin * rows + stored.begin * 16)],
                     window<Out>(stored.size(), cols.size(), pitch));
  }

  // Its rows from `first`, to L1. The chip has this way only for 16-bit types.
  template <class Out>
  __aicore__ inline void store(const Matrix<Out>& to, int32_t first) const {
    AscendC::Fixpipe<Out, float, AscendC::CFG_NZ>(to.data, data[first * 16], window<Out>(to.rows, to.cols, to.rows));
  }

  __aicore__ inline void close() { ring_.release(); }

  Floats data;
  uint16_t rows = 0;  // none until the first product

 private:
  template <class Out>
  __aicore__ inline AscendC::FixpipeParamsV220 window(int64_t height, int64_t width, int64_t pitch) const {
    AscendC::FixpipeParamsV220 params;
    params.nSize = static_cast<uint16_t>(width);
    params.mSize = static_cast<uint16_t>(height);
    params.srcStride = rows;
    params.dstStride = static_cast<uint32_t>(pitch);
    params.quantPre = Operand<Out>::kRounding;
    return params;
  }

  int32_t capacity_;
  Ring<AscendC::HardEvent::M_FIX, AscendC::HardEvent::FIX_M> ring_;
  Floats memory_;
};

// result = left right, or else += it, for factors in L0A and L0B.
template <class T>
__aicore__ inline void multiply(const Floats& result, const AscendC::LocalTensor<T>& left,
                                const AscendC::LocalTensor<T>& right, int32_t rows, int32_t depth, int32_t cols,
                                bool accumulates) {
  // The chip orders the products of a larger sum by itself.
  if (accumulates && rows * cols < 10 * 16 * 16) AscendC::PipeBarrier<PIPE_M>();
  AscendC::MmadParams params;
  params.m = static_cast<uint16_t>(rows);
  params.k = static_cast<uint16_t>(depth);
  params.n = static_cast<uint16_t>(cols);
  params.cmatrixInitVal = !accumulates;
  AscendC::Mmad(result, left, right, params);
}

// The multiplier, and the way to it from L1.
template <class T>
class Cube {
 public:
  __aicore__ inline Cube()
      : factors_(2),
        left_(allocate_at<AscendC::TPosition::A2, T>(2 * kFactor)),
        right_(allocate_at<AscendC::TPosition::B2, T>(2 * kFactor)) {}

  template <bool a_transposed, bool b_transposed>
  __aicore__ inline void add_product(Sums& sum, const Matrix<T>& a, const Matrix<T>& b) {
    const uint16_t depth = a_transposed ? a.rows : a.cols;
    const uint16_t rows = a_transposed ? a.cols : a.rows, cols = b_transposed ? b.rows : b.cols;
    const uint16_t step = depth < kDepth ? depth : kDepth;
    for (uint16_t first = 0; first < depth; first += step) {
      const int32_t slot = factors_.acquire() * kFactor;
      load_factor(left_[slot], a, first, step, a_transposed, a_transposed);
      if constexpr (b_transposed) {
        AscendC::LoadData2DParams fractals;  // this order is L0B's own
        fractals.repeatTimes = static_cast<uint8_t>(b.rows / 16 * step / Matrix<T>::kStrip);
        fractals.srcStride = 1;
        AscendC::LoadData(right_[slot], b.columns(first, step).data, fractals);
      } else {
        load_factor(right_[slot], b, first, step, true, false);  // a load into L0B transposes by itself
      }
      factors_.hand_over();
      mamba2::multiply(sum.data, left_[slot], right_[slot], rows, step, cols, sum.rows != 0);
      factors_.release();
      sum.rows = rows;
    }
  }

  // Stores a single product, all of it and contiguously.
  template <bool a_transposed, bool b_transposed>
  __aicore__ inline void multiply(Sums& sum, GM_ADDR to, int64_t offset, const Matrix<T>& a, const Matrix<T>& b) {
    const int64_t cols = b_transposed ? b.rows : b.cols;
    sum.open();
    add_product<a_transposed, b_transposed>(sum, a, b);
    sum.hand_over();
    sum.store<T>(to, offset, cols, {0, sum.rows}, {0, cols});
    sum.close();
  }

 private:
  static constexpr uint16_t kDepth = 256 / sizeof(T);  // half of L0A or L0B holds 128 by this many
  static constexpr int32_t kFactor = 128 * kDepth;

  // `count` rows of a matrix from `first`, or else as many columns. The convolution's load is the one that can
  // transpose fp32, and it moves a whole matrix in one instruction.
  __aicore__ inline static void load_factor(const AscendC::LocalTensor<T>& to, const Matrix<T>& from, uint16_t first,
                                            uint16_t count, bool of_rows, bool transposes) {
    AscendC::LoadData3DParamsV2<T> params;
    params.l1H = 1;
    params.l1W = from.rows;
    params.channelSize = from.cols;
    params.mStartPt = of_rows ? first : 0;
    params.mExtension = of_rows ? count : from.rows;
    params.kStartPt = of_rows ? 0 : first;
    params.kExtension = of_rows ? from.cols : count;
    params.enTranspose = transposes;
    AscendC::LoadData(to, from.data, params);
  }

  Ring<AscendC::HardEvent::MTE1_M, AscendC::HardEvent::M_MTE1> factors_;
  AscendC::LocalTensor<T> left_, right_;
};

}  // namespace mamba2
