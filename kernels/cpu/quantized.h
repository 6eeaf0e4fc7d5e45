// The operands of an integer GEMM: int8 or int4 weights as they are packed, and inputs rounded to 16 bits.
#pragma once

#include "parallel.h"

namespace mamba2::MAMBA2_ISA {

constexpr Index kGroup = 32;  // inputs that share a scale
constexpr Index kPanel = 16;  // outputs whose words lie side by side, in one cache line
constexpr int kPanelVectors = kPanel / kLanes;
constexpr Index kWordsAhead = 512;  // how far ahead a stream of weights is fetched

typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t UnalignedBits __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

// packed: int32 [panels, groups * bits, kPanel]. A word holds 32 / bits consecutive weights of one output, the first
// in its lowest bits, each as an unsigned number that is 2^(bits - 1) too large. scales: fp16 [panels, groups, kPanel].
struct QuantizedWeight {
  QuantizedWeight(const Tensor& packed, const Tensor& scales)
      : words(packed.at<uint32_t>(0)),
        scales(scales.at<Float16>(0)),
        panels(scales.size[0]),
        groups(scales.size[1]),
        bits(packed.size[1] / groups) {}

  // Whether these tensors are the packed form of a weight [outputs, inputs].
  static bool fits(const Tensor& packed, const Tensor& scales, Index outputs, Index inputs) {
    const auto is_panels = [&](const Tensor& tensor, Dtype dtype, Index lines) {
      return tensor.dtype == dtype && tensor.rank == 3 && tensor.size[0] == ceil_div(outputs, kPanel) &&
             tensor.size[1] == lines && tensor.size[2] == kPanel && tensor.is_contiguous();
    };
    const Index groups = inputs / kGroup;
    return groups > 0 && inputs % kGroup == 0 && is_panels(scales, Dtype::kFloat16, groups) &&
           (is_panels(packed, Dtype::kInt32, 4 * groups) || is_panels(packed, Dtype::kInt32, 8 * groups));
  }

  QuantizedWeight from_panel(Index first) const {
    QuantizedWeight rest = *this;
    rest.words += first * groups * bits * kPanel, rest.scales += first * groups * kPanel, rest.panels -= first;
    return rest;
  }

  const uint32_t* words;
  const Float16* scales;
  Index panels, groups, bits;
};

MAMBA2_INLINE Bits load_words(const uint32_t* from) { return *reinterpret_cast<const UnalignedBits*>(from); }

// The weights of one vector of outputs for one group of inputs: to[k * pitch] = weight[:, k].
template <int kBits>
void dequantize_group(const uint32_t* words, Vec scale, float* to, Index pitch) {
  MAMBA2_UNROLL
  for (int w = 0; w < kBits; ++w) {
    const Bits word = load_words(words + w * kPanel);
    MAMBA2_UNROLL
    for (int shift = 0; shift < 32; shift += kBits, to += pitch) {
      const Ints value = reinterpret_cast<Ints>(word >> shift & ((1 << kBits) - 1)) - (1 << (kBits - 1));
      store(to, __builtin_convertvector(value, Vec) * scale);
    }
  }
}

// One panel's weights for `count` groups from `first` on, as [count * kGroup, kPanel].
inline void dequantize_panel(const QuantizedWeight& weight, Index panel, Index first, Index count, float* to,
                             Index pitch) {
  for (Index g = 0, group = panel * weight.groups + first; g < count; ++g, ++group) {
    for (Index lane = 0; lane < kPanel; lane += kLanes) {
      const uint32_t* words = weight.words + group * weight.bits * kPanel + lane;
      const Vec scale = load(weight.scales + group * kPanel + lane);
      (weight.bits == 8 ? dequantize_group<8> : dequantize_group<4>)(words, scale, to + g * kGroup * pitch + lane,
                                                                     pitch);
    }
  }
}

// weight [O, I], in any float dtype.
inline void dequantize(int threads, const Tensor& packed, const Tensor& scales, const Tensor& weight) {
  const Index outputs = weight.size[0], inputs = weight.size[1];
  if (!QuantizedWeight::fits(packed, scales, outputs, inputs)) throw std::invalid_argument("not a packed weight");
  const QuantizedWeight from(packed, scales);
  threads = threads_for(outputs * inputs / 4, threads);
  parallel_ranges(from.panels, 4 * threads, threads, [&](Index, Index first, Index last) {
    const Floats columns(inputs * kPanel, Floats::kUninitialised), rows(inputs * kPanel, Floats::kUninitialised);
    for (Index panel = first; panel < last; ++panel) {
      dequantize_panel(from, panel, 0, from.groups, columns, kPanel);
      transpose(columns, kPanel, inputs, kPanel, rows, inputs);
      write_rows(weight, weight.offset(panel * kPanel), inputs, std::min(kPanel, outputs - panel * kPanel), inputs,
                 rows, inputs);
    }
  });
}

// row [I] = one output's weights.
inline void dequantize_row(const QuantizedWeight& weight, Index output, float* row) {
  alignas(64) float columns[kGroup * kPanel];
  for (Index g = 0; g < weight.groups; ++g) {
    dequantize_panel(weight, output / kPanel, g, 1, columns, kPanel);
    for (Index i = 0; i < kGroup; ++i) row[g * kGroup + i] = columns[i * kPanel + output % kPanel];
  }
}

// One group of one input row. With 16 bits the rounding is 256 times finer than that of int8 weights, so the result
// stays that of the dequantised weights, outliers included.
struct InputGroup {
  static constexpr float kLargest = 127 * 256;  // so that both of its bytes can be signed

  int32_t words[kGroup / 2];  // the values, in the order that the dot product takes them
  float scale;
  int32_t start;  // what the group's sums start from, to cancel the weights' offset
};

// For numbers without a sign. They are compared as integers, which makes a NaN the largest.
inline Vec larger_magnitude(Vec a, Vec b) { return reinterpret_cast<Ints>(a) > reinterpret_cast<Ints>(b) ? a : b; }

// values [kGroup] -> their nearest integers [kGroup] on a scale, which is returned. It is not finite if a value is not.
MAMBA2_INLINE float round_group(const float* values, int32_t* integers) {
  constexpr float kRounder = 12582912.0f;  // adding it leaves the nearest integer in the low bits
  Vec largest = splat(1e-30f);
  MAMBA2_UNROLL
  for (Index i = 0; i < kGroup; i += kLanes) {
    largest = larger_magnitude(largest, reinterpret_cast<Vec>(reinterpret_cast<Ints>(load(values + i)) & 0x7FFFFFFF));
  }
  const float bound = reduce<larger_magnitude>(largest);
  const float inverse = InputGroup::kLargest / bound;
  MAMBA2_UNROLL
  for (Index i = 0; i < kGroup; i += kLanes) {
    const Bits low_bits = reinterpret_cast<Bits>(load(values + i) * inverse + kRounder) << 16;
    const Ints rounded = reinterpret_cast<Ints>(low_bits) >> 16;
    std::memcpy(integers + i, &rounded, sizeof rounded);
  }
  return bound * (1 / InputGroup::kLargest);
}

}  // namespace mamba2::MAMBA2_ISA
