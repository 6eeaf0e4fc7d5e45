// The backward within each chunk, from the state S that enters it and the gradient dS of the one that leaves it.
//
// With M = (C B^T) * decay and G = dy x^T, both causal, and each `dot` a sum over p:
//
//   d_scores = the sum over heads of G * decay * dt[s]
//   d_inputs = M^T dy      d_written = B dS^T      read = C S^T
//   dx = (d_inputs + d_written * to_end) * dt + D * dy
//   dB = d_scores^T C + the sum over heads of (x * dt * to_end) dS
//   dC = d_scores B + the sum over heads of (dy * from_start) S
//   d_dacs = dot(read, dy) * from_start, plus the gradient of the chunk's decay at the chunk's last token
//
// Token k's log decay is in every pair s < k <= t, so its gradient is a running sum over the tokens before k: of what
// each adds as an input s, less what it takes away as an output t.
#include "fused_scan/tasks.h"
#include "scan/transpose.h"

using namespace mamba2;

struct GradientsTiling {
  TaskTiling tasks;
  Strides dy;
  int64_t A_dtype;
};

constexpr uint16_t kProductsReady = 2;

// A slice's products. The weighted x lies in the place of the second until the cube core has read it.
constexpr int64_t kDInputs = 0, kDWritten = 1, kRead = 2;

// L1 has room to keep this many slices' dy for each of the two tasks under way, beside their B and C.
template <class T>
__aicore__ inline int32_t kept_slices(const Geometry& shape) {
  return sizeof(T) == 2 ? static_cast<int32_t>(11 - 2 * shape.d_state / kSide) : 0;
}

// Whether it has room for the B and C of both. Else they are loaded twice.
template <class T>
__aicore__ inline bool keeps_group(const Geometry& shape) {
  return sizeof(T) == 2 || shape.d_state <= kSlab;
}

template <class T>
struct GradientProducts : TaskProducts<T> {
  using TaskProducts<T>::shape;
  using TaskProducts<T>::cube;
  using TaskProducts<T>::product;
  using TaskProducts<T>::of_group;
  using TaskProducts<T>::of_head;
  using TaskProducts<T>::scratch;
  Activation<T> dy;
  GM_ADDR weighted_dy;
  GM_ADDR d_leaving;
  GM_ADDR dB;
  GM_ADDR dC;
  bool in_parts;  // then dB and dC are fp32 [part b T g n]
  Sums total;     // dB or dC

  __aicore__ inline void run(const Tasks& tasks) {
    for (int64_t turn = -2; turn < tasks.count(); ++turn) {
      if (tasks.has(turn)) multiply_heads(tasks[turn]);
      if (tasks.has(turn + 2)) find_pairs(tasks[turn + 2]);
    }
  }

  // A slice's dy: the next that the task's slot keeps, or else a new copy in the slice's own.
  __aicore__ inline Matrix<T> d_outputs(const Task& task, const Slice& slice, bool is_first_use) {
    const bool kept = (slice.head - task.heads.begin) * slices_per_head(shape) + slice.index < kept_slices<T>(shape);
    const Matrix<T> matrix = kept ? of_group.add(kChunk, slice.width) : this->add_tokens(slice);
    if (is_first_use || !kept) dy.load(matrix, task.chunk, slice.head, slice.first);
    return matrix;
  }

  __aicore__ inline Matrix<T> load_causal(int64_t offset) {
    const Matrix<T> matrix = of_head.add(kChunk, kChunk);
    matrix.columns(0, kSide).load_lower(scratch, offset);
    matrix.columns(kSide, kSide).load_lower(scratch, offset + 2 * kTile, kSide);
    return matrix;
  }

  struct Group {
    Matrix<T> keys, queries;
  };

  __aicore__ inline Group load_group(const Task& task) {
    of_group.open();
    const Group group{this->add_of_group(), this->add_of_group()};
    this->B.load(group.keys, task.chunk, task.group);
    this->C.load(group.queries, task.chunk, task.group);
    of_group.hand_over();
    return group;
  }
  __aicore__ inline Group revisit_group(const Task& task) {
    if (!keeps_group<T>(shape)) return load_group(task);
    of_group.revisit();
    return {this->add_of_group(), this->add_of_group()};
  }

  // The scores, and each head's G in the place of its mixing.
  __aicore__ inline void find_pairs(const Task& task) {
    const Group group = load_group(task);
    this->multiply_causal(task.scores(), group.queries, group.keys);
    if (!keeps_group<T>(shape)) of_group.close();
    for (int64_t head = task.heads.begin; head < task.heads.end; ++head) {
      product.open();
      for (Slice slice(shape, head); slice.exists(); slice.advance()) {
        of_head.open();
        const Matrix<T> outputs = d_outputs(task, slice, true);
        const Matrix<T> inputs = this->x.load(this->add_tokens(slice), task.chunk, head, slice.first);
        of_head.hand_over();
        cube.template add_product<kAsStored, kTransposed>(product, outputs, inputs);
        of_head.close();
      }
      this->store_causal(task.mixing(head));
    }
    AscendC::CrossCoreSetFlag<kInBlock, PIPE_FIX>(kScoresReady);
  }

  __aicore__ inline void multiply_heads(const Task& task) {
    const Group group = revisit_group(task);
    AscendC::CrossCoreWaitFlag(kMixingReady);
    for (Steps slab({0, shape.d_state}, kSlab); slab.next();) multiply_slab(task, group, slab);
  }

  // Some columns of dB and dC. dB's terms end with the scores' gradient and dC's begin with it, so that it is loaded
  // once. The slices' own products come with the last slab, since one takes the place of the weighted x.
  __aicore__ inline void multiply_slab(const Task& task, const Group& group, const Range& slab) {
    const int64_t cores = least(2, task.heads.size());
    const bool is_last = slab.end == shape.d_state;
    total.open();
    for (int64_t head = task.heads.begin; head < task.heads.end; ++head) {
      for (Slice slice(shape, head); slice.exists(); slice.advance()) {
        use_state(task, slice, slab, d_leaving, scratch, task.product(slice, kDWritten), group.keys, kDWritten);
      }
    }
    for (int64_t core = 0; core < cores; ++core) {
      of_head.open();
      const Matrix<T> d_scores = load_causal(task.d_scores(core));
      of_head.hand_over();
      cube.template add_product<kTransposed, kAsStored>(total, d_scores,
                                                        group.queries.columns(slab.begin, slab.size()));
    }
    store_total(task, slab, dB);

    total.open();
    for (int64_t core = 0; core < cores; ++core) {
      of_head.revisit();
      cube.template add_product<kAsStored, kAsStored>(total, of_head.add(kChunk, kChunk),
                                                      group.keys.columns(slab.begin, slab.size()));
      of_head.close();
    }
    for (int64_t head = task.heads.begin; head < task.heads.end; ++head) {
      for (Slice slice(shape, head); slice.exists(); slice.advance()) {
        use_state(task, slice, slab, this->entering, weighted_dy, slice.in_states(task.chunk), group.queries, kRead);
        if (is_last) find_d_inputs(task, slice);
      }
    }
    if (is_last) {
      of_group.close();
      AscendC::CrossCoreSetFlag<kInBlock, PIPE_FIX>(kProductsReady);
    }
    store_total(task, slab, dC);
  }

  // Both products with dS or S: the weighted tokens' for the total, and what each of the rows of B or C reads from it.
  __aicore__ inline void use_state(const Task& task, const Slice& slice, const Range& slab, GM_ADDR states,
                                   GM_ADDR weighted, int64_t offset, const Matrix<T>& rows, int64_t which) {
    of_head.open();
    const Matrix<T> tokens = this->add_tokens(slice);
    tokens.load(weighted, offset);
    const Matrix<T> state = this->load_state(states, task, slice, slab.end);
    of_head.hand_over();
    cube.template add_product<kAsStored, kAsStored>(total, tokens, state.columns(slab.begin, slab.size()));
    if (slab.end == shape.d_state) {
      cube.template multiply<kAsStored, kTransposed>(product, scratch, task.product(slice, which), rows, state);
    }
    of_head.close();
  }

  __aicore__ inline void find_d_inputs(const Task& task, const Slice& slice) {
    of_head.open();
    const Matrix<T> mixing = load_causal(task.mixing(slice.head));
    const Matrix<T> outputs = d_outputs(task, slice, false);
    of_head.hand_over();
    cube.template multiply<kTransposed, kAsStored>(product, scratch, task.product(slice, kDInputs), mixing, outputs);
    of_head.close();
  }

  __aicore__ inline void store_total(const Task& task, const Range& slab, GM_ADDR to) {
    const int64_t pitch = shape.groups * shape.d_state;
    const int64_t offset = task.part * shape.batch * shape.length * pitch +
                           task.chunk.in_result(shape.groups, shape.d_state, task.group, 0) + slab.begin;
    total.hand_over();
    this->store_result(total, to, offset, pitch, task.chunk.tokens, slab.size(), in_parts);
    total.close();
  }
};

struct HeadTensors {
  Global d_decay, dt, A;
  GM_ADDR dx;
  Global d_dt, d_dacs, dA, dD;  // dA is [b c h] and dD [b c h width]
};

template <class T>
class GradientTiles : HeadTensors {
 public:
  __aicore__ inline GradientTiles(TaskTiles<T>& tiles, const Activation<T>& dy, const HeadTensors& tensors)
      : HeadTensors(tensors),
        v_(tiles),
        dy_(dy),
        work_(allocate(4 * kSide, kSide)),
        sums_(allocate(kSums * kCoreHeads, kChunk)),
        terms_(allocate(kTerms, kChunk)),
        rows_(allocate(4, kChunk)),
        blocks_(allocate(1, kSide * kBlock)),
        to_tokens_(allocate(kCoreHeads, kChunk), sums_.slice(0, kCoreHeads), kCoreHeads) {}

  __aicore__ inline void run(const Tasks& tasks) {
    for (int64_t turn = 0; turn <= tasks.count(); ++turn) {
      if (tasks.has(turn)) weigh_pairs(tasks[turn], turn & 1);
      if (!tasks.has(turn - 1)) continue;
      const Task task = tasks[turn - 1];
      const Range heads = v_.heads_of(task);
      AscendC::CrossCoreWaitFlag(kProductsReady);
      for (int64_t place = 0; place < heads.size(); ++place) finish_head(task, heads.begin + place, place, ~turn & 1);
      if (heads.size() > 0) finish_steps(task.chunk, heads, ~turn & 1);
    }
  }

 private:
  // Per token of each of the core's heads. The first two exist for each of the two tasks under way.
  enum Sum : int64_t { kAsInput, kAsOutput, kOfDacs = 4, kHighs, kSums };

  __aicore__ inline Tile tile(int64_t index) const {
    return work_.shaped(4 * kSide, kSide).slice(index * kSide, kSide);
  }
  __aicore__ inline Tile sums(int64_t sum) const {
    return sums_.shaped(kSums * kCoreHeads, kChunk).slice(sum * kCoreHeads, kCoreHeads);
  }
  __aicore__ inline Tile term(int64_t index) const { return terms_.part(index * kChunk, kChunk); }
  __aicore__ inline Tile row(int64_t index, int64_t count) const { return rows_.part(index * kChunk, count); }

  // Told the width's bounds, the compiler drops the code for wide tiles, and the kernel fits the instruction cache.
  __aicore__ inline Tile of_slice(const Tile& room, const Slice& slice) const {
    return room.shaped(kSide, clamp(slice.width, 1, kSide));
  }

  // Weighs x, replaces G by M, and sums G * M along both axes.
  __aicore__ inline void weigh_pairs(const Task& task, int64_t parity) {
    const Range heads = v_.heads_of(task);
    const Tile scores = tile(0), d_scores = tile(1), decay = tile(2), pairs = tile(3), totals = row(0, kSide);
    v_.load_mixing_terms(task, heads);
    fill(sums(2 * parity).slice(0, 2 * kCoreHeads), 0.0f);
    // These take kOutput[s] out of M before it is rounded, so that its diagonal, the scores' own, stays exact.
    const Tile inverses = sums(kHighs).slice(0, heads.size());
    fill(inverses, 1.0f);
    divide<View>(inverses, inverses, v_.mixing_terms.columns(kOutput * kChunk, kChunk));
    for (int64_t head = heads.begin; head < heads.end; ++head) {
      v_.reader.load(term(kWritten), v_.terms, term_offset(task.chunk.of_head(head), kWritten));
      for (Slice slice(v_.shape, head); slice.exists(); slice.advance()) {
        const Tile weighted = of_slice(pairs, slice);
        for (int32_t first = 0; first < kChunk; first += kSide) {
          v_.x.load(v_.reader, weighted, task.chunk, slice, first);
          mul(weighted, weighted, spread(v_.room, term(kWritten).part(first, kSide)));
          v_.store(weighted, task.product(slice, kDWritten) + first * slice.width);
        }
      }
    }
    AscendC::CrossCoreWaitFlag(kScoresReady);
    for (int32_t index = 0; index < kCausalTiles && heads.size() > 0; ++index) {
      v_.load(scores, task.scores() + index * kTile);
      fill(d_scores, 0.0f);
      for (int64_t place = 0; place < heads.size(); ++place) {
        const int64_t offset = task.mixing(heads.begin + place);
        const View input = every_row(v_.mixing_term(place, kInput, first_column(index)));
        const Tile as_input = sums(2 * parity + kAsInput).row(place).part(first_column(index), kSide);
        const Tile as_output = sums(2 * parity + kAsOutput).row(place).part(first_row(index), kSide);
        v_.find_decay(decay, place, index);
        v_.load(pairs, offset + index * kTile);
        mul(pairs, pairs, decay);
        mul(decay, decay, scores);
        mul(decay, decay, every_row(inverses.row(place).part(first_column(index), kSide)));
        v_.store_causal(decay, offset, index);
        mul_add(d_scores, pairs, input);
        mul(pairs, pairs, scores);
        mul(decay, pairs, input);
        sum_each_row(totals, decay, blocks_);
        add(as_output, as_output, totals);
        add(as_input, as_input, sum_rows(pairs));
      }
      v_.store_causal(d_scores, task.d_scores(AscendC::GetSubBlockIdx()), index);
    }
    AscendC::CrossCoreSetFlag<kInBlock, PIPE_MTE3>(kMixingReady);
  }

  // Each row's sum of `terms`, after those of the head's earlier slice.
  __aicore__ inline void add_up(const Tile& sums, const Tile& terms, const Slice& slice) const {
    const Tile totals = slice.index == 0 ? sums : row(3, kSide);
    sum_each_row(totals, terms, blocks_);
    if (slice.index > 0) add(sums, sums, totals);
  }

  // A slice's dx, and its share of the head's sums over p and over tokens.
  __aicore__ inline void finish_slice(const Task& task, const Slice& slice, const Tile& step, const Tile& of_written,
                                      const Tile& of_dacs, const Tile& d_skip) {
    const Chunk& chunk = task.chunk;
    const Geometry& shape = v_.shape;
    const Tile values = of_slice(tile(0), slice), total = tile(1).like(values), part = tile(2).like(values);
    const View skip_weight = v_.skip.load(v_.reader, slice.head, slice.first, slice.width);
    for (int32_t first = 0; first < kChunk; first += kSide) {
      v_.x.load(v_.reader, values, chunk, slice, first);
      v_.load(total, task.product(slice, kDWritten) + first * slice.width);
      mul(part, total, values);
      add_up(of_written.part(first, kSide), part, slice);
      mul(total, total, spread(v_.room, term(kWritten).part(first, kSide)));
      v_.load(part, task.product(slice, kDInputs) + first * slice.width);
      mul_add(total, part, spread(v_.room, step.part(first, kSide)));

      dy_.load(v_.reader, part, chunk, slice, first);
      if (dD.present()) {
        mul_add(total, part, skip_weight);
        mul(values, values, part);
        add(d_skip, d_skip, sum_rows(values));
      }
      v_.writer.store(total.slice(0, clamp(chunk.tokens - first, 0, kSide)), {dx, result_dtype<T>(shape)},
                      chunk.in_result(shape.heads, shape.headdim, slice.head, first) + slice.first,
                      shape.heads * shape.headdim);
      v_.load(values, task.product(slice, kRead) + first * slice.width);
      mul(values, values, part);
      add_up(of_dacs.part(first, kSide), values, slice);
    }
  }

  // dx and dD of one head. Its sums become d_dt without the log decay's part, each token's
  // addition to the log decays' gradient, and d_dacs.
  __aicore__ inline void finish_head(const Task& task, int64_t head, int64_t place, int64_t parity) {
    const Chunk& chunk = task.chunk;
    const Tile of_written = row(0, kChunk), d_skip = row(1, v_.shape.headdim), of_dacs = sums(kOfDacs).row(place);
    v_.reader.load(terms_.part(0, kTerms * kChunk), v_.terms, term_offset(chunk.of_head(head), 0));
    const Tile step = row(2, kChunk);
    mul(step, term(kInput), term(kOutput));
    fill(d_skip, 0.0f);
    for (Slice slice(v_.shape, head); slice.exists(); slice.advance()) {
      finish_slice(task, slice, step, of_written, of_dacs, d_skip.part(slice.first, slice.width));
    }

    const Tile as_input = sums(2 * parity + kAsInput).row(place), as_output = sums(2 * parity + kAsOutput).row(place);
    mul(of_dacs, of_dacs, term(kFromStart));
    copy(sums(kHighs).row(place), term(kHigh));
    mul(as_output, as_output, -1.0f);
    mul_add(as_output, as_input, term(kInput));
    mul_add(as_output, of_written, term(kWritten));
    divide(as_input, as_input, term(kOutput));
    mul_add(as_input, of_written, term(kToEnd));

    if (dD.present()) {
      const bool one_value = v_.skip.width == 1;
      if (one_value) sum_columns(of_written, d_skip);
      v_.writer.store(one_value ? row(0, 1) : d_skip, dD, chunk.of_head(head) * v_.skip.width);
    }
  }

  // [l h], with one block to a row
  __aicore__ inline Tile by_token(int64_t index) const {
    return {{work_.data[static_cast<uint32_t>(index * kChunk * kCoreHeads)], kChunk, kCoreHeads, kCoreHeads}};
  }

  // d_dt, d_dacs and dA of the core's heads.
  __aicore__ inline void finish_steps(const Chunk& chunk, const Range& heads, int64_t parity) {
    const Tile d_log = by_token(0), values = by_token(1), rates = row(3, heads.size());
    Tile kept = by_token(2), next_kept = by_token(3);
    const int32_t later = kChunk - 1;

    // The running sum starts again wherever all is forgotten, so that no rounding error passes between documents.
    fill(d_log.slice(0, 4 * kChunk), 0.0f);
    to_tokens_.transpose(values, sums(kHighs));
    sub(kept.slice(1, later), values.slice(1, later), values.slice(0, later));
    add(kept, kept, -kForget);
    mul(kept, kept, 256.0f);
    minimum(kept, kept, 1.0f);
    to_tokens_.transpose(values, sums(2 * parity + kAsOutput));
    mul(d_log.slice(1, later), values.slice(0, later), kept.slice(1, later));
    for (int32_t distance = 1; distance < kChunk; distance *= 2) {
      const int32_t count = kChunk - distance;
      mul(values.slice(0, count), d_log.slice(0, count), kept.slice(distance, count));
      add(d_log.slice(distance, count), d_log.slice(distance, count), values.slice(0, count));
      mul(next_kept.slice(distance, count), kept.slice(0, count), kept.slice(distance, count));
      const Tile spare = kept;
      kept = next_kept;
      next_kept = spare;
    }

    const Tile real{{values.data, static_cast<int32_t>(chunk.tokens), static_cast<int32_t>(heads.size()), kCoreHeads}};
    const int64_t offset = chunk.in_steps(heads.begin), all_heads = v_.shape.heads;
    v_.reader.load(real, dt, offset, all_heads);
    mul(real, real, d_log);
    v_.writer.store(sum_rows(real), dA, chunk.of_head(heads.begin));

    v_.reader.load(rates, A, heads.begin);
    to_tokens_.transpose(values, sums(2 * parity + kAsInput));
    mul_add(real, d_log, every_row(rates));
    v_.writer.store(real, d_dt, offset, all_heads);

    to_tokens_.transpose(values, sums(kOfDacs));
    const int32_t parts = 2 * slices_per_head(v_.shape);
    const Tile halves = row(2, kChunk).shaped(parts, heads.size()), last = real.row(chunk.tokens - 1);
    v_.reader.load(halves, d_decay, parts * chunk.index * all_heads + heads.begin, all_heads);
    add(last, last, sum_rows(halves));
    v_.writer.store(real, d_dacs, offset, all_heads);
  }

  TaskTiles<T>& v_;
  Activation<T> dy_;
  Tile work_, sums_, terms_, rows_, blocks_;
  Transposer to_tokens_;
};

template <class T>
__aicore__ inline void find_gradients(GM_ADDR x, GM_ADDR B, GM_ADDR C, GM_ADDR D, GM_ADDR terms, GM_ADDR entering,
                                      GM_ADDR scratch, GM_ADDR dy, GM_ADDR weighted_dy, GM_ADDR d_leaving,
                                      GM_ADDR d_decay, GM_ADDR dt, GM_ADDR A, GM_ADDR dx, GM_ADDR d_dt, GM_ADDR d_dacs,
                                      GM_ADDR dA, GM_ADDR dB, GM_ADDR dC, GM_ADDR dD, const GradientsTiling& t) {
  AscendC::TPipe pipe;
  const Tasks tasks(t.tasks);
  if ASCEND_IS_AIC {
    const Geometry& shape = t.tasks.shape;
    const int32_t group_room = 2 * kChunk * shape.d_state + kept_slices<T>(shape) * kSliceTile;
    const int32_t group_slots = keeps_group<T>(shape) ? 2 : 1;
    GradientProducts<T> products{{t.tasks, x, B, C, entering, scratch, 1, group_room, group_slots, 3 * kSliceTile},
                                 {dy, t.dy},
                                 weighted_dy,
                                 d_leaving,
                                 dB,
                                 dC,
                                 t.tasks.parts > 1,
                                 Sums(1)};
    products.run(tasks);
  } else {
    const HeadTensors tensors{{d_decay, kFloat32}, {dt, kFloat32},     {A, t.A_dtype}, dx,
                              {d_dt, kFloat32},    {d_dacs, kFloat32}, {dA, kFloat32}, {dD, kFloat32}};
    TaskTiles<T> tiles(t.tasks, x, D, terms, scratch);
    GradientTiles<T>(tiles, {dy, t.dy}, tensors).run(tasks);
  }
}

extern "C" __global__ __aicore__ void fused_gradients_bf16(GM_ADDR x, GM_ADDR B, GM_ADDR C, GM_ADDR D, GM_ADDR terms,
                                                           GM_ADDR entering, GM_ADDR scratch, GM_ADDR dy,
                                                           GM_ADDR weighted_dy, GM_ADDR d_leaving, GM_ADDR d_decay,
                                                           GM_ADDR dt, GM_ADDR A, GM_ADDR dx, GM_ADDR d_dt,
                                                           GM_ADDR d_dacs, GM_ADDR dA, GM_ADDR dB, GM_ADDR dC,
                                                           GM_ADDR dD, GradientsTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  find_gradients<bfloat16_t>(x, B, C, D, terms, entering, scratch, dy, weighted_dy, d_leaving, d_decay, dt, A, dx, d_dt,
                             d_dacs, dA, dB, dC, dD, t);
}

extern "C" __global__ __aicore__ void fused_gradients_fp32(GM_ADDR x, GM_ADDR B, GM_ADDR C, GM_ADDR D, GM_ADDR terms,
                                                           GM_ADDR entering, GM_ADDR scratch, GM_ADDR dy,
                                                           GM_ADDR weighted_dy, GM_ADDR d_leaving, GM_ADDR d_decay,
                                                           GM_ADDR dt, GM_ADDR A, GM_ADDR dx, GM_ADDR d_dt,
                                                           GM_ADDR d_dacs, GM_ADDR dA, GM_ADDR dB, GM_ADDR dC,
                                                           GM_ADDR dD, GradientsTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  find_gradients<float>(x, B, C, D, terms, entering, scratch, dy, weighted_dy, d_leaving, d_decay, dt, A, dx, d_dt,
                        d_dacs, dA, dB, dC, dD, t);
}
