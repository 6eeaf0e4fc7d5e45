// Writes all new keys and values to their pages, and gives each decoded token its output.
//
// That output joins the spans of `attention_decode` with the token's attention to itself, which is taken from the new
// key and value. So neither launch reads what the other writes to the pages. Tokens of no sequence get zeros.
#include "attention/pages.h"

using namespace mamba2;

struct FinishTiling {
  Paging shape;
  HeadStrides query, key, value;
  int64_t dtype, tile_rows;
  float scale;
};

class Finisher {
 public:
  __aicore__ inline Finisher(const Sequences& all, const FinishTiling& t)
      : all_(all),
        t_(t),
        shape_(t.shape),
        reader_(t.tile_rows * shape_.head_dim),
        writer_(t.tile_rows * shape_.head_dim),
        tile_(allocate(t.tile_rows, shape_.head_dim)),
        sum_(allocate(t.tile_rows, shape_.head_dim)),
        blocks_(allocate(6, round_up(t.tile_rows, kBlock) * kBlock)) {}

  __aicore__ inline void write(GM_ADDR from, const HeadStrides& strides, GM_ADDR cache) {
    const Range own = share_of(shape_.tokens);
    for (int64_t sequence = 0; own.size() > 0 && sequence < shape_.sequences; ++sequence) {
      const Range tokens = all_.tokens(sequence), written = overlap(tokens, own);
      for (int64_t token = written.begin; token < written.end; ++token) {
        const int64_t position = all_.context(sequence) + token - tokens.begin;
        for (Steps groups({0, shape_.groups}, t_.tile_rows); groups.next();) {
          const Tile tile = tile_.slice(0, groups.size());
          reader_.load(tile, {from, t_.dtype}, token * strides.token + groups.begin * strides.head, strides.head);
          writer_.store(tile, {cache, t_.dtype}, all_.place(sequence, groups.begin, position),
                        shape_.page_size * shape_.head_dim);
        }
      }
    }
  }

  __aicore__ inline void clear_padding(GM_ADDR y) {
    const int64_t heads = shape_.groups * shape_.sharing;
    const Range padding{all_.start(shape_.sequences) * heads, shape_.tokens * heads};
    for (Steps rows(overlap(share_of(padding.end), padding), t_.tile_rows); rows.next();) {
      fill(sum_, 0.0f);
      writer_.store(sum_.slice(0, rows.size()), {y, t_.dtype}, rows.begin * shape_.head_dim, shape_.head_dim);
    }
  }

  // `heads` are among those that share the group's keys.
  __aicore__ inline void join(int64_t number, const Decode& decode, int64_t group, const Range& heads, GM_ADDR query,
                              GM_ADDR key, GM_ADDR value, const Parts& parts, GM_ADDR y) {
    const int64_t token = decode.token, head = group * shape_.sharing + heads.begin;
    const Tile tile = tile_.slice(0, heads.size()), scores = blocks_.part(0, tile.rows);
    const Attended own{blocks_.row(4).part(0, tile.rows * kBlock), blocks_.row(5).part(0, tile.rows * kBlock),
                       sum_.like(tile)};
    reader_.load(tile, {query, t_.dtype}, token * t_.query.token + head * t_.query.head, t_.query.head);
    reader_.load(sum_.row(0), {key, t_.dtype}, token * t_.key.token + group * t_.key.head);
    mul(tile, tile, every_row(sum_));
    sum_columns(scores, tile);
    spread(own.highest, scores);
    mul(own.highest, own.highest, t_.scale);
    fill(own.total, 1.0f);
    reader_.load(tile.row(0), {value, t_.dtype}, token * t_.value.token + group * t_.value.head);
    copy(own.sum, every_row(tile));

    const int64_t first = first_part(shape_, number, group), spans = ceil_div(decode.context, kSpan);
    for (int64_t span = first; span < first + spans; ++span) own.join(reader_, parts, span, heads.begin, blocks_, tile);
    const int64_t row = token * shape_.groups * shape_.sharing + head;
    writer_.store(own.normalised(), {y, t_.dtype}, row * shape_.head_dim, shape_.head_dim);
  }

 private:
  const Sequences& all_;
  const FinishTiling& t_;
  const Paging& shape_;
  Reader reader_;
  Writer writer_;
  Tile tile_, sum_, blocks_;
};

extern "C" __global__ __aicore__ void attention_finish(GM_ADDR query, GM_ADDR key, GM_ADDR value, GM_ADDR key_cache,
                                                       GM_ADDR value_cache, GM_ADDR block_tables, GM_ADDR context_lens,
                                                       GM_ADDR cu_seqlens, GM_ADDR statistics, GM_ADDR values,
                                                       GM_ADDR y, FinishTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  const Sequences all{t.shape, block_tables, context_lens, cu_seqlens};
  const Parts parts{statistics, values, t.shape.sharing, t.shape.head_dim};
  Finisher finisher(all, t);
  finisher.write(key, t.key, key_cache);
  finisher.write(value, t.value, value_cache);
  finisher.clear_padding(y);
  // The cores take turns, since the idle rows of a graph all come last.
  for (int64_t task = AscendC::GetBlockIdx(); task < t.shape.decodes * t.shape.groups; task += AscendC::GetBlockNum()) {
    const int64_t number = task / t.shape.groups;
    const Decode decode = all.decode(number);
    if (!decode.exists) continue;
    for (Steps heads({0, t.shape.sharing}, t.tile_rows); heads.next();) {
      finisher.join(number, decode, task % t.shape.groups, heads, query, key, value, parts, y);
    }
  }
}
