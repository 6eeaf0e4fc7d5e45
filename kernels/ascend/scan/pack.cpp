// The first stage of both directions: the per-token terms, and the activations as operands of the matrix products.
//
//   inputs [b c h l p] = dt * x      written [b c g l r p] = inputs * (decay to the chunk's end)
//   d_within [b c h l p] = dy        d_read [b c g l r p] = dy * (decay from the chunk's start)
//   B, C [b c g l n]
//
// Past a row's last token all are 0, so the products need no other care for it.
#include "scan/terms.h"
#include "scan/transpose.h"

using namespace mamba2;

struct PackTiling {
  Geometry shape;
  Strides x, dy, B, C;
  int64_t A_dtype, block_rows;
};

// The terms of a run of heads in one chunk, each as [l h].
class RunTerms {
 public:
  __aicore__ inline RunTerms(const PackTiling& tiling, GM_ADDR dt, GM_ADDR dacs, GM_ADDR A, GM_ADDR seq_idx)
      : shape_(tiling.shape),
        dt_{dt, kFloat32},
        dacs_{dacs, kFloat32},
        A_{A, tiling.A_dtype},
        seq_idx_(seq_idx),
        terms_(allocate(kTerms * shape_.chunk, kRunPitch)),
        rates_(allocate(1, kRunPitch)),
        columns_(shape_.chunk) {}

  __aicore__ inline void compute(Reader& reader, const Chunk& chunk, const Range& heads) const {
    if (chunk.tokens < shape_.chunk) fill(terms_, 0.0f);
    const Tile step = tile(kStep).shaped(chunk.tokens, heads.size());
    const Tile log_decay = tile(kLogDecay).like(step), to_end = tile(kToEnd).like(step);
    const Tile from_start = tile(kFromStart).like(step), rates = rates_.shaped(1, heads.size());
    reader.load(rates, A_, heads.begin);
    reader.load(step, dt_, chunk.in_steps(heads.begin), shape_.heads);
    reader.load(from_start, dacs_, chunk.in_steps(heads.begin), shape_.heads);
    mul(log_decay, step, every_row(rates));
    maximum(log_decay, log_decay, kForget);
    exponential(from_start, from_start);
    if (seq_idx_ != nullptr) cut_at_documents(chunk, log_decay, from_start);

    const int64_t last = chunk.tokens - 1;
    if (chunk.tokens < shape_.chunk) copy(from_start.row(shape_.chunk - 1), from_start.row(last));
    if (last > 0) copy(to_end.slice(0, last), log_decay.slice(1, last));
    fill(to_end.row(last), 0.0f);
    cumsum_rows(to_end, Towards::kFirstRow);
    exponential(to_end, to_end);
  }

  __aicore__ inline void extract(const HeadTerms& head, int64_t place_in_run) const {
    for (int64_t term = 0; term < kTerms; ++term) columns_.read(head.values.row(term), tile(term), place_in_run);
  }

 private:
  __aicore__ inline Tile tile(int64_t term) const { return terms_.slice(term * shape_.chunk, shape_.chunk); }

  __aicore__ inline void cut_at_documents(const Chunk& chunk, const Tile& log_decay, const Tile& from_start) const {
    const int64_t first = chunk.batch * shape_.length + chunk.first;
    const int32_t entering = chunk.first == 0 ? 0 : read_int(seq_idx_, first - 1);
    const int32_t leaving = read_int(seq_idx_, first + chunk.tokens - 1);
    // The numbers never fall, so the search ends with the chunk's last document.
    int32_t document = entering;
    for (int64_t token = 0; token < chunk.tokens && document != leaving; ++token) {
      const int32_t next = read_int(seq_idx_, first + token);
      if (next == document) continue;
      fill(log_decay.row(token), kForget);
      if (document == entering) fill(from_start.slice(token, chunk.tokens - token), 0.0f);
      document = next;
    }
  }

  const Geometry& shape_;
  Global dt_, dacs_, A_;
  GM_ADDR seq_idx_;
  Tile terms_, rates_;
  ColumnReader columns_;
};

// These tokens of one head or group of an activation.
__aicore__ inline void load_tokens(Reader& reader, const Tile& tile, GM_ADDR activation, const Strides& strides,
                                   const Chunk& chunk, int64_t head, const Range& tokens) {
  const int64_t real = overlap(tokens, {0, chunk.tokens}).size();
  reader.load(tile.slice(0, real), {activation, chunk.shape.dtype}, chunk.in_activation(strides, head, tokens.begin),
              strides.token);
  if (real < tile.rows) fill(tile.slice(real, tile.rows - real), 0.0f);
}

extern "C" __global__ __aicore__ void scan_pack(GM_ADDR x, GM_ADDR dy, GM_ADDR B, GM_ADDR C, GM_ADDR dt, GM_ADDR dacs,
                                                GM_ADDR A, GM_ADDR seq_idx, GM_ADDR terms, GM_ADDR inputs,
                                                GM_ADDR written, GM_ADDR packed_B, GM_ADDR packed_C, GM_ADDR d_within,
                                                GM_ADDR d_read, PackTiling tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  const Geometry& shape = tiling.shape;
  const int64_t operand = shape.operand_dtype;
  Reader reader(kTile);
  Writer writer(kTile);
  const RunTerms run_terms(tiling, dt, dacs, A, seq_idx);
  const HeadTerms head_terms(shape);
  const Tile work = allocate(1, kTile);

  for (HeadRuns run(shape); run.next();) {
    const Chunk chunk(shape, run.chunk);
    run_terms.compute(reader, chunk, run.heads);
    for (int64_t head = run.heads.begin; head < run.heads.end; ++head) {
      run_terms.extract(head_terms, head - run.heads.begin);
      writer.store(head_terms.values, {terms, kFloat32}, term_offset(shape, chunk.of_head(head), kStep), shape.chunk);
      for (Steps tokens({0, shape.chunk}, shape.head_rows); tokens.next();) {
        const Tile tile = work.shaped(tokens.size(), shape.headdim);
        const int64_t by_head = chunk.by_head(head, tokens.begin), by_group = chunk.by_group(head, tokens.begin);
        load_tokens(reader, tile, x, tiling.x, chunk, head, tokens);
        mul(tile, tile, head_terms.of(kStep, tokens));
        writer.store(tile, {inputs, operand}, by_head, shape.headdim);
        mul(tile, tile, head_terms.of(kToEnd, tokens));
        writer.store(tile, {written, operand}, by_group, shape.group_width);
        if (dy == nullptr) continue;
        load_tokens(reader, tile, dy, tiling.dy, chunk, head, tokens);
        writer.store(tile, {d_within, operand}, by_head, shape.headdim);
        mul(tile, tile, head_terms.of(kFromStart, tokens));
        writer.store(tile, {d_read, operand}, by_group, shape.group_width);
      }
    }
  }

  for (GroupBlocks block(shape, tiling.block_rows); block.next();) {
    const Chunk chunk(shape, block.chunk);
    const Tile tile = work.shaped(block.rows.size(), shape.d_state);
    load_tokens(reader, tile, B, tiling.B, chunk, block.group, block.rows);
    writer.store(tile, {packed_B, operand}, block.offset(), shape.d_state);
    load_tokens(reader, tile, C, tiling.C, chunk, block.group, block.rows);
    writer.store(tile, {packed_C, operand}, block.offset(), shape.d_state);
  }
}
