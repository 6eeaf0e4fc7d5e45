// Finds the per-token terms of one head, for several chunks at once.
#pragma once

#include "fused_scan/layout.h"
#include "scan/transpose.h"

namespace mamba2 {

constexpr int32_t kRun = 8;  // chunks at once: their high and low parts are the 16 columns of one running sum

// Any ids [b T], of one or two 32-bit words each. A document starts where the id changes, and so never a row.
struct Documents {
  GM_ADDR ids;  // may be absent
  int32_t words;
};

template <class T>
class Decays {
 public:
  __aicore__ inline Decays(const Geometry& shape, GM_ADDR dt, GM_ADDR dacs, const Documents& documents)
      : shape_(shape),
        dt_(dt),
        dacs_(dacs),
        documents_(documents),
        terms_(allocate(kTerms * kRun, kChunk)),
        by_token_(allocate(kChunk, 2 * kRun)),
        room_(allocate_spread(2 * kRun)),
        to_tokens_(allocate(kChunk, 2 * kRun), terms_.slice(0, 2 * kRun), 2 * kRun),
        to_chunks_(allocate(kChunk, 2 * kRun), by_token_, kChunk),
        to_words_(allocate(2, kChunk), {terms_.data, kChunk, documents.words, documents.words}, kChunk) {}

  // [chunk of the run, l]
  __aicore__ inline Tile of(int64_t term) const {
    return terms_.shaped(kTerms * kRun, kChunk).slice(term * kRun, kRun);
  }

  // `rate` is the head's A, as an operand. `work` is a tile.
  __aicore__ inline void compute(Reader& reader, const Tile& work, const Spread& rate, int64_t batch, int64_t head,
                                 int64_t first_chunk) const {
    const int64_t first = first_chunk * kChunk, tokens = least(kRun * kChunk, shape_.length - first);
    const Tile high = flat(kHigh), low = flat(kOutput), step = flat(kWritten), from_start = flat(kFromStart);
    if (tokens < kRun * kChunk) fill(terms_, 0.0f);
    for (Steps part({0, tokens}, kStaged<T> / kBlock); part.next();) {
      const int64_t offset = (batch * shape_.steps + first + part.begin) * shape_.heads + head;
      reader.load_column(step.part(part.begin, part.size()), dt_, offset, shape_.heads);
      reader.load_column(from_start.part(part.begin, part.size()), dacs_, offset, shape_.heads);
    }
    mul(low, step, rate);
    const bool packed = documents_.ids != nullptr;
    if (packed) cut_at_documents(reader, work, batch * shape_.length + first, first == 0, tokens);
    maximum(low, low, kForget);

    constexpr float kRounder = 49152.0f;  // floats of this size are multiples of 2^-8
    add(high, low, kRounder);
    add(high, high, -kRounder);
    sub(low, low, high);
    const Tile sums = of(kHigh).slice(0, 2 * kRun), by_token = by_token_.shaped(kChunk, 2 * kRun);
    to_tokens_.transpose(by_token, sums);
    cumsum_rows(by_token, Towards::kLastRow);
    to_chunks_.transpose(sums, by_token);

    const Tile to_end = flat(kToEnd), input = flat(kInput), rest = work.like(sums);
    sub(rest, spread(room_, by_token.row(kChunk - 1)), sums);
    add(of(kToEnd), rest.slice(0, kRun), rest.slice(kRun, kRun));
    exponential(to_end, to_end);
    exponential(low, low);
    divide(input, step, low);
    mul(step, step, to_end);

    // dacs knows no documents, but the high parts do: past a boundary they are 128 lower, and below -104 exp is 0.
    const Tile kept = work.like(high);
    if (packed) {
      maximum(kept, from_start, 0.0f);
      sub(kept, high, kept);
      add(kept, kept, 105.0f);
      maximum(kept, kept, 0.0f);
      minimum(kept, kept, 1.0f);
    }
    exponential(from_start, from_start);
    if (packed) mul(from_start, from_start, kept);
  }

 private:
  __aicore__ inline Tile flat(int64_t term) const { return of(term).shaped(1, kRun * kChunk); }

  __aicore__ inline void cut_at_documents(Reader& reader, const Tile& work, int64_t offset, bool starts_row,
                                          int64_t tokens) const {
    const int32_t words = documents_.words;
    const Tile by_word = work.part(2 * kChunk, 2 * kChunk).shaped(words, kChunk);
    for (Steps chunk({0, starts_row && tokens == 1 ? 0 : tokens}, kChunk); chunk.next();) {
      const Tile changes = work.part(0, chunk.size() * words);
      reader.load_changes(changes, documents_.ids, (offset + chunk.begin) * words, words,
                          starts_row && chunk.begin == 0);
      to_words_.transpose(by_word, changes);
      mul_add(flat(kOutput).part(chunk.begin, chunk.size()), sum_rows(by_word).part(0, chunk.size()), -1e20f);
    }
  }

  const Geometry& shape_;
  GM_ADDR dt_;
  GM_ADDR dacs_;
  Documents documents_;
  Tile terms_, by_token_, room_;
  Transposer to_tokens_, to_chunks_, to_words_;
};

}  // namespace mamba2
