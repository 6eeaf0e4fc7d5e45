// A low-rank adapter's share of a projection.
#pragma once

#include "linear.h"

namespace mamba2::MAMBA2_ISA {

// y [R, O] = base + (x [R, I] down^T) up, with down [rank, I] and up [rank, O]. y may be `base` itself.
inline void lora(int threads, const Tensor& x, const Tensor& down, const Tensor& up, const Tensor& base,
                 const Tensor& y) {
  constexpr Index kColumns = 512, kRows = 8 * kTileRows;
  const Index rows = x.size[0], rank = down.size[0], outputs = up.size[1], across = ceil_div(outputs, kColumns);
  const Floats narrow(rows * rank, Floats::kUninitialised);
  const Index shares = rows > kRows ? threads : 1;  // the product is too narrow to share out by its columns
  parallel_ranges(rows, shares, threads, [&](Index, Index first, Index last) {
    linear_fwd(shares > 1 ? 1 : threads, x.narrowed(0, first, last - first), down, {},
               matrix(narrow + first * rank, last - first, rank, rank));
  });
  parallel_for(ceil_div(rows, kRows) * across, threads_for(rows * outputs * rank / 2, threads), [&](Index task) {
    const Index top = task / across * kRows, height = std::min(kRows, rows - top);
    const Index first = task % across * kColumns, count = std::min(kColumns, outputs - first);
    const bool in_place = is_vectors(up, count);
    const Floats scratch((height + (in_place ? 0 : rank)) * kColumns, Floats::kUninitialised);
    const Rows sums = {scratch, kColumns};
    const Rows right = in_place ? Rows{up.at<float>(up.offset(0, first)), up.stride[0]} : Rows{sums[height], kColumns};
    if (in_place) {
      prefetch_rows(up, up.offset(0, first), up.stride[0], rank, count);
    } else {
      read_rows(up, up.offset(0, first), up.stride[0], rank, count, right.data, kColumns);
    }
    read_rows(base, base.offset(top, first), base.stride[0], height, count, sums.data, kColumns);
    gemm(height, count, rank, {narrow + top * rank, rank, 1}, right, sums, plus(sums));
    write_rows(y, y.offset(top, first), y.stride[0], height, count, sums.data, kColumns);
  });
}

}  // namespace mamba2::MAMBA2_ISA
