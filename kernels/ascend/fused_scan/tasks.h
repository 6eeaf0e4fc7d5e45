// The work within chunks, for both directions. A task is up to 16 heads of one group in one chunk.
//
// The cores of a block work on neighbouring tasks, so that neither waits for the other: while the vector cores weigh
// the scores of one, the cube core multiplies for the one before and finds the scores of the one after.
#pragma once

#include "fused_scan/layout.h"
#include "scan/skip.h"

namespace mamba2 {

constexpr int32_t kCoreHeads = 8;  // of a task, at most
constexpr uint16_t kScoresReady = 0, kMixingReady = 1;

// A causal [l l] matrix is kept as three tiles: the two of its left half, and the lower right one. Where a
// vector core writes one, the two on the diagonal also lack their upper right quarter.
constexpr int32_t kCausalTiles = 3, kCausal = kCausalTiles * kTile;
__aicore__ inline int32_t first_row(int32_t tile) { return tile > 0 ? kSide : 0; }
__aicore__ inline int32_t first_column(int32_t tile) { return tile > 1 ? kSide : 0; }
__aicore__ inline bool on_diagonal(int32_t tile) { return tile != 1; }

struct TaskTiling {
  Geometry shape;
  Strides x, B, C;
  SkipLayout D;
  int64_t parts, task_heads;  // a group's heads are cut into parts of at most this many
};

// A block's scratch has room for the matrices of four tasks' groups, and for those of two tasks' heads.
// The launcher's `scratch_elements` mirrors this.
constexpr int32_t kGroupScratch = 3 * kCausal, kSliceScratch = 3 * kSliceTile;

struct Task {
  Chunk chunk;
  int64_t group, part;
  Range heads;
  int64_t group_scratch, head_scratch, per_head;

  // Offsets in the scratch.
  __aicore__ inline int64_t scores() const { return group_scratch; }
  __aicore__ inline int64_t d_scores(int64_t core) const { return group_scratch + (1 + core) * kCausal; }
  __aicore__ inline int64_t mixing(int64_t head) const { return head_scratch + (head - heads.begin) * per_head; }
  // [l width]
  __aicore__ inline int64_t product(const Slice& slice, int64_t which) const {
    return mixing(slice.head) + kCausal + slice.index * kSliceScratch + which * kSliceTile;
  }
};

// This block's share of [b c g part].
class Tasks {
 public:
  __aicore__ inline explicit Tasks(const TaskTiling& t)
      : t_(t),
        share_(
            part_of(t.shape.batch * t.shape.chunks * t.shape.groups * t.parts, block_index(), AscendC::GetBlockNum())),
        per_head_(kCausal + slices_per_head(t.shape) * kSliceScratch),
        scratch_(block_index() * (4 * kGroupScratch + 2 * t.task_heads * per_head_)) {}

  __aicore__ inline int64_t count() const { return share_.size(); }
  __aicore__ inline bool has(int64_t turn) const { return turn >= 0 && turn < count(); }

  __aicore__ inline Task operator[](int64_t turn) const {
    const int64_t number = share_.begin + turn, part = number % t_.parts, group = number / t_.parts % t_.shape.groups;
    const Range heads = part_of(t_.shape.group_heads, part, t_.parts);
    const int64_t first = group * t_.shape.group_heads;
    return {Chunk(t_.shape, number / t_.parts / t_.shape.groups),
            group,
            part,
            {first + heads.begin, first + heads.end},
            scratch_ + (turn & 3) * kGroupScratch,
            scratch_ + 4 * kGroupScratch + (turn & 1) * t_.task_heads * per_head_,
            per_head_};
  }

 private:
  const TaskTiling& t_;
  Range share_;
  int64_t per_head_, scratch_;
};

template <class T>
constexpr int32_t kHeadSlots = sizeof(T) == 2 ? 3 : 2;

// What the cube core has in both directions. With two slots of `of_group`, a task's stays open from its scores to its
// last product.
template <class T>
struct TaskProducts {
  const Geometry& shape;
  Activation<T> x, B, C;
  GM_ADDR entering;
  GM_ADDR scratch;
  Cube<T> cube;
  Sums product;
  Operands<T> of_group, of_head;

  __aicore__ inline TaskProducts(const TaskTiling& t, GM_ADDR x_data, GM_ADDR B_data, GM_ADDR C_data, GM_ADDR states,
                                 GM_ADDR scratch_data, int32_t sums, int32_t group_room, int32_t group_slots,
                                 int32_t head_room)
      : shape(t.shape),
        x{x_data, t.x},
        B{B_data, t.B},
        C{C_data, t.C},
        entering(states),
        scratch(scratch_data),
        product(sums),
        of_group(group_room, group_slots),
        of_head(head_room, kHeadSlots<T>) {}

  // The room for B or C.
  __aicore__ inline Matrix<T> add_of_group() { return of_group.add(kChunk, shape.d_state); }
  __aicore__ inline Matrix<T> add_tokens(const Slice& slice) { return of_head.add(kChunk, slice.width); }

  // The causal part of a b^T.
  __aicore__ inline void multiply_causal(int64_t offset, const Matrix<T>& a, const Matrix<T>& b) {
    product.open();
    cube.template add_product<kAsStored, kTransposed>(product, a, b);
    store_causal(offset);
  }
  __aicore__ inline void store_causal(int64_t offset) {
    product.hand_over();
    product.store<T>(scratch, offset, kSide, {0, kChunk}, {0, kSide});
    product.store<T>(scratch, offset + 2 * kTile, kSide, {kSide, kChunk}, {kSide, kChunk});
    product.close();
  }
  // The first `cols` columns of a slice's state.
  __aicore__ inline Matrix<T> load_state(GM_ADDR states, const Task& task, const Slice& slice, int64_t cols) {
    const Matrix<T> matrix = of_head.add(slice.width, cols);
    matrix.load(states, slice.in_states(task.chunk), shape.d_state, {0, slice.width});
    return matrix;
  }

  // The first `tokens` rows of a sum, to y, dB or dC.
  __aicore__ inline void store_result(const Sums& sum, GM_ADDR to, int64_t offset, int64_t pitch, int64_t tokens,
                                      int64_t width, bool in_fp32) const {
    if (in_fp32 || result_dtype<T>(shape) == kFloat32) {
      sum.store<float>(to, offset, pitch, {0, tokens}, {0, width});
    } else if constexpr (sizeof(T) == 2) {
      sum.store<T>(to, offset, pitch, {0, tokens}, {0, width});
    } else {
      sum.store<half>(to, offset, pitch, {0, tokens}, {0, width});
    }
  }
};

// What a vector core has in both directions.
template <class T>
struct TaskTiles {
  const Geometry& shape;
  const int64_t first_core_heads;
  Activation<T> x;
  Global terms, scratch;
  Reader reader;
  Writer writer;
  Skip skip;
  Tile room, ceiling, mixing_terms;

  __aicore__ inline TaskTiles(const TaskTiling& t, GM_ADDR x_data, GM_ADDR D, GM_ADDR terms_data, GM_ADDR scratch_data)
      : shape(t.shape),
        first_core_heads(greatest(1, t.task_heads / 2)),
        x{x_data, t.x},
        terms{terms_data, kFloat32},
        scratch{scratch_data, Operand<T>::kDtype},
        reader(kStaged<T>, kLoadsAhead<T>),
        writer(kStaged<T>, kLoadsAhead<T> / 2),
        skip(D, t.D, kSide),
        room(allocate_spread(kSide)),
        ceiling(allocate(kSide, kSide)),
        mixing_terms(allocate(kCoreHeads, (kInput + 1) * kChunk)) {
    // Far above any exponent for s <= t, and far below 0 for s > t.
    const Tile index = mixing_terms.part(0, kSide);
    AscendC::CreateVecIndex(index.data, 0.0f, kSide);
    AscendC::PipeBarrier<PIPE_V>();
    sub(ceiling, spread(room, index), every_row(index));
    add(ceiling, ceiling, 0.5f);
    mul(ceiling, ceiling, 1e4f);
  }

  // No flag orders the two vector cores, so a head's place in the scratch belongs to the same one in every task.
  __aicore__ inline Range heads_of(const Task& task) const {
    const int64_t middle = task.heads.begin + first_core_heads;
    return AscendC::GetSubBlockIdx() == 0 ? Range{task.heads.begin, middle} : Range{middle, task.heads.end};
  }

  // The terms up to kInput, for each of the core's heads.
  __aicore__ inline void load_mixing_terms(const Task& task, const Range& heads) {
    for (Steps some({0, heads.size()}, kCoreHeads / 2); some.next();) {
      reader.load(mixing_terms.slice(some.begin, some.size()), terms,
                  term_offset(task.chunk.of_head(heads.begin + some.begin), 0), term_offset(1, 0));
    }
  }
  __aicore__ inline Tile mixing_term(int64_t place, int64_t term, int32_t first) const {
    return mixing_terms.row(place).part(term * kChunk + first, kSide);
  }

  // The decay from token s to token t, times kOutput[s], which kInput takes out again. 0 for s > t.
  __aicore__ inline void find_decay(const Tile& decay, int64_t place, int32_t tile) const {
    const int32_t row = first_row(tile), column = first_column(tile);
    sub(decay, spread(room, mixing_term(place, kHigh, row)), every_row(mixing_term(place, kHigh, column)));
    if (on_diagonal(tile)) minimum(decay, decay, ceiling.like(decay));
    exponential(decay, decay);
    mul(decay, decay, spread(room, mixing_term(place, kOutput, row)));
  }

  // A tile without padding, from or to the scratch.
  __aicore__ inline void load(const Tile& tile, int64_t offset) {
    reader.load(tile.part(0, tile.extent()), scratch, offset);
  }
  __aicore__ inline void store(const Tile& tile, int64_t offset) {
    writer.store(tile.part(0, tile.extent()), scratch, offset);
  }
  // One tile of the causal matrix at `offset`.
  __aicore__ inline void store_causal(const Tile& tile, int64_t offset, int32_t index) {
    writer.store_square(tile, scratch, offset + index * kTile, on_diagonal(index));
  }
};

}  // namespace mamba2
