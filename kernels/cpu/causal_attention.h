// Causal attention over whole sequences, with its gradients. The backward works the weights out again, page by page.
#pragma once

#include "attention.h"

namespace mamba2::MAMBA2_ISA {

constexpr Index kPageKeys = 64, kQueryRows = 96;

// One sequence's keys or values [T, G, D] as fp32 pages [pages, G, kPageKeys, D].
class Pages {
 public:
  enum Order { kByToken, kByChannel };  // which of the two a row in memory holds

  Pages(Index length, Index groups, Index head_dim, Order order, Floats::Fill fill)
      : memory_(ceil_div(length, kPageKeys) * groups * kPageKeys * padded(head_dim), fill), order_(order) {
    const Index pitch = padded(head_dim), size = kPageKeys * pitch;
    view = {memory_,
            Dtype::kFloat32,
            4,
            {ceil_div(length, kPageKeys), groups, kPageKeys, head_dim},
            {groups * size, size, order == kByToken ? pitch : 1, order == kByToken ? 1 : kPageKeys}};
  }

  Pages(int threads, const Tensor& x, Order order)
      : Pages(x.size[0], x.size[1], x.size[2], order, Floats::kUninitialised) {
    each(threads, x, [&](Index offset, Index count, Rows to) {
      (order == kByToken ? read_rows : read_transposed)(x, offset, x.stride[0], count, x.size[2], to.data, to.pitch);
    });
  }

  void write_to(int threads, const Tensor& x) const {
    each(threads, x, [&](Index offset, Index count, Rows from) {
      write_rows(x, offset, x.stride[0], count, x.size[2], from.data, from.pitch);
    });
  }

  Rows operator()(Index page, Index group) const {
    return {memory_ + view.offset(page, group), view.stride[order_ == kByToken ? 2 : 3]};
  }

  Tensor view;

 private:
  // body(the page's offset in x, its tokens, its memory)
  template <class Body>
  void each(int threads, const Tensor& x, const Body& body) const {
    parallel_for(view.size[0] * x.size[1], threads, [&](Index task) {
      const Index page = task / x.size[1], group = task % x.size[1], first = page * kPageKeys;
      body(x.offset(first, group), std::min(kPageKeys, x.size[0] - first), (*this)(page, group));
    });
  }

  const Floats memory_;
  const Order order_;
};

inline int attention_threads(const Tensor& query, int threads) {
  return threads_for(query.size[1] * query.size[1] * query.size[2] * query.size[3] / 8, threads);
}

// query and y: [batch, T, H, D]. key and value: [batch, T, G, D]. log_totals [batch, T, H]: each softmax's logsumexp.
inline void causal_attention_fwd(int threads, const Tensor& query, const Tensor& key, const Tensor& value, float scale,
                                 const Tensor& y, const Tensor& log_totals) {
  const Index length = query.size[1], groups = key.size[2], sharing = query.size[2] / groups;
  const Index block = ceil_div(kQueryRows, sharing), blocks = ceil_div(length, block);
  std::vector<int32_t> in_order(ceil_div(length, kPageKeys));
  std::iota(in_order.begin(), in_order.end(), 0);
  const Tensor table = {in_order.data(), Dtype::kInt32, 2, {1, static_cast<Index>(in_order.size())}, {0, 1}};
  threads = attention_threads(query, threads);

  for (Index b = 0; b < query.size[0]; ++b) {
    const Tensor queries = query[b];
    const Pages keys(threads, key[b], Pages::kByChannel), values(threads, value[b], Pages::kByToken);
    const PagedAttention attention(queries, keys.view, values.view, table, scale);
    parallel_for(blocks * groups, threads, [&](Index number) {
      // The last block has the most keys, so it goes first.
      const Index first = (blocks - 1 - number / groups) * block, tokens = std::min(block, length - first);
      const AttentionTask task = {0, number % groups, first, tokens, first, 0, ceil_div(first + tokens, kPageKeys), 1};
      const Floats memory(SoftmaxSums::size(attention.rows(task), attention.head_dim), Floats::kUninitialised);
      const SoftmaxSums sums(memory, attention.rows(task), attention.head_dim);
      attention.run(task, sums);
      for (Index r = 0; r < tokens * sharing; ++r) {
        *log_totals.at<float>(log_totals.offset(b, first + r / sharing, task.group * sharing + r % sharing)) =
            sums.highest[r] + std::log(sum(load(sums.totals[r])));
      }
      attention.finish(task, memory, 0, y[b]);
    });
  }
}

// The gradients of one sequence. The tensors are those of causal_attention_bwd, without the batch.
class AttentionGradients {
 public:
  AttentionGradients(int threads, const Tensor& dy, const Tensor& query, const Tensor& key, const Tensor& value,
                     const Tensor& y, const Tensor& log_totals, float scale)
      : d_keys(key.size[0], key.size[1], key.size[2], Pages::kByToken, Floats::kZeroed),
        d_values(key.size[0], key.size[1], key.size[2], Pages::kByToken, Floats::kZeroed),
        dy_(dy),
        query_(query),
        y_(y),
        log_totals_(log_totals),
        scale_(scale),
        length_(query.size[0]),
        sharing_(query.size[1] / key.size[1]),
        head_dim_(query.size[2]),
        pitch_(padded(head_dim_)),
        keys_(threads, key, Pages::kByToken),
        keys_across_(threads, key, Pages::kByChannel),
        values_across_(threads, value, Pages::kByChannel),
        d_queries_(length_ * query.size[1] * pitch_) {}

  // What these queries owe to every `step`-th page from `first_page` on, and those pages to them.
  void add(Index group, Index first, Index tokens, Index first_page, Index step) const {
    if (first_page * kPageKeys >= first + tokens) return;
    const Index rows = tokens * sharing_;
    const Floats memory(rows * (2 * pitch_ + 2 * kPageKeys + 2) + pitch_, Floats::kUninitialised);
    const Rows queries = {memory, pitch_}, dy = {queries[rows], pitch_}, weights = {dy[rows], kPageKeys};
    const Rows d_scores = {weights[rows], kPageKeys}, d_queries = d_queries_of(group, first);
    float *const scratch = d_scores[rows], *const log_totals = scratch + pitch_, *const means = log_totals + rows;
    for (Index r = 0; r < rows; ++r) {
      const Index t = first + r / sharing_, head = group * sharing_ + r % sharing_;
      read(query_, query_.offset(t, head), head_dim_, queries[r]);
      read(dy_, dy_.offset(t, head), head_dim_, dy[r]);
      log_totals[r] = *log_totals_.at<float>(log_totals_.offset(t, head));
      means[r] = dot(dy[r], source(y_, y_.offset(t, head), head_dim_, scratch), pitch_);
    }
    for (Index page = first_page; page * kPageKeys < first + tokens; page += step) {
      const Index count = std::min(kPageKeys, first + tokens - page * kPageKeys);
      gemm(rows, count, head_dim_, queries.left(), keys_across_(page, group), weights);
      gemm(rows, count, head_dim_, dy.left(), values_across_(page, group), d_scores);
      for (Index r = 0; r < rows; ++r) {
        const float visible = std::clamp<Index>(first + r / sharing_ + 1 - page * kPageKeys, 0, count);
        const float log_total = log_totals[r], mean = means[r], scale = scale_;
        float *const weight = weights[r], *const d_score = d_scores[r];
        for (Index i = 0; i < count; i += kLanes) {
          const Vec value = counting_from(i) < visible ? exp(load(weight + i) * scale - log_total) : Vec{};
          store(weight + i, value);
          store(d_score + i, value * (load(d_score + i) - mean) * scale);
        }
      }
      const Rows d_value = d_values(page, group), d_key = d_keys(page, group);
      gemm(count, head_dim_, rows, weights.left_transposed(), dy, d_value, plus(d_value));
      gemm(count, head_dim_, rows, d_scores.left_transposed(), queries, d_key, plus(d_key));
      gemm(rows, head_dim_, count, d_scores.left(), keys_(page, group), d_queries, plus(d_queries));
    }
  }

  // The rows of a group's heads, from this token on.
  Rows d_queries_of(Index group, Index token) const {
    return {d_queries_ + (group * length_ + token) * sharing_ * pitch_, pitch_};
  }

  const Pages d_keys, d_values;

 private:
  const Tensor dy_, query_, y_, log_totals_;
  const float scale_;
  const Index length_, sharing_, head_dim_, pitch_;
  const Pages keys_, keys_across_, values_across_;
  const Floats d_queries_;
};

inline void causal_attention_bwd(int threads, const Tensor& dy, const Tensor& query, const Tensor& key,
                                 const Tensor& value, const Tensor& y, const Tensor& log_totals, float scale,
                                 const Tensor& d_query, const Tensor& d_key, const Tensor& d_value) {
  const Index length = query.size[1], groups = key.size[2], sharing = query.size[2] / groups;
  const Index block = ceil_div(kQueryRows, sharing);
  threads = attention_threads(query, threads);
  // Blocks of queries and pages of keys are dealt out into stripes. In each round, a task has one stripe of each kind
  // to itself, so no sum is shared, however few the heads of keys are.
  const Index stripes = std::min(threads / std::gcd<Index>(groups, threads), ceil_div(length, kPageKeys));

  for (Index b = 0; b < query.size[0]; ++b) {
    const AttentionGradients gradients(threads, dy[b], query[b], key[b], value[b], y[b], log_totals[b], scale);
    for (Index round = 0; round < stripes; ++round) {
      parallel_for(groups * stripes, threads, [&](Index task) {
        const Index stripe = task % stripes;
        for (Index first = stripe * block; first < length; first += stripes * block) {
          gradients.add(task / stripes, first, std::min(block, length - first), (stripe + round) % stripes, stripes);
        }
      });
    }
    gradients.d_keys.write_to(threads, d_key[b]);
    gradients.d_values.write_to(threads, d_value[b]);
    parallel_ranges(length, threads, threads, [&](Index, Index first, Index last) {
      for (Index t = first; t < last; ++t) {
        for (Index g = 0; g < groups; ++g) {
          const Rows rows = gradients.d_queries_of(g, t);
          write_rows(d_query, d_query.offset(b, t, g * sharing), d_query.stride[2], sharing, query.size[3], rows.data,
                     rows.pitch);
        }
      }
    });
  }
}

}  // namespace mamba2::MAMBA2_ISA
