// The weight of input s in output t of the same chunk, and its gradient:
//
//   mixing[b c h t s] = scores[b c g t s] * exp(sum of the log decays over s < k <= t)  for s <= t,  else 0
//
// The sums are added up directly, since a difference of two running sums loses its digits after one large step.
// They run down the columns, so strips of columns are independent, and a group's heads share each strip of scores.
#include "scan/terms.h"
#include "scan/usual.h"

using namespace mamba2;

struct MixingTiling {
  Geometry shape;
  int64_t strip_width, parts;  // a group's heads are cut into parts where strips alone would leave cores idle
};

// Each strip of the usual chunk has a copy of the running sum, in which the compiler settles the levels of its tree.
// Only the longest has a level that steps a stride too large for one instruction.
template <int32_t rows = kUsualChunk>
__aicore__ inline void cumsum_strip(const Tile& strip, Towards direction) {
  constexpr int32_t kWidth = kTile / kUsualChunk;
  if constexpr (rows == 0) {
    cumsum_rows(strip, direction);
  } else if (strip.rows == rows && strip.cols == kWidth) {
    detail::cumsum_rows<(rows < kUsualChunk)>(strip.shaped(rows, kWidth), direction);
  } else {
    cumsum_strip<rows - kWidth>(strip, direction);
  }
}

// One strip of one group's scores, and the decays of some of its heads. Tiles start at the diagonal: above, all is 0.
class Strip {
 public:
  __aicore__ inline Strip(const MixingTiling& tiling, GM_ADDR scores, GM_ADDR terms)
      : shape_(tiling.shape),
        width_(tiling.strip_width),
        parts_(tiling.parts),
        all_scores_{scores, shape_.operand_dtype},
        terms_{terms, kFloat32},
        scores_(allocate(shape_.chunk, width_)),
        decay_(allocate(shape_.chunk, width_)),
        left_of_row_(allocate(shape_.chunk + 1, width_)),
        row_(allocate(1, greatest(shape_.chunk + 1, width_))),
        room_(allocate_spread(row_.cols)) {
    AscendC::CreateVecIndex(row_.data, 0.0f, static_cast<uint32_t>(row_.cols));
    AscendC::PipeBarrier<PIPE_V>();
    sub(left_of_row_, spread(room_, row_), every_row(row_));
    maximum(left_of_row_, left_of_row_, 0.0f);
    minimum(left_of_row_, left_of_row_, 1.0f);
  }

  __aicore__ inline int64_t per_matrix() const { return ceil_div(shape_.chunk, width_); }
  __aicore__ inline int64_t count() const {
    return shape_.batch * shape_.chunks * shape_.groups * parts_ * per_matrix();
  }

  // Moves to strip `number` of [b c g part strip]. Long and short ones alternate, to even out the cores' shares.
  __aicore__ inline void open(Reader& reader, int64_t number) {
    const int64_t turn = number % per_matrix();
    const int64_t group_chunk = number / per_matrix() / parts_, first_head = group_chunk * shape_.group_heads;
    const Range part = part_of(shape_.group_heads, number / per_matrix() % parts_, parts_);
    heads_ = {first_head + part.begin, first_head + part.end};
    first_ = (turn % 2 == 0 ? turn / 2 : per_matrix() - 1 - turn / 2) * width_;
    scores_ = scores_.shaped(shape_.chunk - first_, least(width_, shape_.chunk - first_));
    load(reader, scores_, all_scores_, group_chunk);
    keep_causal(scores_);
  }

  __aicore__ inline int64_t first() const { return first_; }  // column, and row
  __aicore__ inline Range heads() const { return heads_; }    // of [b c h]
  __aicore__ inline Tile scores() const { return scores_; }

  // 1 above the diagonal.
  __aicore__ inline Tile decay(Reader& reader, int64_t head) const {
    const Tile decay = decay_.like(scores_), log_decay = row_.shaped(1, decay.rows);
    reader.load(log_decay, terms_, term_offset(shape_, head, kLogDecay) + first_);
    mul(decay, left_of_row_, spread(room_, log_decay));
    cumsum_strip(decay, Towards::kLastRow);
    exponential(decay, decay);
    return decay;
  }

  // Each keeps s <= t, or s < t, and clears the rest, all of which lies in the tile's top square.
  __aicore__ inline void keep_causal(const Tile& tile) const { keep(tile, left_of_row_.slice(1, tile.cols)); }
  __aicore__ inline void keep_earlier(const Tile& tile) const { keep(tile, left_of_row_); }

  __aicore__ inline void load(Reader& reader, const Tile& tile, const Global& from, int64_t matrix) const {
    reader.load(tile, from, offset(matrix, first_), shape_.chunk);
  }
  // Writes the zeros above the tile too, which spoils it.
  __aicore__ inline void store(Writer& writer, const Tile& tile, const Global& to, int64_t matrix) const {
    writer.store(tile, to, offset(matrix, first_), shape_.chunk);
    const Tile zeros = tile.slice(0, first_);
    fill(zeros, 0.0f);
    writer.store(zeros, to, offset(matrix, 0), shape_.chunk);
  }

 private:
  __aicore__ inline int64_t offset(int64_t matrix, int64_t row) const {
    return (matrix * shape_.chunk + row) * shape_.chunk + first_;
  }
  __aicore__ inline static void keep(const Tile& tile, const View& mask) {
    const Tile square = tile.slice(0, tile.cols);
    mul(square, square, mask);
  }

  const Geometry& shape_;
  int64_t width_, parts_, first_ = 0;
  Range heads_{0, 0};
  Global all_scores_, terms_;
  Tile scores_, decay_, left_of_row_, row_, room_;
};

extern "C" __global__ __aicore__ void scan_mixing(GM_ADDR scores, GM_ADDR terms, GM_ADDR mixing, MixingTiling tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  const Geometry& shape = tiling.shape;
  Reader reader(kTile);
  Writer writer(kTile, 4);
  Strip strip(tiling, scores, terms);

  const Range share = share_of(strip.count());
  for (int64_t number = share.begin; number < share.end; ++number) {
    strip.open(reader, number);
    for (int64_t head = strip.heads().begin; head < strip.heads().end; ++head) {
      const Tile weights = strip.decay(reader, head);
      mul(weights, weights, strip.scores());
      strip.store(writer, weights, {mixing, shape.operand_dtype}, head);
    }
  }
}

// Replaces `d_mixing` by the mixing itself, which the next product needs. d_scores is [b c g part t s].
// d_log_decay is [b c h strip k]: each strip's part of the sum of d_mixing * mixing over s < k <= t.
extern "C" __global__ __aicore__ void scan_mixing_bwd(GM_ADDR scores, GM_ADDR terms, GM_ADDR d_mixing, GM_ADDR d_scores,
                                                      GM_ADDR d_log_decay, MixingTiling tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  const Geometry& shape = tiling.shape;
  Reader reader(kTile);
  Writer writer(kTile, 3);
  Strip strip(tiling, scores, terms);
  const Tile gradient_room = allocate(1, kTile), total_room = allocate(1, kTile), sums = allocate(1, shape.chunk);

  const Range share = share_of(strip.count());
  for (int64_t number = share.begin; number < share.end; ++number) {
    strip.open(reader, number);
    const Tile gradient = gradient_room.like(strip.scores()), total = total_room.like(gradient);
    fill(total, 0.0f);
    fill(sums, 0.0f);
    for (int64_t head = strip.heads().begin; head < strip.heads().end; ++head) {
      const Tile weights = strip.decay(reader, head);
      strip.load(reader, gradient, {d_mixing, shape.operand_dtype}, head);
      mul_add(total, gradient, weights);
      mul(weights, weights, strip.scores());
      mul(gradient, gradient, weights);
      strip.store(writer, weights, {d_mixing, shape.operand_dtype}, head);

      cumsum_strip(gradient, Towards::kFirstRow);
      strip.keep_earlier(gradient);
      sum_columns(sums.part(strip.first(), gradient.rows), gradient);
      const int64_t row = head * strip.per_matrix() + number % strip.per_matrix();
      writer.store(sums, {d_log_decay, kFloat32}, row * shape.chunk);
    }
    strip.keep_causal(total);
    strip.store(writer, total, {d_scores, shape.operand_dtype}, number / strip.per_matrix());
  }
}
