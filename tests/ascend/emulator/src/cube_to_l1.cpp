// Fixpipe from L0C to L1. It always rounds to 16 bits, and keeps the order of the fractals.
#include "ascendc/cube_to_l1.h"

#include "core.h"

namespace emulator {

void round_fractals(Local dst, Local src, Matrix matrix, uint32_t column_stride) {
  constexpr uint64_t kWidth = 16, kSumBytes = kWidth * sizeof(float);
  Core& c = core();
  c.begin("Fixpipe", Pipe::FIX);
  c.require_type(dst.type, {Type::f16, Type::bf16});
  c.require_memory(src, {Memory::L0C});
  c.require_memory(dst, {Memory::L1});
  if (matrix.rows == 0 || matrix.cols == 0) return;
  if (matrix.cols % kWidth || matrix.pitch == 0) c.fail("the columns or their pitch are out of range");
  const uint64_t strips = matrix.cols / kWidth;
  c.check(src, ((strips - 1) * column_stride + matrix.rows) * kSumBytes, kSumBytes);
  c.check(dst, ((strips - 1) * matrix.pitch + matrix.rows) * kBlockBytes);
  c.trace(Work::kCopy, strips * matrix.rows * kBlockBytes);

  for (uint64_t strip = 0; c.launch->computes && strip < strips; ++strip) {
    for (uint64_t row = 0; row < matrix.rows; ++row) {
      const uint64_t from = src.address + (strip * column_stride + row) * kSumBytes;
      const uint64_t to = dst.address + (strip * matrix.pitch + row) * kBlockBytes;
      c.read(from, kSumBytes);
      c.write(to, kBlockBytes);
      std::memset(c.garbage + to, c.is_garbage(from, kSumBytes) ? 0xff : 0, kBlockBytes);
      for (uint64_t i = 0; i < kWidth; ++i) {
        const float value = get<float>(c.memory + from + 4 * i);
        const auto put = [&](auto rounded) { std::memcpy(c.memory + to + 2 * i, &rounded, 2); };
        dst.type == Type::bf16 ? put(bfloat16_t(value)) : put(half(value));
      }
    }
  }
}

}  // namespace emulator
