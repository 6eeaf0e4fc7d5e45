// The choice of each token's experts.
#pragma once

#include "linear.h"

namespace mamba2::MAMBA2_ISA {

// The place of the highest value, which is then struck out by a NaN. Where only NaNs are left, it is one of those.
inline Index take_highest(float* values, Index count) {
  Index best = 0;
  for (Index i = 1; i < count; ++i) best = values[i] > values[best] || std::isnan(values[best]) ? i : best;
  values[best] = NAN;
  return best;
}

// Leaves only the `kept` groups whose two highest scores add up to the most.
inline void keep_best_groups(float* scores, Index experts, Index groups, Index kept, float* scratch) {
  const Index size = experts / groups;
  for (Index g = 0; g < groups; ++g) {
    float first = -INFINITY, second = -INFINITY;
    for (const float* score = scores + g * size; score < scores + (g + 1) * size; ++score) {
      second = std::max(second, std::min(first, *score)), first = std::max(first, *score);
    }
    scratch[g] = first + second;
  }
  for (Index g = 0; g < kept; ++g) take_highest(scratch, groups);
  for (Index g = 0; g < groups; ++g) {
    if (!std::isnan(scratch[g])) std::fill_n(scores + g * size, size, -INFINITY);
  }
}

// x [T, d] and weight [E, d] -> each token's weights (fp32) and experts (int32), [T, top_k].
inline void route(int threads, const Tensor& x, const Tensor& weight, const Tensor& bias, Index top_k, bool use_sigmoid,
                  bool normalize, float scale, Index groups, Index top_groups, const Tensor& weights,
                  const Tensor& ids) {
  const Index experts = weight.size[0], pitch = padded(experts);
  const Floats values(x.size[0] * pitch), offsets = read_parameter(bias, experts);
  const Tensor logits = matrix(values, x.size[0], experts, pitch);
  linear_fwd(threads, x, weight, {}, logits);
  parallel_rows(logits, 2 * pitch, threads, [&](Index t, float* choices) {
    float *const scores = values + t * pitch, *const chosen = weights.at<float>(weights.offset(t));
    const float highest = *std::max_element(scores, scores + experts);
    for (Index i = 0; i < experts; i += kLanes) {
      const Vec logit = load(scores + i);
      store(scores + i, use_sigmoid ? sigmoid(logit) : exp(logit - highest));
      store(choices + i, (use_sigmoid ? load(scores + i) : logit) + load(offsets + i));
    }
    if (top_groups < groups) keep_best_groups(choices, experts, groups, top_groups, choices + pitch);
    for (Index k = 0; k < top_k; ++k) {
      const Index expert = take_highest(choices, experts);
      *ids.at<int32_t>(ids.offset(t, k)) = expert, chosen[k] = scores[expert];
    }
    const float total = normalize     ? std::accumulate(chosen, chosen + top_k, 1e-20f)
                        : use_sigmoid ? 1.0f
                                      : std::accumulate(scores, scores + experts, 0.0f);
    for (Index k = 0; k < top_k; ++k) chosen[k] = chosen[k] / total * scale;
  });
}

}  // namespace mamba2::MAMBA2_ISA
