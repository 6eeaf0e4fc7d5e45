// The backward's last stages, which put the products together in the layouts of the scan's arguments.
#include "scan/skip.h"
#include "scan/terms.h"
#include "scan/transpose.h"
#include "scan/usual.h"

using namespace mamba2;

struct GroupTiling {
  Geometry shape;
  int64_t block_rows;
};

// dB and dC [b T g n], each the sum of its parts [b c g l n] from within the chunk and from the states.
struct GroupGradients {
  const Geometry& shape;
  Address dB_within, dB_states, dC_within, dC_states, dB, dC;
  Reader& reader;
  Writer& writer;
  Tile part_room;

  __aicore__ inline void process(const Tile& sum, const Dtypes& dtypes, int64_t offset, int64_t result) {
    for (int32_t of_C = 0; of_C < 2; ++of_C) {
      reader.load(sum, {of_C ? dC_within : dB_within, dtypes.operand}, offset, sum.cols);
      reader.load(part_room.like(sum), {of_C ? dC_states : dB_states, dtypes.operand}, offset, sum.cols);
      add(sum, sum, part_room.like(sum));
      writer.store(sum, {of_C ? dC : dB, dtypes.activation}, result, shape.groups * sum.cols);
    }
  }
};

extern "C" __global__ __aicore__ void scan_group_gradients(GM_ADDR dB_within, GM_ADDR dB_states, GM_ADDR dC_within,
                                                           GM_ADDR dC_states, GM_ADDR dB, GM_ADDR dC,
                                                           GroupTiling tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  const Geometry& shape = tiling.shape;
  Reader reader(kTile, 4);
  Writer writer(kTile);
  const Tile work = allocate(1, kTile);
  GroupGradients gradients{shape, dB_within, dB_states, dC_within, dC_states,
                           dB,    dC,        reader,    writer,    allocate(1, kTile)};

  for (GroupBlocks block(shape, tiling.block_rows); block.next();) {
    const Chunk chunk(shape, block.chunk);
    const int64_t rows = overlap(block.rows, {0, chunk.tokens}).size();
    const int64_t result = chunk.in_result(shape.groups, shape.d_state, block.group, block.rows.begin);
    dispatch<kUsualState>(gradients, work.shaped(rows, shape.d_state), block.offset(), result);
  }
}

struct HeadTiling {
  Geometry shape;
  Strides x, dy;
  SkipLayout D;
  int64_t A_dtype, strips, slices;
};

struct HeadTensors {
  Address d_inputs, d_written, read, d_log_decay, d_chunk_decay, x, dy, dt, A, D, terms, dx, d_dt, d_dacs, dA, dD;
};

// With sums over p, and d_total = d_inputs + d_written * (decay to the end):
//
//   dx = d_total * dt + D * dy
//   d_log_decay[k] = its strips + the sum over s < k of d_written[s] * (decay to the end) * dt * x
//   d_dt = d_total * x + d_log_decay * A
//   d_dacs = read * dy * (decay from the start), plus d_chunk_decay at the chunk's last token
//   dA [b c h] = d_log_decay * dt and dD [b c h width] = dy * x, over the chunk; the launcher adds the chunks
struct HeadGradients : HeadTensors {
  const HeadTiling& tiling;
  const Geometry& shape;
  Reader reader;
  Writer writer;
  HeadTerms head_terms;
  Skip skip;
  Tile work[4], d_skip, per_head;
  Tile of_input, of_to_end, of_mixing, of_from_start;  // sums for each token of a run of heads, [h l]

  __aicore__ inline HeadGradients(const HeadTensors& tensors, const HeadTiling& sizes)
      : HeadTensors(tensors),
        tiling(sizes),
        shape(sizes.shape),
        reader(kTile),
        writer(kTile),
        head_terms(shape),
        skip(D, sizes.D, shape.headdim) {
    for (Tile& tile : work) tile = allocate(1, kTile);
    d_skip = allocate(1, shape.headdim);
    per_head = allocate(1, kRunPitch);
    of_input = allocate(shape.run_heads, shape.chunk);
    of_to_end = allocate(shape.run_heads, shape.chunk);
    of_mixing = allocate(shape.run_heads, shape.chunk);
    of_from_start = allocate(shape.run_heads, shape.chunk);
  }

  __aicore__ inline void finish() {
    for (HeadRuns run(shape); run.next();) {
      const Chunk chunk(shape, run.chunk);
      for (int64_t place = 0; place < run.heads.size(); ++place) finish_head(chunk, run.heads.begin + place, place);
      finish_steps(chunk, run.heads);
    }
  }

  // Element first + t of `sums` becomes the sum of a * b over row t.
  __aicore__ inline void dot(const Tile& sums, int64_t first, const Tile& a, const Tile& b) const {
    const Tile product = work[3].like(a);
    mul(product, a, b);
    sum_columns(sums.part(first, a.rows), product);
  }

  // One head's tokens from `first`.
  __aicore__ inline void process(const Tile& values, const Dtypes& dtypes, const Head& head, int64_t first,
                                 int64_t place) {
    const Tile total = work[1].like(values), part = work[2].like(values);
    const int64_t by_group = head.by_group(first);
    reader.load(values, {x, dtypes.activation}, head.chunk.in_activation(tiling.x, head.index, first), tiling.x.token);
    reader.load(total, {d_written, dtypes.operand}, by_group, shape.group_width);
    mul(total, total, head_terms.of(kToEnd, total, first));
    dot(of_to_end.row(place), first, total, values);
    reader.load(part, {d_inputs, dtypes.operand}, head.by_head(first), part.cols);
    add(total, total, part);
    dot(of_input.row(place), first, total, values);
    mul(total, total, head_terms.of(kStep, total, first));

    reader.load(part, {dy, dtypes.activation}, head.chunk.in_activation(tiling.dy, head.index, first), tiling.dy.token);
    if (dD != nullptr) {
      mul_add(total, part, every_row(skip.values));
      mul(values, values, part);
      add(d_skip, d_skip, sum_rows(values));
    }
    writer.store(total, {dx, dtypes.activation}, head.chunk.in_result(shape.heads, total.cols, head.index, first),
                 shape.heads * total.cols);
    reader.load(values, {read, dtypes.operand}, by_group, shape.group_width);
    dot(of_from_start.row(place), first, values, part);
  }

  // dx and dD of one head, and its row `place` of the run's sums.
  __aicore__ inline void finish_head(const Chunk& chunk, int64_t head, int64_t place) {
    head_terms.load(reader, terms, chunk.of_head(head));
    skip.load(reader, head);
    fill(d_skip, 0.0f);
    const Head this_head(chunk, head);
    for (Steps tokens({0, chunk.tokens}, shape.head_rows); tokens.next();) {
      dispatch<kUsualHeaddim, kUsualTokens>(*this, work[0].shaped(tokens.size(), shape.headdim), this_head,
                                            tokens.begin, place);
    }
    mul(of_to_end.row(place), of_to_end.row(place), head_terms.values.row(kStep));
    mul(of_from_start.row(place), of_from_start.row(place), head_terms.values.row(kFromStart));

    const Tile strips = work[0].shaped(tiling.strips, shape.chunk);
    reader.load(strips, {d_log_decay, kFloat32}, chunk.of_head(head) * tiling.strips * shape.chunk, shape.chunk);
    copy(of_mixing.row(place), sum_rows(strips));

    if (dD == nullptr) return;
    const bool one_value = tiling.D.width == 1;
    if (one_value) sum_columns(per_head, d_skip);
    writer.store(one_value ? per_head.shaped(1, 1) : d_skip, {dD, kFloat32}, chunk.of_head(head) * tiling.D.width);
  }

  // d_dt, d_dacs and dA of a run of heads, as [l h].
  __aicore__ inline void finish_steps(const Chunk& chunk, const Range& heads) {
    sync<AscendC::HardEvent::V_S>();  // the scalar unit starts the table, in a tile that may still be in use
    const Transposer sums(work[0], of_input.slice(0, heads.size()).columns(0, chunk.tokens), kRunPitch);
    const Tile d_log = work[1].shaped(chunk.tokens, heads.size()), tile = work[2].like(d_log);
    const Tile row = per_head.shaped(1, heads.size());
    const int64_t offset = chunk.in_steps(heads.begin), last = chunk.tokens - 1;

    sums.transpose(d_log, of_mixing);
    sums.transpose(tile, of_to_end);
    cumsum_rows(tile, Towards::kLastRow);
    if (last > 0) add(d_log.slice(1, last), d_log.slice(1, last), tile.slice(0, last));

    reader.load(tile, {dt, kFloat32}, offset, shape.heads);
    mul(tile, tile, d_log);
    writer.store(sum_rows(tile), {dA, kFloat32}, chunk.of_head(heads.begin));

    reader.load(row, {A, tiling.A_dtype}, heads.begin);
    sums.transpose(tile, of_input);
    mul_add(tile, d_log, every_row(row));
    writer.store(tile, {d_dt, kFloat32}, offset, shape.heads);

    const Tile slices = work[3].shaped(heads.size(), tiling.slices);
    reader.load(slices, {d_chunk_decay, kFloat32}, chunk.of_head(heads.begin) * tiling.slices, tiling.slices);
    sum_columns(row, slices);
    sums.transpose(tile, of_from_start);
    add(tile.row(last), tile.row(last), row);
    writer.store(tile, {d_dacs, kFloat32}, offset, shape.heads);
  }
};

extern "C" __global__ __aicore__ void scan_head_gradients(GM_ADDR d_inputs, GM_ADDR d_written, GM_ADDR read,
                                                          GM_ADDR d_log_decay, GM_ADDR d_chunk_decay, GM_ADDR x,
                                                          GM_ADDR dy, GM_ADDR dt, GM_ADDR A, GM_ADDR D, GM_ADDR terms,
                                                          GM_ADDR dx, GM_ADDR d_dt, GM_ADDR d_dacs, GM_ADDR dA,
                                                          GM_ADDR dD, HeadTiling tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  HeadGradients(
      {d_inputs, d_written, read, d_log_decay, d_chunk_decay, x, dy, dt, A, D, terms, dx, d_dt, d_dacs, dA, dD}, tiling)
      .finish();
}
