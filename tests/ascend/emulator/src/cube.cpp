// The cube core. Its matrices are made of fractals: 16 rows of 32 bytes.
//
//   L1 and L0C (Nz): columns of fractals, one after another. A row of a fractal in L0C is 16 floats.
//   L0A (Zz): rows of fractals.
//   L0B (Zn): rows of fractals, each transposed.
#include <cstring>

#include "core.h"

namespace emulator {
namespace {

constexpr uint64_t kFractalRows = 16, kFractalBytes = 512, kResultRowBytes = 64;

// Element offsets. `width` is the number of elements in 32 bytes.
uint64_t in_nz(uint64_t row, uint64_t col, uint64_t rows, uint64_t width) {
  return (col / width * rows + row) * width + col % width;
}
uint64_t in_zz(uint64_t i, uint64_t l, uint64_t k_fractals, uint64_t width) {
  return ((i / kFractalRows * k_fractals + l / width) * kFractalRows + i % kFractalRows) * width + l % width;
}
uint64_t in_zn(uint64_t l, uint64_t j, uint64_t n_fractals, uint64_t width) {
  return (l / width * n_fractals * kFractalRows + j) * width + l % width;
}

void move(Core& c, uint64_t to, uint64_t from, uint64_t bytes) {
  std::memcpy(c.memory + to, c.memory + from, bytes);
  std::memcpy(c.garbage + to, c.garbage + from, bytes);
}
void move_element(Core& c, uint64_t to, uint64_t from, uint64_t size) {
  size == 2 ? move(c, to, from, 2) : move(c, to, from, 4);
}

// `count` sums at `from` in L0C, as `type`.
void round_sums(Core& c, uint8_t* to, Type type, uint64_t from, uint64_t count) {
  for (uint64_t i = 0; i < count; ++i, to += size_of(type)) {
    const float value = get<float>(c.memory + from + 4 * i);
    const auto put = [&](auto rounded) { std::memcpy(to, &rounded, sizeof(rounded)); };
    type == Type::f32 ? put(value) : type == Type::bf16 ? put(bfloat16_t(value)) : put(half(value));
  }
}

// Starts a load from L1, and says whether it goes to L0B.
bool begin_load(Core& c, const Local& dst, const Local& src) {
  c.begin("LoadData", Pipe::MTE1);
  c.require_type(src.type, {Type::f16, Type::bf16, Type::f32});
  c.require_memory(src, {Memory::L1});
  c.require_memory(dst, {Memory::L0A, Memory::L0B});
  return c.memory_of(dst) == Memory::L0B;
}

// Appends the first `count` elements of a row of a fractal.
void unpack(const Core& c, float* to, uint64_t address, uint64_t count, Type type) {
  if (c.is_garbage(address, count * size_of(type))) c.fail("uninitialised data is multiplied");
  const uint8_t* from = c.memory + address;
  for (uint64_t i = 0; i < count; ++i) {
    to[i] = type == Type::f32    ? get<float>(from + 4 * i)
            : type == Type::bf16 ? widen(get<bfloat16_t>(from + 2 * i))
                                 : widen(get<half>(from + 2 * i));
  }
}

// The sanitizers would make this loop a hundred times slower, and it touches only the emulator's own arrays.
__attribute__((no_sanitize("address", "undefined"), optimize("O3"))) void add_products(float* __restrict sums,
                                                                                       const float* a, const float* b,
                                                                                       uint64_t k, uint64_t n) {
  for (uint64_t l = 0; l < k; ++l) {
    for (uint64_t j = 0; j < n; ++j) sums[j] += a[l] * b[l * n + j];
  }
}

}  // namespace

void copy_to_fractals(Local dst, Global src, Matrix matrix, uint32_t column_stride, uint32_t row_stride) {
  Core& c = core();
  c.begin("Nd2Nz", Pipe::MTE2);
  c.require_memory(dst, {Memory::L1});
  if (matrix.rows == 0 || matrix.cols == 0) return;
  for (const uint32_t field : {matrix.rows, column_stride, row_stride}) {
    if (field < 1 || field > 16384) c.fail("the rows or a stride are out of range");
  }
  if (matrix.pitch == 0) c.fail("a row pitch of 0 is out of range");
  const uint64_t size = size_of(dst.type), bytes = matrix.cols * size, blocks = ceil_div(bytes, kBlockBytes);
  c.check(dst, ((blocks - 1) * column_stride + (matrix.rows - 1) * row_stride + 1) * kBlockBytes);
  c.access_global(src, matrix.rows, bytes, matrix.pitch * size, false);
  if (!c.launch->computes) return;

  for (uint64_t row = 0; row < matrix.rows; ++row) {
    const uint8_t* from = reinterpret_cast<uint8_t*>(src.address) + row * matrix.pitch * size;
    for (uint64_t block = 0; block < blocks; ++block) {
      const uint64_t to = dst.address + (block * column_stride + row * row_stride) * kBlockBytes;
      c.write(to, kBlockBytes);
      std::memset(c.memory + to, 0, kBlockBytes);
      std::memset(c.garbage + to, 0, kBlockBytes);
      std::memcpy(c.memory + to, from + block * kBlockBytes, std::min(kBlockBytes, bytes - block * kBlockBytes));
    }
  }
}

void fill_blocks(Local dst, uint32_t repeats, uint32_t blocks, uint32_t gap, const void* value) {
  Core& c = core();
  c.begin("InitConstValue", Pipe::MTE2);
  c.require_memory(dst, {Memory::L1});
  if (repeats == 0 || blocks == 0) return;
  const uint64_t size = size_of(dst.type), bytes = blocks * kBlockBytes, pitch = bytes + gap * kBlockBytes;
  c.check(dst, (repeats - 1) * pitch + bytes);
  c.trace(Work::kFill, repeats * bytes);
  for (uint64_t repeat = 0; c.launch->computes && repeat < repeats; ++repeat) {
    const uint64_t to = dst.address + repeat * pitch;
    c.write(to, bytes);
    std::memset(c.garbage + to, 0, bytes);
    for (uint64_t i = 0; i < bytes; i += size) std::memcpy(c.memory + to + i, value, size);
  }
}

void load_fractals(Local dst, Local src, uint32_t count, uint32_t src_stride, uint32_t dst_gap, bool transposes) {
  Core& c = core();
  const bool to_right = begin_load(c, dst, src);
  if (transposes) c.require_type(src.type, {Type::f16, Type::bf16});
  if (count == 0) return;
  c.check(src, ((count - 1) * src_stride + 1) * kFractalBytes);
  c.check(dst, ((count - 1) * (dst_gap + 1) + 1) * kFractalBytes, kFractalBytes);
  c.trace(to_right ? Work::kLoadRight : Work::kLoadLeft, count * kFractalBytes);

  for (uint64_t i = 0; c.launch->computes && i < count; ++i) {
    const uint64_t from = src.address + i * src_stride * kFractalBytes;
    const uint64_t to = dst.address + i * (dst_gap + 1) * kFractalBytes;
    c.read(from, kFractalBytes);
    c.write(to, kFractalBytes);
    if (!transposes) move(c, to, from, kFractalBytes);
    for (uint64_t e = 0; transposes && e < 256; ++e) move(c, to + (e % 16 * 16 + e / 16) * 2, from + e * 2, 2);
  }
}

void load_matrix(Local dst, Local src, uint32_t rows, uint32_t cols, Window window, bool transposes) {
  Core& c = core();
  const bool to_right = begin_load(c, dst, src);
  if (rows == 0 || cols == 0 || window.rows == 0 || window.cols == 0) return;
  const uint64_t size = size_of(src.type), width = kBlockBytes / size;
  if (window.row % kFractalRows || window.rows % kFractalRows || window.col % width || window.cols % width) {
    c.fail("only whole fractals are emulated");
  }
  if (window.row + window.rows > rows || window.col + window.cols > cols) c.fail("the window is out of range");
  const bool flips = to_right || transposes;
  const uint64_t padded_cols = flips ? ceil_div(window.cols, kFractalRows) * kFractalRows : window.cols;
  const uint64_t bytes = window.rows * padded_cols * size;
  c.check(src, (in_nz(window.row + window.rows - 1, window.col + window.cols - 1, rows, width) + 1) * size);
  c.check(dst, bytes, kFractalBytes);
  c.trace(to_right ? Work::kLoadRight : Work::kLoadLeft, bytes);
  if (!c.launch->computes) return;

  c.write(dst.address, bytes);
  std::memset(c.garbage + dst.address, 0xff, bytes);
  for (uint64_t col = 0; col < window.cols; col += width) {
    for (uint64_t row = 0; row < window.rows; ++row) {
      const uint64_t from = src.address + in_nz(window.row + row, window.col + col, rows, width) * size;
      c.read(from, kBlockBytes);
      const uint64_t first = to_right ? in_zn(row, col, padded_cols / kFractalRows, width)
                             : flips  ? in_zz(col, row, window.rows / width, width)
                                      : in_zz(row, col, window.cols / width, width);
      const uint64_t to = dst.address + first * size;
      if (!flips) move(c, to, from, kBlockBytes);
      for (uint64_t i = 0; flips && i < width; ++i) move_element(c, to + i * kBlockBytes, from + i * size, size);
    }
  }
}

void multiply(Local dst, Local a, Local b, uint32_t m, uint32_t n, uint32_t k, bool accumulates, bool k_aligned) {
  Core& c = core();
  c.begin("Mmad", Pipe::M);
  c.require_type(a.type, {Type::f16, Type::bf16, Type::f32});
  c.require_memory(a, {Memory::L0A});
  c.require_memory(b, {Memory::L0B});
  c.require_memory(dst, {Memory::L0C});
  if (m == 0 || n == 0 || k == 0) return;
  if (m == 1) c.fail("a single row has another layout, which is not emulated");
  const uint64_t size = size_of(a.type), width = kBlockBytes / size;
  const uint64_t m1 = ceil_div(m, kFractalRows), n1 = ceil_div(n, kFractalRows), k1 = ceil_div(k, width);
  const uint64_t a_k1 = k_aligned ? ceil_div(k, kFractalRows) * kFractalRows / width : k1;
  const uint64_t a_bytes = m1 * a_k1 * kFractalBytes, b_bytes = k1 * n1 * kFractalBytes;
  const uint64_t result_bytes = m1 * n1 * kFractalRows * kResultRowBytes;
  c.check(a, a_bytes, kFractalBytes);
  c.check(b, b_bytes, kFractalBytes);
  c.check(dst, result_bytes, 2 * kFractalBytes);
  const uint64_t cycles = m1 * n1 * k1 * size / 2;
  c.counts.cube_cycles += cycles;
  c.trace(Work::kMultiply, cycles);
  if (!c.launch->computes) return;

  c.read(a.address, a_bytes);
  c.read(b.address, b_bytes);
  // The chip itself orders accumulations into a large result.
  if (accumulates && (m / kFractalRows) * (n / kFractalRows) >= 10) c.forget_own_writes(dst.address, result_bytes);
  c.write(dst.address, result_bytes);

  const uint64_t padded_n = n1 * kFractalRows;
  std::vector<float> left(k), right(k * padded_n), sums(padded_n);
  for (uint64_t j = 0; j < n; ++j) {
    for (uint64_t l = 0; l < k; l += width) {
      unpack(c, &left[l], b.address + in_zn(l, j, n1, width) * size, std::min(width, k - l), b.type);
    }
    for (uint64_t l = 0; l < k; ++l) right[l * padded_n + j] = left[l];
  }
  if (!accumulates) std::memset(c.garbage + dst.address, 0xff, result_bytes);
  for (uint64_t i = 0; i < m; ++i) {
    for (uint64_t l = 0; l < k; l += width) {
      unpack(c, &left[l], a.address + in_zz(i, l, a_k1, width) * size, std::min(width, k - l), a.type);
    }
    const auto place = [&](uint64_t j) { return dst.address + in_nz(i, j, m1 * kFractalRows, kFractalRows) * 4; };
    for (uint64_t j = 0; j < n; j += kFractalRows) {
      if (accumulates) {
        std::memcpy(&sums[j], c.memory + place(j), kResultRowBytes);
      } else {
        std::memset(&sums[j], 0, kResultRowBytes);
        std::memset(c.garbage + place(j), 0, std::min(kFractalRows, n - j) * 4);
      }
    }
    add_products(sums.data(), left.data(), right.data(), k, padded_n);
    for (uint64_t j = 0; j < n; j += kFractalRows) std::memcpy(c.memory + place(j), &sums[j], kResultRowBytes);
  }
}

void copy_from_fractals(Global dst, Type type, Local src, Matrix matrix, uint32_t column_stride) {
  Core& c = core();
  c.begin("Fixpipe", Pipe::FIX);
  c.require_type(type, {Type::f16, Type::bf16, Type::f32});
  c.require_memory(src, {Memory::L0C});
  if (matrix.rows == 0 || matrix.cols == 0) return;
  if (matrix.rows > 8192 || matrix.pitch == 0) c.fail("the rows or their pitch are out of range");
  if (matrix.rows > 1 && matrix.pitch < matrix.cols) c.fail("rows overlap");
  const uint64_t size = size_of(type);
  c.check(src, (in_nz(matrix.rows - 1, matrix.cols - 1, column_stride, kFractalRows) + 1) * 4, kResultRowBytes);
  c.access_global(dst, matrix.rows, matrix.cols * size, matrix.pitch * size, true);

  for (uint64_t row = 0; c.launch->computes && row < matrix.rows; ++row) {
    for (uint64_t col = 0; col < matrix.cols; col += kFractalRows) {
      const uint64_t from = src.address + in_nz(row, col, column_stride, kFractalRows) * 4;
      const uint64_t count = std::min(kFractalRows, matrix.cols - col);
      c.read(from, count * 4);
      if (c.is_garbage(from, count * 4)) c.fail("uninitialised data reaches global memory");
      round_sums(c, reinterpret_cast<uint8_t*>(dst.address) + (row * matrix.pitch + col) * size, type, from, count);
    }
  }
}

// It always rounds to 16 bits, and keeps the order of the fractals.
void round_fractals(Local dst, Local src, Matrix matrix, uint32_t column_stride) {
  Core& c = core();
  c.begin("Fixpipe", Pipe::FIX);
  c.require_type(dst.type, {Type::f16, Type::bf16});
  c.require_memory(src, {Memory::L0C});
  c.require_memory(dst, {Memory::L1});
  if (matrix.rows == 0 || matrix.cols == 0) return;
  if (matrix.cols % kFractalRows || matrix.pitch == 0) c.fail("the columns or their pitch are out of range");
  const uint64_t strips = matrix.cols / kFractalRows;
  c.check(src, ((strips - 1) * column_stride + matrix.rows) * kResultRowBytes, kResultRowBytes);
  c.check(dst, ((strips - 1) * matrix.pitch + matrix.rows) * kBlockBytes);
  c.trace(Work::kCopy, strips * matrix.rows * kBlockBytes);

  for (uint64_t strip = 0; c.launch->computes && strip < strips; ++strip) {
    for (uint64_t row = 0; row < matrix.rows; ++row) {
      const uint64_t from = src.address + (strip * column_stride + row) * kResultRowBytes;
      const uint64_t to = dst.address + (strip * matrix.pitch + row) * kBlockBytes;
      c.read(from, kResultRowBytes);
      c.write(to, kBlockBytes);
      std::memset(c.garbage + to, c.is_garbage(from, kResultRowBytes) ? 0xff : 0, kBlockBytes);
      round_sums(c, c.memory + to, dst.type, from, kFractalRows);
    }
  }
}

}  // namespace emulator
