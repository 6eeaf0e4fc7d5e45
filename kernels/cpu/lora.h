// A low-rank adapter's share of a projection.
#pragma once

#include "linear.h"

namespace mamba2::MAMBA2_ISA {

// y [R, O] = base + narrow [R, rank] up [rank, O], on the calling thread. base may be absent, or y itself.
inline void add_widened(const float* narrow, const Tensor& up, const Tensor& base, const Tensor& y) {
  constexpr Index kColumns = 512, kRows = 8 * kTileRows;
  const Index rows = y.size[0], rank = up.size[0], outputs = up.size[1];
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

// y [R, O] = base + (x [R, I] down^T) up, with down [rank, I], on the calling thread.
inline void add_low_rank(const Tensor& x, const Tensor& down, const Tensor& up, const Tensor& base, const Tensor& y) {
  const Index rows = x.size[0], rank = down.size[0];
  const Floats narrow(rows * rank, Floats::kUninitialised);
  linear_fwd(1, x, down, {}, matrix(narrow, rows, rank, rank));
  add_widened(narrow, up, base, y);
}

// Threads share out many rows. For a few they share out the ranks and then the outputs, so that each reads its own
// part of the adapter, and a row's result depends neither on the other rows nor on the threads.
inline void low_rank(int threads, const Tensor& x, const Tensor& down, const Tensor& up, const Tensor& base,
                     const Tensor& y) {
  const Index rows = x.size[0], rank = down.size[0], outputs = up.size[1];
  threads = threads_for(rows * rank * (x.size[1] + outputs), threads);
  if (rows > kMostMatvecRows) {
    return parallel_ranges(rows, threads, threads, [&](Index, Index first, Index last) {
      const auto own = [&](const Tensor& all) { return all.narrowed(0, first, last - first); };
      add_low_rank(own(x), down, up, own(base), own(y));
    });
  }
  const Floats narrow(rows * rank, Floats::kUninitialised);
  linear_fwd(threads, x, down, {}, matrix(narrow, rows, rank, rank));
  parallel_ranges(ceil_div(outputs, kTileColumns), threads, threads, [&](Index, Index first, Index last) {
    const auto own = [&](const Tensor& all) {
      return all.narrowed(1, first * kTileColumns, std::min(last * kTileColumns, outputs) - first * kTileColumns);
    };
    add_widened(narrow, own(up), own(base), own(y));
  });
}

// Of several adapters that lie side by side, the ranks of one and the rows that have chosen it.
struct AdapterRows {
  Index first, rank;
  std::vector<Index> rows;
};

// y [R, O] += each row's own adapter. owners [rank] has the id of each rank's, and id_of(row) that of a row's.
template <class IdOf>
void add_own_low_rank(int threads, const Tensor& x, const Tensor& down, const Tensor& up, const Tensor& owners,
                      const IdOf& id_of, const Tensor& y) {
  std::vector<AdapterRows> chosen;
  bool are_apart = true;  // no two of them write the same rows
  for (Index first = 0, last = 0; first < owners.size[0]; first = last) {
    while (last < owners.size[0] && owners.integer(last) == owners.integer(first)) ++last;
    are_apart &= !first || owners.integer(first) > owners.integer(first - 1);
    AdapterRows adapter{first, last - first, {}};
    for (Index row = 0; row < x.size[0]; ++row) {
      if (id_of(row) == owners.integer(first)) adapter.rows.push_back(row);
    }
    if (!adapter.rows.empty()) chosen.push_back(std::move(adapter));
  }
  const Index inputs = x.size[1], outputs = y.size[1], count = chosen.size();
  // A decoded token's time goes to reading its adapter, so threads share out the adapters if there are enough.
  const bool by_adapter = are_apart && count >= threads && x.size[0] <= count * kMostMatvecRows;
  const auto add = [&](Index number) {
    const AdapterRows& adapter = chosen[number];
    const Index rows = adapter.rows.size();
    const Floats scratch(rows * (padded(inputs) + padded(outputs)), Floats::kUninitialised);
    const Rows own_x = {scratch, padded(inputs)}, own_y = {own_x[rows], padded(outputs)};
    for (Index r = 0; r < rows; ++r) {
      read(x, x.offset(adapter.rows[r]), inputs, own_x[r]);
      read(y, y.offset(adapter.rows[r]), outputs, own_y[r]);
    }
    const Tensor sums = matrix(own_y.data, rows, outputs, own_y.pitch);
    low_rank(by_adapter ? 1 : threads, matrix(own_x.data, rows, inputs, own_x.pitch),
             down.narrowed(0, adapter.first, adapter.rank), up.narrowed(0, adapter.first, adapter.rank), sums, sums);
    for (Index r = 0; r < rows; ++r) write(y, y.offset(adapter.rows[r]), outputs, own_y[r]);
  };
  if (by_adapter) return parallel_for(count, threads, add);
  for (Index number = 0; number < count; ++number) add(number);
}

// ids [R], owners [rank] and gains [ids, O] are absent for a single adapter.
inline void lora(int threads, const Tensor& x, const Tensor& down, const Tensor& up, const Tensor& base,
                 const Tensor& ids, const Tensor& owners, const Tensor& gains, const Tensor& y) {
  if (!ids.present()) return low_rank(threads, x, down, up, base, y);
  const Index outputs = y.size[1], pitch = padded(outputs);
  for (Index row = 0; gains.present() && row < ids.size[0]; ++row) {
    if (ids.integer(row) < 0 || ids.integer(row) >= gains.size[0]) {
      throw std::invalid_argument("an adapter's id is out of range");
    }
  }
  parallel_rows(y, 2 * pitch, threads, [&](Index row, float* values) {
    read(base, base.offset(row), outputs, values);
    if (gains.present()) {
      read(gains, gains.offset(ids.integer(row)), outputs, values + pitch);
      for (Index i = 0; i < outputs; i += kLanes) store(values + i, load(values + i) * load(values + pitch + i));
    }
    write(y, y.offset(row), outputs, values);
  });
  add_own_low_rank(threads, x, down, up, owners, [&](Index row) { return ids.integer(row); }, y);
}

}  // namespace mamba2::MAMBA2_ISA
