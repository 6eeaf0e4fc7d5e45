// One decoded token of a hybrid's attention, for rows that each have their own keys and values.
#pragma once

#include "parallel.h"

namespace mamba2::MAMBA2_ISA {

// Keys are taken in spans of a fixed length, so that a row's result depends neither on other rows nor on the threads.
constexpr Index kKeySpan = 128;

// What one query gets from one span: its highest score, its weights' sum relative to that, and its weighted values.
struct SpanResult {
  static Index size(Index head_dim) { return kLanes + padded(head_dim); }
  float& highest() const { return data[0]; }
  float& total() const { return data[1]; }
  float* values() const { return data + kLanes; }
  float* data;
};

// queries [count, padded(head_dim)] against `length` keys of `held` from `first` on, for one head of keys.
inline void attend_span(const float* queries, Index count, const Tensor& held, Index head, Index first, Index length,
                        float scale, float* results) {
  const Index head_dim = held.size[3], pitch = padded(head_dim);
  const Floats scratch(length * pitch + count * kKeySpan, Floats::kUninitialised);
  float *const rows = scratch, *const all_weights = rows + length * pitch;
  read_rows(held, held.offset(0, head, first), held.stride[2], length, head_dim, rows, pitch);
  prefetch_rows(held, held.offset(1, head, first), held.stride[2], length, head_dim);
  for (Index q = 0; q < count; ++q) {
    const SpanResult result{results + q * SpanResult::size(head_dim)};
    float* const weights = all_weights + q * kKeySpan;
    float highest = -INFINITY;
    for (Index t = 0; t < length; ++t) {
      weights[t] = dot(queries + q * pitch, rows + t * pitch, pitch) * scale;
      highest = std::max(highest, weights[t]);
    }
    std::fill(weights + length, weights + padded(length), -INFINITY);
    Vec totals = {};
    for (Index t = 0; t < length; t += kLanes) {
      store(weights + t, exp(load(weights + t) - highest));
      totals += load(weights + t);
    }
    result.highest() = highest, result.total() = sum(totals);
  }
  read_rows(held, held.offset(1, head, first), held.stride[2], length, head_dim, rows, pitch);
  for (Index q = 0; q < count; ++q) {
    const float* weights = all_weights + q * kKeySpan;
    for (Index i = 0; i < pitch; i += kLanes) {
      Vec totals[4] = {};
      Index t = 0;
      for (; t + 4 <= length; t += 4) {
        MAMBA2_UNROLL
        for (int j = 0; j < 4; ++j) totals[j] += load(rows + (t + j) * pitch + i) * weights[t + j];
      }
      for (; t < length; ++t) totals[0] += load(rows + t * pitch + i) * weights[t];
      const SpanResult result{results + q * SpanResult::size(head_dim)};
      store(result.values() + i, (totals[0] + totals[1]) + (totals[2] + totals[3]));
    }
  }
}

// One query's output, in the place of its first span's values. Its spans lie `spacing` apart.
inline const float* join_spans(float* first, Index spans, Index spacing, Index head_dim) {
  float highest = -INFINITY, total = 0, *const output = SpanResult{first}.values();
  for (Index s = 0; s < spans; ++s) highest = std::max(highest, SpanResult{first + s * spacing}.highest());
  for (Index s = 0; s < spans; ++s) {
    const SpanResult span{first + s * spacing};
    const float share = exp(splat(span.highest() - highest))[0];
    total += share * span.total();
    for (Index i = 0; i < head_dim; i += kLanes) {
      store(output + i, load(span.values() + i) * share + (s ? load(output + i) : Vec{}));
    }
  }
  for (Index i = 0; i < head_dim; i += kLanes) store(output + i, load(output + i) / total);
  return output;
}

// Arguments: query [B, H, D], key and value [B, G, D], how many tokens each row holds (int32 [B]), the scores' scale,
// each row's keys and values [2, G, capacity, D], which get the new ones, and the output [B, H, D].
inline void attend(int threads, const Tensor* args, size_t count) {
  const Tensor &query = args[0], &lengths = args[3], &y = args[count - 1], *held = args + 5;
  const Index batch = query.size[0], groups = args[1].size[1], head_dim = query.size[2], pitch = padded(head_dim);
  if (count != static_cast<size_t>(batch) + 6) throw std::invalid_argument("wrong number of kernel arguments");
  std::vector<Index> starts(batch + 1);  // of each row's tasks, which are [G, spans]
  Index keys = 0;
  for (Index b = 0; b < batch; ++b) {
    const Index length = lengths.integer(b);
    if (length < 0 || length >= held[b].size[2] || !has_shape(held[b], {2, groups, held[b].size[2], head_dim}) ||
        !held[b].is_contiguous()) {
      throw std::invalid_argument("a row's keys and values have no room for its token");
    }
    starts[b + 1] = starts[b] + groups * ceil_div(length + 1, kKeySpan);
    keys += length + 1;
  }

  const Index heads = query.size[1], sharing = heads / groups, spacing = sharing * SpanResult::size(head_dim);
  const Floats queries(batch * heads * pitch, Floats::kUninitialised), token(groups * pitch, Floats::kUninitialised);
  for (Index b = 0; b < batch; ++b) {
    read_rows(query, query.offset(b), query.stride[1], heads, head_dim, queries + b * heads * pitch, pitch);
    for (Index part = 0; part < 2; ++part) {
      const Tensor& given = args[1 + part];
      read_rows(given, given.offset(b), given.stride[1], groups, head_dim, token, pitch);
      write_rows(held[b], held[b].offset(part, 0, lengths.integer(b)), held[b].stride[1], groups, head_dim, token,
                 pitch);
    }
  }
  const Floats results(starts[batch] * spacing, Floats::kUninitialised);
  parallel_for(starts[batch], threads_for(keys * heads * head_dim / 4, threads), [&](Index task) {
    const Index b = std::upper_bound(starts.begin(), starts.end(), task) - starts.begin() - 1;
    const Index spans = (starts[b + 1] - starts[b]) / groups, group = (task - starts[b]) / spans;
    const Index first = (task - starts[b]) % spans * kKeySpan;
    attend_span(queries + (b * heads + group * sharing) * pitch, sharing, held[b], group, first,
                std::min(kKeySpan, lengths.integer(b) + 1 - first), args[4].number, results + task * spacing);
  });
  for (Index b = 0; b < batch; ++b) {
    const Index spans = (starts[b + 1] - starts[b]) / groups;
    for (Index h = 0; h < heads; ++h) {
      float* first = results + (starts[b] + h / sharing * spans) * spacing + h % sharing * SpanResult::size(head_dim);
      write(y, y.offset(b, h), head_dim, join_spans(first, spans, spacing, head_dim));
    }
  }
}

}  // namespace mamba2::MAMBA2_ISA
