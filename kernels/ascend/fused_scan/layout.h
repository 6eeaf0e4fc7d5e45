// What the fused scan's kernels share: their sizes, and what they leave for each other in global memory.
//
// Each kernel runs on blocks of one cube core and two vector cores. The vector cores take different heads, and the
// cube core multiplies for both. T, the type of the products' operands, is also that of x, B, C and dy.
#pragma once

#include "common/cube.h"
#include "scan/geometry.h"

namespace mamba2 {

constexpr int32_t kChunk = 128;
constexpr int32_t kSide = 64;                   // of a square working tile
constexpr int32_t kSliceTile = kChunk * kSide;  // the most that a slice's tokens take up
constexpr int32_t kSlab = 128;                  // the most columns of a state that one sum in L0C has

// A head of more than kSide channels is cut into two slices, which share its decays.
__aicore__ inline int32_t slices_per_head(const Geometry& shape) { return shape.headdim > kSide ? 2 : 1; }

// Visit a head's with `for (Slice slice(shape, head); slice.exists(); slice.advance())`.
struct Slice {
  int64_t head;
  int32_t index = 0, first = 0;
  int32_t width, rest;  // multiples of 16: its own channels, and the head's after them

  __aicore__ inline Slice(const Geometry& shape, int64_t of)
      : head(of),
        width(shape.headdim > kSide ? pitch_for(shape.headdim >> 1) : static_cast<int32_t>(shape.headdim)),
        rest(static_cast<int32_t>(shape.headdim) - width) {}
  __aicore__ inline bool exists() const { return width > 0; }
  __aicore__ inline void advance() {
    ++index;
    first += width;
    width = rest;
    rest = 0;
  }

  // Its place in the states or the weighted tokens, [b c h p max(l, n)], which holds [width n] or [l width].
  __aicore__ inline int64_t in_states(const Chunk& chunk) const {
    return (chunk.of_head(head) * chunk.shape.headdim + first) * greatest(kChunk, chunk.shape.d_state);
  }
};

// Per token, fp32 [b c h term l]. The running sum of the log decay is high + low, where the high parts are multiples of
// 2^-8 and so add exactly. A difference of two sums then keeps the digits of small steps after a large one.
enum Term : int64_t {
  kHigh,
  kOutput,     // exp(low)
  kInput,      // dt * exp(-low)
  kFromStart,  // the decay from the entering state to the token
  kWritten,    // dt * kToEnd
  kToEnd,      // the decay from the token to the chunk's last
  kTerms,
};

// The least log decay, and that of a document's first token. Its exp is 0, and 128 of them still add exactly.
constexpr float kForget = -128.0f;

__aicore__ inline int64_t term_offset(int64_t head_chunk, int64_t term) {
  return (head_chunk * kTerms + term) * kChunk;
}

// Of y, dx, dB and dC. The fp32 kernels also write fp16.
template <class T>
__aicore__ inline int64_t result_dtype(const Geometry& shape) {
  return sizeof(T) == 2 ? kBFloat16 : shape.dtype;
}

// The floats that a tile of T takes up on its way in or out, and how many tiles are on their way at once.
template <class T>
constexpr int32_t kStaged = kTile * sizeof(T) / sizeof(float);
template <class T>
constexpr int32_t kLoadsAhead = 8 / sizeof(T);

// x or dy [b T h p], or B or C [b T g n]. Loads give zeros past a row's last token.
template <class T>
struct Activation {
  GM_ADDR address;
  Strides strides;

  // kSide tokens from `first`.
  __aicore__ inline void load(Reader& reader, const Tile& tile, const Chunk& chunk, const Slice& slice,
                              int64_t first) const {
    const int64_t real = clamp(chunk.tokens - first, 0, kSide);
    reader.load(tile.slice(0, real), {address, Operand<T>::kDtype},
                chunk.in_activation(strides, slice.head, first) + slice.first, strides.token);
    fill(tile.slice(real, kSide - real), 0.0f);
  }
  // `first` is a real token.
  __aicore__ inline Matrix<T> load(const Matrix<T>& matrix, const Chunk& chunk, int64_t head, int64_t channel = 0,
                                   int64_t first = 0) const {
    matrix.load(address, chunk.in_activation(strides, head, first) + channel, strides.token,
                {0, least(chunk.tokens - first, matrix.rows)});
    return matrix;
  }
};

}  // namespace mamba2
