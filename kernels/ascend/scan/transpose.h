// Between a run's [l h] tiles, as dt is laid out, and rows of one head's tokens, as the stages use them.
#pragma once

#include "scan/geometry.h"

namespace mamba2 {

constexpr int32_t kFloatBytes = sizeof(float);
constexpr int32_t kRunPitch = 2 * kBlock;  // of a [l h] tile

class ColumnReader {
 public:
  __aicore__ inline explicit ColumnReader(int64_t rows) : offsets_(allocate(1, rows).data.ReinterpretCast<int32_t>()) {
    AscendC::CreateVecIndex(offsets_, 0, static_cast<uint32_t>(rows));
    AscendC::PipeBarrier<PIPE_V>();
    AscendC::Muls(offsets_, offsets_, kRunPitch * kFloatBytes, static_cast<int32_t>(rows));
    AscendC::PipeBarrier<PIPE_V>();
  }

  // row[i] = tile[i, column]
  __aicore__ inline void read(const Tile& row, const Tile& tile, int64_t column) const {
    AscendC::Gather(row.data, tile.data, offsets_.ReinterpretCast<uint32_t>(),
                    static_cast<uint32_t>(column * kFloatBytes), static_cast<uint32_t>(row.cols));
    AscendC::PipeBarrier<PIPE_V>();
  }

 private:
  AscendC::LocalTensor<int32_t> offsets_;
};

// Transposes [h l] tiles that are shaped as `like`. Its table takes up `room` for as long as it is used.
class Transposer {
 public:
  __aicore__ inline Transposer(const Tile& room, const Tile& like) : offsets_(room.data.ReinterpretCast<int32_t>()) {
    sync<AscendC::HardEvent::V_S>();  // CreateVecIndex writes with the scalar unit, and `room` may still be in use
    AscendC::CreateVecIndex(offsets_, 0, kRunPitch);
    AscendC::PipeBarrier<PIPE_V>();
    AscendC::Mins(offsets_, offsets_, like.rows - 1, kRunPitch);  // the padding repeats the last head
    AscendC::PipeBarrier<PIPE_V>();
    AscendC::Muls(offsets_, offsets_, like.pitch * kFloatBytes, kRunPitch);
    AscendC::PipeBarrier<PIPE_V>();
    for (int32_t done = 1; done < like.cols; done *= 2) {
      const int32_t count = static_cast<int32_t>(least(done, like.cols - done)) * kRunPitch;
      AscendC::Adds(offsets_[done * kRunPitch], offsets_, done * kFloatBytes, count);
      AscendC::PipeBarrier<PIPE_V>();
    }
  }

  __aicore__ inline void transpose(const Tile& by_token, const Tile& by_head) const {
    AscendC::Gather(by_token.data, by_head.data, offsets_.ReinterpretCast<uint32_t>(), 0,
                    static_cast<uint32_t>(by_token.extent()));
    AscendC::PipeBarrier<PIPE_V>();
  }

 private:
  AscendC::LocalTensor<int32_t> offsets_;
};

}  // namespace mamba2
