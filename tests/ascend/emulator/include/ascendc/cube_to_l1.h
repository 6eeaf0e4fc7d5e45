// From L0C back to L1, where a product is a factor of the next.
#pragma once

#include "ascendc/cube.h"

namespace emulator {

// `matrix.pitch` is the distance between the destination's columns of fractals, in blocks of 32 bytes.
void round_fractals(Local dst, Local src, Matrix matrix, uint32_t column_stride);

}  // namespace emulator

namespace AscendC {

enum class CO2Layout : uint8_t { NZ, ROW_MAJOR };
struct FixpipeConfig {
  CO2Layout format;
};
constexpr FixpipeConfig CFG_NZ{CO2Layout::NZ};

template <class T, class U, const FixpipeConfig& config>
void Fixpipe(const LocalTensor<T>& dst, const LocalTensor<U>& src, const FixpipeParamsV220& p) {
  static_assert(std::is_same_v<U, float> && config.format == CO2Layout::NZ, "L1 takes only fractals");
  if (p.quantPre != (emulator::type_of<T> == emulator::Type::f16 ? F322F16 : F322BF16)) {
    emulator::refuse("Fixpipe: quantPre does not match the destination's dtype");
  }
  emulator::round_fractals(dst.at, src.at, {p.mSize, p.nSize, p.dstStride}, p.srcStride);
}

}  // namespace AscendC
