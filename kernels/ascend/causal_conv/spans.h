// Cuts a core's run of tokens into spans that lie in one batch row and one document.
#pragma once

#include "common/transfer.h"

namespace mamba2 {

// Positions count from the start of the batch row. Negative ones are rows of the incoming state.
struct Spans {
  int64_t batch = 0;
  int64_t length = 0;    // of the row's real tokens
  bool padding = false;  // whether the span lies past them
  Range tokens{0, 0};    // empty only in a row without real tokens, which still passes its state on
  Range document{0, 0};  // exact as far as `reach` positions either side of the span

  // `run` counts the tokens of all rows. `seq_idx` and `lengths` may be null.
  __aicore__ inline Spans(const Range& run, int64_t row_length, int64_t reach, GM_ADDR seq_idx, GM_ADDR lengths)
      : left_(run), row_length_(row_length), reach_(reach), seq_idx_(seq_idx), lengths_(lengths) {}

  __aicore__ inline void restart(const Range& run) {
    left_ = run;
    visited_ = false;
  }
  __aicore__ inline bool is_last() const { return left_.size() == 0; }

  __aicore__ inline bool next() {
    if (is_last()) return false;
    const int64_t previous = visited_ ? batch : -1;
    visited_ = true;
    batch = left_.begin / row_length_;
    length = lengths_ == nullptr ? row_length_ : clamp(read_int(lengths_, batch), 0, row_length_);
    const int64_t begin = left_.begin % row_length_, stop = least(begin + left_.size(), row_length_);

    padding = begin >= length && (begin > 0 || previous == batch);
    if (padding) {
      tokens = {begin, stop};
    } else {
      document = document_at(begin, least(stop + reach_, length));
      tokens = {begin, least(stop, document.end)};
    }
    left_.begin += tokens.size();
    return true;
  }

 private:
  __aicore__ inline int32_t id(int64_t position) const {
    return position < 0 ? 0 : read_int(seq_idx_, batch * row_length_ + position);
  }

  __aicore__ inline Range document_at(int64_t position, int64_t limit) const {
    if (seq_idx_ == nullptr || length == 0) return {position - reach_, limit};
    const int32_t own = id(position);
    int64_t begin = position;
    while (begin > position - reach_ && id(begin - 1) == own) --begin;

    int64_t inside = position, outside = limit;  // ids never fall, so the end is found by bisection
    if (id(limit - 1) == own) inside = limit - 1;
    while (outside - inside > 1) {
      const int64_t middle = (inside + outside) / 2;
      (id(middle) == own ? inside : outside) = middle;
    }
    return {begin, outside};
  }

  Range left_;
  int64_t row_length_, reach_;
  GM_ADDR seq_idx_;
  GM_ADDR lengths_;
  bool visited_ = false;
};

}  // namespace mamba2
