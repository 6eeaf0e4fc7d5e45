// All kernels, compiled once for each instruction set into the namespace MAMBA2_ISA.
// Each takes the arguments of the torch.library op of its name, then that op's outputs, which are contiguous.
#pragma once

#include "activation.h"
#include "attention.h"
#include "causal_attention.h"
#include "causal_conv.h"
#include "chunk_cumsum.h"
#include "embedding.h"
#include "experts.h"
#include "gated_norm.h"
#include "linear.h"
#include "lora.h"
#include "pointwise.h"
#include "quantized_linear.h"
#include "rope.h"
#include "rounding.h"
#include "router.h"
#include "scan_backward.h"
#include "scan_forward.h"
#include "selective_scan_backward.h"
#include "varlen.h"

namespace mamba2::MAMBA2_ISA {

template <class T>
T argument(const Tensor& value) {
  if constexpr (std::is_arithmetic_v<T>) {
    return static_cast<T>(value.number);
  } else {
    return value;
  }
}

template <class... Parameters, size_t... I>
void unpack(void (*kernel)(int, Parameters...), int threads, const Tensor* args, std::index_sequence<I...>) {
  kernel(threads, argument<Parameters>(args[I])...);
}

template <class... Parameters>
void unpack(void (*kernel)(int, Parameters...), int threads, const Tensor* args, size_t count) {
  if (count != sizeof...(Parameters)) throw std::invalid_argument("wrong number of kernel arguments");
  unpack(kernel, threads, args, std::index_sequence_for<Parameters...>());
}

template <auto kKernel>
void entry(int threads, const Tensor* args, size_t count) {
  unpack(kKernel, threads, args, count);
}

extern const Kernel kKernels[] = {
    {"chunk_cumsum_fwd", entry<chunk_cumsum_fwd>},
    {"chunk_cumsum_bwd", entry<chunk_cumsum_bwd>},
    {"causal_conv_fwd", entry<causal_conv_fwd>},
    {"causal_conv_bwd", entry<causal_conv_bwd>},
    {"scan_fwd", entry<scan_fwd>},
    {"scan_bwd", entry<scan_bwd>},
    {"selective_scan_fwd", entry<selective_scan_fwd>},
    {"selective_scan_bwd", entry<selective_scan_bwd>},
    {"gated_norm_fwd", entry<gated_norm_fwd>},
    {"gated_norm_bwd", entry<gated_norm_bwd>},
    {"linear_fwd", entry<linear_fwd>},
    {"linear_bwd", entry<linear_bwd>},
    {"step", entry<step>},
    {"step_varlen", entry<step_varlen>},
    {"causal_conv_varlen", entry<causal_conv_varlen>},
    {"ssd_varlen", entry<ssd_varlen>},
    {"paged_attention", entry<paged_attention>},
    {"causal_attention_fwd", entry<causal_attention_fwd>},
    {"causal_attention_bwd", entry<causal_attention_bwd>},
    {"rope", entry<rope>},
    {"route", entry<route>},
    {"add_rms_norm", entry<add_rms_norm>},
    {"activation", entry<activation>},
    {"activation_bwd", entry<activation_bwd>},
    {"lora", entry<lora>},
    {"scaled_add", entry<scaled_add>},
    {"concat", entry<concat>},
    {"replace_columns", entry<replace_columns>},
    {"dequantize", entry<dequantize>},
    {"largest_sizes", entry<largest_sizes>},
    {"column_sizes", entry<column_sizes>},
    {"int4_scales", entry<int4_scales>},
    {"nearest_words", entry<nearest_words>},
    {"write_panels", entry<write_panels>},
    {"embedding", entry<embedding>},
    {"quantized_linear_fwd", entry<quantized_linear_fwd<PlainDot>>},
    {"experts", entry<experts<PlainDot>>},
    {nullptr, nullptr},
};

extern const Kernel kDotKernels[] = {
    {"quantized_linear_fwd", entry<quantized_linear_fwd<FastDot>>},
    {"experts", entry<experts<FastDot>>},
    {nullptr, nullptr},
};

#ifdef __aarch64__
extern const Kernel kMatrixKernels[] = {
    {"quantized_linear_fwd", entry<quantized_linear_fwd<MatrixDot>>},
    {"experts", entry<experts<MatrixDot>>},
    {nullptr, nullptr},
};
#endif

}  // namespace mamba2::MAMBA2_ISA
