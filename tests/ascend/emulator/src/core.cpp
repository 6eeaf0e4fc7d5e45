// Access to the unified buffer: bounds, ownership and order.
#include "core.h"

#include <execinfo.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <stdexcept>

namespace emulator {

using std::to_string;

namespace {

// Frames in the kernel's library, as `addr2line -ife LIBRARY OFFSET` takes them.
std::string kernel_frames() {
  void* frames[16];
  const int depth = backtrace(frames, 16);
  const std::unique_ptr<char*[], void (*)(void*)> lines(backtrace_symbols(frames, depth), free);
  std::string text;
  for (int i = 0; lines && i < depth; ++i) {
    if (!std::strstr(lines[i], "libascendc_emulator")) {
      text += std::string("\n  ") + lines[i];
    } else if (!text.empty()) {
      break;
    }
  }
  return text;
}

}  // namespace

const char* name(Pipe pipe) {
  static const char* const names[] = {"S", "V", "MTE2", "MTE3"};
  return names[index(pipe)];
}

const char* name(Type type) {
  static const char* const names[] = {"fp32",  "fp16",   "bf16",  "int32",    "uint32",
                                      "int16", "uint16", "uint8", "this type"};
  return names[static_cast<size_t>(type)];
}

uint64_t size_of(Type type) {
  static const uint64_t sizes[] = {4, 2, 2, 4, 4, 2, 2, 1, 1};
  return sizes[static_cast<size_t>(type)];
}

Core& core() {
  static thread_local const std::unique_ptr<Core> instance = std::make_unique<Core>();
  return *instance;
}

int64_t block_index() { return core().block_index; }
int64_t block_count() { return core().launch->blocks; }

void refuse(const char* why) { throw std::runtime_error(why + kernel_frames()); }

void Core::fail(const std::string& why) const {
  refuse((instruction + (": " + why) + " (core " + to_string(block_index) + ")").c_str());
}

void Core::start(Launch& shared, uint32_t block) {
  launch = &shared;
  block_index = block;
  counts = {};
  has_pipe = false;
  buffers.clear();
  queues.clear();
  flags = {};
  issued = {};
  finished = {};
}

void Core::begin(const char* what, Pipe on) {
  instruction = what;
  pipe = on;
  number = ++issued[index(on)];
  if (on == Pipe::S) {
    finished[index(on)][index(on)] = number;  // the only pipe that orders itself
    ++counts.scalar_accesses;
  } else if (on == Pipe::V) {
    ++counts.vector_instructions;
  } else {
    ++counts.copies;
  }
}

void Core::require_type(Type type, std::initializer_list<Type> supported) const {
  if (std::find(supported.begin(), supported.end(), type) == supported.end()) {
    fail(std::string("unsupported dtype: ") + name(type));
  }
}

void Core::check(const Local& at, uint64_t bytes, uint64_t alignment) const {
  if (at.buffer < 0 || size_t(at.buffer) >= buffers.size()) fail("a tensor has no buffer");
  const Buffer& buffer = buffers[at.buffer];
  if (buffer.state == Buffer::kFree || buffer.lease != at.lease) fail("use after FreeTensor");
  if (buffer.state == Buffer::kQueued) fail("use between EnQue and DeQue");
  if (at.address % alignment) {
    fail("misaligned operand: it must start on a multiple of " + to_string(alignment) + " bytes");
  }
  if (at.address + bytes > buffer.end) {
    fail("buffer overflow: " + to_string(bytes) + " bytes at offset " + to_string(at.address - buffer.begin) +
         " of buffer " + to_string(at.buffer) + ", which has " + to_string(buffer.end - buffer.begin));
  }
}

void Core::read(uint64_t address, uint64_t bytes) {
  for (uint64_t block = address / kBlockBytes; block * kBlockBytes < address + bytes; ++block) {
    read_block(block);
  }
}

void Core::write(uint64_t address, uint64_t bytes) {
  for (uint64_t block = address / kBlockBytes; block * kBlockBytes < address + bytes; ++block) {
    check_writable(block);
    mark_written(block);
  }
}

void Core::unordered(uint64_t block, bool is_write) const {
  if (written_by_this_instruction(block)) fail("operands overlap");
  const Block& state = blocks[block];
  const Clock& known = finished[index(pipe)];
  std::string earlier = std::string("a write on ") + name(state.writer);
  for (size_t other = 0; is_write && other < kPipes; ++other) {
    if (state.read[other] > known[other]) earlier = std::string("a read on ") + name(Pipe(other));
  }
  fail(std::string("unordered pipes: no flag or barrier puts this ") + (is_write ? "write on " : "read on ") +
       name(pipe) + " after " + earlier);
}

bool Core::is_garbage(uint64_t address, uint64_t bytes) const {
  uint8_t any = 0;
  for (uint64_t i = 0; i < bytes; ++i) any |= garbage[address + i];
  return any;
}

void read_scalar(void* value, Local src, size_t bytes) {
  Core& c = core();
  c.begin("GetValue", Pipe::S);
  c.check(src, bytes, bytes);
  if (c.launch->computes) {
    c.read(src.address, bytes);
    if (c.is_garbage(src.address, bytes)) c.fail("uninitialised data is read");
  }
  std::memcpy(value, c.memory + src.address, bytes);
}

void write_scalar(Local dst, const void* value, size_t bytes) {
  Core& c = core();
  c.begin("SetValue", Pipe::S);
  c.check(dst, bytes, bytes);
  c.write(dst.address, bytes);
  std::memcpy(c.memory + dst.address, value, bytes);
  std::memset(c.garbage + dst.address, 0, bytes);
}

}  // namespace emulator
