// The state of the core that is running.
//
// Instructions execute one after another here, but the chip's pipes run side by side, and one
// pipe's instructions overlap. So each instruction gets a number in its pipe, each pipe has a
// vector clock of what it knows to be finished, and only flags and barriers advance that clock.
// Two accesses to the same memory, one of them a write, must be ordered by it.
#pragma once

#include <array>
#include <deque>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "emulator/instructions.h"

namespace emulator {

constexpr uint64_t kBlockBytes = 32;
constexpr uint64_t kRepeatBytes = 256;
constexpr uint64_t kUsableBytes = 184 * 1024 - 256;  // of 192 KiB; the rest is reserved
constexpr size_t kPipes = 4;
constexpr int kEventIds = 8;

using Clock = std::array<uint32_t, kPipes>;

constexpr size_t index(Pipe pipe) { return static_cast<size_t>(pipe); }
const char* name(Pipe pipe);
const char* name(Type type);
uint64_t size_of(Type type);

// The last accesses to 32 bytes of the unified buffer.
struct Block {
  uint32_t written = 0;
  Pipe writer = Pipe::S;
  Clock read{};
};

struct Buffer {
  enum State { kFree, kHeld, kQueued };
  uint64_t begin, end;
  Position position;
  State state;
  uint32_t lease = 0;
  int flag = -1;  // set by the last EnQue or FreeTensor and not yet waited for
};

struct Queue {
  int first_buffer, buffers, depth;
  Event filled, freed;
  Site site;
  int cursor = 0;
  std::deque<int> queued{};
};

struct Flag {
  bool allocated = false;
  std::optional<Clock> set;
};

struct Counts {
  uint64_t bytes_read = 0, bytes_written = 0, copies = 0;
  uint64_t vector_cycles = 0, vector_instructions = 0, scalar_accesses = 0;
};

struct GlobalAccess {
  uintptr_t begin, end;
  uint32_t core;
  Pipe pipe;
  uint32_t number;
  Clock finished;
};

struct Range {
  uintptr_t begin, end;
};

// What the cores of one launch share.
struct Launch {
  uint32_t blocks;
  bool computes;               // else it only counts, and checks bounds and parameters
  std::vector<Range> tensors;  // empty when the caller did not say
  uint64_t furthest;           // of any access, in bytes from the start of its tensor
  std::vector<GlobalAccess> reads, writes;
  std::string dropped;  // the site to switch off
  std::map<std::tuple<const char*, int, int>, bool> site_is_on;
  std::vector<std::string> sites;
};

struct Core {
  void start(Launch& launch, uint32_t block);
  void finish();

  void begin(const char* instruction, Pipe pipe);
  [[noreturn]] void fail(const std::string& why) const;
  void require_type(Type type, std::initializer_list<Type> supported) const;

  // Checks that `bytes` from `at` lie in a buffer that the kernel holds.
  void check(const Local& at, uint64_t bytes, uint64_t alignment = kBlockBytes) const;
  void read(uint64_t address, uint64_t bytes);
  void write(uint64_t address, uint64_t bytes);
  void access_global(const Global& at, const Rows& rows, bool is_write);
  // Adds to the vector unit's cycles, and says whether the instruction is to be carried out too.
  bool spend(uint64_t cycles) {
    counts.vector_cycles += cycles;
    return launch->computes;
  }

  void read_block(uint64_t block) {
    Block& state = blocks[block];
    if (state.written > finished[index(pipe)][index(state.writer)]) unordered(block, false);
    state.read[index(pipe)] = number;
  }
  void check_writable(uint64_t block) const {
    const Block& state = blocks[block];
    const Clock& known = finished[index(pipe)];
    bool ordered = state.written <= known[index(state.writer)];
    for (size_t other = 0; other < kPipes; ++other) ordered &= state.read[other] <= known[other];
    if (!ordered) unordered(block, true);
  }
  void mark_written(uint64_t block) { blocks[block] = {number, pipe, {}}; }
  bool written_by_this_instruction(uint64_t block) const {
    return blocks[block].written == number && blocks[block].writer == pipe;
  }
  [[noreturn]] void unordered(uint64_t block, bool is_write) const;

  bool is_garbage(uint64_t address, uint64_t bytes) const;

  alignas(64) uint8_t memory[kUsableBytes];
  alignas(64) uint8_t garbage[kUsableBytes];  // a set bit: that bit of `memory` is undefined
  Block blocks[kUsableBytes / kBlockBytes];

  Launch* launch;
  uint32_t block_index;
  Counts counts;

  bool has_pipe;
  std::vector<Buffer> buffers;
  std::vector<Queue> queues;
  std::array<std::array<std::array<Flag, kEventIds>, kPipes>, kPipes> flags;

  Clock issued;
  std::array<Clock, kPipes> finished;
  const char* instruction;  // the one being run, with its pipe and number
  Pipe pipe;
  uint32_t number;
};

Core& core();

// Fails if the order of two accesses to global memory in this launch decides the result.
void check_global_order(Launch& launch);

}  // namespace emulator
