// The exact integer sums of one group of weights and inputs, for a tile of rows and outputs.
// The dot product instructions are written as assembly, so that one compilation serves processors with and without
// them.
#pragma once

#include "quantized.h"

namespace mamba2::MAMBA2_ISA {

typedef uint16_t Shorts __attribute__((vector_size(4 * kLanes)));

// How many panels one or two rows read side by side, and how far ahead in each. Zen 3 reads fastest with little asked
// for ahead, since its own prefetcher then follows the streams.
#ifdef MAMBA2_AVX2
constexpr int row_streams(int bits, int rows) { return bits >= 8 && rows == 1 ? 3 : 2; }
constexpr Index row_words_ahead(int bits) { return bits >= 8 ? 64 : 384; }
#else
constexpr int row_streams(int, int) { return kPanelVectors == 1 ? 2 : 1; }
constexpr Index row_words_ahead(int) { return kWordsAhead; }
#endif

// Asks for a later line of vector v's panel. In bursts, the requests would hold up the loads.
template <int kBits, int R>
MAMBA2_INLINE void fetch_ahead(const uint32_t* line, int v) {
  if (v % kPanelVectors == 0) __builtin_prefetch(line + (R <= 2 ? row_words_ahead(kBits) : kWordsAhead));
}

// Multiplies pairs of 16-bit numbers. With kVnni the multiplication and the addition are one instruction.
template <bool kVnni>
struct PairDot {
  static constexpr int kRows = kRegisters == 32 ? 8 : 4, kVectors = kPanelVectors > 2 ? kPanelVectors : 2;
  static constexpr bool kWidens = true;

  static constexpr int bias(Code code) { return bias_of(code); }

  // Weights i and i + half of a word are 16 bits apart, so one shift and mask gives that pair.
  template <Code kCode>
  static MAMBA2_INLINE Ints pair(const uint32_t* words, int step, Bits table) {
    if constexpr (is_direct(kCode)) {
      constexpr int kBits = bits_of(kCode), kHalf = 16 / kBits;
      const int shift = step % kHalf * kBits;
      const Shorts shifted = reinterpret_cast<Shorts>(load_words(words + step / kHalf * kPanel)) >> shift;
      return reinterpret_cast<Ints>(shift + kBits == 16 ? shifted : shifted & uint16_t{(1 << kBits) - 1});
    } else {
      const Shorts bytes = reinterpret_cast<Shorts>(load_bytes<kCode>(words, step / 4 * 2 + step % 2, table));
      return reinterpret_cast<Ints>(step % 4 < 2 ? bytes & 0xFF : bytes >> 8);
    }
  }
  static constexpr bool is_direct(Code code) {
    return code == Code::kInt4 || code == Code::kInt8 || code == Code::kInt16;
  }

  // The inputs that go with those pairs, from two vectors of consecutive ones.
  template <int kBits, size_t... I>
  static MAMBA2_INLINE Bits input_pairs(Vec a, Vec b, std::index_sequence<I...>) {
    constexpr size_t kHalf = 16 / kBits;
    const Vec low = pick<I / kHalf * 2 * kHalf + I % kHalf...>(a, b);
    const Vec high = pick<(I / kHalf * 2 + 1) * kHalf + I % kHalf...>(a, b);
    return (reinterpret_cast<Bits>(low) & 0xFFFF) | reinterpret_cast<Bits>(high) << 16;
  }

  // Returns the sum of the values.
  template <int kBits>
  static MAMBA2_INLINE int32_t arrange(const int32_t* values, InputGroup& to) {
    Ints total = {};
    MAMBA2_UNROLL
    for (Index i = 0; i < kGroup; i += 2 * kLanes) {
      Ints a, b;
      std::memcpy(&a, values + i, sizeof a);
      std::memcpy(&b, values + i + kLanes, sizeof b);
      const Bits pairs =
          input_pairs<kBits>(reinterpret_cast<Vec>(a), reinterpret_cast<Vec>(b), std::make_index_sequence<kLanes>());
      std::memcpy(to.words + i / 2, &pairs, sizeof pairs);
      total += a + b;
    }
    // Under 2^24, so it is exact as a float.
    return static_cast<int32_t>(sum(__builtin_convertvector(total, Vec)));
  }

  // What remains to do once one group is arranged for all rows of a tile.
  template <class Input>
  static void join_rows(Input*, Index) {}

  // A panel's words for so many groups -> signed pairs without the bias.
  template <Code kCode>
  static void widen(const uint32_t* words, Index groups, Bits table, uint32_t* to) {
    for (Index g = 0; g < groups; ++g, words += bits_of(kCode) * kPanel) {
      MAMBA2_UNROLL
      for (int step = 0; step < kGroup / 2; ++step, to += kPanel) {
        if (step < bits_of(kCode)) __builtin_prefetch(words + step * kPanel + kWordsAhead);
        MAMBA2_UNROLL
        for (Index lane = 0; lane < kPanel; lane += kLanes) {
          const Shorts wide =
              reinterpret_cast<Shorts>(pair<kCode>(words + lane, step, table)) - uint16_t{bias_of(kCode)};
          std::memcpy(to + lane, &wide, sizeof wide);
        }
      }
    }
  }

  static MAMBA2_INLINE Ints products(Ints a, Ints b) {
#if defined(MAMBA2_AVX512)
    return reinterpret_cast<Ints>(_mm512_madd_epi16(reinterpret_cast<__m512i>(a), reinterpret_cast<__m512i>(b)));
#elif defined(MAMBA2_AVX2)
    return reinterpret_cast<Ints>(_mm256_madd_epi16(reinterpret_cast<__m256i>(a), reinterpret_cast<__m256i>(b)));
#elif MAMBA2_LANES == 4 && defined(__x86_64__)
    return reinterpret_cast<Ints>(_mm_madd_epi16(reinterpret_cast<__m128i>(a), reinterpret_cast<__m128i>(b)));
#elif MAMBA2_LANES == 4
    const int16x8_t left = vreinterpretq_s16_s32(a), right = vreinterpretq_s16_s32(b);
    return vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right));
#else
    const auto low = [](Ints pairs) { return reinterpret_cast<Ints>(reinterpret_cast<Bits>(pairs) << 16) >> 16; };
    return low(a) * low(b) + (a >> 16) * (b >> 16);
#endif
  }

  template <int V>
  static MAMBA2_INLINE void add_products(Ints (&sums)[V], const Ints (&a)[V], Ints b) {
    MAMBA2_UNROLL
    for (int v = 0; v < V; ++v) {
#if defined(MAMBA2_AVX512) || defined(MAMBA2_AVX2)
      // In assembly, or the compiler would reorder the additions, and run out of registers.
      [[maybe_unused]] Ints first, second;
      if constexpr (kVnni) {
        asm("vpdpwssd %2, %1, %0" : "+v"(sums[v]) : "v"(a[v]), "v"(b));
      } else if constexpr (V % 2) {
        asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums[v]), "=&v"(first) : "v"(a[v]), "v"(b));
      } else if (v % 2) {  // two products and then their additions take a tenth less time on Zen 3
        asm volatile("vpmaddwd %6, %4, %2\n\tvpmaddwd %6, %5, %3\n\tvpaddd %2, %0, %0\n\tvpaddd %3, %1, %1"
                     : "+v"(sums[v - 1]), "+v"(sums[v]), "=&v"(first), "=&v"(second)
                     : "v"(a[v - 1]), "v"(a[v]), "v"(b));
      }
#else
      sums[v] += products(a[v], b);
#endif
    }
  }

  // The sums over kCount of a group's inputs from kFirst on. words[v] is where vector v's words of this group start.
  template <Code kCode, int kFirst, int kCount, class Input, int R, int V>
  static MAMBA2_INLINE void sum_group(const uint32_t* const (&words)[V], const Input* x, Bits table,
                                      Ints (&sums)[R][V]) {
    constexpr int kBits = bits_of(kCode);
    MAMBA2_UNROLL
    for (int turn = kFirst / 2; turn < (kFirst + kCount) / 2; ++turn) {
      // Two steps that come from the same bytes follow each other, which spares registers.
      const int step = is_direct(kCode) ? turn : turn / 4 * 4 + turn % 2 * 2 + turn / 2 % 2;
      // Or the compiler would keep words for the next step, in registers that the sums need.
      if (R > 4) asm volatile("" ::: "memory");
      Ints pairs[V];
      MAMBA2_UNROLL
      for (int v = 0; v < V; ++v) {
        if (kBits != 16 && turn * kBits % 16 < kBits) fetch_ahead<kBits, R>(words[v] + turn * kBits / 16 * kPanel, v);
        pairs[v] = pair<kCode>(words[v], step, table);
      }
      MAMBA2_UNROLL
      for (int r = 0; r < R; ++r) {
        const Ints inputs = Ints{} + x[r].words[step];
        MAMBA2_UNROLL
        for (int v = 0; v < V; ++v) {
          if (turn == kFirst / 2)
            sums[r][v] = kBits == 16 ? products(pairs[v], inputs) : Ints{} + start_of<kFirst>(x[r]);
        }
        if (turn > kFirst / 2 || kBits != 16) add_products(sums[r], pairs, inputs);
      }
    }
  }
};

#if defined(__aarch64__) && MAMBA2_LANES == 4
// Instructions are given by their codes, which every assembler takes under any -march or -mcpu. `.Lv3` is the number
// of the register v3.
#define MAMBA2_REGISTER_NUMBERS                                                                                  \
  ".ifndef .Lv0\n.irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n" \
  ".set .Lv\\n, \\n\n.endr\n.endif\n"
#define MAMBA2_INSTRUCTION(code, d, n, m) ".inst " #code " + .L%" #d " + .L%" #n " * 32 + .L%" #m " * 65536\n"

// Multiplies fours of signed bytes with NEON's sdot: first the inputs' high bytes, then their low ones.
struct ByteDot {
  static constexpr int kRows = 8, kVectors = kPanelVectors;
  static constexpr bool kWidens = false;

  // Whole bytes are made signed.
  static constexpr int bias(Code code) { return bias_of(code) % 128; }

  // Returns the sum of the values.
  template <int kBits>
  static MAMBA2_INLINE int32_t arrange(const int32_t* values, InputGroup& to) {
    int8_t bytes[2][kGroup];
    int32_t total = 0;
    for (int i = 0; i < kGroup; ++i) {
      const int32_t value = values[kBits == 8 ? i : i / 8 * 8 + i % 4 * 2 + i / 4 % 2];  // even nibbles come first
      bytes[0][i] = static_cast<int8_t>((value + 128) >> 8);
      bytes[1][i] = static_cast<int8_t>(value);
      total += value;
    }
    std::memcpy(to.words, bytes, sizeof bytes);
    return total;
  }

  template <class Input>
  static void join_rows(Input*, Index) {}

  // Four times sdot, each with the next word of the inputs.
  static MAMBA2_INLINE void add_products(Ints& sums, const Bits* weights, const int32_t* inputs) {
    asm(MAMBA2_REGISTER_NUMBERS MAMBA2_INSTRUCTION(0x4F80E000, 0, 2, 1) MAMBA2_INSTRUCTION(0x4FA0E000, 0, 3, 1)
            MAMBA2_INSTRUCTION(0x4F80E800, 0, 4, 1) MAMBA2_INSTRUCTION(0x4FA0E800, 0, 5, 1)
        : "+&w"(sums)
        : "w"(vld1q_s32(inputs)), "w"(weights[0]), "w"(weights[1]), "w"(weights[2]), "w"(weights[3]));
  }

  // Vector v's weights for kCount inputs from kFirst on, four inputs to a word.
  template <Code kCode, int kFirst, int kCount, int R>
  static MAMBA2_INLINE void load_weights(const uint32_t* words, int v, Bits table, Bits (&weights)[8]) {
    constexpr int kBits = bits_of(kCode);
    MAMBA2_UNROLL
    for (int i = kFirst / 4; i < (kFirst + kCount) / 4; ++i) {
      if (i * kBits % 8 < kBits) fetch_ahead<kBits, R>(words + i * kBits / 8 * kPanel, v);
      weights[i] = load_bytes<kCode>(words, i, table) ^ (bias(kCode) ? 0 : 0x80808080);
    }
  }

  // For the rows from kTop on.
  template <Code kCode, int kFirst, int kCount, int kTop, class Input, int R, int V>
  static MAMBA2_INLINE void sum_rows(const Bits (&weights)[8], const Input* x, int v, Ints (&sums)[R][V]) {
    constexpr int kHalves = kCount / 16;
    MAMBA2_UNROLL
    for (int r = kTop; r < R; ++r) sums[r][v] = Ints{};
    MAMBA2_UNROLL
    for (int part = 0; part < 2 * kHalves; ++part) {
      const int half = kFirst / 16 + part % kHalves;
      MAMBA2_UNROLL
      for (int r = kTop; r < R; ++r) {
        if (part == kHalves) sums[r][v] = sums[r][v] * 256 + (bias(kCode) ? start_of<kFirst>(x[r]) : 0);
        add_products(sums[r][v], weights + 4 * half, x[r].words + part / kHalves * 8 + 4 * half);
      }
    }
  }

  template <Code kCode, int kFirst, int kCount, class Input, int R, int V>
  static MAMBA2_INLINE void sum_group(const uint32_t* const (&words)[V], const Input* x, Bits table,
                                      Ints (&sums)[R][V]) {
    MAMBA2_UNROLL
    for (int v = 0; v < V; ++v) {
      Bits weights[8];
      load_weights<kCode, kFirst, kCount, R>(words[v], v, table, weights);
      sum_rows<kCode, kFirst, kCount, 0>(weights, x, v, sums);
    }
  }
};

// Multiplies eight bytes of two rows by those of two outputs with i8mm's smmla, which does the work of two sdots.
// A row without a partner takes sdot.
struct MatrixDot : ByteDot {
  // Of each two rows, the first gets the high bytes of both and the second the low ones, eight of each row in turn.
  template <class Input>
  static MAMBA2_INLINE void join_rows(Input* x, Index rows) {
    for (Index r = 0; r + 1 < rows; r += 2) {
      uint64_t apart[2][8], joined[2][8];
      for (int row = 0; row < 2; ++row) std::memcpy(apart[row], x[r + row].words, sizeof apart[row]);
      MAMBA2_UNROLL
      for (int i = 0; i < 16; ++i) joined[i / 8][i % 8] = apart[i % 2][i / 2];
      for (int row = 0; row < 2; ++row) std::memcpy(x[r + row].words, joined[row], sizeof joined[row]);
    }
  }

  // sums[i] is [2 rows, the outputs 2i and 2i + 1].
  static MAMBA2_INLINE void add_matrices(Ints (&sums)[2], Bits first, Bits second, const int32_t* inputs) {
    asm(MAMBA2_REGISTER_NUMBERS MAMBA2_INSTRUCTION(0x4E80A400, 0, 2, 3) MAMBA2_INSTRUCTION(0x4E80A400, 1, 2, 4)
        : "+&w"(sums[0]), "+w"(sums[1])
        : "w"(vld1q_s32(inputs)), "w"(first), "w"(second));
  }

  template <Code kCode, int kFirst, int kCount, class Input, int R, int V>
  static MAMBA2_INLINE void sum_group(const uint32_t* const (&words)[V], const Input* x, Bits table,
                                      Ints (&sums)[R][V]) {
    MAMBA2_UNROLL
    for (int v = 0; v < V; ++v) {
      Bits weights[8], paired[8];
      load_weights<kCode, kFirst, kCount, R>(words[v], v, table, weights);
      sum_rows<kCode, kFirst, kCount, R / 2 * 2>(weights, x, v, sums);
      MAMBA2_UNROLL
      for (int i = kFirst / 4; i < (kFirst + kCount) / 4; i += 2) {
        paired[i] = vzip1q_u32(weights[i], weights[i + 1]), paired[i + 1] = vzip2q_u32(weights[i], weights[i + 1]);
      }
      MAMBA2_UNROLL
      for (int r = 0; r + 1 < R; r += 2) {
        Ints blocks[2] = {};
        MAMBA2_UNROLL
        for (int low = 0; low < 2; ++low) {
          if (low) blocks[0] *= 256, blocks[1] *= 256;
          MAMBA2_UNROLL
          for (int i = kFirst / 4; i < (kFirst + kCount) / 4; i += 2) {
            add_matrices(blocks, paired[i], paired[i + 1], x[r + low].words + 2 * i);
          }
        }
        const int64x2_t left = vreinterpretq_s64_s32(blocks[0]), right = vreinterpretq_s64_s32(blocks[1]);
        sums[r][v] = vreinterpretq_s32_s64(vzip1q_s64(left, right));
        sums[r + 1][v] = vreinterpretq_s32_s64(vzip2q_s64(left, right));
        if (bias(kCode)) sums[r][v] += start_of<kFirst>(x[r]), sums[r + 1][v] += start_of<kFirst>(x[r + 1]);
      }
    }
  }
};
using FastDot = ByteDot;
#elif defined(MAMBA2_AVX512)
using FastDot = PairDot<true>;
#else
using FastDot = PairDot<false>;
#endif
using PlainDot = PairDot<false>;

}  // namespace mamba2::MAMBA2_ISA
