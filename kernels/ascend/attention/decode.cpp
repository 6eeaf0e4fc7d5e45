// Each decoded token's attention to each span of the keys that its pages hold already. `attention_finish` joins them.
//
// The heads that share a key are the rows of one product, so each key is read once.
#include "attention/span.h"

using namespace mamba2;

// Visits this block's share of all contexts' [span g]. The shares are even, whatever the contexts' lengths.
class ContextSpans : public Span {
 public:
  __aicore__ inline ContextSpans(const Sequences& all, const HeadStrides& strides)
      : Span{-1, 0, {0, 0}, all.shape.sharing, 0, strides.head, 0, 0, -1, 0}, all_(all), token_stride_(strides.token) {
    int64_t total = 0;
    for (int64_t each = 0; each < all.shape.decodes; ++each) total += count(all.decode(each));
    const Range share = part_of(total, block_index(), AscendC::GetBlockNum());
    number_ = share.begin - 1, turns_ = share.size();
  }

  __aicore__ inline bool next() {
    if (++turn >= turns_) return false;
    for (++number_; number_ >= count(decode_); decode_ = all_.decode(++decoded_)) number_ -= count(decode_);
    sequence = decode_.sequence;
    const int64_t span = number_ / all_.shape.groups;
    group = number_ % all_.shape.groups;
    keys = {span * kSpan, least((span + 1) * kSpan, decode_.context)};
    query = decode_.token * token_stride_ + group * rows * query_pitch;
    last_seen = keys.end - 1;
    part = first_part(all_.shape, decoded_, group) + span;
    return true;
  }

 private:
  __aicore__ inline int64_t count(const Decode& of) const { return ceil_div(of.context, kSpan) * all_.shape.groups; }

  const Sequences& all_;
  int64_t token_stride_, number_ = 0, turns_ = 0, decoded_ = -1;
  Decode decode_ = {};
};

template <class T>
__aicore__ inline void attend(const Sequences& all, const SpanTensors& tensors, const SpanTiling& t) {
  AscendC::TPipe pipe;
  ContextSpans span(all, t.query);
  if ASCEND_IS_AIC {
    SpanProducts<T> products(all, tensors);
    products.template run<false>(span);
  } else {
    Softmax softmax(tensors, Operand<T>::kDtype, t);
    while (span.next()) softmax.weigh(span);
  }
}

extern "C" __global__ __aicore__ void attention_decode_bf16(GM_ADDR query, GM_ADDR key_cache, GM_ADDR value_cache,
                                                            GM_ADDR block_tables, GM_ADDR context_lens,
                                                            GM_ADDR cu_seqlens, GM_ADDR scores, GM_ADDR weights,
                                                            GM_ADDR statistics, GM_ADDR values, SpanTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  const Parts parts{statistics, values, t.shape.sharing, t.shape.head_dim};
  attend<bfloat16_t>({t.shape, block_tables, context_lens, cu_seqlens},
                     {query, key_cache, value_cache, scores, weights, parts}, t);
}

extern "C" __global__ __aicore__ void attention_decode_fp16(GM_ADDR query, GM_ADDR key_cache, GM_ADDR value_cache,
                                                            GM_ADDR block_tables, GM_ADDR context_lens,
                                                            GM_ADDR cu_seqlens, GM_ADDR scores, GM_ADDR weights,
                                                            GM_ADDR statistics, GM_ADDR values, SpanTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  const Parts parts{statistics, values, t.shape.sharing, t.shape.head_dim};
  attend<half>({t.shape, block_tables, context_lens, cu_seqlens},
               {query, key_cache, value_cache, scores, weights, parts}, t);
}
