// The scan's sizes, its layouts in global memory and the walk over them. The launcher's tiling.py mirrors this.
//
// Axes: b batch, c chunk, g group, r head in the group, h = (g r), l token in the chunk, p headdim, n d_state.
#pragma once

#include "common/common.h"

namespace mamba2 {

constexpr int64_t kTile = 4096;  // floats in one working tile

struct Geometry {
  int64_t batch, length, heads, headdim, groups, d_state;
  int64_t chunk, chunks;             // tokens in a chunk, and chunks in a row
  int64_t steps;                     // positions in a row of dt, at least `length`
  int64_t dtype, operand_dtype;      // of the activations, and of what the matrix products take and give
  int64_t group_heads, group_width;  // r, and r * p
  int64_t head_rows;  // of a [l p] tile: a multiple of 8, so that each piece starts on a block of the per-token terms
  int64_t run_heads;  // how many heads' per-token terms change between [l h] and [h l] together
};

// Of an activation [b T h p] or [b T g n], whose last axis is dense.
struct Strides {
  int64_t batch, token, head;
};

// One chunk of one row. Its methods give the offset of one of its tokens in each layout.
struct Chunk {
  const Geometry& shape;
  int64_t index, batch, first, tokens;  // `tokens` is less than shape.chunk in a row's last chunk

  __aicore__ inline Chunk(const Geometry& geometry, int64_t number)
      : Chunk(geometry, number / geometry.chunks, number % geometry.chunks) {}
  __aicore__ inline Chunk(const Geometry& geometry, int64_t row, int64_t number_in_row)
      : shape(geometry),
        index(row * shape.chunks + number_in_row),
        batch(row),
        first(number_in_row * shape.chunk),
        tokens(least(shape.chunk, shape.length - first)) {}

  __aicore__ inline int64_t in_activation(const Strides& strides, int64_t head, int64_t token) const {
    return batch * strides.batch + (first + token) * strides.token + head * strides.head;
  }
  // [b T count width]
  __aicore__ inline int64_t in_result(int64_t count, int64_t width, int64_t head, int64_t token) const {
    return ((batch * shape.length + first + token) * count + head) * width;
  }
  // [b steps h]
  __aicore__ inline int64_t in_steps(int64_t head) const { return (batch * shape.steps + first) * shape.heads + head; }
  // [b c h]
  __aicore__ inline int64_t of_head(int64_t head) const { return index * shape.heads + head; }
};

// One head in one chunk, for the loop over its tokens.
struct Head {
  const Chunk& chunk;
  int64_t index, in_heads, in_groups;

  __aicore__ inline Head(const Chunk& of, int64_t head) : chunk(of), index(head) {
    const Geometry& shape = chunk.shape;
    const int64_t group = chunk.index * shape.groups + head / shape.group_heads;
    in_heads = chunk.of_head(head) * shape.chunk * shape.headdim;
    in_groups = group * shape.chunk * shape.group_width + head % shape.group_heads * shape.headdim;
  }
  // [b c h l p]
  __aicore__ inline int64_t by_head(int64_t token) const { return in_heads + token * chunk.shape.headdim; }
  // [b c g l r p]
  __aicore__ inline int64_t by_group(int64_t token) const { return in_groups + token * chunk.shape.group_width; }
};

// Visits this core's share of [b c h] in runs of neighbouring heads of one chunk.
struct HeadRuns {
  const Geometry& shape;
  Range rest, heads{0, 0};
  int64_t chunk = 0;

  __aicore__ inline explicit HeadRuns(const Geometry& geometry)
      : shape(geometry), rest(share_of(shape.batch * shape.chunks * shape.heads)) {}
  __aicore__ inline bool next() {
    chunk = rest.begin / shape.heads;
    heads.begin = rest.begin % shape.heads;
    heads.end = least(heads.begin + least(rest.size(), shape.run_heads), shape.heads);
    rest.begin += heads.size();
    return heads.size() > 0;
  }
};

// Visits this core's share of [b c g l n] in blocks of rows.
struct GroupBlocks {
  const Geometry& shape;
  int64_t block_rows, blocks;
  Range rest, rows{0, 0};
  int64_t chunk = 0, group = 0;

  __aicore__ inline GroupBlocks(const Geometry& geometry, int64_t most_rows)
      : shape(geometry),
        block_rows(most_rows),
        blocks(ceil_div(shape.chunk, most_rows)),
        rest(share_of(shape.batch * shape.chunks * shape.groups * blocks)) {}
  __aicore__ inline bool next() {
    chunk = rest.begin / blocks / shape.groups;
    group = rest.begin / blocks % shape.groups;
    rows.begin = rest.begin % blocks * block_rows;
    rows.end = least(rows.begin + block_rows, shape.chunk);
    return rest.begin++ < rest.end;
  }
  __aicore__ inline int64_t offset() const {
    return ((chunk * shape.groups + group) * shape.chunk + rows.begin) * shape.d_state;
  }
};

}  // namespace mamba2
