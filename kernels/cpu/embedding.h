// Rows of a float or packed weight, by their numbers.
#pragma once

#include "quantized.h"

namespace mamba2::MAMBA2_ISA {

// y [R, I] = the rows `ids` (int32 [R]) of a weight with `outputs` rows. Those of new_ids [K] come from new_rows [K,
// I].
inline void embedding(int threads, const Tensor& ids, const Tensor& weight, const Tensor& scales, Index encoding,
                      Index outputs, const Tensor& new_ids, const Tensor& new_rows, const Tensor& y) {
  const Index inputs = y.size[1];
  if (scales.present() && !QuantizedWeight::fits(weight, scales, encoding, outputs, inputs)) {
    throw std::invalid_argument("not a packed weight");
  }
  for (Index r = 0; r < y.size[0]; ++r) {
    if (ids.integer(r) < 0 || ids.integer(r) >= outputs) throw std::invalid_argument("an index is out of range");
  }
  parallel_rows(y, padded(inputs), threads, [&](Index r, float* row) {
    Index k = 0;
    while (k < new_ids.size[0] && new_ids.integer(k) != ids.integer(r)) ++k;
    if (k < new_ids.size[0]) {
      read(new_rows, new_rows.offset(k), inputs, row);
    } else if (scales.present()) {
      dequantize_row(QuantizedWeight(weight, scales, encoding), ids.integer(r), row);
    } else {
      read(weight, weight.offset(ids.integer(r)), inputs, row);
    }
    write(y, y.offset(r), inputs, row);
  });
}

}  // namespace mamba2::MAMBA2_ISA
