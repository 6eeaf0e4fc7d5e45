// Loops over threads. What a task computes depends on its number alone, so results repeat bit for bit.
#pragma once

#include "rows.h"

namespace mamba2::MAMBA2_ISA {

template <class Body>
void call_task(const void* body, Index task) {
  (*static_cast<const Body*>(body))(task);
}

template <class Body>
void parallel_for(Index count, int threads, const Body& body) {
  run_tasks(count, threads, call_task<Body>, &body);
}

// How many threads are worth waking for this many elements.
inline int threads_for(Index elements, int threads) { return elements < 8192 ? 1 : threads; }

// body(part, first, last) for `parts` even shares of [0, count).
template <class Body>
void parallel_ranges(Index count, Index parts, int threads, const Body& body) {
  parts = std::min(parts, count);
  parallel_for(parts, threads, [&](Index part) { body(part, count * part / parts, count * (part + 1) / parts); });
}

// body(row, scratch) for each row of a tensor [R, W]. Each thread has `scratch_floats` of its own.
template <class Body>
void parallel_rows(const Tensor& rows, Index scratch_floats, int threads, const Body& body) {
  threads = threads_for(rows.size[0] * rows.size[1], threads);
  parallel_ranges(rows.size[0], threads, threads, [&](Index, Index first, Index last) {
    const Floats scratch(scratch_floats, Floats::kUninitialised);
    for (Index row = first; row < last; ++row) body(row, static_cast<float*>(scratch));
  });
}

// One row of sums for each part of a parallel loop, added up in a fixed order.
class PartialSums {
 public:
  PartialSums(Index parts, Index count) : parts_(parts), pitch_(round_up(count, 16)), sums_(parts * pitch_) {}
  float* operator[](Index part) const { return sums_ + part * pitch_; }

  float* total() {
    for (; parts_ > 1; --parts_) {
      for (Index i = 0; i < pitch_; i += kLanes) add_to(sums_ + i, load((*this)[parts_ - 1] + i));
    }
    return sums_;
  }

 private:
  Index parts_, pitch_;
  Floats sums_;
};

}  // namespace mamba2::MAMBA2_ISA
