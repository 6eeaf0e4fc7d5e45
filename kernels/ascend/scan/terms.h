// What scales a head's tokens: four numbers per token, which `scan_pack` writes as fp32 [b c h term l], and D.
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
  // As an operand of a [l p] tile that holds these tokens.
  __aicore__ inline Tile of(Term term, const Range& tokens) const {
    return spread(room, values.row(term).columns(tokens.begin, tokens.size()));
  }
};

struct SkipLayout {
  int64_t dtype, width;  // D is [h width], with one value or headdim values per head
};

// D, the weight of x itself in y.
struct Skip {
  Global D;
  Tile values, room;

  __aicore__ inline Skip(GM_ADDR address, const SkipLayout& layout)
      : D{address, layout.dtype}, values(allocate(1, greatest(layout.width, 1))), room(allocate_spread(1)) {}

  // As an operand of a [l p] tile.
  __aicore__ inline Tile load(Reader& reader, int64_t head) const {
    if (!D.present()) return values;
    reader.load(values, D, head * values.cols);
    if (values.cols > 1) return every_row(values);
    return {spread(room, values).data, 1, kBlock, 0, Layout::kSpread};
  }
};

}  // namespace mamba2
