// The first stage of both directions: the per-token terms, and the activations as operands of the matrix products.
//
//   inputs [b c h l p] = dt * x      written [b c g l r p] = inputs * (decay to the chunk's end)
//   d_within [b c h l p] = dy        d_read [b c g l r p] = dy * (decay from the chunk's start)
//   B, C [b c g l n]
//
// Past a row's last token all are 0, so the products need no other care for it.
#include "scan/terms.h"
#include "scan/transpose.h"
#include "scan/usual.h"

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

// Writes the operands: a [l p] tile of one head, or a [l n] tile of one group.
struct Packer {
  const PackTiling& tiling;
  const Geometry& shape;
  Address x, dy, B, C, inputs, written, packed_B, packed_C, d_within, d_read;
  Reader& reader;
  Writer& writer;
  const HeadTerms& head_terms;

  // One head's or group's tokens from `first`.
  __aicore__ inline void load(const Tile& tile, const Global& activation, const Strides& strides, const Chunk& chunk,
                              int64_t head, int64_t first) {
    const int64_t offset = chunk.in_activation(strides, head, first);
    if (first + tile.rows <= chunk.tokens) return reader.load(tile, activation, offset, strides.token);
    const int64_t real = greatest(chunk.tokens - first, 0);
    reader.load(tile.slice(0, real), activation, offset, strides.token);
    fill(tile.slice(real, tile.rows - real), 0.0f);
  }

  __aicore__ inline void process(const Tile& tile, const Dtypes& dtypes, const Head& head, int64_t first) {
    const int64_t by_head = head.by_head(first), by_group = head.by_group(first);
    load(tile, {x, dtypes.activation}, tiling.x, head.chunk, head.index, first);
    mul(tile, tile, head_terms.of(kStep, tile, first));
    writer.store(tile, {inputs, dtypes.operand}, by_head, tile.cols);
    mul(tile, tile, head_terms.of(kToEnd, tile, first));
    writer.store(tile, {written, dtypes.operand}, by_group, shape.group_width);
    if (dy == nullptr) return;
    load(tile, {dy, dtypes.activation}, tiling.dy, head.chunk, head.index, first);
    writer.store(tile, {d_within, dtypes.operand}, by_head, tile.cols);
    mul(tile, tile, head_terms.of(kFromStart, tile, first));
    writer.store(tile, {d_read, dtypes.operand}, by_group, shape.group_width);
  }

  __aicore__ inline void process(const Tile& tile, const Dtypes& dtypes, const Chunk& chunk, const GroupBlocks& block) {
    load(tile, {B, dtypes.activation}, tiling.B, chunk, block.group, block.rows.begin);
    writer.store(tile, {packed_B, dtypes.operand}, block.offset(), tile.cols);
    load(tile, {C, dtypes.activation}, tiling.C, chunk, block.group, block.rows.begin);
    writer.store(tile, {packed_C, dtypes.operand}, block.offset(), tile.cols);
  }
};

extern "C" __global__ __aicore__ void scan_pack(GM_ADDR x, GM_ADDR dy, GM_ADDR B, GM_ADDR C, GM_ADDR dt, GM_ADDR dacs,
                                                GM_ADDR A, GM_ADDR seq_idx, GM_ADDR terms, GM_ADDR inputs,
                                                GM_ADDR written, GM_ADDR packed_B, GM_ADDR packed_C, GM_ADDR d_within,
                                                GM_ADDR d_read, PackTiling tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  const Geometry& shape = tiling.shape;
  Reader reader(kTile);
  Writer writer(kTile);
  const RunTerms run_terms(tiling, dt, dacs, A, seq_idx);
  const HeadTerms head_terms(shape);
  const Tile work = allocate(1, kTile);
  Packer packer{tiling,   shape,    x,        dy,     B,      C,      inputs,    written,
                packed_B, packed_C, d_within, d_read, reader, writer, head_terms};

  for (HeadRuns run(shape); run.next();) {
    const Chunk chunk(shape, run.chunk);
    run_terms.compute(reader, chunk, run.heads);
    for (int64_t head = run.heads.begin; head < run.heads.end; ++head) {
      run_terms.extract(head_terms, head - run.heads.begin);
      writer.store(head_terms.values, {terms, kFloat32}, term_offset(shape, chunk.of_head(head), kStep), shape.chunk);
      const Head this_head(chunk, head);
      for (Steps tokens({0, shape.chunk}, shape.head_rows); tokens.next();) {
        dispatch<kUsualHeaddim, kUsualTokens>(packer, work.shaped(tokens.size(), shape.headdim), this_head,
                                              tokens.begin);
      }
    }
  }

  for (GroupBlocks block(shape, tiling.block_rows); block.next();) {
    dispatch<kUsualState>(packer, work.shaped(block.rows.size(), shape.d_state), Chunk(shape, block.chunk), block);
  }
}
