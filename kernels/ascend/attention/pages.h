// Sequences whose keys and values lie in pages. Their lengths are read here, so a graph needs no update for them.
#pragma once

#include "common/common.h"

namespace mamba2 {

constexpr int32_t kSpan = 512;  // how many of a context's keys are weighed at once

struct Paging {
  int64_t tokens, sequences, decodes;
  int64_t groups, sharing, head_dim;  // `sharing` heads of queries read each head of keys
  int64_t pages, page_size, width;    // `width` pages at most to a sequence
  int64_t spans;                      // at most, to a context
  int64_t stepwise;  // each token is a decoded one. Otherwise those are the first sequences' only tokens
};

// Of an activation [token head d].
struct HeadStrides {
  int64_t token, head;
};

// A decoded token, and how many keys come before its own. One that is idle has no context and does not exist.
struct Decode {
  int64_t sequence, token, context;
  bool exists;
};

// Nothing on the host has seen these numbers, so each is kept within the tensors that it indexes.
struct Sequences {
  const Paging& shape;
  GM_ADDR block_tables;
  GM_ADDR context_lens;
  GM_ADDR cu_seqlens;

  __aicore__ inline int64_t start(int64_t sequence) const {
    return clamp(read_int(cu_seqlens, sequence), 0, shape.tokens);
  }
  __aicore__ inline Range tokens(int64_t sequence) const { return {start(sequence), start(sequence + 1)}; }
  __aicore__ inline int64_t context(int64_t sequence) const {
    return clamp(read_int(context_lens, sequence), 0, shape.width * shape.page_size);
  }
  __aicore__ inline Decode decode(int64_t number) const {
    int64_t sequence = shape.stepwise ? 0 : number;
    while (shape.stepwise && sequence + 1 < shape.sequences && start(sequence + 1) <= number) ++sequence;
    const Range own = tokens(sequence);
    const int64_t token = shape.stepwise ? number : own.begin;
    if (token < own.begin || token >= own.end) return {sequence, token, 0, false};
    return {sequence, token, least(context(sequence) + token - own.begin, shape.width * shape.page_size), true};
  }
  // The offset in a cache [page g place d].
  __aicore__ inline int64_t place(int64_t sequence, int64_t group, int64_t position) const {
    const int64_t column = least(position / shape.page_size, shape.width - 1);
    const int64_t page = clamp(read_int(block_tables, sequence * shape.width + column), 0, shape.pages - 1);
    return ((page * shape.groups + group) * shape.page_size + position % shape.page_size) * shape.head_dim;
  }
};

// What the spans of keys leave, in fp32, each for up to `height` queries.
struct Parts {
  // [span 2 query 8]: the highest score, and the weights' sum relative to it. Each fills a block, like a `Spread`.
  GM_ADDR statistics;
  GM_ADDR values;  // [span query d], weighted
  int64_t height, head_dim;

  __aicore__ inline int64_t highest_at(int64_t span, int64_t row) const { return (2 * span * height + row) * kBlock; }
  __aicore__ inline int64_t values_at(int64_t span, int64_t row) const { return (span * height + row) * head_dim; }
};

// Decoded tokens leave the parts of all spans, as [decode g span].
__aicore__ inline int64_t first_part(const Paging& shape, int64_t decode, int64_t group) {
  return (decode * shape.groups + group) * shape.spans;
}

// Some queries' attention to the spans so far. In the single rows, each query has a block of equal values.
struct Attended {
  Tile highest, total, sum;

  // `blocks` has four rows, with room for `highest` in each, and `work` has room for `sum`.
  __aicore__ inline void join(Reader& reader, const Parts& parts, int64_t span, int64_t row, const Tile& blocks,
                              const Tile& work) const {
    const Tile all{{blocks.data, 4, highest.cols, blocks.pitch}}, values = work.like(sum);
    const Tile kept = all.row(0), added = all.row(1), span_total = all.row(2), span_highest = all.row(3);
    reader.load(span_highest, {parts.statistics, kFloat32}, parts.highest_at(span, row));
    reader.load(span_total, {parts.statistics, kFloat32}, parts.highest_at(span, parts.height + row));
    reader.load(values, {parts.values, kFloat32}, parts.values_at(span, row), parts.head_dim);
    copy(kept, highest);
    maximum(highest, highest, span_highest);
    sub(kept, kept, highest);
    sub(added, span_highest, highest);
    exponential(all.slice(0, 2), all.slice(0, 2));
    mul(total, total, kept);
    mul_add(total, span_total, added);
    mul(sum, sum, Spread{kept.data});
    mul_add(sum, values, Spread{added.data});
  }

  // The output, after which nothing more can join.
  __aicore__ inline const Tile& normalised() const {
    fill(highest, 1.0f);
    divide(highest, highest, total);
    mul(sum, sum, Spread{highest.data});
    return sum;
  }
};

}  // namespace mamba2
