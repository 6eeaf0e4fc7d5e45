// A low-rank adapter's share of a projection.
#pragma once

#include "linear.h"

namespace mamba2::MAMBA2_ISA {

// y [R, O] = base + (x [R, I] down^T) up, with down [rank, I] and up [rank, O], on the calling thread.
// base may be absent, or y itself.
inline void add_low_rank(const Tensor& x, const Tensor& down, const Tensor& up, const Tensor& base, const Tensor& y) {
  constexpr Index kColumns = 512, kRows = 8 * kTileRows;
  const Index rows = x.size[0], rank = down.size[0], outputs = up.size[1];
  const Floats narrow(rows * rank, Floats::kUninitialised);
  linear_fwd(1, x, down, {}, matrix(narrow, rows, rank, rank));
  const Floats scratch((std::min(rows, kRows) + rank) * kColumns, Floats::kUninitialised);
  const Rows copy = {scratch, kColumns}, sums = {copy[rank], kColumns};
  for (Index first = 0; first < outputs; first += kColumns) {
    const Index count = std::min(kColumns, outputs - first);
    const bool in_place = is_vectors(up, count);
    const Rows right = in_place ? Rows{up.at<float>(up.offset(0, first)), up.stride[0]} : copy;
    if (in_place) {
      prefetch_rows(up, up.offset(0, first), up.stride[0], rank, count);
    } else {
      read_rows(up, up.offset(0, first), up.stride[0], rank, count, copy.data, kColumns);
    }
    for (Index top = 0; top < rows; top += kRows) {
      const Index height = std::min(kRows, rows - top);
      if (base.present()) read_rows(base, base.offset(top, first), base.stride[0], height, count, sums.data, kColumns);
      gemm(height, count, rank, {narrow + top * rank, rank, 1}, right, sums, base.present() ? plus(sums) : Addend{});
      write_rows(y, y.offset(top, first), y.stride[0], height, count, sums.data, kColumns);
    }
  }
}

// Threads share out many rows. For a few they share out the ranks, so that each reads its own part of the adapter.
inline void lora(int threads, const Tensor& x, const Tensor& down, const Tensor& up, const Tensor& base,
                 const Tensor& y) {
  const Index rows = x.size[0], rank = down.size[0], outputs = up.size[1], pitch = padded(outputs);
  threads = threads_for(rows * rank * (x.size[1] + outputs), threads);
  if (rows > 4) {
    return parallel_ranges(rows, threads, threads, [&](Index, Index first, Index last) {
      const auto own = [&](const Tensor& all) { return all.narrowed(0, first, last - first); };
      add_low_rank(own(x), down, up, own(base), own(y));
    });
  }
  const Index parts = std::min<Index>(threads, ceil_div(rank, 4));
  PartialSums sums(parts, rows * pitch);
  parallel_ranges(rank, parts, threads, [&](Index part, Index first, Index last) {
    add_low_rank(x, down.narrowed(0, first, last - first), up.narrowed(0, first, last - first), part ? Tensor{} : base,
                 matrix(sums[part], rows, outputs, pitch));
  });
  write_rows(y, 0, y.stride[0], rows, outputs, sums.total(), pitch);
}

}  // namespace mamba2::MAMBA2_ISA
