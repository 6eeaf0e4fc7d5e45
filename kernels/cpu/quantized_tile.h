// A few rows of x against a few panels of a quantised weight. Each output adds up its groups in order, so a row's
// result does not depend on the other rows or on the number of threads.
#pragma once

#include "integer_dot.h"

namespace mamba2::MAMBA2_ISA {

// As the integer dot products, for codes that are floats. Their range is too wide for 16-bit integers.
struct FloatDot {
  static constexpr int kRows = kRegisters == 32 ? 8 : 5, kVectors = PlainDot::kVectors;
  static constexpr bool kWidens = true;

  struct Input {
    float values[kGroup];
    static constexpr float scale = 1;
  };

  static void join_rows(Input*, Index) {}

  template <Code kCode>
  static void widen(const uint32_t* words, Index groups, Bits, uint32_t* to) {
    for (Index k = 0; k < groups * kGroup; ++k) {
      Vec line[kPanelVectors];
      load_floats<kCode>(words, k, line);
      std::memcpy(to + k * kPanel, line, sizeof line);
    }
  }

  template <Code kCode, int kFirst, int kCount, int R, int V>
  static MAMBA2_INLINE void sum_group(const uint32_t* const (&words)[V], const Input* x, Bits, Vec (&sums)[R][V]) {
    constexpr int kBits = bits_of(kCode), kPerLine = 32 / kBits, kRun = 4;
    constexpr bool kIsFp8 = kCode == Code::kFp8;
    // In a pass of its own, so that no load waits for its store.
    alignas(64) Float16 halves[V / kPanelVectors][kGroup * kPanel];
    for (Index k = kFirst; kIsFp8 && k < kFirst + kCount; k += kRun) {
      MAMBA2_UNROLL
      for (int v = 0; v < V; v += kPanelVectors) {
        MAMBA2_UNROLL
        for (int i = 0; i < kRun; ++i) fp8_to_halves(words[v], k + i, halves[v / kPanelVectors] + (k + i) * kPanel);
      }
    }
    MAMBA2_UNROLL
    for (int i = 0; i < R * V; ++i) sums[i / V][i % V] = Vec{};
    for (Index first = kFirst; first < kFirst + kCount; first += kRun) {
      MAMBA2_UNROLL
      for (int i = 0; i < kRun; ++i) {
        const Index k = first + i;
        Vec weights[V];
        MAMBA2_UNROLL
        for (int v = 0; v < V; v += kPanelVectors) {
          if (kBits < 32 && i % kPerLine == 0)
            fetch_ahead<kBits, R>(words[v] + k * kBits / 2 + (kIsFp8 ? 8 * kPanel : 0), v);
          if constexpr (kIsFp8) {
            load_floats<Code::kFloat16>(halves[v / kPanelVectors], k, weights + v);
          } else {
            load_floats<kCode>(words[v], k, weights + v);
          }
        }
        MAMBA2_UNROLL
        for (int r = 0; r < R; ++r) {
          MAMBA2_UNROLL
          for (int v = 0; v < V; ++v) sums[r][v] = multiply_add(weights[v], splat(x[r].values[k]), sums[r][v]);
        }
      }
    }
  }
};

template <int R, int V>
MAMBA2_INLINE void store_tile(const Vec (&totals)[R][V], Index spacing, float* y, Index y_pitch) {
  MAMBA2_UNROLL
  for (int r = 0; r < R; ++r) {
    MAMBA2_UNROLL
    for (int v = 0; v < V; ++v) {
      store(y + r * y_pitch + v / kPanelVectors * spacing * kPanel + v % kPanelVectors * kLanes, totals[r][v]);
    }
  }
}

// For int4 and int8 with an fp16 scale for each group, which `quantize` makes.
template <class Dot_, Code kCode_>
struct PlainTile {
  using Dot = Dot_;
  using Input = InputGroup;
  using Wide = PlainTile<Dot, Code::kInt16>;
  static constexpr Code kCode = kCode_;
  static constexpr int kRows = kRegisters == 32 ? 8 : 5;

  // The next tile's rows when `left` remain. Tiles are even, since a low one unpacks its weights for little use.
  static constexpr Index height(Index left) { return ceil_div(left, ceil_div(left, kRows)); }

  static MAMBA2_INLINE void prepare(const float* values, const Encoding&, Input& to) {
    int32_t integers[kGroup];
    to.scale = round_group(values, integers);
    to.start = -Dot::bias(kCode) * Dot::template arrange<kCode == Code::kInt8 ? 8 : 4>(integers, to);
  }

  // R rows of x against V vectors of outputs: those of `panel`, and of further panels that lie `spacing` apart.
  // Distant panels give the processor's prefetcher several long streams to follow.
  template <int R, int V>
  __attribute__((noinline)) static void run(const QuantizedWeight& weight, Index panel, Index spacing, const Input* x,
                                            float* y, Index y_pitch) {
    const Index groups = weight.groups;
    Vec totals[R][V] = {};
    for (Index g = 0; g < groups; ++g, x += R) {
      const uint32_t* words[V];
      const Float16* scales[V];
      MAMBA2_UNROLL
      for (int v = 0; v < V; ++v) {
        const Index group = (panel + v / kPanelVectors * spacing) * groups + g, lane = v % kPanelVectors * kLanes;
        words[v] = weight.words + group * bits_of(kCode) * kPanel + lane;
        scales[v] = reinterpret_cast<const Float16*>(weight.scales) + group * kPanel + lane;
        if (!lane && kCode != Code::kInt16) __builtin_prefetch(scales[v] + 16 * kPanel);
      }
      if (R > 4) asm volatile("" : "+m"(totals));  // they wait in memory, or the sums would be spilled
      Ints sums[R][V];
      Dot::template sum_group<kCode, 0, kGroup>(words, x, Bits{}, sums);
      MAMBA2_UNROLL
      for (int v = 0; v < V; ++v) {
        const Vec scale = load(scales[v]);
        MAMBA2_UNROLL
        for (int r = 0; r < R; ++r) {
          totals[r][v] = multiply_add(__builtin_convertvector(sums[r][v], Vec), scale * x[r].scale, totals[r][v]);
        }
      }
    }
    store_tile(totals, spacing, y, y_pitch);
  }
};

// The same for any encoding. It decides about the scales as it runs, which costs less than a kernel for each kind.
template <class Dot_, Code kCode_>
struct GeneralTile {
  static constexpr Code kCode = kCode_;
  using Dot = Dot_;
  using Input = std::conditional_t<is_float(kCode), FloatDot::Input, InputHalves>;
  using Wide = GeneralTile<Dot, is_float(kCode) ? Code::kFloat32 : Code::kInt16>;
  static constexpr int kHalf = kGroup / 2, kRows = Dot::kRows;

  // Only a few heights, as each is compiled for every code. A tile of five is there to spare one of a single row.
  static constexpr Index height(Index left) {
    if (left >= kRows && (kRows != 5 || left % 4 == 1)) return kRows;
    return left >= 4 ? 4 : left >= 2 ? 2 : 1;
  }

  static MAMBA2_INLINE void prepare(const float* values, const Encoding& encoding, Input& to) {
    if constexpr (is_float(kCode)) {
      std::copy_n(values, kGroup, to.values);
    } else {
      int32_t integers[kGroup];
      to.scale = round_group(values, integers);
      const int32_t total = Dot::template arrange<kCode == Code::kInt8 ? 8 : 4>(integers, to);
      const int32_t second = encoding.group == kHalf ? std::accumulate(integers + kHalf, integers + kGroup, 0) : 0;
      to.start = -Dot::bias(kCode) * (total - second), to.second_start = -Dot::bias(kCode) * second;
      to.sums[0] = to.scale * (total - second), to.sums[1] = to.scale * second;
    }
  }

  // The inputs from kFirst on, whose scales are at scales[p] for each panel.
  template <int kFirst, int kCount, int R, int V>
  static MAMBA2_INLINE void add(const QuantizedWeight& weight, const uint32_t* const (&words)[V],
                                const char* const (&scales)[V / kPanelVectors], const Input* x, Bits table,
                                Vec (&totals)[R][V]) {
    Vec scale[V], offset[V];
    const Index line = kFirst ? weight.lines_per_group() : 0;
    if (R > 2) weight.load_scales(scales, line, scale);
    // With many rows these wait in memory, and nothing is kept from the last half, or the sums would be spilled.
    if (R > 2) asm volatile("" : "+m"(totals), "+m"(scale)::"memory");
    std::conditional_t<is_float(kCode), Vec, Ints> sums[R][V];
    Dot::template sum_group<kCode, kFirst, kCount>(words, x, table, sums);
    if (R <= 2) weight.load_scales(scales, line, scale);
    MAMBA2_UNROLL
    for (int v = 0; v < V; ++v) {
      MAMBA2_UNROLL
      for (int r = 0; r < R; ++r) {
        totals[r][v] = multiply_add(__builtin_convertvector(sums[r][v], Vec), scale[v] * x[r].scale, totals[r][v]);
      }
    }
    if constexpr (!is_float(kCode) && !has_table(kCode)) {
      if (!weight.encoding.offsets) return;
      weight.load_scales(scales, line + 1, offset);
      MAMBA2_UNROLL
      for (int v = 0; v < V; ++v) {
        if (weight.encoding.offsets == Encoding::kZero) offset[v] *= -scale[v];
        MAMBA2_UNROLL
        for (int r = 0; r < R; ++r) {
          totals[r][v] = multiply_add(offset[v], splat(x[r].sums[kFirst / kHalf]), totals[r][v]);
        }
      }
    }
  }

  template <int R, int V>
  static void run(const QuantizedWeight& weight, Index panel, Index spacing, const Input* x, float* y, Index y_pitch) {
    (weight.encoding.group == kHalf ? run_by<kHalf, R, V> : run_by<kGroup, R, V>)(weight, panel, spacing, x, y,
                                                                                  y_pitch);
  }

  template <int kCount, int R, int V>
  __attribute__((noinline)) static void run_by(const QuantizedWeight& stored, Index panel, Index spacing,
                                               const Input* x, float* y, Index y_pitch) {
    constexpr int kPanels = V / kPanelVectors;
    const QuantizedWeight weight = stored;
    const Index group = weight.encoding.group, step = weight.lines_per_group() * weight.line_bytes * (kGroup / kCount);
    const Bits table = table_of(weight.encoding.code);
    const char* scales[kPanels];
    MAMBA2_UNROLL
    for (int p = 0; p < kPanels; ++p) scales[p] = weight.scales_of(panel + p * spacing);
    Vec totals[R][V] = {};
    for (Index g = 0, left = group; g < weight.groups; ++g, x += R) {
      const uint32_t* words[V];
      MAMBA2_UNROLL
      for (int v = 0; v < V; ++v) {
        const Index number = (panel + v / kPanelVectors * spacing) * weight.groups + g;
        words[v] = weight.words + number * bits_of(kCode) * kPanel + v % kPanelVectors * kLanes;
      }
      add<0, kCount>(weight, words, scales, x, table, totals);
      if constexpr (kCount == kHalf) add<kHalf, kHalf>(weight, words, scales, x, table, totals);
      if ((left -= kGroup) > 0) continue;
      left = group;
      MAMBA2_UNROLL
      for (int p = 0; p < kPanels; ++p) {
        scales[p] += step;
        __builtin_prefetch(scales[p] + 8 * step);
        __builtin_prefetch(scales[p] + 8 * step + step / 2);
      }
    }
    MAMBA2_UNROLL
    for (int p = 0; p < kPanels; ++p) {
      Vec factors[kPanelVectors];
      weight.load_factors(panel + p * spacing, factors);
      MAMBA2_UNROLL
      for (int i = 0; i < R * kPanelVectors; ++i) {
        totals[i % R][p * kPanelVectors + i / R] *= factors[i / R];
      }
    }
    store_tile(totals, spacing, y, y_pitch);
  }
};

}  // namespace mamba2::MAMBA2_ISA
