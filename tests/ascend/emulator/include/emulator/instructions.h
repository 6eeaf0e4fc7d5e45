// The instructions of one emulated core, free of templates so that they are compiled once.
// Each throws if the chip would refuse it or if its result would be undefined there.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#ifdef __aarch64__
using half = __fp16;
#else
using half = _Float16;
#endif

// Storage only, as on the chip.
struct bfloat16_t {
  bfloat16_t() = default;
  bfloat16_t(float value) {
    const uint32_t wide = __builtin_bit_cast(uint32_t, value);
    bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  uint16_t bits;
};

namespace emulator {

enum class Pipe : uint8_t { S, V, MTE2, MTE3, M, MTE1, FIX };
enum class Position : uint8_t { VECIN, VECOUT, VECCALC, A1, B1, A2, B2, CO1 };
enum class Type : uint8_t { f32, f16, bf16, i32, u32, i16, u16, u8, other };
enum class Comparison : uint8_t { LT, GT, EQ, LE, GE, NE };
enum class Rounding : uint8_t { CAST_NONE, CAST_RINT };
enum class Op : uint8_t {
  Add,
  Sub,
  Mul,
  Div,
  Max,
  Min,
  MulAddDst,  // two tensors
  Adds,
  Muls,
  Maxs,
  Mins,
  Axpy,  // a tensor and a scalar
  Exp,
  Ln,
  Sqrt,
  Abs,        // a tensor
  Duplicate,  // a scalar
};

template <class T>
constexpr Type type_of = std::is_same_v<T, float>        ? Type::f32
                         : std::is_same_v<T, half>       ? Type::f16
                         : std::is_same_v<T, bfloat16_t> ? Type::bf16
                         : std::is_same_v<T, int32_t>    ? Type::i32
                         : std::is_same_v<T, uint32_t>   ? Type::u32
                         : std::is_same_v<T, int16_t>    ? Type::i16
                         : std::is_same_v<T, uint16_t>   ? Type::u16
                         : std::is_same_v<T, uint8_t>    ? Type::u8
                                                         : Type::other;

// The line that asks for a synchronisation. Mutation tests switch these off one by one.
struct Site {
  Site(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
  const char* file;
  int line;
};

struct Event {
  Pipe from, to;
};

// The flag with which a queue hands on a full buffer.
constexpr Event filled_event(Position position) {
  if (position == Position::VECIN) return {Pipe::MTE2, Pipe::V};
  if (position == Position::A1 || position == Position::B1) return {Pipe::MTE2, Pipe::MTE1};
  if (position == Position::A2 || position == Position::B2) return {Pipe::MTE1, Pipe::M};
  return position == Position::CO1 ? Event{Pipe::M, Pipe::FIX} : Event{Pipe::V, Pipe::MTE3};
}

// A place in one of the core's own memories.
struct Local {
  int buffer = -1;
  uint32_t lease = 0;  // which AllocTensor of that buffer it came from
  uint64_t address = 0;
  Type type = Type::other;
};

// A place in global memory, and the end that SetGlobalBuffer declared, if any.
struct Global {
  uintptr_t address = 0;
  uintptr_t end = UINTPTR_MAX;
};

// Strides are in 32-byte blocks, from start to start.
struct Operand {
  Local at;
  uint32_t block_stride = 1;
  uint32_t repeat_stride = 8;
};

// Either `count` consecutive elements, or the first `mask` lanes of each of `repeats` repeats.
struct Lanes {
  bool counted;
  int64_t count, mask, repeats;
};

// Rows of a copy. Gaps run from one row's end to the next one's start.
struct Rows {
  uint64_t count, bytes, global_gap_bytes, local_gap_blocks;
};

struct Padding {
  uint32_t element_bytes = 1, left = 0, right = 0;
  const void* value = nullptr;  // null leaves garbage
};

// A row-major matrix in global memory, in elements.
struct Matrix {
  uint32_t rows, cols, pitch;
};

struct Window {
  uint32_t row, col, rows, cols;
};

[[noreturn]] void refuse(const char* why);

// A narrow field of an instruction. The chip's wraps around silently; this one refuses. Field<0> must be 0.
template <int bits>
struct Field {
  Field(int64_t wide) : value(wide) {
    if (wide < 0 || wide >> bits) refuse("a parameter is out of range for its field");
  }
  operator uint32_t() const { return value; }
  uint32_t value;
};

int64_t block_index();
int64_t block_count();
int64_t place_in_block();  // of a vector core
bool is_mixed();
bool on_cube_core();

void open_pipe();
void close_pipe() noexcept;
Local add_buffer(Position position, uint64_t bytes);
int add_queue(Position position, int depth, int buffers, uint64_t bytes, Site site);
Local alloc_tensor(int queue);
void enqueue(int queue, Local tensor);
Local dequeue(int queue);
void free_tensor(int queue, Local tensor);

int fetch_event_id(Event event);
int alloc_event_id(Event event);
void release_event_id(Event event, int id);
void set_flag(Event event, int id, Site site);
void wait_flag(Event event, int id);
void barrier(Pipe pipe, Site site);
void barrier_all(Site site);
void set_cross_core_flag(int mode, Pipe pipe, int id, Site site);
void wait_cross_core_flag(int id);

void copy_in(Local dst, Global src, Rows rows, Padding padding);
void copy_out(Global dst, Local src, Rows rows);
void read_scalar(void* value, Local src, size_t bytes);
void read_scalar(void* value, Global src, size_t bytes);
void write_scalar(Local dst, const void* value, size_t bytes);

void elementwise(Op op, Lanes lanes, Operand dst, Operand a, Operand b, const void* scalar);
void cast(Local dst, Local src, Rounding rounding, int64_t count);
void compare(Local dst, Local a, Local b, const void* scalar, Comparison how, int64_t count);
void select(Local dst, Local bits, Local a, Local b, const void* scalar, int64_t count);
void broadcast_blocks(Operand dst, Local src, int64_t repeats);
void reduce_sum(bool per_block, Local dst, int64_t dst_stride, Operand src, Lanes lanes);
void gather(Local dst, Local src, Local offsets, uint32_t base, int64_t count);
void iota(Local dst, const void* first, int64_t count);

void copy_to_fractals(Local dst, Global src, Matrix matrix, uint32_t column_stride, uint32_t row_stride);
void fill_blocks(Local dst, uint32_t repeats, uint32_t blocks, uint32_t gap, const void* value);
void load_fractals(Local dst, Local src, uint32_t count, uint32_t src_stride, uint32_t dst_gap, bool transposes);
void load_matrix(Local dst, Local src, uint32_t rows, uint32_t cols, Window window, bool transposes);
void multiply(Local dst, Local a, Local b, uint32_t m, uint32_t n, uint32_t k, bool accumulates, bool k_aligned);
void copy_from_fractals(Global dst, Type type, Local src, Matrix matrix, uint32_t column_stride);
// To L1. `matrix.pitch` is the distance between the destination's columns of fractals, in blocks of 32 bytes.
void round_fractals(Local dst, Local src, Matrix matrix, uint32_t column_stride);

// Runs `body(context)` on each core of each block. Returns null, or what went wrong.
const char* launch(const char* kernel, bool mixed, uint32_t blocks, void (*body)(const void*), const void* context);

}  // namespace emulator
