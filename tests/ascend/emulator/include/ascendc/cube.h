// The cube core's instructions: global memory to L1, L1 to L0A and L0B, the product, and L0C to global memory.
#pragma once

#include "ascendc/tensors.h"

enum QuantMode_t { NoQuant, F322F16, F322BF16 };

namespace AscendC {

struct Nd2NzParams {
  emulator::Field<12> ndNum = 0;
  emulator::Field<16> nValue = 0, dValue = 0, srcNdMatrixStride = 0, srcDValue = 0;
  emulator::Field<16> dstNzC0Stride = 0, dstNzNStride = 0, dstNzMatrixStride = 0;
};

template <class T>
struct InitConstValueParams {
  emulator::Field<15> repeatTimes = 0, blockNum = 0, dstGap = 0;
  T initValue{};
};

struct LoadData2DParams {
  emulator::Field<16> startIndex = 0;
  emulator::Field<8> repeatTimes = 0;
  emulator::Field<16> srcStride = 0;
  emulator::Field<0> sid = 0;
  emulator::Field<16> dstGap = 0;
  bool ifTranspose = false;
  emulator::Field<0> addrMode = 0;
};

// The load of a convolution. Only a filter of 1 by 1 is emulated, with which it moves a plain matrix.
template <class T>
struct LoadData3DParamsV2 {
  emulator::Field<15> l1H = 0, l1W = 0;
  emulator::Field<16> channelSize = 0, kExtension = 0, mExtension = 0, kStartPt = 0;
  emulator::Field<15> mStartPt = 0;
  uint8_t strideW = 1, strideH = 1, filterW = 1, filterH = 1, dilationFilterW = 1, dilationFilterH = 1;
  bool enTranspose = false, filterSizeW = false, filterSizeH = false, fMatrixCtrl = false;
};

struct MmadParams {
  emulator::Field<12> m = 0, n = 0, k = 0;
  emulator::Field<0> unitFlag = 0, cmatrixSource = 0;
  bool cmatrixInitVal = true, kDirectionAlign = false;
};

struct FixpipeParamsV220 {
  emulator::Field<12> nSize = 0;
  emulator::Field<16> mSize = 0, srcStride = 0;
  emulator::Field<32> dstStride = 0;
  emulator::Field<0> reluEn = 0;
  QuantMode_t quantPre = NoQuant;
  uint64_t deqScalar = 0;
  uint16_t ndNum = 1, srcNdStride = 0, dstNdStride = 0;
  emulator::Field<0> unitFlag = 0;
};

template <class T>
void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const Nd2NzParams& p) {
  for (uint32_t i = 0; i < p.ndNum; ++i) {
    emulator::copy_to_fractals(dst[i * p.dstNzMatrixStride].at, src[i * p.srcNdMatrixStride].at,
                               {p.nValue, p.dValue, p.srcDValue}, p.dstNzC0Stride, p.dstNzNStride);
  }
}

template <class T>
void InitConstValue(const LocalTensor<T>& dst, const InitConstValueParams<T>& p) {
  emulator::fill_blocks(dst.at, p.repeatTimes, p.blockNum, p.dstGap, &p.initValue);
}

template <class T>
void LoadData(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LoadData2DParams& p) {
  emulator::load_fractals(dst.at, src[p.startIndex * 512 / sizeof(T)].at, p.repeatTimes, p.srcStride, p.dstGap,
                          p.ifTranspose);
}

template <class T>
void LoadData(const LocalTensor<T>& dst, const LocalTensor<T>& src, const LoadData3DParamsV2<T>& p) {
  const bool plain = p.strideW == 1 && p.strideH == 1 && p.filterW == 1 && p.filterH == 1 && p.dilationFilterW == 1 &&
                     p.dilationFilterH == 1 && !p.filterSizeW && !p.filterSizeH && !p.fMatrixCtrl;
  if (!plain) emulator::refuse("LoadData: only a filter of 1 by 1 is emulated");
  emulator::load_matrix(dst.at, src.at, p.l1H * p.l1W, p.channelSize,
                        {p.mStartPt, p.kStartPt, p.mExtension, p.kExtension}, p.enTranspose);
}

template <class T>
void Mmad(const LocalTensor<float>& dst, const LocalTensor<T>& a, const LocalTensor<T>& b, const MmadParams& p) {
  emulator::multiply(dst.at, a.at, b.at, p.m, p.n, p.k, !p.cmatrixInitVal, p.kDirectionAlign);
}

template <class T>
emulator::Matrix checked_window(const FixpipeParamsV220& p) {
  constexpr emulator::Type type = emulator::type_of<T>;
  if (p.quantPre != (type == emulator::Type::f16 ? F322F16 : type == emulator::Type::bf16 ? F322BF16 : NoQuant)) {
    emulator::refuse("Fixpipe: quantPre does not match the destination's dtype");
  }
  if (p.ndNum != 1) emulator::refuse("Fixpipe: only one matrix at a time is emulated");
  return {p.mSize, p.nSize, p.dstStride};
}

template <class T>
void Fixpipe(const GlobalTensor<T>& dst, const LocalTensor<float>& src, const FixpipeParamsV220& p) {
  emulator::copy_from_fractals(dst.at, emulator::type_of<T>, src.at, checked_window<T>(p), p.srcStride);
}

enum class CO2Layout : uint8_t { NZ, ROW_MAJOR };
struct FixpipeConfig {
  CO2Layout format;
};
constexpr FixpipeConfig CFG_NZ{CO2Layout::NZ};

template <class T, class U, const FixpipeConfig& config>
void Fixpipe(const LocalTensor<T>& dst, const LocalTensor<U>& src, const FixpipeParamsV220& p) {
  static_assert(std::is_same_v<U, float> && config.format == CO2Layout::NZ, "L1 takes only fractals");
  emulator::round_fractals(dst.at, src.at, checked_window<T>(p), p.srcStride);
}

}  // namespace AscendC
