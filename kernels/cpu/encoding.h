// What the bits of a quantised weight mean, and how to read them as vectors. `backends/encoding.py` has the formats.
#pragma once

#include "rows.h"

namespace mamba2::MAMBA2_ISA {

constexpr Index kGroup = 32;  // inputs that are worked on together
constexpr Index kPanel = 16;  // outputs whose words lie side by side, in one cache line
constexpr int kPanelVectors = kPanel / kLanes;

typedef uint32_t UnalignedBits __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

// The last two are what a block of weights is widened to, when many rows will pass it.
enum class Code { kInt4, kInt5, kInt6, kInt8, kFp4, kIq4, kFp8, kBfloat16, kFloat16, kInt16, kFloat32 };

// It is also the number of lines that a panel's group takes.
constexpr int bits_of(Code code) {
  constexpr int kBits[] = {4, 5, 6, 8, 4, 4, 8, 16, 16, 16, 32};
  return kBits[static_cast<int>(code)];
}
constexpr bool has_table(Code code) { return code == Code::kFp4 || code == Code::kIq4; }
constexpr bool is_float(Code code) { return code >= Code::kFp8 && code != Code::kInt16; }
// By how much the numbers of `load_bytes` are too large.
constexpr int bias_of(Code code) { return has_table(code) ? 128 : 1 << (bits_of(code) - 1); }
// What those of `load_bytes` or `load_floats` count in.
constexpr float unit_of(Code code) { return code == Code::kFp4 ? 0.5f : code == Code::kFp8 ? 256.0f : 1.0f; }

// body(constant) with the code as a constant. Both tables share their kernels.
template <class Body>
void with_code(Code code, const Body& body) {
  if (code == Code::kInt4) body(std::integral_constant<Code, Code::kInt4>());
  if (code == Code::kInt5) body(std::integral_constant<Code, Code::kInt5>());
  if (code == Code::kInt6) body(std::integral_constant<Code, Code::kInt6>());
  if (code == Code::kInt8) body(std::integral_constant<Code, Code::kInt8>());
  if (has_table(code)) body(std::integral_constant<Code, Code::kFp4>());
  if (code == Code::kFp8) body(std::integral_constant<Code, Code::kFp8>());
  if (code == Code::kBfloat16) body(std::integral_constant<Code, Code::kBfloat16>());
  if (code == Code::kFloat16) body(std::integral_constant<Code, Code::kFloat16>());
}

struct Encoding {
  enum Offsets { kNone, kZero, kMinimum };

  // From `Encoding.number`. 0 is int4 or int8 with fp16 scales, and `packed` [panels, lines, kPanel] tells which.
  Encoding(Index number, const Tensor& packed, const Tensor& scales)
      : is_plain(number == 0),
        code(static_cast<Code>(number & 15)),
        scale_dtype(kScaleDtypes[number >> 4 & 3]),
        offsets(static_cast<Offsets>(number >> 6 & 3)),
        group(is_plain ? kGroup : number >> 8) {
    if (is_plain && packed.size[1] != 4 * scales.size[1]) code = Code::kInt8;
  }

  bool is_valid() const {
    return code <= Code::kFloat16 && group > 0 && (group == kGroup / 2 || group % kGroup == 0) &&
           (offsets == kNone || (offsets <= kMinimum && code <= Code::kInt8 && !has_factors()));
  }
  // Scales in e4m3 are followed by the four bytes of each row's factor.
  bool has_factors() const { return scale_dtype == Dtype::kUint8; }
  Index lines(Index inputs) const { return ceil_div(inputs, group) * (offsets ? 2 : 1) + (has_factors() ? 4 : 0); }
  Dtype word_dtype() const {
    if (code == Code::kBfloat16) return Dtype::kBfloat16;
    return code == Code::kFloat16 ? Dtype::kFloat16 : code == Code::kFp8 ? Dtype::kUint8 : Dtype::kInt32;
  }

  static constexpr Dtype kScaleDtypes[] = {Dtype::kFloat16, Dtype::kBfloat16, Dtype::kFloat32, Dtype::kUint8};
  bool is_plain;
  Code code;
  Dtype scale_dtype;
  Offsets offsets;
  Index group;
};

MAMBA2_INLINE Bits load_words(const uint32_t* from) { return *reinterpret_cast<const UnalignedBits*>(from); }

// The 16 values of a code that has a table, over and over, as `look_up` takes them.
inline Bits table_of(Code code) {
  static constexpr int8_t kFp4[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  static constexpr int8_t kIq4[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  Bits table;
  for (size_t i = 0; i < sizeof table; i += 16) {
    std::memcpy(reinterpret_cast<char*>(&table) + i, code == Code::kFp4 ? kFp4 : kIq4, 16);
  }
  return table ^ 0x80808080;
}

// For each byte of `codes`, that byte of the table.
MAMBA2_INLINE Bits look_up(Bits table, Bits codes) {
#if defined(MAMBA2_AVX512)
  return reinterpret_cast<Bits>(
      _mm512_shuffle_epi8(reinterpret_cast<__m512i>(table), reinterpret_cast<__m512i>(codes)));
#elif defined(MAMBA2_AVX2)
  return reinterpret_cast<Bits>(
      _mm256_shuffle_epi8(reinterpret_cast<__m256i>(table), reinterpret_cast<__m256i>(codes)));
#elif defined(__aarch64__) && MAMBA2_LANES == 4
  return vreinterpretq_u32_u8(vqtbl1q_u8(vreinterpretq_u8_u32(table), vreinterpretq_u8_u32(codes)));
#else
  uint8_t values[16], bytes[sizeof codes];
  std::memcpy(values, &table, sizeof values);
  std::memcpy(bytes, &codes, sizeof bytes);
  for (uint8_t& byte : bytes) byte = values[byte];
  std::memcpy(&codes, bytes, sizeof bytes);
  return codes;
#endif
}

// Four of a group's weights for each output, as unsigned bytes; i is below 8. In int8 they are those from 4i on.
// Otherwise they are every second one, from 4i on for an even i, and from 4i - 3 on for an odd one.
template <Code kCode>
MAMBA2_INLINE Bits load_bytes(const uint32_t* words, int i, Bits table) {
  constexpr int kUpperBits = bits_of(kCode) - 4;
  if (kCode == Code::kInt8) return load_words(words + i * kPanel);
  const Bits lower = load_words(words + i / 2 * kPanel) >> i % 2 * 4 & 0x0F0F0F0F;
  if (has_table(kCode)) return look_up(table, lower);
  if (kUpperBits == 0) return lower;
  const Bits upper = load_words(words + (4 + i * kUpperBits / 8) * kPanel);
  const int place = i * kUpperBits % 8;
  return lower |
         ((place < 4 ? upper << (4 - place) : upper >> (place - 4)) & (kUpperBits == 1 ? 0x10101010 : 0x30303030));
}

// The input that byte b of `load_bytes` belongs to.
constexpr int input_of_byte(Code code, int i, int b) {
  return code == Code::kInt8 ? 4 * i + b : i / 2 * 8 + 2 * b + i % 2;
}

// A line of e4m3 numbers, shifted into fp16. They are then 256 times too small, but the subnormal ones are right.
MAMBA2_INLINE void fp8_to_halves(const void* lines, Index k, Float16* to) {
  const int8_t* const bytes = static_cast<const int8_t*>(lines) + k * kPanel;
#if defined(MAMBA2_AVX2) || defined(MAMBA2_AVX512)
  const __m256i wide = _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes)));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm256_slli_epi16(wide, 7) & _mm256_set1_epi16(~0x4000));
#else
  typedef int8_t Bytes __attribute__((vector_size(kPanel), aligned(1), may_alias));
  typedef int16_t Wide __attribute__((vector_size(2 * kPanel)));
  const Wide wide = __builtin_convertvector(*reinterpret_cast<const Bytes*>(bytes), Wide);
  const Wide shifted = wide * int16_t{128} & int16_t{~0x4000};
  std::memcpy(to, &shifted, sizeof shifted);
#endif
}

// The kPanel floats of line k, in their units.
template <Code kCode>
MAMBA2_INLINE void load_floats(const void* lines, Index k, Vec* to) {
  if constexpr (kCode == Code::kFp8) {
    Float16 halves[kPanel];
    fp8_to_halves(lines, k, halves);
    load_floats<Code::kFloat16>(halves, 0, to);
  } else {
    using Half = std::conditional_t<kCode == Code::kBfloat16, Bfloat16, Float16>;
    using Element = std::conditional_t<kCode == Code::kFloat32, float, Half>;
    MAMBA2_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) to[v] = load(static_cast<const Element*>(lines) + k * kPanel + v * kLanes);
  }
}

}  // namespace mamba2::MAMBA2_ISA
