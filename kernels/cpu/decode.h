// One decoded token through a whole stack of layers (norm, mixer, residual) in a single call, since between two
// layers' weights Python would run on cold caches. It calls the ops' own kernels, and gives their results bit for bit.
#pragma once

#include "gated_norm.h"
#include "linear.h"
#include "quantized_linear.h"
#include "step.h"

namespace mamba2::MAMBA2_ISA {

// A float weight, or with scales a packed one.
struct Projection {
  Tensor weight, scales, bias;
};

struct DecodeLayer {
  Tensor norm_weight, norm_eps;
  Projection in_proj;
  Tensor conv_weight, conv_bias, A_log, dt_bias, D, dt_min, dt_max, gate_weight, gate_eps, group_size, norm_before_gate;
  Projection out_proj;
  Tensor conv_state, ssm_state;
};
constexpr size_t kDecodeLayerArguments = sizeof(DecodeLayer) / sizeof(Tensor);

inline bool is_state(const Tensor& tensor, std::initializer_list<Index> shape) {
  return tensor.dtype == Dtype::kFloat32 && has_shape(tensor, shape) && tensor.is_contiguous();
}

inline bool fits(const Projection& projection, Dtype dtype, Index outputs, Index inputs) {
  const auto& [weight, scales, bias] = projection;
  if (bias.present() && (bias.dtype != dtype || !has_shape(bias, {outputs}))) return false;
  if (scales.present()) return QuantizedWeight::fits(weight, scales, outputs, inputs);
  return weight.dtype == dtype && has_shape(weight, {outputs, inputs});
}

template <class Dot>
void project(int threads, const Tensor& x, const Projection& by, const Tensor& y) {
  if (by.scales.present()) {
    quantized_linear_fwd<Dot>(threads, x, by.weight, by.scales, by.bias, y.size[1], y);
  } else {
    linear_fwd(threads, x, by.weight, by.bias, y);
  }
}

// No Python code has checked these arguments: that is part of what would be too slow.
inline bool fits(const DecodeLayer& layer, const Tensor& x, const Tensor& slots) {
  const Index slot_count = slots.present() ? layer.ssm_state.size[0] : x.size[0], d_model = x.size[1];
  const Index heads = layer.ssm_state.size[1], P = layer.ssm_state.size[2], N = layer.ssm_state.size[3];
  const Index width = layer.conv_weight.size[0], taps = layer.conv_weight.size[2], inner = heads * P,
              projected = inner + width + heads;
  const Index groups = N > 0 ? (width - inner) / (2 * N) : 0, group_size = static_cast<Index>(layer.group_size.number);
  const auto optional = [&](const Tensor& bias, Index size) { return !bias.present() || has_shape(bias, {size}); };
  if (layer.norm_weight.dtype != x.dtype) return false;
  for (Index b = 0; slots.present() && b < x.size[0]; ++b) {
    if (slots.integer(b) < -1 || slots.integer(b) >= slot_count) return false;
    for (Index other = 0; other < b; ++other) {
      if (slots.integer(b) >= 0 && slots.integer(b) == slots.integer(other)) return false;
    }
  }
  return inner > 0 && groups > 0 && heads % groups == 0 && width == inner + 2 * groups * N && group_size > 0 &&
         inner % group_size == 0 && is_state(layer.ssm_state, {slot_count, heads, P, N}) &&
         is_state(layer.conv_state, {slot_count, taps - 1, width}) && has_shape(layer.norm_weight, {d_model}) &&
         fits(layer.in_proj, x.dtype, projected, d_model) && has_shape(layer.conv_weight, {width, 1, taps}) &&
         optional(layer.conv_bias, width) && has_shape(layer.A_log, {heads}) && has_shape(layer.dt_bias, {heads}) &&
         has_shape(layer.D, {heads}) && has_shape(layer.gate_weight, {inner}) &&
         fits(layer.out_proj, x.dtype, d_model, inner);
}

// Scratch [rows, columns] in a layer's own dtype, so that it rounds where the ops would.
struct Activation : private Floats, Tensor {
  Activation(Dtype dtype, Index rows, Index columns)
      : Floats(rows * columns, kUninitialised),
        Tensor{static_cast<Floats&>(*this), dtype, 2, {rows, columns}, {columns, 1}} {}

  Tensor columns(Index first, Index count) const {
    return {at<char>(first * element_bytes()), dtype, 2, {size[0], count}, {size[1], 1}};
  }
};

// to = a + b, or a copy of a if b is absent. All are [B, d].
inline void add_rows(const Tensor& a, const Tensor& b, const Tensor& to) {
  const Index width = a.size[1];
  const Floats sums(padded(width), Floats::kUninitialised), terms(padded(width), Floats::kUninitialised);
  for (Index row = 0; row < a.size[0]; ++row) {
    read(a, a.offset(row), width, sums);
    if (b.present()) read(b, b.offset(row), width, terms);
    for (Index i = 0; b.present() && i < width; i += kLanes) add_to(sums + i, load(terms + i));
    write(to, to.offset(row), width, sums);
  }
}

template <class Dot>
void decode_layer(int threads, const DecodeLayer& layer, const Tensor& slots, const Tensor& residual) {
  const Index batch = residual.size[0], d_model = residual.size[1], inner = layer.gate_weight.size[0];
  const Index width = layer.conv_weight.size[0], heads = layer.A_log.size[0];
  const Dtype dtype = layer.norm_weight.dtype;
  const Activation hidden(dtype, batch, d_model), projected(dtype, batch, inner + width + heads),
      normed(dtype, batch, inner);
  // The scan's output can exceed fp16's range before the norm brings it back.
  const Activation y(dtype == Dtype::kFloat16 ? Dtype::kFloat32 : dtype, batch, inner);
  const Tensor& conv = layer.conv_weight;
  const Tensor taps = {conv.data, conv.dtype, 2, {width, conv.size[2]}, {conv.stride[0], conv.stride[2]}};

  add_rows(residual, {}, hidden);
  gated_norm_fwd(threads, hidden, {}, layer.norm_weight, layer.norm_eps.number, d_model, false, hidden);
  project<Dot>(threads, hidden, layer.in_proj, projected);
  step(threads, projected.columns(inner, width), projected.columns(inner + width, heads), layer.conv_state,
       layer.ssm_state, taps, layer.conv_bias, layer.A_log, layer.dt_bias, layer.D, slots, layer.dt_min.number,
       layer.dt_max.number, y);
  gated_norm_fwd(threads, y, projected.columns(0, inner), layer.gate_weight, layer.gate_eps.number,
                 layer.group_size.number, layer.norm_before_gate.number, normed);
  project<Dot>(threads, normed, layer.out_proj, hidden);
  add_rows(residual, hidden, residual);
}

// Arguments: x [B, d], slots, whether the residual is fp32, the final norm's weight and eps, each layer's DecodeLayer,
// and the output [B, d].
template <class Dot>
void decode_layers(int threads, const Tensor* args, size_t count) {
  constexpr size_t kLeading = 5;
  if (count % kDecodeLayerArguments != kLeading + 1) throw std::invalid_argument("wrong number of kernel arguments");
  const Tensor &x = args[0], &slots = args[1], &final_weight = args[3], &y = args[count - 1];
  std::vector<DecodeLayer> layers(count / kDecodeLayerArguments);
  std::memcpy(static_cast<void*>(layers.data()), args + kLeading, layers.size() * sizeof(DecodeLayer));
  bool all_fit = has_shape(final_weight, {x.size[1]}) && final_weight.dtype == x.dtype &&
                 (!slots.present() || (slots.dtype == Dtype::kInt32 && slots.rank == 1 && slots.size[0] == x.size[0]));
  for (const DecodeLayer& layer : layers) all_fit = all_fit && fits(layer, x, slots);
  if (!all_fit) throw std::invalid_argument("the layers do not fit the fused decode step");

  const Activation residual(args[2].number ? Dtype::kFloat32 : x.dtype, x.size[0], x.size[1]);
  add_rows(x, {}, residual);
  with_team(threads, [&] {
    for (const DecodeLayer& layer : layers) decode_layer<Dot>(threads, layer, slots, residual);
  });
  gated_norm_fwd(threads, residual, {}, final_weight, args[4].number, x.size[1], false, y);
}

}  // namespace mamba2::MAMBA2_ISA
