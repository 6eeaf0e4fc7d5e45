// Routed experts. The tokens are sorted by expert, so that each expert's weights are read once.
#pragma once

#include "activation.h"
#include "lora.h"
#include "quantized_linear.h"

namespace mamba2::MAMBA2_ISA {

// One projection of all experts: float weights [E, O, I], or packed ones with their scales, and perhaps an adapter.
struct ExpertWeights {
  const Tensor &weight, &scales, &lora_down, &lora_up;
  Index encoding;
  const Tensor& lora_owners;

  Index inputs() const {
    return scales.present() ? QuantizedWeight(weight[0], scales[0], encoding).groups * kGroup : weight.size[2];
  }

  // y [R, count] = one expert's outputs from `first` on, which starts a panel. It runs on the calling thread.
  // adapter_of(row) is needed if several adapters are mixed.
  template <class Dot, class AdapterOf>
  void project(Index expert, Index first, const Tensor& x, const AdapterOf& adapter_of, const Tensor& y) const {
    if (scales.present()) {
      const Index panel = first / kPanel, panels = ceil_div(y.size[1], kPanel);
      const QuantizedWeight part(weight[expert].narrowed(0, panel, panels), scales[expert].narrowed(0, panel, panels),
                                 encoding);
      quantized_matmul<Dot>(1, x, part, {}, y);
    } else {
      linear_fwd(1, x, weight[expert].narrowed(0, first, y.size[1]), {}, y);
    }
    if (!lora_down.present()) return;
    const Tensor up = lora_up[expert].narrowed(1, first, y.size[1]);
    if (lora_owners.present()) return add_own_low_rank(1, x, lora_down[expert], up, lora_owners, adapter_of, y);
    add_low_rank(x, lora_down[expert], up, y, y);
  }
};

// The pairs of a token and one of its experts, in the experts' order, and their division into tasks.
class Routing {
 public:
  Routing(const Tensor& ids, Index experts, int threads)
      : pairs(ids.size[0] * ids.size[1]), tokens(pairs), places(pairs), threads_(threads), starts_(experts + 1) {
    const Index top_k = ids.size[1];
    for (Index pair = 0; pair < pairs; ++pair) {
      const Index expert = ids.integer(pair / top_k, pair % top_k);
      if (expert < 0 || expert >= experts) throw std::invalid_argument("an expert's number is out of range");
      places[pair] = starts_[expert + 1]++;
    }
    const Index active = experts + 1 - std::count(starts_.begin(), starts_.end(), 0);
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    for (Index pair = 0; pair < pairs; ++pair) {
      places[pair] += starts_[ids.integer(pair / top_k, pair % top_k)];
      tokens[places[pair]] = pair / top_k;
    }
    // Experts are cut by their outputs where they are too few, or too unlike, to keep the threads even.
    const Index fewest_parts = active < 4 * threads ? threads / std::gcd<Index>(active, threads) : 1;
    for (Index expert = 0; expert < experts; ++expert) {
      const Index rows = starts_[expert + 1] - starts_[expert];
      const Index parts = rows ? std::max(fewest_parts, 2 * threads * rows / pairs) : 0;
      for (Index part = 0; part < parts; ++part) tasks_.push_back({expert, rows, part, parts});
    }
    std::sort(tasks_.begin(), tasks_.end(),
              [](const Task& a, const Task& b) { return a.rows * b.parts > b.rows * a.parts; });
  }

  // y [pairs, O] = each pair's input through its expert. read_input(place, to) gives an input.
  template <class Dot, class ReadInput>
  void project(const ExpertWeights& weights, const ReadInput& read_input, const Tensor& adapter_ids,
               const Tensor& y) const {
    const Index inputs = weights.inputs(), units = ceil_div(y.size[1], 2 * kPanel);
    parallel_for(tasks_.size(), threads_, [&](Index number) {
      const Task& task = tasks_[number];
      const Index top = starts_[task.expert], first = units * task.part / task.parts * 2 * kPanel;
      const Index last = std::min(units * (task.part + 1) / task.parts * 2 * kPanel, y.size[1]);
      if (first >= last) return;
      const Floats x(task.rows * padded(inputs), Floats::kUninitialised);
      for (Index r = 0; r < task.rows; ++r) read_input(top + r, x + r * padded(inputs));
      const auto adapter_of = [&](Index r) { return adapter_ids.integer(tokens[top + r]); };
      weights.project<Dot>(task.expert, first, matrix(x, task.rows, inputs, padded(inputs)), adapter_of,
                           y.narrowed(0, top, task.rows).narrowed(1, first, last - first));
    });
  }

  const Index pairs;
  std::vector<Index> tokens, places;  // the token at each place, and the place of each token's k-th expert

 private:
  struct Task {
    Index expert, rows, part, parts;
  };
  const int threads_;
  std::vector<Index> starts_;
  std::vector<Task> tasks_;
};

// x and y: [T, d]. weights (fp32) and ids (int32): [T, top_k]. With `gated`, up gives the gate and then the value.
template <class Dot>
void experts(int threads, const Tensor& x, const Tensor& weights, const Tensor& ids, const Tensor& up,
             const Tensor& up_scales, const Tensor& up_lora_down, const Tensor& up_lora_up, Index up_encoding,
             const Tensor& up_lora_owners, const Tensor& down, const Tensor& down_scales, const Tensor& down_lora_down,
             const Tensor& down_lora_up, Index down_encoding, const Tensor& down_lora_owners, int activation,
             bool gated, const Tensor& adapter_ids, const Tensor& y) {
  const ExpertWeights first{up, up_scales, up_lora_down, up_lora_up, up_encoding, up_lora_owners},
      second{down, down_scales, down_lora_down, down_lora_up, down_encoding, down_lora_owners};
  const Index width = x.size[1], inner = second.inputs(), wide = gated ? 2 * inner : inner, top_k = ids.size[1];
  if ((up_scales.present() && !QuantizedWeight::fits(up[0], up_scales[0], up_encoding, wide, width)) ||
      (down_scales.present() && !QuantizedWeight::fits(down[0], down_scales[0], down_encoding, width, inner))) {
    throw std::invalid_argument("not a packed weight");
  }
  const Routing routing(ids, up.size[0], threads);
  // Whole vectors are read from both, so they end with one to spare.
  const Floats hidden(routing.pairs * wide + kLanes, Floats::kUninitialised);
  const Floats outputs(routing.pairs * width + kLanes, Floats::kUninitialised);

  const auto read_token = [&](Index place, float* to) { read(x, x.offset(routing.tokens[place]), width, to); };
  routing.project<Dot>(first, read_token, adapter_ids, matrix(hidden, routing.pairs, wide, wide));
  const auto read_hidden = [&](Index place, float* to) {
    const float* row = hidden + place * wide;
    activate(static_cast<Activation>(activation), row, 1, gated ? row + inner : nullptr, inner, to);
  };
  routing.project<Dot>(second, read_hidden, adapter_ids, matrix(outputs, routing.pairs, width, width));

  parallel_rows(y, padded(width), threads, [&](Index t, float* sums) {
    std::fill_n(sums, padded(width), 0.0f);
    for (Index k = 0; k < top_k; ++k) {
      const float share = *weights.at<float>(weights.offset(t, k)),
                  *row = outputs + routing.places[t * top_k + k] * width;
      for (Index i = 0; i < width; i += kLanes) add_to(sums + i, load(row + i) * share);
    }
    write(y, y.offset(t), width, sums);
  });
}

}  // namespace mamba2::MAMBA2_ISA
