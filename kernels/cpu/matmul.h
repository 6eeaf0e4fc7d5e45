// A large matrix product of any float dtypes and strides, with fp32 arithmetic.
// A task packs a block of the right factor into its second-level cache and streams the left factor's rows past it.
#pragma once

#include "parallel.h"
#include "product.h"

namespace mamba2::MAMBA2_ISA {

constexpr Index kBlockDepth = 768, kBlockFloats = 72 * 1024, kBlockRows = 4032;

// to[r, c] = from[row + r, column + c], reading along whichever axis is contiguous.
inline void read_block(const Tensor& from, Index row, Index rows, Index column, Index columns, Rows to) {
  const Index offset = from.offset(row, column);
  if (from.stride[0] == 1 && from.stride[1] != 1) {
    read_transposed(from.transposed(), offset, from.stride[1], columns, rows, to.data, to.pitch);
  } else {
    read_rows(from, offset, from.stride[0], rows, columns, to.data, to.pitch);
  }
}

// The left factor's block as fp32 rows: in place if it is that already, else copied once for all tasks.
class LeftBlock {
 public:
  LeftBlock(const Tensor& a, Index rows, Index depth)
      : a_(a),
        in_place_(a.dtype == Dtype::kFloat32 && a.stride[1] == 1),
        pitch_(padded(depth) + 16),
        copy_(in_place_ ? 0 : padded(rows) * pitch_, Floats::kUninitialised) {}

  Rows read(int threads, Index row, Index rows, Index first, Index depth) const {
    if (in_place_) return {a_.at<float>(a_.offset(row, first)), a_.stride[0]};
    constexpr Index kBand = 64;
    parallel_for(ceil_div(rows, kBand), threads, [&](Index band) {
      const Index top = band * kBand;
      read_block(a_, row + top, std::min(kBand, rows - top), first, depth, {copy_ + top * pitch_, pitch_});
    });
    return {copy_, pitch_};
  }

 private:
  const Tensor& a_;
  const bool in_place_;
  const Index pitch_;
  const Floats copy_;
};

// The right factor's block as panels of [depth, kTileColumns].
class RightBlock {
 public:
  RightBlock(const Tensor& b, Index first, Index depth, Index column, Index columns)
      : size_(padded(depth) * kTileColumns), panels_(ceil_div(columns, kTileColumns) * size_, Floats::kUninitialised) {
    const Index band = b.stride[1] == 1 ? 16 : depth;  // so that whole cache lines are used while they are at hand
    for (Index k = 0; k < depth; k += band) {
      if (k + 2 * band <= depth) prefetch_rows(b, b.offset(first + k + band, column), b.stride[0], band, columns);
      for (Index c = 0; c < columns; c += kTileColumns) {
        read_block(b, first + k, std::min(band, depth - k), column + c, std::min(kTileColumns, columns - c),
                   {panel(c)[k], kTileColumns});
      }
    }
  }
  Rows panel(Index column) const { return {panels_ + column / kTileColumns * size_, kTileColumns}; }

 private:
  const Index size_;
  const Floats panels_;
};

// c [M, N] = a [M, K] b [K, N] + bias [N]
inline void matmul(int threads, const Tensor& a, const Tensor& b, const Tensor& bias, const Tensor& c) {
  const Index M = a.size[0], K = a.size[1], N = b.size[1];
  threads = threads_for(M * K * N / 32, threads);
  const Index block_depth = ceil_div(K, ceil_div(K, kBlockDepth)), block_rows = ceil_div(M, ceil_div(M, kBlockRows));
  const Index widest = std::clamp<Index>(kBlockFloats / block_depth, kTileColumns, 512) / kTileColumns * kTileColumns;
  const Index across = ceil_div(N, widest), panels = ceil_div(N, kTileColumns);
  // Rows are shared out too where the column blocks are few, though each share packs its block again.
  const Index shares =
      across % threads == 0 || across >= 8 * threads ? 1 : std::min<Index>(threads, ceil_div(block_rows, 48));

  const LeftBlock left_block(a, block_rows, block_depth);
  const Floats offsets = read_parameter(bias, N);
  const bool sums_in_c = c.dtype == Dtype::kFloat32 || block_depth == K;
  const Floats wide_sums(sums_in_c ? 0 : block_rows * N, Floats::kUninitialised);

  for (Index top = 0; top < M; top += block_rows) {
    const Index rows = std::min(block_rows, M - top), tiles = ceil_div(rows, kTileRows);
    const Tensor sums = sums_in_c ? c : matrix(wide_sums, rows, N, N);
    const Index sums_top = sums_in_c ? top : 0;
    for (Index first = 0; first < K; first += block_depth) {
      const Index depth = std::min(block_depth, K - first);
      const bool is_last = first + depth == K;
      const Rows left = left_block.read(threads, top, rows, first, depth);
      parallel_for(across * shares, threads, [&](Index task) {
        const Index block = task / shares, share = task % shares, column = panels * block / across * kTileColumns;
        const Index columns = std::min(panels * (block + 1) / across * kTileColumns, N) - column;
        const RightBlock right(b, first, depth, column, columns);
        const Floats scratch(kTileRows * padded(columns), Floats::kUninitialised);
        const bool direct = c.dtype == Dtype::kFloat32 && columns % kLanes == 0;

        for (Index tile = tiles * share / shares; tile < tiles * (share + 1) / shares; ++tile) {
          const Index row = tile * kTileRows, height = std::min<Index>(kTileRows, rows - row);
          const Index in_c = c.offset(top + row, column), in_sums = sums.offset(sums_top + row, column);
          const Rows result = direct ? Rows{c.at<float>(in_c), N} : Rows{scratch, padded(columns)};
          if (!direct && first > 0) read_rows(sums, in_sums, N, height, columns, result.data, result.pitch);
          for (Index i = 0; i < columns; i += kTileColumns) {
            const Index width = std::min(kTileColumns, columns - i);
            const Rows part = {result.data + i, result.pitch};
            const Addend addend = first > 0 ? plus(part) : bias.present() ? plus({offsets + column + i, 0}) : Addend{};
            for (Index r = 0; r < height; ++r) __builtin_prefetch(part[r] + width - 1, 1);
            product(height, width, depth, {left[row], left.pitch, 1}, right.panel(i), part, addend);
          }
          if (!direct)
            write_rows(is_last ? c : sums, is_last ? in_c : in_sums, N, height, columns, result.data, result.pitch);
        }
      });
    }
  }
}

}  // namespace mamba2::MAMBA2_ISA
