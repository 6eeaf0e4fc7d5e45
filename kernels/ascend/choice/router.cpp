// The two halves of a router, for the releases of CANN that would need several launches for each.
#include "choice/largest.h"

using namespace mamba2;

struct LogitsTiling {
  Grid grid;  // tokens by experts; a strip's weights fit in a tile
  int64_t width, dtype, x_stride;
};

// logits [T, E] = x [T, d] weight [E, d]^T, in fp32.
extern "C" __global__ __aicore__ void router_logits(GM_ADDR x, GM_ADDR weight, GM_ADDR logits, LogitsTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  const int64_t most = t.grid.strip_width;
  Reader reader(most * pitch_for(t.width));
  Writer writer(pitch_for(most));
  const Tile token = allocate(1, t.width), weight_room = allocate(most, t.width);
  const Tile product_room = allocate(most, t.width), sum_room = allocate(1, most);

  for (Cells cell(t.grid); cell.next();) {
    const Tile weights = weight_room.slice(0, cell.columns.size()), products = product_room.like(weights);
    const Tile sums = sum_room.part(0, weights.rows);
    reader.load(weights, {weight, t.dtype}, cell.columns.begin * t.width, t.width);
    for (int64_t row = cell.rows.begin; row < cell.rows.end; ++row) {
      reader.load(token, {x, t.dtype}, row * t.x_stride);
      mul(products, weights, every_row(token));
      sum_columns(sums, products);
      writer.store(sums, {logits, kFloat32}, row * t.grid.columns + cell.columns.begin);
    }
  }
}

struct ChoiceTiling {
  int64_t tokens, experts, top_k;
  float scale;
};

constexpr float kTaken = -3.4e38f;

// The top_k highest of each token's logits: their softmax times the scale, and their places as int32.
extern "C" __global__ __aicore__ void chosen_softmax(GM_ADDR logits, GM_ADDR weights, GM_ADDR ids, ChoiceTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  Reader reader(pitch_for(t.experts));
  Writer writer(pitch_for(t.top_k));
  const Tile row = allocate(1, t.experts), chosen = allocate(1, t.top_k), places = allocate(1, t.top_k);
  const Tile total = allocate(1, 1), spread_room = allocate_spread(1);

  for (Steps token(share_of(t.tokens), 1); token.next();) {
    reader.load(row, {logits, kFloat32}, token.begin * t.experts);
    sync<AscendC::HardEvent::V_S>();
    for (int32_t rank = 0; rank < t.top_k; ++rank) {
      const int32_t place = place_of_largest(row);
      chosen.data.SetValue(rank, row.data.GetValue(place));
      places.data.SetValue(rank, static_cast<float>(place));
      row.data.SetValue(place, kTaken);
    }
    const float highest = chosen.data.GetValue(0);
    sync<AscendC::HardEvent::S_V>();
    add(chosen, chosen, -highest);
    exponential(chosen, chosen);
    writer.store_integers(places, ids, token.begin * t.top_k);
    const Tile spoilt = places;
    copy(spoilt, chosen);
    sum_columns(total, spoilt);
    copy(spoilt, spread(spread_room, total));
    divide(chosen, chosen, spoilt);
    mul(chosen, chosen, t.scale);
    writer.store(chosen, {weights, kFloat32}, token.begin * t.top_k);
  }
}
