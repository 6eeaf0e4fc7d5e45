// The prompts' causal attention, once their keys and values are in the pages.
//
// A task is a run of one head's queries. It goes through the spans that they see, and the vector cores join those.
#include "attention/span.h"

using namespace mamba2;

constexpr int32_t kTaskRows = 128;
constexpr int32_t kKeptParts = 3;  // a span joins only after the next has been weighed

// Visits the spans of this block's tasks, of all prompts' [run head]. Blocks take turns, since later runs see more.
class PromptSpans : public Span {
 public:
  __aicore__ inline PromptSpans(const Sequences& all, const HeadStrides& strides)
      : Span{all.shape.decodes - 1, 0, {0, 0}, 0, 0, strides.token, 0, 1, -1, 0},
        all_(all),
        head_stride_(strides.head),
        heads_(all.shape.groups * all.shape.sharing),
        number_(block_index() - AscendC::GetBlockNum()) {}

  __aicore__ inline bool next() {
    if (keys.end == seen_ && !next_task()) return false;
    keys = {keys.end, least(keys.end + kSpan, seen_)};
    part = block_index() * kKeptParts + ++turn % kKeptParts;
    return true;
  }
  __aicore__ inline bool ends_task() const { return keys.end == seen_; }

  int64_t output = 0;  // the first query's row of y [token head]

 private:
  __aicore__ inline bool next_task() {
    for (number_ += AscendC::GetBlockNum(); number_ >= in_sequence_;) {
      if (sequence + 1 >= all_.shape.sequences) return false;
      number_ -= in_sequence_;
      in_sequence_ = ceil_div(greatest(all_.tokens(++sequence).size(), 0), kTaskRows) * heads_;
    }
    const Range tokens = all_.tokens(sequence);
    const int64_t head = number_ % heads_, earlier = number_ / heads_ * kTaskRows;
    group = head / all_.shape.sharing;
    rows = least(kTaskRows, tokens.size() - earlier);
    query = (tokens.begin + earlier) * query_pitch + head * head_stride_;
    output = (tokens.begin + earlier) * heads_ + head;
    last_seen = all_.context(sequence) + earlier;
    keys.end = 0, seen_ = last_seen + rows;
    return true;
  }

  const Sequences& all_;
  int64_t head_stride_, heads_, number_, in_sequence_ = 0, seen_ = 0;
};

// Holds what a vector core's rows of a task have attended to so far.
class Joiner {
 public:
  __aicore__ inline Joiner(Softmax& softmax, const Parts& parts, const Global& y, const Paging& shape)
      : softmax_(softmax),
        parts_(parts),
        y_(y),
        y_pitch_(shape.groups * shape.sharing * shape.head_dim),
        blocks_(allocate(2, kTaskRows / 2 * kBlock)),
        sums_(allocate(kTaskRows / 2, shape.head_dim)) {}

  __aicore__ inline void join(const PromptSpans& span) {
    AscendC::CrossCoreWaitFlag(kValuesReady);
    int32_t first = 0;
    for (OwnRows rows(span); rows.next(); first += kWeighedRows) {
      const Attended own{blocks_.row(0).part(first * kBlock, rows.size() * kBlock),
                         blocks_.row(1).part(first * kBlock, rows.size() * kBlock), sums_.slice(first, rows.size())};
      if (span.keys.begin == 0) {
        fill(own.highest, -1e30f);
        fill(own.total, 0.0f);
        fill(own.sum, 0.0f);
      }
      own.join(softmax_.reader, parts_, span.part, rows.begin, softmax_.blocks, softmax_.work);
      if (span.ends_task())
        softmax_.writer.store(own.normalised(), y_, span.output * sums_.cols + rows.begin * y_pitch_, y_pitch_);
    }
  }

 private:
  Softmax& softmax_;
  const Parts& parts_;
  Global y_;
  int64_t y_pitch_;
  Tile blocks_, sums_;
};

template <class T>
__aicore__ inline void attend(const Sequences& all, const SpanTensors& tensors, GM_ADDR y, const SpanTiling& t) {
  AscendC::TPipe pipe;
  PromptSpans span(all, t.query);
  if ASCEND_IS_AIC {
    SpanProducts<T> products(all, tensors);
    products.template run<true>(span);
  } else {
    Softmax softmax(tensors, Operand<T>::kDtype, t);
    Joiner joiner(softmax, tensors.parts, {y, Operand<T>::kDtype}, t.shape);
    PromptSpans ahead(span);
    for (bool is_first = true; is_first || span.next(); is_first = false) {
      if (ahead.next()) softmax.weigh(ahead);
      if (!is_first) joiner.join(span);
    }
  }
}

extern "C" __global__ __aicore__ void attention_prefill_bf16(GM_ADDR query, GM_ADDR key_cache, GM_ADDR value_cache,
                                                             GM_ADDR block_tables, GM_ADDR context_lens,
                                                             GM_ADDR cu_seqlens, GM_ADDR scores, GM_ADDR weights,
                                                             GM_ADDR statistics, GM_ADDR values, GM_ADDR y,
                                                             SpanTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  const Parts parts{statistics, values, kTaskRows, t.shape.head_dim};
  attend<bfloat16_t>({t.shape, block_tables, context_lens, cu_seqlens},
                     {query, key_cache, value_cache, scores, weights, parts}, y, t);
}

extern "C" __global__ __aicore__ void attention_prefill_fp16(GM_ADDR query, GM_ADDR key_cache, GM_ADDR value_cache,
                                                             GM_ADDR block_tables, GM_ADDR context_lens,
                                                             GM_ADDR cu_seqlens, GM_ADDR scores, GM_ADDR weights,
                                                             GM_ADDR statistics, GM_ADDR values, GM_ADDR y,
                                                             SpanTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  const Parts parts{statistics, values, kTaskRows, t.shape.head_dim};
  attend<half>({t.shape, block_tables, context_lens, cu_seqlens},
               {query, key_cache, value_cache, scores, weights, parts}, y, t);
}
