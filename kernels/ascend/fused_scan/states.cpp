// The state that enters each chunk, and the per-token terms:
//
//   state[c + 1] = state[c] * (the chunk's decay) + (x * dt * decay to the end)^T B
//
// The gradient of the state that leaves each chunk obeys the same recurrence backwards, with dy * (decay from the
// start) and C. That direction is given the terms and the states, and also finds the gradient of each chunk's decay.
//
// A vector core carries one slice's state in fp32, or half of it if its block has a single slice. A chunk's place in
// the result holds first the cube core's product and then the state. In the forward, the weighted tokens lie there
// before.
#include "common/sequences.h"
#include "fused_scan/decays.h"

using namespace mamba2;

struct StatesTiling {
  Geometry shape;
  Strides tokens, keys;
  int64_t A_dtype, id_words;
  int64_t block_slices;  // how many a block takes at once: 1 or 2
  SequencesTiling sequences;
};

constexpr uint16_t kTokensReady = 0, kProductReady = 1;

template <class T>
struct Direction {
  Activation<T> tokens, keys;  // x and B, or dy and C
  GM_ADDR first;               // may be absent
  GM_ADDR weighted;
  GM_ADDR states;
  GM_ADDR last;      // may be absent
  GM_ADDR entering;  // the forward's states, if this is the backward
  GM_ADDR d_decay;   // fp32 [b c slice half h]
};

// Visits this block's share of [b g slices], and for each the runs of chunks in the direction's order.
struct Streams {
  const StatesTiling& t;
  int64_t group_slices, per_group, runs;
  Range rest, slices{0, 0};  // these count the group's
  int64_t batch = 0, group = 0;
  bool backwards;

  __aicore__ inline Streams(const StatesTiling& tiling, bool is_backward)
      : t(tiling),
        group_slices(t.shape.group_heads * slices_per_head(t.shape)),
        per_group(ceil_div(group_slices, t.block_slices)),
        runs(ceil_div(t.shape.chunks, kRun)),
        rest(part_of(t.shape.batch * t.shape.groups * per_group, block_index(), AscendC::GetBlockNum())),
        backwards(is_backward) {}
  __aicore__ inline bool next() {
    const int64_t number = rest.begin;
    batch = number / per_group / t.shape.groups;
    group = number / per_group % t.shape.groups;
    slices.begin = number % per_group * t.block_slices;
    slices.end = least(slices.begin + t.block_slices, group_slices);
    return rest.begin++ < rest.end;
  }
  __aicore__ inline Slice slice(int64_t place) const {
    const int64_t number = slices.begin + place, per_head = slices_per_head(t.shape);
    Slice found(t.shape, group * t.shape.group_heads + number / per_head);
    if (number % per_head == 1) found.advance();
    return found;
  }
  __aicore__ inline Range chunks(int64_t run) const {
    const int64_t first = (backwards ? runs - 1 - run : run) * kRun;
    return {first, least(first + kRun, t.shape.chunks)};
  }
  // The chunk of a run that is visited at this turn.
  __aicore__ inline int64_t chunk(const Range& run, int64_t turn) const {
    return backwards ? run.end - 1 - turn : run.begin + turn;
  }
};

template <class T>
__aicore__ inline void multiply_chunks(const Direction<T>& way, const StatesTiling& t) {
  Cube<T> cube;
  Sums sum(2);
  Operands<T> operands(kChunk * t.shape.d_state + t.block_slices * kSliceTile, 3);
  for (Streams stream(t, way.entering != nullptr); stream.next();) {
    const Slice first = stream.slice(0), second = stream.slice(1);
    const bool has_second = stream.slices.size() == 2;
    for (int64_t turn = 0; turn < t.shape.chunks; ++turn) {
      const Chunk chunk(t.shape, stream.batch, stream.chunk({0, t.shape.chunks}, turn));
      operands.open();
      const Matrix<T> keys = way.keys.load(operands.add(kChunk, t.shape.d_state), chunk, stream.group);
      const Matrix<T> tokens = operands.add(kChunk, first.width + (has_second ? second.width : 0));
      AscendC::CrossCoreWaitFlag(kTokensReady);
      tokens.columns(0, first.width).load(way.weighted, first.in_states(chunk));
      if (has_second) tokens.columns(first.width, second.width).load(way.weighted, second.in_states(chunk));
      operands.hand_over();
      for (Steps slab({0, keys.cols}, kSlab); slab.next();) {
        const Range cols{0, slab.size()};
        sum.open();
        cube.template add_product<kTransposed, kAsStored>(sum, tokens, keys.columns(slab.begin, slab.size()));
        sum.hand_over();
        sum.store<T>(way.states, first.in_states(chunk) + slab.begin, keys.cols, {0, first.width}, cols);
        if (has_second) {
          sum.store<T>(way.states, second.in_states(chunk) + slab.begin, keys.cols, {first.width, tokens.cols}, cols);
        }
        sum.close();
      }
      operands.close();
      AscendC::CrossCoreSetFlag<kInBlock, PIPE_FIX>(kProductReady);
    }
  }
}

// One slice's state on its way through a row.
template <class T>
class Carrier {
 public:
  __aicore__ inline Carrier(GM_ADDR dt, GM_ADDR dacs, GM_ADDR A, GM_ADDR seq_idx, GM_ADDR terms, const StatesTiling& t)
      : shape_(t.shape),
        A_{A, t.A_dtype},
        terms_{terms, kFloat32},
        reader_(kStaged<T>, kLoadsAhead<T>),
        writer_(kStaged<T>),
        decays_(shape_, dt, dacs, {seq_idx, static_cast<int32_t>(t.id_words)}),
        state_(allocate(1, kSide / 2 * t.block_slices * shape_.d_state)),
        work_(allocate(kSide, kSide)),
        room_(allocate_spread(kSide)),
        rate_(allocate_spread(1)),
        dots_(allocate(2, 2 * kChunk)) {}

  __aicore__ inline void run(const Direction<T>& way, const Streams& stream, SlotWalk& walk) {
    const bool shared = stream.slices.size() == 1;
    const Slice slice = stream.slice(shared ? 0 : AscendC::GetSubBlockIdx());
    const Range elements = own(slice.width * shape_.d_state, shared);
    size_ = elements.size(), tokens_ = own(kChunk, shared),
    own_terms_ = slice.index == 0 ? own(kTerms, shared) : Range{0, 0};
    const int64_t in_head = slice.first * shape_.d_state + elements.begin;
    const int64_t in_row = (stream.batch * shape_.heads + slice.head) * shape_.headdim * shape_.d_state + in_head;
    load_state({way.first, kFloat32}, in_row);
    for (int64_t run = 0; run < stream.runs; ++run) {
      const Range chunks = stream.chunks(run);
      find_terms(stream, chunks, slice.head);
      for (int64_t turn = 0; turn < chunks.size(); ++turn) {
        const Chunk chunk(shape_, stream.batch, stream.chunk(chunks, turn));
        weigh_tokens(way, chunk, slice, stream.backwards ? kFromStart : kWritten);
        AscendC::CrossCoreSetFlag<kInBlock, PIPE_MTE3>(kTokensReady);
      }
      for (int64_t turn = 0; turn < chunks.size(); ++turn) {
        const Chunk chunk(shape_, stream.batch, stream.chunk(chunks, turn));
        const float decay = terms_of(chunk, kFromStart).at(0, chunk.tokens - 1).GetValue(0);
        const int64_t offset = slice.in_states(chunk) + elements.begin;
        if (stream.backwards) find_decay_gradient(way, chunk, slice, offset, decay, shared);
        if (walk.begins(chunk.index)) load_state(walk.source(), walk.offset(slice.head) + in_head);
        AscendC::CrossCoreWaitFlag(kProductReady);
        advance({way.states, Operand<T>::kDtype}, offset, decay);
        if (walk.ends(chunk.index)) store_state(walk.target(), walk.offset(slice.head) + in_head);
      }
    }
    if (way.last != nullptr) store_state({way.last, kFloat32}, in_row);
  }

 private:
  __aicore__ inline void load_state(const Global& from, int64_t offset) {
    for (Steps part({0, size_}, kStaged<T>); part.next();) {
      reader_.load_or_zero(state_.part(part.begin, part.size()), from, offset + part.begin);
    }
  }

  __aicore__ inline void store_state(const Global& to, int64_t offset) {
    for (Steps part({0, size_}, kStaged<T>); part.next();) {
      writer_.store(state_.part(part.begin, part.size()), to, offset + part.begin);
    }
  }

  // This core's part of the slice's `total` tokens, terms or elements of the state.
  __aicore__ inline static Range own(int64_t total, bool shared) {
    return shared ? half_of({0, total}, AscendC::GetSubBlockIdx()) : Range{0, total};
  }

  __aicore__ inline Tile terms_of(const Chunk& chunk, int64_t term) const {
    return decays_.of(term).row(chunk.first / kChunk % kRun);
  }

  __aicore__ inline void find_terms(const Streams& stream, const Range& chunks, int64_t head) {
    const int64_t first = Chunk(shape_, stream.batch, chunks.begin).of_head(head), pitch = term_offset(shape_.heads, 0);
    if (stream.backwards) {
      reader_.load(decays_.of(kFromStart).slice(0, chunks.size()), terms_, term_offset(first, kFromStart), pitch);
    } else {
      reader_.load(work_.part(0, 1), A_, head);
      decays_.compute(reader_, work_, spread(rate_, work_.part(0, 1)), stream.batch, head, chunks.begin);
      for (int64_t term = own_terms_.begin; term < own_terms_.end; ++term) {
        writer_.store(decays_.of(term).slice(0, chunks.size()), terms_, term_offset(first, term), pitch);
      }
    }
    sync<AscendC::HardEvent::V_S>();  // the scalar unit reads each chunk's decay
  }

  __aicore__ inline void weigh_tokens(const Direction<T>& way, const Chunk& chunk, const Slice& slice, int64_t term) {
    const Tile tokens = work_.shaped(kSide, slice.width);
    for (int64_t first = tokens_.begin; first < tokens_.end; first += kSide) {
      way.tokens.load(reader_, tokens, chunk, slice, first);
      mul(tokens, tokens, spread(room_, terms_of(chunk, term).part(first, kSide)));
      writer_.store(tokens.part(0, kSide * slice.width), {way.weighted, Operand<T>::kDtype},
                    slice.in_states(chunk) + first * slice.width);
    }
  }

  // <dS, S> * decay, while dS is still in fp32. A core that has all of the slice leaves 0 for the second half.
  __aicore__ inline void find_decay_gradient(const Direction<T>& way, const Chunk& chunk, const Slice& slice,
                                             int64_t offset, float decay, bool shared) {
    const Tile totals = dots_.part(0, size_ >> 6), halves = dots_.row(1).shaped(shared ? 1 : 2, 1);
    for (int64_t i = 0; i < size_; i += kTile) {
      const Tile products = work_.part(0, least(size_ - i, kTile)), rows = products.shaped(products.cols >> 6, kSide);
      reader_.load(products, {way.entering, Operand<T>::kDtype}, offset + i);
      mul(products, products, state_.part(i, products.cols));
      sum_each_row(totals.part(i >> 6, rows.rows), rows, room_);
    }
    mul(totals, totals, decay);
    fill(halves, 0.0f);
    sum_columns(halves, totals);
    const int64_t row =
        2 * (chunk.index * slices_per_head(shape_) + slice.index) + (shared ? AscendC::GetSubBlockIdx() : 0);
    writer_.store(halves, {way.d_decay, kFloat32}, row * shape_.heads + slice.head, shape_.heads);
  }

  __aicore__ inline void advance(const Global& states, int64_t offset, float decay) {
    for (int64_t i = 0; i < size_; i += kTile) {
      const Tile carried = state_.part(i, least(size_ - i, kTile)), product = work_.like(carried);
      reader_.load(product, states, offset + i);
      writer_.store(carried, states, offset + i);
      mul(carried, carried, decay);
      add(carried, carried, product);
    }
  }

  const Geometry& shape_;
  Global A_, terms_;
  int64_t size_ = 0;  // of this core's part of the state
  Range tokens_{0, 0}, own_terms_{0, 0};
  Reader reader_;
  Writer writer_;
  Decays<T> decays_;
  Tile state_, work_, room_, rate_, dots_;
};

template <class T>
__aicore__ inline void pass_states(GM_ADDR tokens, GM_ADDR keys, GM_ADDR first, GM_ADDR weighted, GM_ADDR states,
                                   GM_ADDR last, GM_ADDR entering, GM_ADDR d_decay, GM_ADDR dt, GM_ADDR dacs, GM_ADDR A,
                                   GM_ADDR seq_idx, GM_ADDR terms, SlotWalk walk, const StatesTiling& t) {
  AscendC::TPipe pipe;
  const Direction<T> way{{tokens, t.tokens}, {keys, t.keys}, first, weighted, states, last, entering, d_decay};
  if ASCEND_IS_AIC {
    multiply_chunks(way, t);
  } else {
    Carrier<T> carrier(dt, dacs, A, seq_idx, terms, t);
    for (Streams stream(t, entering != nullptr); stream.next();) carrier.run(way, stream, walk);
  }
}

extern "C" __global__ __aicore__ void fused_states_bf16(GM_ADDR tokens, GM_ADDR keys, GM_ADDR first, GM_ADDR weighted,
                                                        GM_ADDR states, GM_ADDR last, GM_ADDR entering, GM_ADDR d_decay,
                                                        GM_ADDR dt, GM_ADDR dacs, GM_ADDR A, GM_ADDR seq_idx,
                                                        GM_ADDR terms, GM_ADDR slot_states, GM_ADDR cu_seqlens,
                                                        GM_ADDR slots, GM_ADDR has_state, StatesTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  const SlotWalk walk({cu_seqlens, slots, has_state, nullptr, t.sequences}, slot_states, kChunk);
  pass_states<bfloat16_t>(tokens, keys, first, weighted, states, last, entering, d_decay, dt, dacs, A, seq_idx, terms,
                          walk, t);
}

extern "C" __global__ __aicore__ void fused_states_fp32(GM_ADDR tokens, GM_ADDR keys, GM_ADDR first, GM_ADDR weighted,
                                                        GM_ADDR states, GM_ADDR last, GM_ADDR entering, GM_ADDR d_decay,
                                                        GM_ADDR dt, GM_ADDR dacs, GM_ADDR A, GM_ADDR seq_idx,
                                                        GM_ADDR terms, GM_ADDR slot_states, GM_ADDR cu_seqlens,
                                                        GM_ADDR slots, GM_ADDR has_state, StatesTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  const SlotWalk walk({cu_seqlens, slots, has_state, nullptr, t.sequences}, slot_states, kChunk);
  pass_states<float>(tokens, keys, first, weighted, states, last, entering, d_decay, dt, dacs, A, seq_idx, terms, walk,
                     t);
}
