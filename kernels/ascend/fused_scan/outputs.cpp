// The forward within each chunk, from the state that enters it:
//
//   mixing[t, s] = (C B^T)[t, s] * (the decay from s to t) * dt[s]
//   read = C state^T
//   y = mixing x + diag(the decay from the chunk's start) read + x diag(D)
//
// The cube core sums all three in L0C, for half of a chunk at a time, so nothing goes back to the vector cores.
#include "fused_scan/tasks.h"

using namespace mamba2;

// A slice has three diagonal squares: the decays of each half, and D. In bf16, each is the sum of a high and a low
// part, since a single one would round y's terms once more.
constexpr int32_t kDiagonals = 3, kOfSkip = 2, kDiagonalsWidth = kDiagonals * kSide;
template <class T>
constexpr int32_t kParts = 4 / sizeof(T);
template <class T>
constexpr int32_t kPartSize = Matrix<T>::kStrip * kDiagonalsWidth;  // as `load_diagonal` takes it

// fp32 products are slow, and its mixing has the digits to take a head's single D on its diagonal.
template <class T>
__aicore__ inline bool mixes_skip(int64_t width) {
  return sizeof(T) == 4 && width == 1;
}

// A slice's places in the scratch.
constexpr int64_t kOfDiagonals = 0, kRead = 1;

// A slice's slot of L1, in squares: `read`, the mixing, x and the diagonals. Nothing else is loaded into the last, so
// their zeros stay. The widest B fits before them, and in bf16 the widest state before the mixing.
template <class T>
constexpr int32_t kFirstMixing = sizeof(T) == 2 ? 4 : 3;
template <class T>
constexpr int32_t kFirstInputs = kFirstMixing<T> + kCausalTiles;
template <class T>
constexpr int32_t kFirstDiagonal = kFirstInputs<T> + 2;
template <class T>
constexpr int32_t kSquares = kFirstDiagonal<T> + kParts<T> * kDiagonals;

template <class T>
struct OutputProducts : TaskProducts<T> {
  using TaskProducts<T>::shape;
  using TaskProducts<T>::cube;
  using TaskProducts<T>::product;
  using TaskProducts<T>::of_group;
  using TaskProducts<T>::of_head;
  using TaskProducts<T>::scratch;
  // fp32 has no way from L0C to L1, so its `read` is found with the scores, and waits in the scratch.
  static constexpr bool kReadsAhead = sizeof(T) == 4;
  GM_ADDR y;
  bool multiplies_skip;

  __aicore__ inline void run(const Tasks& tasks) {
    for (int32_t slot = 0; slot < kHeadSlots<T>; ++slot) {
      open_head().columns(kFirstDiagonal<T> * kSide, kParts<T> * kDiagonalsWidth).clear({0, kSide});
      of_head.hand_over();
      of_head.close();
    }
    for (int64_t turn = -2; turn < tasks.count(); ++turn) {
      if (tasks.has(turn)) multiply_heads(tasks[turn]);
      if (tasks.has(turn + 2)) find_scores(tasks[turn + 2]);
    }
  }

  __aicore__ inline Matrix<T> open_head() {
    of_head.open();
    return of_head.add(kSide, kSquares<T> * kSide);
  }
  __aicore__ inline static Matrix<T> square(const Matrix<T>& slot, int32_t index, int32_t width = kSide) {
    return slot.columns(index * kSide, width);
  }
  __aicore__ inline static Matrix<T> inputs(const Matrix<T>& slot, const Slice& slice, int32_t which) {
    return square(slot, kFirstInputs<T> + which, slice.width);
  }
  __aicore__ inline static Matrix<T> diagonal(const Matrix<T>& slot, int32_t index, int32_t part) {
    return square(slot, kFirstDiagonal<T> + index * kParts<T> + part);
  }

  __aicore__ inline void find_scores(const Task& task) {
    of_group.open();
    const Matrix<T> queries = this->C.load(this->add_of_group(), task.chunk, task.group);
    of_group.hand_over();
    for (int64_t head = task.heads.begin; kReadsAhead && head < task.heads.end; ++head) {
      for (Slice slice(shape, head); slice.exists(); slice.advance()) {
        of_head.open();
        const Matrix<T> state = this->load_state(this->entering, task, slice, shape.d_state);
        of_head.hand_over();
        cube.template multiply<kAsStored, kTransposed>(product, scratch, task.product(slice, kRead), queries, state);
        of_head.close();
      }
    }
    of_head.open();
    const Matrix<T> keys = this->B.load(of_head.add(kChunk, shape.d_state), task.chunk, task.group);
    of_head.hand_over();
    this->multiply_causal(task.scores(), queries, keys);
    of_head.close();
    if constexpr (kReadsAhead) of_group.close();
    AscendC::CrossCoreSetFlag<kInBlock, PIPE_FIX>(kScoresReady);
  }

  __aicore__ inline void multiply_heads(const Task& task) {
    AscendC::CrossCoreWaitFlag(kMixingReady);
    for (int64_t head = task.heads.begin; head < task.heads.end; ++head) {
      for (Slice slice(shape, head); slice.exists(); slice.advance()) {
        const Matrix<T> slot = open_head();
        find_read(task, slice, slot);
        load_factors(task, slice, slot);
        for (int32_t which = 0; which * kSide < task.chunk.tokens; ++which) finish_half(task, slice, which, slot);
        of_head.close();
      }
    }
    if constexpr (!kReadsAhead) of_group.close();
  }

  __aicore__ inline void find_read(const Task& task, const Slice& slice, const Matrix<T>& slot) {
    if constexpr (kReadsAhead) {
      for (int32_t which = 0; which < 2; ++which)
        square(slot, which, slice.width).load(scratch, task.product(slice, kRead) + which * kSide * slice.width);
    } else {
      // `read` takes its place.
      const Matrix<T> state{slot.data, static_cast<uint16_t>(slice.width), static_cast<uint16_t>(shape.d_state)};
      state.load(this->entering, slice.in_states(task.chunk));
      of_head.hand_over();
      of_group.revisit();
      product.open();
      cube.template add_product<kAsStored, kTransposed>(product, this->add_of_group(), state);
      product.hand_over();
      for (int32_t which = 0; which < 2; ++which) product.store(square(slot, which, slice.width), which * kSide);
      product.close();
    }
  }

  __aicore__ inline void load_factors(const Task& task, const Slice& slice, const Matrix<T>& slot) {
    for (int32_t which = 0; which * kSide < task.chunk.tokens; ++which) {
      this->x.load(inputs(slot, slice, which), task.chunk, slice.head, slice.first, which * kSide);
    }
    for (int32_t tile = 0; tile < kCausalTiles; ++tile) {
      const Matrix<T> mixing = square(slot, kFirstMixing<T> + tile);
      if (on_diagonal(tile)) {
        mixing.load_lower(scratch, task.mixing(slice.head) + tile * kTile);
      } else {
        mixing.load(scratch, task.mixing(slice.head) + tile * kTile);
      }
    }
    for (int32_t part = 0; part < kParts<T>; ++part) {
      const int64_t offset = task.product(slice, kOfDiagonals) + part * kPartSize<T>;
      for (int32_t index = 0; index < (multiplies_skip ? kDiagonals : kOfSkip); ++index) {
        diagonal(slot, index, part).load_diagonal(scratch, offset + index * kSide, kDiagonalsWidth);
      }
    }
    of_head.hand_over();
  }

  __aicore__ inline void finish_half(const Task& task, const Slice& slice, int32_t which, const Matrix<T>& slot) {
    product.open();
    for (int32_t from = 0; from <= which; ++from) {
      add_product(square(slot, kFirstMixing<T> + which + from), inputs(slot, slice, from));
    }
    for (int32_t part = 0; multiplies_skip && part < kParts<T>; ++part) {
      add_product(inputs(slot, slice, which), diagonal(slot, kOfSkip, part).columns(0, slice.width));
    }
    if (!kReadsAhead && which == 0) sync<AscendC::HardEvent::FIX_MTE1>();  // `read` has had time to arrive
    for (int32_t part = 0; part < kParts<T>; ++part) {
      add_product(diagonal(slot, which, part), square(slot, which, slice.width));
    }
    product.hand_over();
    const int64_t offset = task.chunk.in_result(shape.heads, shape.headdim, slice.head, which * kSide) + slice.first;
    this->store_result(product, y, offset, shape.heads * shape.headdim, least(task.chunk.tokens - which * kSide, kSide),
                       slice.width, false);
    product.close();
  }
  __aicore__ inline void add_product(const Matrix<T>& a, const Matrix<T>& b) {
    cube.template add_product<kAsStored, kAsStored>(product, a, b);
  }
};

template <class T>
class OutputTiles {
 public:
  __aicore__ inline explicit OutputTiles(TaskTiles<T>& tiles)
      : v_(tiles),
        scores_(allocate(kSide, kSide)),
        work_(allocate(kSide, kSide)),
        identity_(allocate(kSide, kSide)),
        identities_(allocate(kStrip, kDiagonalsWidth)),
        parts_(allocate(2 * kCoreHeads, kDiagonalsWidth)) {
    if (v_.shape.headdim % kSide != 0) fill(v_.skip.values, 0.0f);  // a narrow slice's D leaves some of it unwritten
    fill(identity_, 0.0f);
    sync<AscendC::HardEvent::V_S>();
    for (int32_t i = 0; i < kSide; ++i) identity_.data.SetValue(i * (kSide + 1), 1.0f);
    sync<AscendC::HardEvent::S_V>();
    for (int32_t col = 0; col < kDiagonalsWidth; col += kStrip) {
      mul(identities_.columns(col, kStrip), identity_.columns(0, kStrip), 1.0f);
    }
  }

  __aicore__ inline void run(const Tasks& tasks) {
    for (int64_t turn = 0; turn < tasks.count(); ++turn) {
      const Task task = tasks[turn];
      const Range heads = v_.heads_of(task);
      v_.load_mixing_terms(task, heads);
      for (Slice slice(v_.shape, heads.begin); slice.exists(); slice.advance()) {
        find_diagonals(task, heads, slice);
        if (slice.index == 0) AscendC::CrossCoreWaitFlag(kScoresReady);
        store_diagonals(task, heads, slice);
      }
      weigh_scores(task, heads);
      AscendC::CrossCoreSetFlag<kInBlock, PIPE_MTE3>(kMixingReady);
    }
  }

 private:
  static constexpr int32_t kStrip = Matrix<T>::kStrip;

  // [head of the core, the three diagonals]
  __aicore__ inline Tile part(int32_t index, const Range& heads) const {
    return parts_.shaped(2 * kCoreHeads, kDiagonalsWidth).slice(index * kCoreHeads, heads.size());
  }

  // Of the same slice of each head.
  __aicore__ inline void find_diagonals(const Task& task, const Range& heads, const Slice& slice) {
    const Tile values = part(0, heads), high = part(1, heads), rest = work_.like(values);
    v_.reader.load({values.columns(0, kChunk)}, v_.terms, term_offset(task.chunk.of_head(heads.begin), kFromStart),
                   term_offset(1, 0));
    for (int64_t place = 0; place < heads.size(); ++place) {
      const Tile skip_weight = values.row(place).part(kChunk, kSide);
      if (v_.skip.D.present()) {
        copy(skip_weight, v_.skip.load(v_.reader, heads.begin + place, slice.first, slice.width));
      } else {
        fill(skip_weight, 0.0f);
      }
    }
    if constexpr (kParts<T> == 2) {
      mul(high, values, 65537.0f);  // Veltkamp's split: `high` keeps the 8 bits that bf16 holds
      sub(rest, high, values);
      sub(high, high, rest);
      sub(values, values, high);
    }
  }

  __aicore__ inline void store_diagonals(const Task& task, const Range& heads, Slice slice) {
    const Tile identities = identities_.shaped(kStrip, kDiagonalsWidth), squares = work_.like(identities);
    for (int64_t place = 0; place < heads.size(); ++place, ++slice.head) {
      for (int32_t index = 0; index < kParts<T>; ++index) {
        mul(squares, identities, every_row(part(index, heads).row(place)));
        v_.writer.store(squares.part(0, kPartSize<T>), v_.scratch,
                        task.product(slice, kOfDiagonals) + index * kPartSize<T>);
      }
    }
  }

  __aicore__ inline void weigh_scores(const Task& task, const Range& heads) {
    const Tile scores = scores_.shaped(kSide, kSide), mixing = work_.like(scores);
    for (int32_t tile = 0; tile < kCausalTiles && heads.size() > 0; ++tile) {
      v_.load(scores, task.scores() + tile * kTile);
      for (int64_t place = 0; place < heads.size(); ++place) {
        v_.find_decay(mixing, place, tile);
        mul(mixing, mixing, scores);
        mul(mixing, mixing, every_row(v_.mixing_term(place, kInput, first_column(tile))));
        if (mixes_skip<T>(v_.skip.width) && on_diagonal(tile)) {
          mul_add(mixing, identity_.like(mixing), every_row(part(0, heads).row(place).part(kChunk, kSide)));
        }
        v_.store_causal(mixing, task.mixing(heads.begin + place), tile);
      }
    }
  }

  TaskTiles<T>& v_;
  Tile scores_, work_, identity_, identities_, parts_;  // `identities_` are small ones, side by side
};

template <class T>
__aicore__ inline void find_outputs(GM_ADDR x, GM_ADDR B, GM_ADDR C, GM_ADDR D, GM_ADDR terms, GM_ADDR entering,
                                    GM_ADDR scratch, GM_ADDR y, const TaskTiling& t) {
  AscendC::TPipe pipe;
  const Tasks tasks(t);
  if ASCEND_IS_AIC {
    const int32_t group_room = kChunk * t.shape.d_state, group_slots = OutputProducts<T>::kReadsAhead ? 1 : 2;
    OutputProducts<T> products{{t, x, B, C, entering, scratch, 2, group_room, group_slots, kSquares<T> * kTile},
                               y,
                               D != nullptr && !mixes_skip<T>(t.D.width)};
    products.run(tasks);
  } else {
    TaskTiles<T> tiles(t, x, D, terms, scratch);
    OutputTiles<T>(tiles).run(tasks);
  }
}

extern "C" __global__ __aicore__ void fused_outputs_bf16(GM_ADDR x, GM_ADDR B, GM_ADDR C, GM_ADDR D, GM_ADDR terms,
                                                         GM_ADDR entering, GM_ADDR scratch, GM_ADDR y, TaskTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  find_outputs<bfloat16_t>(x, B, C, D, terms, entering, scratch, y, t);
}

extern "C" __global__ __aicore__ void fused_outputs_fp32(GM_ADDR x, GM_ADDR B, GM_ADDR C, GM_ADDR D, GM_ADDR terms,
                                                         GM_ADDR entering, GM_ADDR scratch, GM_ADDR y, TaskTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  find_outputs<float>(x, B, C, D, terms, entering, scratch, y, t);
}
