// What scales a head's tokens: four numbers per token, which `scan_pack` writes as fp32 [b c h term l].
#pragma once

#include "scan/geometry.h"

namespace mamba2 {

enum Term : int64_t {
  kStep,       // dt
  kLogDecay,   // dt * A, or kForget at a document's first token
  kToEnd,      // the decay from the token to the chunk's last
  kFromStart,  // the decay from the entering state to the token; at l = chunk - 1, always that of the whole chunk
  kTerms,
};

// Its exp is 0. Unlike -inf, it can be multiplied by a mask's 0.
constexpr float kForget = -1e30f;

__aicore__ inline int64_t term_offset(const Geometry& shape, int64_t head_chunk, Term term) {
  return (head_chunk * kTerms + term) * shape.chunk;
}

// The terms of one head in one chunk.
struct HeadTerms {
  const Geometry& shape;
  Tile values, room;

  __aicore__ inline explicit HeadTerms(const Geometry& geometry)
      : shape(geometry), values(allocate(kTerms, shape.chunk)), room(allocate_spread(shape.chunk)) {}

  __aicore__ inline void load(Reader& reader, GM_ADDR terms, int64_t head_chunk) const {
    reader.load(values, {terms, kFloat32}, term_offset(shape, head_chunk, kStep), shape.chunk);
  }
  // As an operand of a [l p] tile whose tokens start at `first`.
  __aicore__ inline Spread of(Term term, const Tile& tile, int64_t first) const {
    return spread(room, values.row(term).part(first, tile.rows));
  }
};

}  // namespace mamba2
