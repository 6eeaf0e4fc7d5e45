// The state of a launch, of a block and of the core that is running.
//
// Instructions execute one after another here, but the chip's pipes run side by side, and one
// pipe's instructions overlap. So each instruction gets a number in its pipe, each pipe has a
// vector clock of what it knows to be finished, and only flags and barriers advance that clock.
// Two accesses to the same memory, one of them a write, must be ordered by it.
#pragma once

#include <array>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <initializer_list>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "emulator/instructions.h"

namespace emulator {

constexpr uint64_t kBlockBytes = 32;
constexpr uint64_t kRepeatBytes = 256;
constexpr int kEventIds = 8, kCrossCoreIds = 16;
constexpr size_t kBlockCores = 3, kCubeCore = 2;  // the vector cores come first

// A core's pipes, numbered so that both kinds of core fit: M takes the place of V, and FIX that of MTE3.
constexpr size_t kTracks = 5;
constexpr size_t index(Pipe pipe) {
  return pipe == Pipe::M ? 1 : pipe == Pipe::FIX ? 3 : pipe == Pipe::MTE1 ? 4 : static_cast<size_t>(pipe);
}

// An instruction's number for each pipe of each core of a block.
using Clock = std::array<uint32_t, kBlockCores * kTracks>;

// A core's buffers share one array. A vector core has only the first, and a cube core only the others.
enum class Memory { UB, L1, L0A, L0B, L0C };
constexpr uint64_t kLocalBytes = 768 * 1024, kUnifiedBufferBytes = 192 * 1024 - 256;

constexpr uint64_t ceil_div(uint64_t a, uint64_t b) { return (a + b - 1) / b; }
const char* name(Pipe pipe);
const char* name(Type type);
const char* name(Memory memory);
uint64_t size_of(Type type);

template <class T>
T get(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

inline float widen(half value) { return value; }
inline float widen(float value) { return value; }
inline float widen(int32_t value) { return value; }
inline float widen(bfloat16_t value) { return __builtin_bit_cast(float, uint32_t(value.bits) << 16); }

// The last accesses to 32 bytes of a core's memory.
struct Accesses {
  uint32_t written = 0, writer = 0;
  std::array<uint32_t, kTracks> read{};
};

// The last accesses to a run of global memory.
struct Span {
  static constexpr int64_t kNobody = -1, kSeveral = -2;
  uintptr_t end;
  int64_t writer_block = kNobody;
  size_t writer_track = 0;
  uint32_t written = 0;
  int64_t reader_block = kNobody;
  Clock read{};
};
using Spans = std::map<uintptr_t, Span>;

struct Buffer {
  enum State { kFree, kHeld, kQueued };
  uint64_t begin, end;
  Memory memory;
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

// What a flag carries: all that its pipe had been given, and all that the pipe knew to be finished.
struct Signal {
  Pipe pipe;
  Clock clock;
  int64_t step;  // of the trace
};

struct Flag {
  bool allocated = false;
  std::optional<Signal> set;
};

// One core's flag of one id, which other cores set.
struct Counter {
  bool used = false;
  int mode = 2;
  std::array<std::vector<Signal>, kBlockCores> sets;  // by sender
  std::vector<uint32_t> waits;                        // each one's number in the scalar pipe
};

struct Counts {
  uint64_t bytes_read = 0, bytes_written = 0, copies = 0;
  uint64_t vector_cycles = 0, vector_instructions = 0, scalar_accesses = 0;
  uint64_t cube_cycles = 0, cube_instructions = 0;
};

// What a cost model needs to know of an instruction. `Work` and `Step` in __init__.py explain them.
enum class Work {
  kVector,
  kVectorOfTwo,
  kMultiply,
  kLoadLeft,
  kLoadRight,
  kFill,
  kCopy,
  kSet,
  kWait,
  kBarrier,
  kCopyShortRows
};
struct Step {
  int64_t block, core, pipe, work, amount, new_bytes;
};

struct Range {
  uintptr_t begin, end;
};

// What the cores of one launch share.
struct Launch {
  uint32_t blocks;
  bool mixed;
  bool computes;  // else it only counts, and checks bounds, parameters and flags
  bool traces;
  std::vector<Range> tensors;  // empty when the caller did not say
  uint64_t furthest;           // of any access, in bytes from the start of its tensor
  Spans spans;
  std::unordered_map<uintptr_t, uint16_t> touched;  // a bit for each 32 bytes of a cache line
  std::vector<Step> steps;
  std::string dropped;  // the site to switch off
  std::map<std::tuple<const char*, int, int>, bool> site_is_on;
  std::vector<std::string> sites;
};

struct Core;

// What the cores of one block share.
struct Block {
  std::array<Core*, kBlockCores> cores{};
  std::array<std::array<Counter, kCrossCoreIds>, kBlockCores> counters;

  std::mutex mutex;  // held by the core that runs
  std::array<std::condition_variable_any, kBlockCores> turn_changed;
  size_t turn = 0;
  std::array<int, kBlockCores> awaited{-1, -1, -1};
  std::array<bool, kBlockCores> ended{};
  std::string fault;
};

struct Core {
  void start(Launch& launch, Block& block, uint32_t block_index, size_t place);
  void run(void (*body)(const void*), const void* context);
  void check_flags_at_return();

  bool is_cube() const { return place == kCubeCore; }
  size_t track(Pipe on) const { return place * kTracks + index(on); }
  Pipe pipe_on(size_t track) const;
  std::string describe() const;

  void begin(const char* instruction, Pipe pipe);
  [[noreturn]] void fail(const std::string& why) const;
  void require_type(Type type, std::initializer_list<Type> supported) const;
  void require_pipe(Pipe pipe) const;
  void require_memory(const Local& at, std::initializer_list<Memory> supported) const;
  Memory memory_of(const Local& at) const;

  // Checks that `bytes` from `at` lie in a buffer that the kernel holds.
  void check(const Local& at, uint64_t bytes, uint64_t alignment = kBlockBytes) const;
  void read(uint64_t address, uint64_t bytes);
  void write(uint64_t address, uint64_t bytes);
  void forget_own_writes(uint64_t address, uint64_t bytes);
  void access_global(const Global& at, uint64_t rows, uint64_t bytes, uint64_t pitch, bool is_write);

  void trace(Work work, uint64_t amount, uint64_t new_bytes = 0) { trace(pipe, work, amount, new_bytes); }
  void trace(Pipe on, Work work, uint64_t amount, uint64_t new_bytes);
  // Adds to the vector unit's cycles, and says whether the instruction is to be carried out too.
  bool spend(uint64_t cycles, Work work = Work::kVector) {
    counts.vector_cycles += cycles;
    trace(work, cycles);
    return launch->computes;
  }

  Signal signal(Pipe from);
  void await(Pipe to, const Signal& signal, bool holds_every_pipe = false);
  // Records that the kernel synchronises here, and says whether this run keeps that.
  template <class Describe>
  bool is_on(Site site, int variant, Describe describe) {
    const auto [entry, is_new] = launch->site_is_on.try_emplace({site.file, site.line, variant});
    if (is_new) {
      launch->sites.push_back(site.file + (":" + std::to_string(site.line)) + " " + describe());
      entry->second = launch->sites.back() != launch->dropped;
    }
    return entry->second;
  }

  void read_block(uint64_t block) {
    Accesses& state = blocks[block];
    if (state.written > known[state.writer]) unordered(block, false);
    state.read[own_track] = number;
  }
  void check_writable(uint64_t block) const {
    const Accesses& state = blocks[block];
    bool ordered = state.written <= known[state.writer];
    for (size_t other = 0; other < kTracks; ++other) ordered &= state.read[other] <= known[other];
    if (!ordered) unordered(block, true);
  }
  void mark_written(uint64_t block) { blocks[block] = {number, own_track, {}}; }
  bool written_by_this_instruction(uint64_t block) const {
    return blocks[block].written == number && blocks[block].writer == own_track;
  }
  [[noreturn]] void unordered(uint64_t block, bool is_write) const;

  bool is_garbage(uint64_t address, uint64_t bytes) const;

  alignas(64) uint8_t memory[kLocalBytes];
  alignas(64) uint8_t garbage[kLocalBytes];  // a set bit: that bit of `memory` is undefined
  Accesses blocks[kLocalBytes / kBlockBytes];

  Launch* launch;
  Block* block;
  int64_t block_index;
  size_t place;  // in the block
  Counts counts;

  bool has_pipe;
  std::vector<Buffer> buffers;
  std::vector<Queue> queues;
  std::array<std::array<std::array<Flag, kEventIds>, kTracks>, kTracks> flags;
  std::string late_fault;  // of a call that may be in a destructor, and so cannot throw

  std::array<uint32_t, kTracks> issued;
  std::array<Clock, kTracks> finished;
  const char* instruction;  // the one being run, with its pipe and number
  Pipe pipe;
  uint32_t own_track, number;
  const uint32_t* known;  // what that pipe knows of this core's pipes
};

Core& core();
Core& core_running(const char* instruction);

void run_mixed_block(Block& block, void (*body)(const void*), const void* context);

}  // namespace emulator
