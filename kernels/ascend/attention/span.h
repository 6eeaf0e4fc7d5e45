// Some queries' attention to one span of keys, on a block's three cores:
//
//   weights = exp(scale * Q K^T - each row's highest),   values = weights V
//
// While the vector cores weigh one span's scores, the cube core finds those of the next.
#pragma once

#include "attention/pages.h"
#include "common/cube.h"

namespace mamba2 {

constexpr uint16_t kScoresReady = 0, kWeightsReady = 1, kValuesReady = 2;
constexpr int32_t kWidestFactor = 128;
constexpr int32_t kWeighedRows = 8;

struct SpanTiling {
  Paging shape;
  HeadStrides query;
  float scale;
};

struct Span {
  int64_t sequence, group;
  Range keys;
  int64_t rows, query, query_pitch;  // how many queries there are, and where
  int64_t last_seen, step;           // row r sees the keys up to last_seen + r * step
  int64_t turn;                      // counts the block's spans
  int64_t part;                      // its place in `Parts`
};

// All that the two kernels are given.
struct SpanTensors {
  GM_ADDR query;
  GM_ADDR key_cache;
  GM_ADDR value_cache;
  GM_ADDR scores;   // fp32 [block 2 query key]
  GM_ADDR weights;  // the same, in the queries' dtype
  Parts parts;

  __aicore__ inline int64_t scores_at(const Span& span, int64_t row) const {
    return ((2 * block_index() + (span.turn & 1)) * parts.height + row) * kSpan;
  }
};

// Visits a vector core's rows. No flag orders the two cores, so a row belongs to the same one in every span.
struct OwnRows : Steps {
  __aicore__ inline explicit OwnRows(const Span& span) : Steps({0, span.rows}, kWeighedRows) {
    if (AscendC::GetSubBlockIdx() == 0) end = -kWeighedRows;
  }
  __aicore__ inline bool next() {
    end += kWeighedRows;
    return Steps::next();
  }
};

template <class T>
class SpanProducts {
 public:
  __aicore__ inline SpanProducts(const Sequences& all, const SpanTensors& tensors)
      : all_(all),
        shape_(all.shape),
        tensors_(tensors),
        sum_(2),
        of_span_(round_up(tensors.parts.height, 16) * kSpan, 2),
        of_page_(shape_.page_size * shape_.head_dim, 3) {}

  // `Spans` is a Span with `next`. With `reports`, the vector cores learn when a span's values are there.
  template <bool reports, class Spans>
  __aicore__ inline void run(Spans span) {
    Spans ahead(span);
    for (bool is_first = true; is_first || span.next(); is_first = false) {
      if (ahead.next()) {
        score(ahead);
        AscendC::CrossCoreSetFlag<kInBlock, PIPE_FIX>(kScoresReady);
      }
      if (is_first) continue;
      AscendC::CrossCoreWaitFlag(kWeightsReady);
      weigh_values(span);
      if constexpr (reports) AscendC::CrossCoreSetFlag<kInBlock, PIPE_FIX>(kValuesReady);
    }
  }

 private:
  __aicore__ inline void score(const Span& span) {
    const Matrix<T> queries = load(of_span_, round_up(span.rows, 16), shape_.head_dim, tensors_.query, span.query,
                                   span.query_pitch, span.rows);
    for (Steps page(span.keys, shape_.page_size); page.next();) {
      const Matrix<T> keys = load_page(tensors_.key_cache, span, page, {0, shape_.head_dim});
      sum_.open();
      for (Steps some({0, shape_.head_dim}, kWidestFactor); some.next();) {
        cube_.template add_product<kAsStored, kTransposed>(sum_, queries.columns(some.begin, some.size()),
                                                           keys.columns(some.begin, some.size()));
      }
      of_page_.close();
      store(tensors_.scores, tensors_.scores_at(span, 0) + page.begin - span.keys.begin, kSpan, span.rows,
            shape_.page_size);
    }
    of_span_.close();
  }

  __aicore__ inline void weigh_values(const Span& span) {
    const Matrix<T> weights = load(of_span_, round_up(span.rows, 16), round_up(span.keys.size(), shape_.page_size),
                                   tensors_.weights, tensors_.scores_at(span, 0), kSpan, span.rows);
    for (Steps some({0, shape_.head_dim}, kWidestFactor); some.next();) {
      sum_.open();
      for (Steps page(span.keys, shape_.page_size); page.next();) {
        cube_.template add_product<kAsStored, kAsStored>(
            sum_, weights.columns(page.begin - span.keys.begin, shape_.page_size),
            load_page(tensors_.value_cache, span, page, some));
        of_page_.close();
      }
      store(tensors_.parts.values, tensors_.parts.values_at(span.part, 0) + some.begin, shape_.head_dim, span.rows,
            some.size());
    }
    of_span_.close();
  }

  __aicore__ inline static Matrix<T> load(Operands<T>& slots, int64_t rows, int64_t cols, GM_ADDR from, int64_t offset,
                                          int64_t pitch, int64_t filled) {
    slots.open();
    const Matrix<T> matrix = slots.add(rows, cols);
    matrix.load(from, offset, pitch, {0, filled});
    slots.hand_over();
    return matrix;
  }

  // The rest of a last page may hold anything, so zeros take its place.
  __aicore__ inline Matrix<T> load_page(GM_ADDR cache, const Span& span, const Range& keys, const Range& channels) {
    const int64_t offset = all_.place(span.sequence, span.group, keys.begin) + channels.begin;
    return load(of_page_, shape_.page_size, channels.size(), cache, offset, shape_.head_dim, keys.size());
  }

  __aicore__ inline void store(GM_ADDR to, int64_t offset, int64_t pitch, int64_t rows, int64_t cols) {
    sum_.hand_over();
    sum_.store<float>(to, offset, pitch, {0, rows}, {0, cols});
    sum_.close();
  }

  const Sequences& all_;
  const Paging& shape_;
  const SpanTensors& tensors_;
  Cube<T> cube_;
  Sums sum_;
  Operands<T> of_span_, of_page_;
};

class Softmax {
 public:
  __aicore__ inline Softmax(const SpanTensors& tensors, int64_t dtype, const SpanTiling& t)
      : reader(kWeighedRows * kSpan),
        writer(kWeighedRows * kSpan / 2),
        work(allocate(kWeighedRows, kSpan)),
        blocks(allocate(4, kWeighedRows * kBlock)),
        t_(t),
        tensors_(tensors),
        weights_{tensors.weights, dtype},
        scores_(allocate(kWeighedRows, kSpan)),
        places_(allocate(1, kSpan)),
        room_(allocate_spread(kWeighedRows * kBlock)) {
    AscendC::CreateVecIndex(places_.data, 0.0f, kSpan);  // a load's barrier comes before its first use
  }

  __aicore__ inline void weigh(const Span& span) {
    AscendC::CrossCoreWaitFlag(kScoresReady);
    for (OwnRows rows(span); rows.next();) weigh_rows(span, rows);
    AscendC::CrossCoreSetFlag<kInBlock, PIPE_MTE3>(kWeightsReady);
  }

  // Free for others between spans.
  Reader reader;
  Writer writer;
  Tile work, blocks;

 private:
  __aicore__ inline void weigh_rows(const Span& span, const Range& rows) {
    const Tile scores = scores_.shaped(rows.size(), round_up(span.keys.size(), t_.shape.page_size));
    const Tile statistics = blocks.shaped(2, rows.size() * kBlock), sums = work.part(0, scores.rows);
    reader.load(scores, {tensors_.scores, kFloat32}, tensors_.scores_at(span, rows.begin), kSpan);
    mul(scores, scores, t_.scale);
    hide(scores, span.last_seen + rows.begin * span.step - span.keys.begin, span.step);
    find_highest(statistics.row(0), scores);
    sub(scores, scores, Spread{statistics.data});
    exponential(scores, scores);
    writer.store(scores, weights_, tensors_.scores_at(span, rows.begin), kSpan);
    sum_columns(sums, scores);
    spread(statistics.row(1), sums);
    const Parts& parts = tensors_.parts;
    writer.store(statistics, {parts.statistics, kFloat32}, parts.highest_at(span.part, rows.begin),
                 parts.height * kBlock);
  }

  // The columns of row r that come after last_seen + r * step.
  __aicore__ inline void hide(const Tile& scores, int64_t last_seen, int64_t step) const {
    if (last_seen + 1 >= scores.cols) return;
    const Tile distance = work.like(scores);
    for (int32_t row = 0; row < scores.rows; ++row) {
      add(distance.row(row), places_, static_cast<float>(-last_seen - row * step));
    }
    maximum(distance, distance, 0.0f);
    mul_add(scores, distance, -1e30f);
  }

  // Block i of `result` takes the highest of each lane among the blocks of row i, which is spoilt.
  __aicore__ inline static void fold(const Tile& result, const View& x) {
    for (int32_t cols = x.cols; cols > kBlock;) {
      const int32_t kept = ((cols >> 1) + kBlock - 1) & -kBlock;
      const View first = x.columns(0, cols - kept);
      maximum(first, first, x.columns(kept, cols - kept));
      cols = kept;
    }
    mul(View{result.data, x.rows, kBlock, kBlock}, x.columns(0, kBlock), 1.0f);
  }

  // After one fold a row has eight candidates. Spread over a block each, they fold to a block of the highest.
  __aicore__ inline void find_highest(const Tile& highest, const Tile& scores) const {
    copy(work.like(scores), scores);
    fold(highest, work.like(scores));
    fold(highest, View{spread(room_, highest).data, scores.rows, kLanes, kLanes});
  }

  const SpanTiling& t_;
  const SpanTensors& tensors_;
  Global weights_;
  Tile scores_, places_, room_;
};

}  // namespace mamba2
