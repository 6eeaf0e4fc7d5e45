// The weight of input s in output t of the same chunk, and its gradient:
//
//   mixing[b c h t s] = scores[b c g t s] * exp(sum of the log decays over s < k <= t)  for s <= t,  else 0
//
// The sums are added up directly, since a difference of two running sums loses its digits after one large step.
// They run down the columns, so strips of columns are independent, and a group's heads share each strip of scores.
#include "scan/running_sum.h"
#include "scan/terms.h"

using namespace mamba2;

struct MixingTiling {
  Geometry shape;
  int64_t strip_width;
};

// One strip of one group's scores, and the decays of its heads.
class Strip {
 public:
  __aicore__ inline Strip(const MixingTiling& tiling, GM_ADDR scores, GM_ADDR terms)
      : shape_(tiling.shape),
        width_(tiling.strip_width),
        all_scores_{scores, shape_.operand_dtype},
        terms_{terms, kFloat32},
        scores_(allocate(shape_.chunk, width_)),
        decay_(allocate(shape_.chunk, width_)),
        left_of_row_(allocate(shape_.chunk + 1, width_)),
        counting_(allocate(1, shape_.chunk + 1)),
        log_decay_(allocate(1, shape_.chunk)),
        room_(allocate_spread(shape_.chunk + 1)) {
    AscendC::CreateVecIndex(counting_.data, 0.0f, static_cast<uint32_t>(counting_.cols));
    AscendC::PipeBarrier<PIPE_V>();
  }

  __aicore__ inline int64_t per_matrix() const { return ceil_div(shape_.chunk, width_); }
  __aicore__ inline int64_t count() const { return shape_.batch * shape_.chunks * shape_.groups * per_matrix(); }

  // Moves to strip `number` of [b c g strip].
  __aicore__ inline void open(Reader& reader, int64_t number) {
    group_chunk_ = number / per_matrix();
    first_column_ = number % per_matrix() * width_;
    const int64_t columns = least(width_, shape_.chunk - first_column_);
    left_of_row_ = left_of_row_.shaped(shape_.chunk + 1, columns);
    sub(left_of_row_, spread(room_, counting_), every_row(counting_.columns(first_column_, columns)));
    maximum(left_of_row_, left_of_row_, 0.0f);
    minimum(left_of_row_, left_of_row_, 1.0f);
    scores_ = scores_.shaped(shape_.chunk, columns);
    reader.load(scores_, all_scores_, group_offset(), shape_.chunk);
    mul(scores_, scores_, causal());
  }

  __aicore__ inline Tile scores() const { return scores_; }                               // 0 above the diagonal
  __aicore__ inline Tile earlier() const { return left_of_row_.slice(0, shape_.chunk); }  // s < t
  __aicore__ inline Tile causal() const { return left_of_row_.slice(1, shape_.chunk); }   // s <= t

  // Of the group's head `r`; 1 above the diagonal.
  __aicore__ inline Tile decay(Reader& reader, int64_t r) const {
    const Tile decay = decay_.like(scores_);
    reader.load(log_decay_, terms_, term_offset(shape_, head_chunk(r), kLogDecay));
    mul(decay, earlier(), spread(room_, log_decay_));
    running_sum(decay, Towards::kLastRow);
    exponential(decay, decay);
    return decay;
  }

  __aicore__ inline int64_t head_chunk(int64_t r) const { return group_chunk_ * shape_.group_heads() + r; }
  __aicore__ inline int64_t head_offset(int64_t r) const { return offset_in(head_chunk(r)); }
  __aicore__ inline int64_t group_offset() const { return offset_in(group_chunk_); }

 private:
  __aicore__ inline int64_t offset_in(int64_t matrix) const {
    return matrix * shape_.chunk * shape_.chunk + first_column_;
  }

  const Geometry& shape_;
  int64_t width_, group_chunk_ = 0, first_column_ = 0;
  Global all_scores_, terms_;
  Tile scores_, decay_, left_of_row_, counting_, log_decay_, room_;
};

extern "C" __global__ __aicore__ void scan_mixing(GM_ADDR scores, GM_ADDR terms, GM_ADDR mixing, MixingTiling tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  const Geometry& shape = tiling.shape;
  Reader reader(kTile);
  Writer writer(kTile);
  Strip strip(tiling, scores, terms);

  const Range share = share_of(strip.count() * shape.group_heads());
  for (int64_t item = share.begin; item < share.end; ++item) {
    const int64_t r = item % shape.group_heads();
    if (r == 0 || item == share.begin) strip.open(reader, item / shape.group_heads());
    const Tile weights = strip.decay(reader, r);
    mul(weights, weights, strip.scores());
    writer.store(weights, {mixing, shape.operand_dtype}, strip.head_offset(r), shape.chunk);
  }
}

// Replaces `scores` by their gradient and `d_mixing` by the mixing itself, which the next product needs.
// d_log_decay is [b c h strip k]: each strip's part of the sum of d_mixing * mixing over s < k <= t.
extern "C" __global__ __aicore__ void scan_mixing_bwd(GM_ADDR scores, GM_ADDR terms, GM_ADDR d_mixing,
                                                      GM_ADDR d_log_decay, MixingTiling tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  const Geometry& shape = tiling.shape;
  Reader reader(kTile);
  Writer writer(kTile);
  Strip strip(tiling, scores, terms);
  const Tile gradient_room = allocate(1, kTile), d_scores_room = allocate(1, kTile), sums = allocate(1, shape.chunk);

  const Range share = share_of(strip.count());
  for (int64_t number = share.begin; number < share.end; ++number) {
    strip.open(reader, number);
    const Tile gradient = gradient_room.like(strip.scores()), d_scores = d_scores_room.like(gradient);
    fill(d_scores, 0.0f);
    for (int64_t r = 0; r < shape.group_heads(); ++r) {
      const Tile weights = strip.decay(reader, r);
      reader.load(gradient, {d_mixing, shape.operand_dtype}, strip.head_offset(r), shape.chunk);
      mul_add(d_scores, gradient, weights);
      mul(weights, weights, strip.scores());
      writer.store(weights, {d_mixing, shape.operand_dtype}, strip.head_offset(r), shape.chunk);

      mul(gradient, gradient, weights);
      running_sum(gradient, Towards::kFirstRow);
      mul(gradient, gradient, strip.earlier());
      sum_columns(sums, gradient);
      const int64_t part = strip.head_chunk(r) * strip.per_matrix() + number % strip.per_matrix();
      writer.store(sums, {d_log_decay, kFloat32}, part * shape.chunk);
    }
    mul(d_scores, d_scores, strip.causal());
    writer.store(d_scores, {scores, shape.operand_dtype}, strip.group_offset(), shape.chunk);
  }
}
