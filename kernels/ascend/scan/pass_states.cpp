// Carries a state through a row's chunks, in fp32:  carried = carried * (the chunk's decay) + states[c].
//
// Each states[c], of [b c h (p n)], is replaced by what was carried to it. Forwards, a chunk's own state becomes the
// one that enters it. The gradient obeys the same recurrence backwards; it runs that way when given `entering`, and
// then also writes each slice's part of the gradient of the chunk's log decay, [b c h slice].
#include "common/sequences.h"
#include "scan/terms.h"

using namespace mamba2;

struct PassTiling {
  Geometry shape;
  int64_t slice_size;
  SequencesTiling sequences;
};

constexpr int64_t kDecaysAtOnce = 64;

// Without slots, the loop is spared the scalar work of following their sequences.
template <bool kOnSlots>
__aicore__ inline void pass_states(GM_ADDR states, GM_ADDR terms, GM_ADDR first, GM_ADDR last, GM_ADDR entering,
                                   GM_ADDR d_chunk_decay, GM_ADDR slot_states, GM_ADDR cu_seqlens, GM_ADDR slots,
                                   GM_ADDR has_state, const PassTiling& tiling) {
  const Geometry& shape = tiling.shape;
  const bool backwards = entering != nullptr;
  const int64_t state_size = shape.headdim * shape.d_state, slices = ceil_div(state_size, tiling.slice_size);
  Reader reader(kTile, 4);
  Writer writer(kTile);
  const Tile carried_room = allocate(1, kTile), own_room = allocate(1, kTile), product_room = allocate(1, kTile);
  const Tile decays = allocate(kDecaysAtOnce, 1), sum = allocate(1, 1);
  SlotWalk walk({cu_seqlens, slots, has_state, nullptr, tiling.sequences}, slot_states, shape.chunk);

  const Range share = share_of(shape.batch * shape.heads * slices);
  for (int64_t item = share.begin; item < share.end; ++item) {
    const int64_t state = item / slices, slice = item % slices, begin = slice * tiling.slice_size;
    const Tile carried = carried_room.shaped(1, least(tiling.slice_size, state_size - begin));
    const Tile own = own_room.like(carried);
    const int64_t in_first_chunk = state / shape.heads * shape.chunks * shape.heads + state % shape.heads;
    reader.load_or_zero(carried, {first, kFloat32}, state * state_size + begin);

    for (Steps visits({0, shape.chunks}, kDecaysAtOnce); visits.next();) {
      const int64_t lowest = in_first_chunk + (backwards ? shape.chunks - visits.end : visits.begin) * shape.heads;
      sync<AscendC::HardEvent::S_V>();
      reader.load(decays.slice(0, visits.size()), {terms, kFloat32},
                  term_offset(shape, lowest, kFromStart) + shape.chunk - 1, term_offset(shape, shape.heads, kStep));
      sync<AscendC::HardEvent::V_S>();

      for (int64_t visit = 0; visit < visits.size(); ++visit) {
        const int64_t place = backwards ? visits.size() - 1 - visit : visit;
        const int64_t head_chunk = lowest + place * shape.heads, offset = head_chunk * state_size + begin;
        const int64_t chunk = visits.begin + visit;
        if (kOnSlots && walk.begins(chunk)) reader.load_or_zero(carried, walk.source(), walk.offset(state) + begin);
        reader.load(own, {states, shape.operand_dtype}, offset);
        writer.store(carried, {states, shape.operand_dtype}, offset);
        mul(carried, carried, decays.at(place, 0).GetValue(0));
        if (backwards) {
          const Tile product = product_room.like(carried);
          reader.load(product, {entering, shape.operand_dtype}, offset);
          mul(product, product, carried);
          sum_columns(sum, product);
          writer.store(sum, {d_chunk_decay, kFloat32}, head_chunk * slices + slice);
        }
        add(carried, carried, own);
        if (kOnSlots && walk.ends(chunk)) writer.store(carried, walk.target(), walk.offset(state) + begin);
      }
    }
    writer.store(carried, {last, kFloat32}, state * state_size + begin);
  }
}

extern "C" __global__ __aicore__ void scan_pass_states(GM_ADDR states, GM_ADDR terms, GM_ADDR first, GM_ADDR last,
                                                       GM_ADDR entering, GM_ADDR d_chunk_decay, GM_ADDR slot_states,
                                                       GM_ADDR cu_seqlens, GM_ADDR slots, GM_ADDR has_state,
                                                       PassTiling tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  if (slot_states != nullptr) {
    pass_states<true>(states, terms, first, last, entering, d_chunk_decay, slot_states, cu_seqlens, slots, has_state,
                      tiling);
  } else {
    pass_states<false>(states, terms, first, last, entering, d_chunk_decay, slot_states, cu_seqlens, slots, has_state,
                       tiling);
  }
}
