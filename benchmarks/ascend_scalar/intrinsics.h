// The emulator's instructions as the scalar unit sees them: each of the chip's intrinsics is one `nop` that needs its
// operands in registers. The intrinsics per call, and the fields that they pack, follow CANN's headers for this chip.
#pragma once

#include <initializer_list>

#include "kernel_operator.h"

#undef __global__
#define __global__ __attribute__((flatten, noinline))  // the device compiler inlines every call

namespace emulator {
namespace {

using Word = uint64_t;

void intrinsic(Word a = 0) { asm volatile("nop" ::"ri"(a)); }
void intrinsic(Word a, Word b) { asm volatile("nop" ::"r"(a), "r"(b)); }
void intrinsic(Word a, Word b, Word c) { asm volatile("nop" ::"r"(a), "r"(b), "r"(c)); }
void intrinsic(Word a, Word b, Word c, Word d) { asm volatile("nop" ::"r"(a), "r"(b), "r"(c), "r"(d)); }

Word pack(Word a, Word b, Word c = 0, Word d = 0) { return a | b << 16 | c << 32 | d << 48; }
Word bits_of(const void* scalar, Type type) {
  uint32_t bits = 0;
  type == Type::f32 || type == Type::i32 ? std::memcpy(&bits, scalar, 4) : std::memcpy(&bits, scalar, 2);
  return bits;
}

// A count switches the mask register to counting, and back afterwards.
void counted_intrinsic(Word count, Word dst, Word a, Word b) {
  intrinsic();
  intrinsic(0, count);
  intrinsic(dst, a, b, 0x0100080808010101);
  intrinsic();
  intrinsic(~Word{0}, ~Word{0});
}

void set_mask(int64_t lanes) { intrinsic(0, lanes >= 64 ? ~Word{0} : (Word{1} << lanes) - 1); }

struct Slot {
  uint32_t address;
  int8_t event_id;
  bool in_use;
};
struct SlotQueue {
  Event filled;
  uint8_t first, count, cursor, head;
};

// What a TPipe keeps.
struct {
  uint32_t block, blocks, place;
  bool mixed;
  uint32_t used[8];
  uint8_t event_ids[8][8], slot_count, queue_count;
  Slot slots[64];
  SlotQueue queues[16];
} core;

Local take(int slot, Event event) {
  Slot& taken = core.slots[slot];
  if (taken.event_id >= 0) {
    wait_flag(event, taken.event_id);
    release_event_id(event, taken.event_id);
    taken.event_id = -1;
  }
  taken.in_use = true;
  return {slot, 0, taken.address};
}

void give(int slot, Event event) {
  core.slots[slot].event_id = alloc_event_id(event);
  set_flag(event, core.slots[slot].event_id, {});
}

}  // namespace

void refuse(const char*) { __builtin_unreachable(); }

int64_t block_index() { return core.block; }
int64_t block_count() { return core.blocks; }
int64_t place_in_block() { return core.place; }
bool is_mixed() { return core.mixed; }
bool on_cube_core() { return ON_CUBE_CORE; }

void open_pipe() { intrinsic(); }
void close_pipe() noexcept { intrinsic(); }

Local add_buffer(Position position, uint64_t bytes) {
  uint32_t& used = core.used[position <= Position::VECCALC ? 0 : int(position)];
  core.slots[core.slot_count] = {used, -1, false};
  used += (bytes + 31) / 32 * 32;
  return {core.slot_count, 0, core.slots[core.slot_count++].address};
}

int add_queue(Position position, int, int buffers, uint64_t bytes, Site) {
  core.queues[core.queue_count] = {filled_event(position), core.slot_count, uint8_t(buffers), 0, 0};
  for (int i = 0; i < buffers; ++i) add_buffer(position, bytes);
  return core.queue_count++;
}

Local alloc_tensor(int id) {
  SlotQueue& queue = core.queues[id];
  int slot;
  do {
    slot = queue.first + queue.cursor;
    if (++queue.cursor == queue.count) queue.cursor = 0;
  } while (core.slots[slot].in_use);
  return take(slot, {queue.filled.to, queue.filled.from});
}
void enqueue(int id, Local tensor) { give(core.queues[id].head = tensor.buffer, core.queues[id].filled); }
Local dequeue(int id) { return take(core.queues[id].head, core.queues[id].filled); }
void free_tensor(int id, Local tensor) {
  give(tensor.buffer, {core.queues[id].filled.to, core.queues[id].filled.from});
  core.slots[tensor.buffer].in_use = false;
}

int fetch_event_id(Event event) { return __builtin_ctz(~core.event_ids[int(event.from)][int(event.to)]); }
int alloc_event_id(Event event) {
  const int id = fetch_event_id(event);
  core.event_ids[int(event.from)][int(event.to)] |= 1 << id;
  return id;
}
void release_event_id(Event event, int id) { core.event_ids[int(event.from)][int(event.to)] &= ~(1 << id); }
void set_flag(Event, int id, Site) { intrinsic(id); }
void wait_flag(Event, int id) { intrinsic(id); }
void barrier(Pipe, Site) { intrinsic(); }
void barrier_all(Site) { intrinsic(); }
void set_cross_core_flag(int mode, Pipe, int id, Site) { intrinsic(1 | mode << 4 | id << 8); }
void wait_cross_core_flag(int id) { intrinsic(id); }

void copy_in(Local dst, Global src, Rows rows, Padding padding) {
  if (padding.value) intrinsic();
  copy_out(src, dst, rows);
}
void copy_out(Global dst, Local src, Rows rows) {
  intrinsic(dst.address, src.address, pack(rows.count, rows.bytes),
            pack(rows.global_gap_bytes, 0, rows.local_gap_blocks));
}
void read_scalar(void* value, Local src, size_t bytes) {
  uint64_t loaded;
  asm volatile("xor %0, %0" : "=r"(loaded) : "r"(src.address));
  std::memcpy(value, &loaded, bytes);
}
void read_scalar(void* value, Global src, size_t bytes) {
  std::memcpy(value, reinterpret_cast<void*>(src.address), bytes);
}
void write_scalar(Local dst, const void* value, size_t) { intrinsic(dst.address, bits_of(value, dst.type)); }

void elementwise(Op, Lanes lanes, Operand dst, Operand a, Operand b, const void* scalar) {
  const Word second = scalar ? bits_of(scalar, dst.at.type) : b.at.address;
  if (lanes.counted) return counted_intrinsic(lanes.count, dst.at.address, a.at.address, second);
  set_mask(lanes.mask);
  const Word blocks = dst.block_stride | a.block_stride << 8 | b.block_stride << 16;
  const Word repeats = dst.repeat_stride | a.repeat_stride << 8 | b.repeat_stride << 16;
  intrinsic(dst.at.address, a.at.address, second, blocks | repeats << 24 | Word(lanes.repeats) << 56);
}
void cast(Local dst, Local src, Rounding, int64_t count) {
  counted_intrinsic(count, dst.address, src.address, src.address);
}
void compare(Local dst, Local a, Local b, const void* scalar, Comparison, int64_t count) {
  intrinsic(dst.address, a.address, scalar ? bits_of(scalar, a.type) : b.address, pack(1, 8, 8, count / 64));
}
void select(Local dst, Local bits, Local a, Local b, const void* scalar, int64_t count) {
  // The scalar, or the address of the bits, goes through the reserved memory into the compare register.
  counted_intrinsic(32, 0, 0, scalar ? bits_of(scalar, a.type) : b.address);
  intrinsic();
  counted_intrinsic(count, dst.address, a.address, bits.address);
}
void broadcast_blocks(Operand dst, Local src, int64_t repeats) {
  set_mask(64);
  intrinsic(dst.at.address, src.address, pack(dst.block_stride, dst.repeat_stride, repeats));
}
void reduce_sum(bool, Local dst, int64_t dst_stride, Operand src, Lanes lanes) {
  set_mask(lanes.mask);
  intrinsic(dst.address, src.at.address, pack(dst_stride, src.block_stride, src.repeat_stride, lanes.repeats));
}
void gather(Local dst, Local src, Local offsets, uint32_t base, int64_t count) {
  for (const int64_t repeats : {count / 64, int64_t{count % 64 > 0}}) {
    if (repeats == 0) continue;
    set_mask(count);
    intrinsic(dst.address, offsets.address, pack(src.address + base, 0, 8, repeats));
  }
}
void iota(Local dst, const void* first, int64_t count) {
  for (int i = 0; i < 8; ++i) intrinsic(dst.address, bits_of(first, dst.type) + i);
  for (int64_t done = 8; done < count; done += done < 64 ? 8 : 64) {
    counted_intrinsic(count - done, dst.address + done, dst.address, done);
    intrinsic();
  }
}

void copy_to_fractals(Local dst, Global src, Matrix matrix, uint32_t column_stride, uint32_t row_stride) {
  intrinsic(dst.address, src.address, pack(1, matrix.rows, matrix.cols), pack(matrix.pitch, column_stride, row_stride));
}
void fill_blocks(Local dst, uint32_t repeats, uint32_t blocks, uint32_t gap, const void* value) {
  intrinsic(dst.address, pack(repeats, blocks, gap), bits_of(value, dst.type));
}
void load_fractals(Local dst, Local src, uint32_t count, uint32_t src_stride, uint32_t dst_gap, bool) {
  intrinsic(dst.address, src.address, pack(0, count, src_stride, dst_gap));
}
void load_matrix(Local dst, Local src, uint32_t rows, uint32_t cols, Window window, bool transposes) {
  intrinsic(pack(rows, 1));  // the feature map's shape
  intrinsic();               // and its padding
  intrinsic(dst.address, src.address, pack(window.cols, window.rows, window.col, window.row),
            pack(0x1041, 0x101, transposes, cols));
}
void multiply(Local dst, Local a, Local b, uint32_t m, uint32_t n, uint32_t k, bool accumulates, bool) {
  intrinsic(dst.address, a.address, b.address, pack(m, k, n, accumulates));
}
void copy_from_fractals(Global dst, Type, Local src, Matrix matrix, uint32_t column_stride) {
  intrinsic(1);  // one matrix
  intrinsic();   // a barrier
  intrinsic(dst.address, src.address, pack(matrix.cols, matrix.rows, matrix.pitch), column_stride);
}
void round_fractals(Local dst, Local src, Matrix matrix, uint32_t column_stride) {
  intrinsic(dst.address, src.address, pack(matrix.cols, matrix.rows, matrix.pitch), column_stride);
}

#ifdef __x86_64__
// Each core's count is appended here. The build adds each basic block's length to xmm15, which the compiler leaves
// alone.
extern "C" {
__attribute__((visibility("default"))) uint64_t* counts;
}

const char* launch(const char*, bool mixed, uint32_t blocks, void (*body)(const void*), const void* context) {
  for (uint32_t block = 0; block < blocks; ++block) {
    for (uint32_t place = 0; place < (mixed && !ON_CUBE_CORE ? 2 : 1); ++place) {
      core = {block, blocks, place, mixed, {}, {}, 0, 0, {}, {}};
      asm volatile("pxor %%xmm15, %%xmm15" ::: "memory");
      body(context);
      asm volatile("movq %%xmm15, %0" : "=m"(*counts++)::"memory");
    }
  }
  return nullptr;
}
#endif

}  // namespace emulator
