// Rotary position embeddings.
#pragma once

#include "parallel.h"

namespace mamba2::MAMBA2_ISA {

// query [T, H, D] and key [T, G, D]. Their first 2 R channels turn, in pairs, by positions [T] times inv_freq [R].
inline void rope(int threads, const Tensor& query, const Tensor& key, const Tensor& positions, const Tensor& inv_freq,
                 float scale, bool interleaved, const Tensor& query_out, const Tensor& key_out) {
  const Index pairs = inv_freq.size[0], head_dim = query.size[2], tokens = query.size[0];
  const Index step = interleaved ? 2 : 1, apart = interleaved ? 1 : pairs;
  const Index whole = interleaved ? 0 : pairs / kLanes * kLanes;
  const Floats frequencies = read_parameter(inv_freq, pairs);
  threads = threads_for(tokens * query.size[1] * head_dim, threads);
  parallel_ranges(tokens, threads, threads, [&](Index, Index first, Index last) {
    const Floats scratch(padded(head_dim) + 2 * padded(pairs), Floats::kUninitialised);
    float *const head = scratch, *const cosines = head + padded(head_dim), *const sines = cosines + padded(pairs);
    const auto turn = [&](const Tensor& x, Index t, const Tensor& y) {
      for (Index h = 0; h < x.size[1]; ++h) {
        read(x, x.offset(t, h), head_dim, head);
        for (Index i = 0; i < whole; i += kLanes) {
          const Vec a = load(head + i), b = load(head + i + apart), cos = load(cosines + i), sin = load(sines + i);
          store(head + i, a * cos - b * sin);
          store(head + i + apart, b * cos + a * sin);
        }
        for (Index i = whole; i < pairs; ++i) {
          const float a = head[i * step], b = head[i * step + apart];
          head[i * step] = a * cosines[i] - b * sines[i];
          head[i * step + apart] = b * cosines[i] + a * sines[i];
        }
        write(y, y.offset(t, h), head_dim, head);
      }
    };
    for (Index t = first; t < last; ++t) {
      for (Index i = 0; i < pairs; ++i) {
        const float angle = positions.integer(t) * frequencies[i];
        cosines[i] = std::cos(angle) * scale, sines[i] = std::sin(angle) * scale;
      }
      turn(query, t, query_out);
      turn(key, t, key_out);
    }
  });
}

}  // namespace mamba2::MAMBA2_ISA
