// Rotary positions, for the queries and the keys in one launch. Channels i and i + R of a head turn by the angle
// position * inv_freq[i], and those from 2 R on stay.
#include "common/common.h"

using namespace mamba2;

// Of an activation [token head d].
struct RopeHeads {
  int64_t count, token_stride, head_stride;
};

struct RopeTiling {
  RopeHeads query, key;
  int64_t tokens, head_dim, pairs, tile_rows;
  int64_t dtype, inv_freq_dtype;
  float scale;
};

constexpr int32_t kAngleRows = 8;

// To the nearest multiple of the power of two `unit`: a float that large has no finer digits.
__aicore__ inline void round_to(const Tile& dst, const Tile& x, float unit) {
  add(dst, x, 12582912.0f * unit);
  add(dst, dst, -12582912.0f * unit);
}

// Takes whole turns off, without losing the digits of a large angle. The turns and 2 pi are each split so that the
// products of their leading parts are exact.
__aicore__ inline void reduce_angles(const Tile& angles, const Tile& turns, const Tile& part) {
  constexpr float kLeading = 6.283203125f, kRest = -1.7817820413768e-5f;
  mul(turns, angles, 0.15915494309189535f);
  round_to(turns, turns, 1.0f);
  round_to(part, turns, 2048.0f);
  mul_add(angles, part, -kLeading);
  sub(part, turns, part);
  mul_add(angles, part, -kLeading);
  mul_add(angles, turns, -kRest);
}

// The vector unit has no sine, so this is Taylor's series: of cos(x) from `last` = 22, or of sin(x) / x from 23.
__aicore__ inline void series(const Tile& sum, const Tile& squares, int32_t last) {
  fill(sum, 1.0f);
  for (int32_t n = last; n > 1; n -= 2) {
    mul(sum, sum, squares);
    mul(sum, sum, -1.0f / static_cast<float>(n * (n - 1)));
    add(sum, sum, 1.0f);
  }
}

class Rotation {
 public:
  __aicore__ inline Rotation(GM_ADDR inv_freq, const RopeTiling& t)
      : t_(t),
        reader_(t.tile_rows * pitch_for(t.head_dim)),
        writer_(t.tile_rows * pitch_for(t.head_dim)),
        frequencies_(allocate(1, t.pairs)),
        angles_(allocate(kAngleRows, t.pairs)),
        squares_(allocate(kAngleRows, t.pairs)),
        cos_(allocate(kAngleRows, t.pairs)),
        sin_(allocate(kAngleRows, t.pairs)),
        first_(allocate(t.tile_rows, t.pairs)),
        second_(allocate(t.tile_rows, t.pairs)),
        result_(allocate(t.tile_rows, t.head_dim)) {
    reader_.load(frequencies_, {inv_freq, t.inv_freq_dtype}, 0);
  }

  __aicore__ inline void find_angles(GM_ADDR positions, const Range& tokens) const {
    const Tile angles = angles_.slice(0, tokens.size()), squares = squares_.like(angles), cosines = cos_.like(angles),
               sines = sin_.like(angles);
    for (int32_t row = 0; row < angles.rows; ++row) {
      mul(angles.row(row), frequencies_, static_cast<float>(read_int(positions, tokens.begin + row)));
    }
    reduce_angles(angles, cosines, sines);
    mul(squares, angles, angles);
    series(cosines, squares, 22);
    series(sines, squares, 23);
    mul(sines, sines, angles);
    mul(cosines, cosines, t_.scale);
    mul(sines, sines, t_.scale);
  }

  // `row` is the token's among the angles.
  __aicore__ inline void turn(GM_ADDR x, const RopeHeads& layout, GM_ADDR y, int64_t token, int64_t row) {
    const View cosines = every_row(cos_.row(row)), sines = every_row(sin_.row(row));
    const Global from{x, t_.dtype}, to{y, t_.dtype};
    for (Steps heads({0, layout.count}, t_.tile_rows); heads.next();) {
      const int64_t source = token * layout.token_stride + heads.begin * layout.head_stride;
      const int64_t target = (token * layout.count + heads.begin) * t_.head_dim;
      const Tile first = first_.slice(0, heads.size()), second = second_.like(first), result = result_.like(first);
      reader_.load(first, from, source, layout.head_stride);
      reader_.load(second, from, source + t_.pairs, layout.head_stride);
      mul(result, first, sines);
      mul_add(result, second, cosines);
      writer_.store(result, to, target + t_.pairs, t_.head_dim);
      mul(first, first, cosines);
      mul(second, second, sines);
      sub(result, first, second);
      writer_.store(result, to, target, t_.head_dim);
      if (2 * t_.pairs == t_.head_dim) continue;
      const Tile rest = result_.shaped(heads.size(), t_.head_dim - 2 * t_.pairs);
      reader_.load(rest, from, source + 2 * t_.pairs, layout.head_stride);
      writer_.store(rest, to, target + 2 * t_.pairs, t_.head_dim);
    }
  }

 private:
  const RopeTiling& t_;
  Reader reader_;
  Writer writer_;
  Tile frequencies_, angles_, squares_, cos_, sin_, first_, second_, result_;
};

extern "C" __global__ __aicore__ void rope(GM_ADDR query, GM_ADDR key, GM_ADDR positions, GM_ADDR inv_freq,
                                           GM_ADDR query_out, GM_ADDR key_out, RopeTiling t) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  Rotation rotation(inv_freq, t);
  for (Steps tokens(share_of(t.tokens), kAngleRows); tokens.next();) {
    rotation.find_angles(positions, tokens);
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      rotation.turn(query, t.query, query_out, token, token - tokens.begin);
      rotation.turn(key, t.key, key_out, token, token - tokens.begin);
    }
  }
}
