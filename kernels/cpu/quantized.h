// The operands of a quantised GEMM: weights as they are packed, and inputs rounded to 16 bits.
#pragma once

#include "encoding.h"
#include "parallel.h"

namespace mamba2::MAMBA2_ISA {

constexpr Index kWordsAhead = 512;  // how far ahead a stream of weights is fetched

// packed: [panels, a row's words, kPanel]. scales: [panels, a row's scale lines, kPanel].
struct QuantizedWeight {
  QuantizedWeight(const Tensor& packed, const Tensor& scales, Index number)
      : encoding(number, packed, scales),
        words(static_cast<const uint32_t*>(packed.data)),
        scales(static_cast<const char*>(scales.data)),
        panels(scales.size[0]),
        groups(encoding.is_valid() ? packed.size[1] * packed.element_bytes() / 4 / bits_of(encoding.code) : 0),
        lines(scales.size[1]),
        line_bytes(kPanel * scales.element_bytes()) {}

  // Whether these tensors are the packed form of a weight [outputs, inputs].
  static bool fits(const Tensor& packed, const Tensor& scales, Index number, Index outputs, Index inputs) {
    const auto is_panels = [&](const Tensor& tensor, Dtype dtype, Index lines) {
      return tensor.dtype == dtype && tensor.rank == 3 && tensor.size[0] == ceil_div(outputs, kPanel) &&
             tensor.size[1] == lines && tensor.size[2] == kPanel && tensor.is_contiguous();
    };
    const Encoding encoding(number, packed, scales);
    return encoding.is_valid() && inputs > 0 && inputs % kGroup == 0 &&
           is_panels(scales, encoding.scale_dtype, encoding.lines(inputs)) &&
           is_panels(packed, encoding.word_dtype(), inputs * bits_of(encoding.code) / 8 / packed.element_bytes());
  }

  const uint32_t* words_of(Index panel, Index group = 0) const {
    return words + (panel * groups + group) * bits_of(encoding.code) * kPanel;
  }
  const char* scales_of(Index panel) const { return scales + panel * lines * line_bytes; }
  Index lines_per_group() const { return encoding.offsets ? 2 : 1; }

  QuantizedWeight from_panel(Index first) const {
    QuantizedWeight rest = *this;
    rest.words = words_of(first), rest.scales = scales_of(first), rest.panels -= first;
    return rest;
  }

  // The scale line that is `line` lines after from[p], for each of P panels.
  template <int P>
  MAMBA2_INLINE void load_scales(const char* const (&from)[P], Index line, Vec (&to)[P * kPanelVectors]) const {
    if (encoding.scale_dtype == Dtype::kFloat32) return load_lines<Code::kFloat32>(from, line, to);
    if (encoding.scale_dtype == Dtype::kUint8) return load_lines<Code::kFp8>(from, line, to);
    if (encoding.scale_dtype == Dtype::kBfloat16) return load_lines<Code::kBfloat16>(from, line, to);
    load_lines<Code::kFloat16>(from, line, to);
  }

  // What each output of a panel is multiplied by at the end: its factor, and the units of its codes and scales.
  void load_factors(Index panel, Vec (&to)[kPanelVectors]) const {
    const uint8_t* const end = reinterpret_cast<const uint8_t*>(scales_of(panel + 1));
    const float unit = unit_of(encoding.code) * (encoding.has_factors() ? unit_of(Code::kFp8) : 1);
    uint32_t bits[kPanel] = {};
    for (Index byte = 0; encoding.has_factors() && byte < 4; ++byte) {
      for (Index i = 0; i < kPanel; ++i) bits[i] |= uint32_t{end[(byte - 4) * kPanel + i]} << 8 * byte;
    }
    std::memcpy(to, bits, sizeof bits);
    for (Vec& factor : to) factor = encoding.has_factors() ? factor * unit : splat(unit);
  }

  Encoding encoding;
  const uint32_t* words;
  const char* scales;
  Index panels, groups, lines, line_bytes;

 private:
  template <Code kCode, int P>
  static MAMBA2_INLINE void load_lines(const char* const (&from)[P], Index line, Vec* to) {
    MAMBA2_UNROLL
    for (int p = 0; p < P; ++p) load_floats<kCode>(from[p], line, to + p * kPanelVectors);
  }
};

// The values of a panel's codes for one group of inputs, in their units.
template <Code kCode>
MAMBA2_INLINE void load_values(const uint32_t* words, Bits table, Vec (&to)[kGroup][kPanelVectors]) {
  if constexpr (is_float(kCode)) {
    for (Index k = 0; k < kGroup; ++k) load_floats<kCode>(words, k, to[k]);
  } else {
    for (int v = 0; v < kPanelVectors; ++v) {
      MAMBA2_UNROLL
      for (int i = 0; i < 8; ++i) {
        const Bits bytes = load_bytes<kCode>(words + v * kLanes, i, table);
        MAMBA2_UNROLL
        for (int b = 0; b < 4; ++b) {
          const Ints value = reinterpret_cast<Ints>(bytes >> 8 * b & 0xFF) - bias_of(kCode);
          to[input_of_byte(kCode, i, b)][v] = __builtin_convertvector(value, Vec);
        }
      }
    }
  }
}

// One panel's weights for `count` groups from `first` on, as [count * kGroup, kPanel].
inline void dequantize_panel(const QuantizedWeight& weight, Index panel, Index first, Index count, float* to) {
  const Encoding& encoding = weight.encoding;
  const Index run = std::min(encoding.group, kGroup);
  const Bits table = table_of(encoding.code);
  const char* const lines[] = {weight.scales_of(panel)};
  Vec values[kGroup][kPanelVectors], scales[kPanelVectors], offsets[kPanelVectors] = {}, factors[kPanelVectors];
  weight.load_factors(panel, factors);
  for (Index g = first; g < first + count; ++g) {
    with_code(encoding.code, [&](auto code) { load_values<code()>(weight.words_of(panel, g), table, values); });
    for (Index start = 0; start < kGroup; start += run, to += run * kPanel) {
      const Index line = (g * kGroup + start) / encoding.group * weight.lines_per_group();
      weight.load_scales(lines, line, scales);
      if (encoding.offsets) weight.load_scales(lines, line + 1, offsets);
      for (int v = 0; v < kPanelVectors; ++v) {
        const Vec zero = encoding.offsets == Encoding::kZero ? offsets[v] : Vec{}, minimum = offsets[v] - zero;
        for (Index k = 0; k < run; ++k) {
          store(to + k * kPanel + v * kLanes, ((values[start + k][v] - zero) * scales[v] + minimum) * factors[v]);
        }
      }
    }
  }
}

// weight [O, I], in any float dtype.
inline void dequantize(int threads, const Tensor& packed, const Tensor& scales, Index encoding, const Tensor& weight) {
  const Index outputs = weight.size[0], inputs = weight.size[1];
  if (!QuantizedWeight::fits(packed, scales, encoding, outputs, inputs)) {
    throw std::invalid_argument("not a packed weight");
  }
  const QuantizedWeight from(packed, scales, encoding);
  threads = threads_for(outputs * inputs / 4, threads);
  parallel_ranges(from.panels, 4 * threads, threads, [&](Index, Index first, Index last) {
    const Floats columns(inputs * kPanel, Floats::kUninitialised), rows(inputs * kPanel, Floats::kUninitialised);
    for (Index panel = first; panel < last; ++panel) {
      dequantize_panel(from, panel, 0, from.groups, columns);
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
    dequantize_panel(weight, output / kPanel, g, 1, columns);
    for (Index i = 0; i < kGroup; ++i) row[g * kGroup + i] = columns[i * kPanel + output % kPanel];
  }
}

// One group of one input row. With 16 bits the rounding is 256 times finer than that of int8 weights, so the result
// stays that of the dequantised weights, outliers included.
struct InputGroup {
  static constexpr float kLargest = 127 * 256;  // so that both of its bytes can be signed

  int32_t words[kGroup / 2];  // the values, in the order that the dot product takes them
  float scale;
  int32_t start;  // what the group's sums start from, to cancel the weights' bias
};

// For encodings with offsets, or with a scale for each half of a group. With the latter, `start` is the first half's.
struct InputHalves : InputGroup {
  int32_t second_start;
  float sums[2];  // of the inputs, which the offsets multiply
};

template <int kFirst, class Input>
MAMBA2_INLINE int32_t start_of(const Input& x) {
  if constexpr (kFirst > 0) return x.second_start;
  return x.start;
}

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
