// The forward within each chunk, from the state that enters it:
//
//   mixing[t, s] = (C B^T)[t, s] * (the decay from s to t) * dt[s]
//   y = mixing x + (C state^T) * (decay from the chunk's start) + D * x
//
// Both products are summed in L0C, so that only one goes back to the vector cores. For that, the mixing's rows are
// divided by the decay from the start, and the sum is multiplied by it.
#include "fused_scan/tasks.h"

using namespace mamba2;

struct OutputsTiling {
  TaskTiling tasks;
  int64_t id_words;
};

// The least decay from the start, 2^-60, which leaves y a range of 2^68. It is far below rounding, but not 0, so the
// rows of C that may not see the state at all are cleared.
constexpr float kLeastDecay = 8.6736174e-19f;

template <class T>
__aicore__ inline void find_scores(TaskProducts<T>& p, const Task& task, const Documents& documents) {
  p.of_group.open();
  const Matrix<T> keys = p.B.load(p.add_of_group(), task.chunk, task.group);
  const Matrix<T> queries = p.C.load(p.add_of_group(), task.chunk, task.group);
  p.of_group.hand_over();
  p.multiply_causal(task.scores(), queries, keys);
  AscendC::CrossCoreSetFlag<kInBlock, PIPE_FIX>(kScoresReady);

  const Range later{documents.continuing(task.chunk), task.chunk.tokens};
  if (later.size() == 0) return;
  sync<AscendC::HardEvent::MTE1_MTE2>();
  queries.clear(later);  // the first head's `hand_over` covers this
}

template <class T>
__aicore__ inline void multiply_tasks(TaskProducts<T>& p, const Tasks& tasks, const Documents& documents) {
  for (int64_t turn = -2; turn < tasks.count(); ++turn) {
    if (tasks.has(turn)) {
      const Task task = tasks[turn];
      p.of_group.revisit();
      p.add_of_group();
      const Matrix<T> queries = p.add_of_group();
      AscendC::CrossCoreWaitFlag(kMixingReady);
      for (int64_t head = task.heads.begin; head < task.heads.end; ++head) {
        p.product.open();
        p.of_head.open();
        const Matrix<T> state = p.load_state(p.entering, task, head);
        p.of_head.hand_over();
        p.cube.template add_product<kAsStored, kTransposed>(p.product, queries, state);
        p.of_head.close();

        p.of_head.open();
        const Matrix<T> mixing = p.load_causal(task.mixing(head));
        const Matrix<T> inputs = p.x.load(p.add_of_head(), task.chunk, head);
        p.of_head.hand_over();
        p.cube.template add_product<kAsStored, kAsStored>(p.product, mixing, inputs);
        p.of_head.close();
        p.product.hand_over();
        p.product.template store<T>(p.scratch, task.product(head, 0), kHeaddim, {0, kChunk}, {0, kHeaddim});
        p.product.close();
      }
      p.of_group.close();
      AscendC::CrossCoreSetFlag<kInBlock, PIPE_FIX>(kProductsReady);
    }
    if (tasks.has(turn + 2)) find_scores(p, tasks[turn + 2], documents);
  }
}

template <class T>
__aicore__ inline void weigh_tasks(TaskTiles<T>& v, const Tasks& tasks, GM_ADDR y) {
  const Tile first_tile = allocate(kSide, kSide), second_tile = allocate(kSide, kSide),
             from_start = allocate(1, kChunk);
  for (int64_t turn = 0; turn <= tasks.count(); ++turn) {
    if (tasks.has(turn)) {
      const Task task = tasks[turn];
      const Range heads = v.heads_of(task);
      const Tile &scores = first_tile, &mixing = second_tile;
      v.load_mixing_terms(task, heads);
      const Tile terms = v.mixing_terms.slice(0, heads.size());
      const View outputs = terms.columns(kOutput * kChunk, kChunk), decays = terms.columns(kFromStart * kChunk, kChunk);
      maximum(decays, decays, kLeastDecay);
      divide(outputs, outputs, decays);
      AscendC::CrossCoreWaitFlag(kScoresReady);
      for (int32_t tile = 0; tile < kCausalTiles && heads.size() > 0; ++tile) {
        v.load(scores, task.scores() + tile * kTile);
        for (int64_t place = 0; place < heads.size(); ++place) {
          v.find_decay(mixing, place, tile);
          mul(mixing, mixing, scores);
          mul(mixing, mixing, every_row(v.mixing_term(place, kInput, first_column(tile))));
          v.store(mixing, task.mixing(heads.begin + place) + tile * kTile);
        }
      }
      AscendC::CrossCoreSetFlag<kInBlock, PIPE_MTE3>(kMixingReady);
    }
    if (!tasks.has(turn - 1)) continue;

    const Task task = tasks[turn - 1];
    const Range heads = v.heads_of(task);
    const Tile &sum = first_tile, &part = second_tile;
    AscendC::CrossCoreWaitFlag(kProductsReady);
    for (int64_t head = heads.begin; head < heads.end; ++head) {
      v.reader.load(from_start, v.terms, term_offset(task.chunk.of_head(head), kFromStart));
      maximum(from_start, from_start, kLeastDecay);
      const View skip_weight = v.skip.load(v.reader, head);
      for (int32_t first = 0; first < task.chunk.tokens; first += kSide) {
        v.load(sum, task.product(head, 0) + first * kHeaddim);
        mul(sum, sum, spread(v.room, from_start.part(first, kSide)));
        if (v.skip.D.present()) {
          v.x.load(v.reader, part, task.chunk, head, first);
          mul_add(sum, part, skip_weight);
        }
        v.store_tokens(sum, y, task.chunk, head, first);
      }
    }
  }
}

template <class T>
__aicore__ inline void find_outputs(GM_ADDR x, GM_ADDR B, GM_ADDR C, GM_ADDR D, GM_ADDR terms, GM_ADDR entering,
                                    GM_ADDR scratch, GM_ADDR seq_idx, GM_ADDR y, const OutputsTiling& t) {
  AscendC::TPipe pipe;
  const Tasks tasks(t.tasks);
  if ASCEND_IS_AIC {
    TaskProducts<T> products(t.tasks, x, B, C, entering, scratch, 2, 0);
    multiply_tasks(products, tasks, {seq_idx, static_cast<int32_t>(t.id_words)});
  } else {
    TaskTiles<T> tiles(t.tasks, x, D, terms, scratch, kFromStart + 1);
    weigh_tasks(tiles, tasks, y);
  }
}

extern "C" __global__ __aicore__ void fused_outputs_bf16(GM_ADDR x, GM_ADDR B, GM_ADDR C, GM_ADDR D, GM_ADDR terms,
                                                         GM_ADDR entering, GM_ADDR scratch, GM_ADDR seq_idx, GM_ADDR y,
                                                         OutputsTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  find_outputs<bfloat16_t>(x, B, C, D, terms, entering, scratch, seq_idx, y, t);
}

extern "C" __global__ __aicore__ void fused_outputs_fp32(GM_ADDR x, GM_ADDR B, GM_ADDR C, GM_ADDR D, GM_ADDR terms,
                                                         GM_ADDR entering, GM_ADDR scratch, GM_ADDR seq_idx, GM_ADDR y,
                                                         OutputsTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  find_outputs<float>(x, B, C, D, terms, entering, scratch, seq_idx, y, t);
}
