// The forward's last stage:
//
//   y [b T h p] = within [b c h l p] + read [b c g l r p] * (decay from the chunk's start) + D * x
#include "scan/skip.h"
#include "scan/terms.h"
#include "scan/usual.h"

using namespace mamba2;

struct OutputTiling {
  Geometry shape;
  Strides x;
  SkipLayout D;
};

struct Output {
  const OutputTiling& tiling;
  const Geometry& shape;
  Address within, read, x, y;
  Reader& reader;
  Writer& writer;
  const HeadTerms& head_terms;
  const Skip& skip;
  Tile part_room;

  __aicore__ inline void process(const Tile& sum, const Dtypes& dtypes, const Head& head, int64_t first) {
    const Tile part = part_room.like(sum);
    reader.load(sum, {within, dtypes.operand}, head.by_head(first), sum.cols);
    reader.load(part, {read, dtypes.operand}, head.by_group(first), shape.group_width);
    mul_add(sum, part, head_terms.of(kFromStart, sum, first));
    if (skip.D.present()) {
      reader.load(part, {x, dtypes.activation}, head.chunk.in_activation(tiling.x, head.index, first), tiling.x.token);
      mul_add(sum, part, every_row(skip.values));
    }
    writer.store(sum, {y, dtypes.activation}, head.chunk.in_result(shape.heads, sum.cols, head.index, first),
                 shape.heads * sum.cols);
  }
};

extern "C" __global__ __aicore__ void scan_output(GM_ADDR within, GM_ADDR read, GM_ADDR x, GM_ADDR D, GM_ADDR terms,
                                                  GM_ADDR y, OutputTiling tiling) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  const Geometry& shape = tiling.shape;
  Reader reader(kTile, 4);
  Writer writer(kTile);
  const HeadTerms head_terms(shape);
  const Skip skip(D, tiling.D, shape.headdim);
  const Tile work = allocate(1, kTile);
  Output output{tiling, shape, within, read, x, y, reader, writer, head_terms, skip, allocate(1, kTile)};

  for (HeadRuns run(shape); run.next();) {
    const Chunk chunk(shape, run.chunk);
    for (int64_t head = run.heads.begin; head < run.heads.end; ++head) {
      head_terms.load(reader, terms, chunk.of_head(head));
      skip.load(reader, head);
      const Head this_head(chunk, head);
      for (Steps tokens({0, chunk.tokens}, shape.head_rows); tokens.next();) {
        dispatch<kUsualHeaddim, kUsualTokens>(output, work.shaped(tokens.size(), shape.headdim), this_head,
                                              tokens.begin);
      }
    }
  }
}
