// Vector instructions whose result has another type or layout than their input.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "core.h"

namespace emulator {
namespace {

constexpr int64_t kFloatLanes = 64;

template <class T>
void put(Core& c, uint64_t address, T value, bool is_garbage) {
  std::memcpy(c.memory + address, &value, sizeof(T));
  std::memset(c.garbage + address, is_garbage ? 0xff : 0, sizeof(T));
}

template <class To, class From>
void convert(Core& c, uint64_t dst, uint64_t src, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const uint64_t from = src + i * sizeof(From);
    using Bits = std::conditional_t<sizeof(From) == 4, uint32_t, uint16_t>;
    const auto value = widen(get<From>(c.memory + from));
    put(c, dst + i * sizeof(To), To(std::is_integral_v<To> ? std::nearbyint(value) : value),
        get<Bits>(c.garbage + from));
  }
}

// Consecutive bytes of an operand.
struct Run {
  Local at;
  uint64_t bytes;
};

// Checks and records an instruction on runs. A source may be the destination if `in_place`.
void access(Core& c, Run dst, std::initializer_list<Run> sources, bool in_place = false) {
  c.check(dst.at, dst.bytes);
  for (const Run& source : sources) c.check(source.at, source.bytes);
  if (!c.launch->computes) return;
  c.write(dst.at.address, dst.bytes);
  for (const Run& source : sources) {
    const bool is_dst = source.at.address == dst.at.address && source.bytes == dst.bytes;
    if (!(in_place && is_dst)) c.read(source.at.address, source.bytes);
  }
}

uint64_t repeats_for(int64_t count) { return (count + kFloatLanes - 1) / kFloatLanes; }

template <class T>
bool holds(Comparison how, T a, T b) {
  const bool results[] = {(a < b), (a > b), a == b, a <= b, a >= b, a != b};
  return results[static_cast<size_t>(how)];
}

// Adds neighbours in pairs, as the chip does.
float tree_sum(float* values, int count) {
  for (; count > 1; count /= 2) {
    for (int i = 0; i < count / 2; ++i) values[i] = values[2 * i] + values[2 * i + 1];
  }
  return values[0];
}

}  // namespace

void cast(Local dst, Local src, Rounding rounding, int64_t count) {
  Core& c = core();
  c.begin("Cast", Pipe::V);
  const auto is = [&](Type from, Type to) { return src.type == from && dst.type == to; };
  const bool rounds = rounding == Rounding::CAST_RINT;
  const auto convert_all = is(Type::f16, Type::f32) && !rounds    ? convert<float, half>
                           : is(Type::bf16, Type::f32) && !rounds ? convert<float, bfloat16_t>
                           : is(Type::f32, Type::bf16) && rounds  ? convert<bfloat16_t, float>
                           : is(Type::f32, Type::f16)             ? convert<half, float>
                           : is(Type::i32, Type::f32)             ? convert<float, int32_t>
                           : is(Type::f32, Type::i32) && rounds   ? convert<int32_t, float>
                                                                  : nullptr;
  if (!convert_all) {
    c.fail(std::string("unsupported dtype or rounding: ") + name(src.type) + " to " + name(dst.type));
  }
  access(c, {dst, count * size_of(dst.type)}, {{src, count * size_of(src.type)}}, true);
  if (!c.spend(repeats_for(count), size_of(src.type) == 2 ? Work::kVectorOfTwo : Work::kVector)) return;
  convert_all(c, dst.address, src.address, count);
}

void compare(Local dst, Local a, Local b, const void* scalar, Comparison how, int64_t count) {
  Core& c = core();
  c.begin("Compare", Pipe::V);
  if (a.type != Type::i32 || how != Comparison::EQ) c.require_type(a.type, {Type::f32});
  if (count % kFloatLanes) c.fail("the count is out of range: it must span a multiple of 256 bytes");
  const uint64_t bytes = count * 4;
  access(c, {dst, uint64_t(count / 8)}, {{a, bytes}, {scalar ? a : b, bytes}});
  if (!c.spend(repeats_for(count), Work::kVectorOfTwo)) return;

  for (int64_t byte = 0; byte < count / 8; ++byte) {
    uint8_t bits = 0, garbage = 0;
    for (int bit = 0; bit < 8; ++bit) {
      const uint64_t offset = (byte * 8 + bit) * 4;
      const void* left = c.memory + a.address + offset;
      const void* right = scalar ? scalar : c.memory + b.address + offset;
      bits |= (a.type == Type::f32 ? holds(how, get<float>(left), get<float>(right))
                                   : holds(how, get<int32_t>(left), get<int32_t>(right)))
              << bit;
      garbage |=
          (get<uint32_t>(c.garbage + a.address + offset) || (!scalar && get<uint32_t>(c.garbage + b.address + offset)))
          << bit;
    }
    c.memory[dst.address + byte] = bits;
    c.garbage[dst.address + byte] = garbage;
  }
}

void select(Local dst, Local bits, Local a, Local b, const void* scalar, int64_t count) {
  Core& c = core();
  c.begin("Select", Pipe::V);
  c.require_type(dst.type, {Type::f32});
  c.check(dst, 0);
  if (c.buffers.back().end > kUnifiedBufferBytes - 8 * 1024) c.fail("it needs the last 8 KiB of the unified buffer");
  const uint64_t bytes = count * 4;
  access(c, {dst, bytes}, {{bits, uint64_t(count + 7) / 8}, {a, bytes}, {scalar ? a : b, bytes}}, true);
  if (!c.spend(repeats_for(count), Work::kVectorOfTwo)) return;

  for (int64_t i = 0; i < count; ++i) {
    const bool first = c.memory[bits.address + i / 8] >> i % 8 & 1;
    const bool undecided = c.garbage[bits.address + i / 8] >> i % 8 & 1;
    const uint64_t from = (first ? a : b).address + i * 4;
    if (first || !scalar) {
      put(c, dst.address + i * 4, get<float>(c.memory + from), undecided || get<uint32_t>(c.garbage + from));
    } else {
      put(c, dst.address + i * 4, get<float>(scalar), undecided);
    }
  }
}

void broadcast_blocks(Operand dst, Local src, int64_t repeats) {
  Core& c = core();
  c.begin("Brcb", Pipe::V);
  c.require_type(src.type, {Type::f32, Type::f16, Type::bf16, Type::i32, Type::u32, Type::i16, Type::u16});
  if (repeats == 0) return;
  const uint64_t size = size_of(src.type), bytes = repeats * 8 * size;
  c.check(src, bytes);
  c.check(dst.at, ((repeats - 1) * dst.repeat_stride + 7 * dst.block_stride + 1) * kBlockBytes);
  if (!c.spend(repeats)) return;

  for (int64_t i = 0; i < repeats * 8; ++i) {
    const uint64_t from = src.address + i * size;
    const uint64_t to = dst.at.address + (i / 8 * dst.repeat_stride + i % 8 * dst.block_stride) * kBlockBytes;
    c.write(to, kBlockBytes);
    for (uint8_t* bits : {c.memory, c.garbage}) {
      const uint32_t word = size == 4 ? get<uint32_t>(bits + from) : get<uint16_t>(bits + from) * 0x10001u;
      for (int lane = 0; lane < 8; ++lane) std::memcpy(bits + to + lane * 4, &word, 4);
    }
  }
  c.read(src.address, bytes);
}

void reduce_sum(bool per_block, Local dst, int64_t dst_stride, Operand src, Lanes lanes) {
  Core& c = core();
  c.begin(per_block ? "BlockReduceSum" : "WholeReduceSum", Pipe::V);
  c.require_type(dst.type, {Type::f32});
  if (lanes.mask < 1 || lanes.mask > kFloatLanes) c.fail("the mask is out of range");
  if (lanes.repeats == 0) return;
  const int64_t blocks = (lanes.mask + 7) / 8, last = lanes.repeats - 1;
  const int64_t sums = per_block ? blocks : 1, group = per_block ? 8 : kFloatLanes;
  const uint64_t unit = per_block ? kBlockBytes : 4, pitch = dst_stride * unit;
  if (pitch == 0 && last > 0) c.fail("repeats overlap");
  c.check(src.at, (last * src.repeat_stride + (blocks - 1) * src.block_stride + 1) * kBlockBytes);
  c.check(dst, last * pitch + sums * 4, unit);
  if (!c.spend(lanes.repeats * (per_block ? 1 : 7))) return;

  // Marked first, so that any overlap with the source shows: none is documented as safe.
  for (int64_t repeat = 0; repeat <= last; ++repeat) {
    const uint64_t to = dst.address + repeat * pitch;
    if (!c.written_by_this_instruction(to / kBlockBytes)) c.write(to, sums * 4);
  }
  for (int64_t repeat = 0; repeat <= last; ++repeat) {
    float values[kFloatLanes] = {};
    bool garbage[8] = {};
    for (int64_t block = 0; block < blocks; ++block) {
      const uint64_t from = src.at.address + (repeat * src.repeat_stride + block * src.block_stride) * kBlockBytes;
      const uint64_t bytes = std::min<int64_t>(8, lanes.mask - block * 8) * 4;
      c.read(from, bytes);
      std::memcpy(values + block * 8, c.memory + from, bytes);
      garbage[per_block ? block : 0] |= c.is_garbage(from, bytes);
    }
    for (int64_t i = 0; i < sums; ++i) {
      put(c, dst.address + repeat * pitch + i * 4, tree_sum(values + i * group, group), garbage[i]);
    }
  }
}

void gather(Local dst, Local src, Local offsets, uint32_t base, int64_t count) {
  Core& c = core();
  c.begin("Gather", Pipe::V);
  c.require_type(dst.type, {Type::f32, Type::i32, Type::u32});
  if (count / kFloatLanes > 255) c.fail("the count is out of range: CANN keeps its repeats in 8 bits");
  access(c, {dst, uint64_t(count * 4)}, {{offsets, uint64_t(count * 4)}, {src, 0}});
  if (!c.spend((count + 4) / 5)) return;
  if (c.is_garbage(offsets.address, count * 4)) c.fail("uninitialised offsets are read");

  for (int64_t i = 0; i < count; ++i) {
    Local element = src;
    element.address += uint64_t(base) + get<uint32_t>(c.memory + offsets.address + i * 4);
    c.check(element, 4, 4);
    c.read(element.address, 4);
    put(c, dst.address + i * 4, get<uint32_t>(c.memory + element.address), c.is_garbage(element.address, 4));
  }
}

void iota(Local dst, const void* first, int64_t count) {
  Core& c = core();
  // CANN writes the first block with the scalar unit and makes the vector unit wait for that, but not the reverse.
  c.begin("CreateVecIndex", Pipe::S);
  access(c, {dst, std::min<uint64_t>(count * 4, kBlockBytes)}, {});
  c.finished[index(Pipe::V)][c.track(Pipe::S)] = c.number;
  c.begin("CreateVecIndex", Pipe::V);
  c.require_type(dst.type, {Type::f32, Type::i32});
  access(c, {dst, uint64_t(count * 4)}, {});
  if (!c.spend(repeats_for(count))) return;
  for (int32_t i = 0; i < count; ++i) {
    if (dst.type == Type::f32) {
      put(c, dst.address + i * 4, get<float>(first) + i, false);
    } else {
      put(c, dst.address + i * 4, get<int32_t>(first) + i, false);
    }
  }
}

}  // namespace emulator
