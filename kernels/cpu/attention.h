// Causal attention of flat tokens over keys and values in pages. The heads that share a key go through it together.
#pragma once

#include "matmul.h"

namespace mamba2::MAMBA2_ISA {

// Some queries of one sequence against some of its pages, for one head of keys.
struct AttentionTask {
  Index sequence, group, first_token, tokens, position, first_page, last_page;
  Index spans;  // into how many consecutive tasks these queries' pages are cut
};

// For each query: its highest score so far, its weights' sum relative to that, and its weighted values.
struct SoftmaxSums {
  static Index size(Index rows, Index head_dim) { return padded(rows) * (1 + kLanes + padded(head_dim)); }
  SoftmaxSums(float* memory, Index rows, Index head_dim)
      : highest(memory),
        totals{memory + padded(rows), kLanes},
        values{memory + padded(rows) * (1 + kLanes), padded(head_dim)} {}
  float* highest;
  Rows totals, values;
};

// A page's memory, which a GEMM asks for a line at a time while it works on the page before.
struct UpcomingPage {
  const char* first;
  Index lines, done = 0;

  // In four streams, which memory serves faster than one.
  MAMBA2_INLINE void fetch_one() {
    if (done < lines) __builtin_prefetch(first + (done & 3) * (lines >> 2 << 6) + (done >> 2 << 6)), ++done;
  }
};

// `gemm` for the few rows of a decoded token, a multiple of four. It waits for memory, unless that is asked for evenly.
__attribute__((noinline)) inline void streaming_gemm(Index rows, Index columns, Index depth, const Rows& a,
                                                     const Rows& b, const Rows& c, const Addend& addend,
                                                     UpcomingPage upcoming) {
  const auto tile = [&](auto& totals, Index row, Index column) __attribute__((always_inline)) {
    for (Index k = 0; k < depth; ++k) {
      upcoming.fetch_one();
      if (kLanes == 16) upcoming.fetch_one();
      accumulate(totals, a[row] + k, a.pitch, b[k] + column);
    }
    finish(totals, row, column, addend, c);
  };
  for (Index row = 0; row < rows; row += 4) {
    Index column = 0;
    for (; column + kLanes < columns; column += 2 * kLanes) {
      Totals<4, 2> totals = {};
      tile(totals, row, column);
    }
    Totals<4, 1> totals = {};
    if (column < columns) tile(totals, row, column);
  }
}

class PagedAttention {
 public:
  PagedAttention(const Tensor& query, const Tensor& key_cache, const Tensor& value_cache, const Tensor& block_tables,
                 float scale)
      : sharing(query.size[1] / key_cache.size[1]),
        head_dim(query.size[2]),
        page_size(key_cache.size[2]),
        query_(query),
        keys_(key_cache),
        values_(value_cache),
        tables_(block_tables),
        scale_(scale) {}

  // The GEMM's lowest tile is four rows, which take no longer than one.
  Index rows(const AttentionTask& task) const { return round_up(task.tokens * sharing, 4); }

  void run(const AttentionTask& task, const SoftmaxSums& sums) const {
    const Index rows = this->rows(task), pitch = padded(head_dim), across = padded(page_size);
    const Floats memory(rows * (pitch + across) + 2 * padded(rows)), page(pitch * across, Floats::kUninitialised);
    const Rows queries = {memory, pitch}, scores = {queries[rows], across};
    float *const before = scores[rows], *const shrink = before + padded(rows);
    for (Index t = 0; t < task.tokens; ++t) {
      read_rows(query_, query_.offset(task.first_token + t, task.group * sharing), query_.stride[1], sharing, head_dim,
                queries[t * sharing], pitch);
    }
    for (Index i = 0; i < rows * pitch; i += kLanes) store(queries.data + i, load(queries.data + i) * scale_);
    std::fill_n(sums.highest, SoftmaxSums::size(rows, head_dim), 0.0f);
    std::fill_n(sums.highest, padded(rows), kLowest);

    const Tensor first = page_of(keys_, task, task.first_page).transposed();
    prefetch_rows(first, 0, first.stride[0], head_dim, keys_in(task, task.first_page));
    for (Index p = task.first_page; p < task.last_page; ++p) {
      const Index count = keys_in(task, p);
      const Tensor values = page_of(values_, task, p);
      const Rows keys = as_rows(page_of(keys_, task, p).transposed(), head_dim, count, {page, across});
      multiply(rows, count, head_dim, queries, keys, scores, {}, values.narrowed(0, 0, count));
      std::copy_n(sums.highest, padded(rows), before);
      for (Index r = 0; r < task.tokens * sharing; ++r) {
        sums.highest[r] = to_weights(scores[r], count, task.position + r / sharing + 1 - p * page_size, before[r]);
      }
      for (Index r = 0; r < rows; r += kLanes) store(shrink + r, exp(load(before + r) - load(sums.highest + r)));
      for (Index r = 0; r < task.tokens * sharing; ++r) {
        Vec total = load(sums.totals[r]) * shrink[r];
        for (Index i = 0; i < count; i += kLanes) total += load(scores[r] + i);
        store(sums.totals[r], total);
      }
      multiply(rows, head_dim, count, scores, as_rows(values, count, head_dim, {page, pitch}), sums.values,
               {sums.values, shrink, 1}, p + 1 < task.last_page ? page_of(keys_, task, p + 1) : Tensor{});
    }
  }

  // Joins the task's spans, whose sums lie `spacing` apart from `memory` on, and writes its queries' outputs.
  void finish(const AttentionTask& task, float* memory, Index spacing, const Tensor& y) const {
    const auto span = [&](Index s) { return SoftmaxSums(memory + s * spacing, rows(task), head_dim); };
    for (Index r = 0; r < task.tokens * sharing; ++r) {
      float highest = kLowest, total = 0, *const output = span(0).values[r];
      for (Index s = 0; s < task.spans; ++s) highest = std::max(highest, span(s).highest[r]);
      for (Index s = 0; s < task.spans; ++s) {
        const float share = exp(splat(span(s).highest[r] - highest))[0], *values = span(s).values[r];
        total += share * sum(load(span(s).totals[r]));
        for (Index i = 0; i < head_dim; i += kLanes) {
          store(output + i, load(values + i) * share + (s ? load(output + i) : Vec{}));
        }
      }
      for (Index i = 0; i < head_dim; i += kLanes) store(output + i, load(output + i) / total);
      write(y, y.offset(task.first_token + r / sharing, task.group * sharing + r % sharing), head_dim, output);
    }
  }

  const Index sharing, head_dim, page_size;

 private:
  static constexpr float kLowest = -3e38f;  // finite, so that differences from it are no NaNs

  Index keys_in(const AttentionTask& task, Index page) const {
    return std::min(page_size, task.position + task.tokens - page * page_size);
  }

  // [page_size, head_dim]
  Tensor page_of(const Tensor& cache, const AttentionTask& task, Index page) const {
    return cache[tables_.integer(task.sequence, page)][task.group];
  }

  // The top left of a page, in place if it is whole fp32 vectors.
  static Rows as_rows(const Tensor& page, Index rows, Index columns, Rows scratch) {
    if (is_vectors(page, page.size[1])) return {page.at<float>(0), page.stride[0]};
    read_block(page, 0, rows, 0, columns, scratch);
    return scratch;
  }

  // Meanwhile it fetches the part of a page that comes next.
  static void multiply(Index rows, Index columns, Index depth, const Rows& a, const Rows& b, const Rows& c,
                       const Addend& addend, const Tensor& next) {
    const Index bytes = next.element_bytes(), size = next.size[0] * next.size[1];
    const bool is_dense = next.present() && next.offset(next.size[0] - 1, next.size[1] - 1) == size - 1;
    const char* const first = next.at<char>(0);
    if (rows <= 16) {
      streaming_gemm(rows, columns, depth, a, b, c, addend, {first, is_dense ? size * bytes / 64 : 0});
    } else {
      gemm(rows, columns, depth, a.left(), b, c, addend,
           is_dense ? Upcoming{first, 64, size * bytes / 64, 64} : Upcoming{});
    }
  }

  // Turns the first `visible` scores into weights, and the rest into 0, whatever the page held there.
  // Returns the highest score so far, to which they are relative.
  static float to_weights(float* scores, Index count, Index visible, float earlier) {
    std::fill(scores + std::clamp<Index>(visible, 0, count), scores + padded(count), -INFINITY);
    Vec most = splat(earlier);
    for (Index i = 0; i < count; i += kLanes) most = larger(load(scores + i), most);
    const float highest = reduce<larger>(most);
    for (Index i = 0; i < count; i += kLanes) store(scores + i, exp(load(scores + i) - highest));
    return highest;
  }

  const Tensor &query_, &keys_, &values_, &tables_;
  const float scale_;
};

// Puts x [T, G, D] at its positions in a cache [pages, G, page_size, D], for one head.
inline void append_to_pages(const Tensor& x, const Tensor& cache, const AttentionTask& task, const Tensor& block_tables,
                            float* scratch) {
  for (Index t = 0; t < task.tokens; ++t) {
    const Index position = task.position + t, page = block_tables.integer(task.sequence, position / cache.size[2]);
    const Index offset = cache.offset(page, task.group, position % cache.size[2]);
    for (Index i = 0; t == 0 && i < x.size[2]; ++i) Ahead(cache, offset).fetch(i * cache.stride[3]);
    write_strided(cache, offset, cache.stride[3], x.size[2],
                  source(x, x.offset(task.first_token + t, task.group), x.size[2], scratch));
  }
}

// Of x [T, G, D], for one head.
inline bool are_finite(const Tensor& x, const AttentionTask& task) {
  const Floats row(padded(x.size[2]));
  Vec zeros = {};
  for (Index t = 0; t < task.tokens; ++t) {
    read(x, x.offset(task.first_token + t, task.group), x.size[2], row);
    for (Index i = 0; i < x.size[2]; i += kLanes) zeros += load(row + i) * 0.0f;
  }
  return sum(zeros) == 0;
}

// query and y: [T, H, D]. key and value: [T, G, D], which join the caches [pages, G, page_size, D].
inline void paged_attention(int threads, const Tensor& query, const Tensor& key, const Tensor& value,
                            const Tensor& key_cache, const Tensor& value_cache, const Tensor& block_tables,
                            const Tensor& context_lens, const Tensor& cu_seqlens, float scale, Index /*num_decodes*/,
                            Index /*max_seqlen*/, bool stepwise, const Tensor& y) {
  // Spans have a fixed length, so that a sequence's result depends neither on others nor on the threads.
  constexpr Index kSpanKeys = 512, kBlockRows = 96, kMostSpannedTokens = 4, kSpanRows = 24;
  const PagedAttention attention(query, key_cache, value_cache, block_tables, scale);
  const Index count = context_lens.size[0], page_size = attention.page_size, head_dim = attention.head_dim;
  const Index block = ceil_div(kBlockRows, attention.sharing), span_pages = ceil_div(kSpanKeys, page_size);

  std::vector<AttentionTask> heads, blocks, spans;
  Index work = 0, spacing = 0;
  bool fits = cu_seqlens.integer(0) == 0 && cu_seqlens.integer(count) == query.size[0];
  for (Index s = 0; s < count; ++s) {
    const Index start = cu_seqlens.integer(s), length = cu_seqlens.integer(s + 1) - start;
    const Index context = context_lens.integer(s), pages = ceil_div(context + length, page_size);
    fits = fits && length >= 0 && start + length <= query.size[0] && context >= 0 && pages <= block_tables.size[1];
    for (Index p = 0; fits && p < pages; ++p) {
      fits = block_tables.integer(s, p) >= 0 && block_tables.integer(s, p) < key_cache.size[0];
    }
    if (!fits) break;
    work += length * (context + length) * query.size[1] * head_dim;
    for (Index g = 0; length && g < key.size[1]; ++g) {
      heads.push_back({s, g, start, length, context, 0, pages, 1});
      // Within spans, a token gets the bits that it would alone: later tokens add their values times 0.
      const bool has_spans = stepwise || length <= kMostSpannedTokens;
      const bool goes_alone = stepwise && !are_finite(value, heads.back());
      const Index parts = goes_alone ? length : std::min(length, ceil_div(length * attention.sharing, kSpanRows));
      for (Index part = 0; has_spans && part < parts; ++part) {
        const Index t = length * part / parts, together = length * (part + 1) / parts - t;
        const Index seen = ceil_div(context + t + together, page_size);
        for (Index p = 0; p < seen; p += span_pages) {
          spans.push_back(
              {s, g, start + t, together, context + t, p, std::min(p + span_pages, seen), ceil_div(seen, span_pages)});
          spacing = std::max(spacing, SoftmaxSums::size(attention.rows(spans.back()), head_dim));
        }
      }
      // The last block has the most keys, so it goes first.
      for (Index t = (length - 1) / block * block; !has_spans && t >= 0; t -= block) {
        const Index tokens = std::min(block, length - t);
        blocks.push_back({s, g, start + t, tokens, context + t, 0, ceil_div(context + t + tokens, page_size), 1});
      }
    }
  }
  if (!fits) throw std::invalid_argument("cu_seqlens, context_lens or block_tables does not fit the tokens and pages");

  parallel_for(heads.size(), threads_for(key.size[0] * key.size[1] * head_dim * 8, threads), [&](Index number) {
    const Floats scratch(padded(head_dim), Floats::kUninitialised);
    append_to_pages(key, key_cache, heads[number], block_tables, scratch);
    append_to_pages(value, value_cache, heads[number], block_tables, scratch);
  });
  const Floats partial(spans.size() * spacing, Floats::kUninitialised);
  // Whole spans go first, so that the short last ones even the threads out.
  std::vector<Index> order(spans.size());
  std::iota(order.begin(), order.end(), 0);
  std::partition(order.begin(), order.end(),
                 [&](Index at) { return spans[at].last_page - spans[at].first_page == span_pages; });
  parallel_for(blocks.size() + spans.size(), threads_for(work / 8, threads), [&](size_t number) {
    if (number < blocks.size()) {
      const Index rows = attention.rows(blocks[number]);
      const Floats memory(SoftmaxSums::size(rows, head_dim), Floats::kUninitialised);
      attention.run(blocks[number], {memory, rows, head_dim});
      attention.finish(blocks[number], memory, 0, y);
    } else {
      number = order[number - blocks.size()];
      attention.run(spans[number], {partial + number * spacing, attention.rows(spans[number]), head_dim});
    }
  });
  for (size_t i = 0; i < spans.size(); i += spans[i].spans)
    attention.finish(spans[i], partial + i * spacing, spacing, y);
}

}  // namespace mamba2::MAMBA2_ISA
