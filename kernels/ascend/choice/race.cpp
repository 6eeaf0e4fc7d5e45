// Draws a token from each row of scores: groups race with their summed weights, and then the winner's members.
#include "choice/largest.h"

using namespace mamba2;

struct RaceTiling {
  int64_t rows, vocab_size, floor_stride, noise_stride;
};

constexpr int32_t kGroup = 256, kTileGroups = 16;  // the launcher mirrors the first

class Weights {
 public:
  __aicore__ inline Weights(GM_ADDR scores, int64_t vocab_size)
      : from_{scores, kFloat32},
        vocab_size_(vocab_size),
        scores_(allocate(kTileGroups, kGroup)),
        weights_(allocate(kTileGroups, kGroup)),
        bits_(allocate(1, kTileGroups * kGroup / 32)) {}

  // One row for each group: exp(score), or 0 below the floor and past the vocabulary.
  __aicore__ inline Tile of(Reader& reader, int64_t row, const Range& groups, float floor) const {
    const int64_t first = groups.begin * kGroup, count = least(groups.end * kGroup, vocab_size_) - first;
    const Tile scores = scores_.part(0, count), weights = weights_.part(0, count);
    const Tile whole = weights_.slice(0, groups.size());
    if (count < whole.extent()) fill(whole, 0.0f);
    reader.load(scores, from_, row * vocab_size_ + first);
    exponential(weights, scores);
    keep_where(weights, scores, AscendC::CMPMODE::GE, floor, bits_);
    return whole;
  }

 private:
  Global from_;
  int64_t vocab_size_;
  Tile scores_, weights_, bits_;
};

// The place of the highest weight over its noise. The weights are spoilt.
__aicore__ inline int32_t winner(Reader& reader, const Tile& weights, const Tile& room, GM_ADDR noise, int64_t offset) {
  const Tile divisors = room.like(weights);
  reader.load(divisors, {noise, kFloat32}, offset);
  divide(weights, weights, divisors);
  sync<AscendC::HardEvent::V_S>();
  const int32_t place = place_of_largest(weights);
  sync<AscendC::HardEvent::S_V>();
  return place;
}

// A row's noise is that of the members, and then that of the groups. tokens is int64.
extern "C" __global__ __aicore__ void race(GM_ADDR scores, GM_ADDR floors, GM_ADDR noise, GM_ADDR tokens,
                                           RaceTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  Reader reader(kTileGroups * kGroup);
  Writer writer(2 * kBlock, 1);
  const Weights weights(scores, t.vocab_size);
  const int64_t count = ceil_div(t.vocab_size, kGroup);
  const Tile sums = allocate(1, count), room = allocate(1, greatest(count, kGroup)), halves = allocate(1, 2);

  for (Steps row(share_of(t.rows), 1); row.next();) {
    const float floor = tensor_at<float>(floors, row.begin * t.floor_stride).GetValue(0);
    for (Steps groups({0, count}, kTileGroups); groups.next();) {
      sum_columns(sums.part(groups.begin, groups.size()), weights.of(reader, row.begin, groups, floor));
    }
    const int64_t own_noise = row.begin * t.noise_stride;
    const int32_t group = winner(reader, sums, room, noise, own_noise + kGroup);
    const Tile members = weights.of(reader, row.begin, {group, group + 1}, floor);
    const int32_t member = winner(reader, members, room, noise, own_noise);
    fill(halves, 0.0f);
    fill(halves.part(0, 1), static_cast<float>(group * kGroup + member));
    writer.store_integers(halves, tokens, 2 * row.begin);
  }
}
