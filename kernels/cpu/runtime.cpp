#include "runtime.h"

#include <atomic>
#include <exception>
#include <thread>

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/mman.h>
#endif
#if defined(__linux__) && defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace mamba2 {

namespace avx512 {
extern const Kernel kKernels[], kDotKernels[];
}
namespace avx2 {
extern const Kernel kKernels[];
}
namespace baseline {
extern const Kernel kKernels[], kDotKernels[], kMatrixKernels[];
}

OpenMp openmp;

namespace {

// Decays run down through the denormal range, where arithmetic is many times slower.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(control()) { set_control(saved_ | kFlushBits); }
  ~FlushDenormals() { set_control(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlushBits = 0x8040;
  static uint64_t control() { return _mm_getcsr(); }
  static void set_control(uint64_t bits) { _mm_setcsr(static_cast<unsigned>(bits)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlushBits = 1 << 24;
  static uint64_t control() {
    uint64_t bits;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void set_control(uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }
#else
#error "The native kernels are for x86-64 and aarch64."
#endif
  uint64_t saved_;
};

// One call of run_tasks.
struct Loop {
  const Index count;
  void (*const task)(const void*, Index);
  const void* const context;
  std::atomic<bool> out_of_memory{false};
  alignas(64) std::atomic<Index> next{0};

  // Task `first`, and then whichever are left, if there are more than the `assigned` ones.
  void work(Index first, Index assigned) {
    const FlushDenormals flush;
    try {
      for (Index i = first; i<count; i = count> assigned ? next++ : count) task(context, i);
    } catch (const std::bad_alloc&) {  // an exception may not leave a parallel region
      out_of_memory = true;
    }
  }
};

template <class Condition>
void spin_until(const Condition& holds) {
  for (int spins = 0; !holds(); ++spins) {
    if (spins > 1 << 9) std::this_thread::yield();
#ifdef __x86_64__
    _mm_pause();  // the thread that is waited for may share this core
#else
    asm volatile("isb");
#endif
  }
}

// Threads that join in their leader's loops. The leader never waits for one that has not joined.
// A cache line takes up to a quarter of a microsecond from core to core, and a short loop is only a few microseconds,
// so each line here has one writer where it can, and a follower asks for all that it will read at once.
class Team {
 public:
  explicit Team(int threads) : seats_(threads) {}

  void lead(Loop& loop) {
    const Index round = notice_.round.load(std::memory_order_relaxed) + 1, count = seats_.size();
    loop.next = count;  // each seat's first task is that of its number
    notice_.loop.store(&loop, std::memory_order_relaxed);
    notice_.context.store(loop.context, std::memory_order_relaxed);
    notice_.round.store(round, std::memory_order_release);
    loop.work(0, count);
    for (Index seat = 1; seat < count; ++seat) {
      if (seats_[seat].done.load(std::memory_order_acquire) == round) continue;
      if (seats_[seat].claim(round)) {
        loop.work(seat, count);
      } else {
        spin_until([&] { return seats_[seat].done.load(std::memory_order_acquire) == round; });
      }
    }
  }

  void follow(Index seat) {
    for (Index seen = 0;;) {
      spin_until([&] { return notice_.round.load(std::memory_order_acquire) != seen; });
      if ((seen = notice_.round.load(std::memory_order_acquire)) == kDismissed) return;
      Loop* const loop = notice_.loop.load(std::memory_order_relaxed);
      __builtin_prefetch(loop);
      // What a task refers to lies around its context, on the leader's stack.
      const uintptr_t context = reinterpret_cast<uintptr_t>(notice_.context.load(std::memory_order_relaxed));
      for (int line = -2; line < 8; ++line) __builtin_prefetch(reinterpret_cast<void*>(context + 64 * line));
      if (!seats_[seat].claim(seen)) continue;
      loop->work(seat, seats_.size());
      seats_[seat].done.store(seen, std::memory_order_release);
    }
  }

  void dismiss() { notice_.round = kDismissed; }

 private:
  static constexpr Index kDismissed = -1;

  struct alignas(128) Notice {
    std::atomic<Index> round{0};
    std::atomic<Loop*> loop{nullptr};
    std::atomic<const void*> context{nullptr};
  };

  // Its task goes to its follower or to the leader, whoever claims the round first.
  struct alignas(128) Seat {
    std::atomic<Index> claimed{0}, done{0};

    bool claim(Index round) {
      Index before = round - 1;
      return claimed.compare_exchange_strong(before, round);
    }
  };

  Notice notice_;
  std::vector<Seat> seats_;
};

thread_local Team* led_team = nullptr;

// Threads beyond the cores would only take turns, and hold up the others whenever one is stopped within a task.
int core_count() {
  static const int cores = openmp.cores ? openmp.cores() : 1;
  return cores;
}

// Runs body() on each thread of the caller's OpenMP team.
template <class Body>
void on_threads(int threads, Body body) {
  if (!openmp.parallel) return body();
  openmp.parallel([](void* context) { (*static_cast<Body*>(context))(); }, &body, threads, 0);
}

// Each set asks for every feature that its kernels use.
#ifdef __x86_64__
struct Cpuid {
  explicit Cpuid(unsigned leaf) { __get_cpuid_count(leaf, 0, &eax, &ebx, &ecx, &edx); }
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

constexpr bool has_all(uint64_t bits, uint64_t wanted) { return (bits & wanted) == wanted; }

// Not by __builtin_cpu_supports: GCC's finds no feature where it does not know the vendor, as with Hygon and Zhaoxin.
std::vector<InstructionSet> find_instruction_sets() {
  constexpr unsigned kVnni = 1 << 11, kAvxRegisters = 0x06, kAvx512Registers = 0xE6;
  const Cpuid basic(1), extended(7);
  unsigned saved = 0;  // the registers that the system keeps for each thread
  if (basic.ecx & bit_OSXSAVE) asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  const bool has_avx2 = has_all(saved, kAvxRegisters) && has_all(basic.ecx, bit_AVX | bit_FMA | bit_F16C) &&
                        has_all(extended.ebx, bit_AVX2);
  const bool has_avx512 = has_avx2 && has_all(saved, kAvx512Registers) &&
                          has_all(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | unsigned{bit_AVX512VL});
#ifdef MAMBA2_EMULATED_VNNI  // the tests' driver carries out the instruction where the processor lacks it
  const unsigned extensions = kVnni;
#else
  const unsigned extensions = extended.ecx;
#endif
  std::vector<InstructionSet> found;
  if (has_avx512 && has_all(extensions, kVnni)) found.push_back({"avx512_vnni", avx512::kKernels, avx512::kDotKernels});
  if (has_avx512) found.push_back({"avx512", avx512::kKernels});
  if (has_avx2) found.push_back({"avx2", avx2::kKernels});
  found.push_back({"sse2", baseline::kKernels});
  return found;
}
#else
std::vector<InstructionSet> find_instruction_sets() {
#if defined(__linux__)
  constexpr unsigned long kDotProduct = 1 << 20, kI8mm = 1 << 13;  // older headers lack their names
  const bool has_dot_product = getauxval(AT_HWCAP) & kDotProduct, has_i8mm = getauxval(AT_HWCAP2) & kI8mm;
#elif defined(__ARM_FEATURE_DOTPROD)
  const bool has_dot_product = true, has_i8mm = false;
#else
  const bool has_dot_product = false, has_i8mm = false;
#endif
  std::vector<InstructionSet> found;
  if (has_dot_product && has_i8mm) found.push_back({"neon_i8mm", baseline::kKernels, baseline::kMatrixKernels});
  if (has_dot_product) found.push_back({"neon_dotprod", baseline::kKernels, baseline::kDotKernels});
  found.push_back({"neon", baseline::kKernels});
  return found;
}
#endif

}  // namespace

Floats::Floats(Index count, Fill fill) : memory_(new float[count + 16]) {
  data_ = memory_.get() + (-reinterpret_cast<uintptr_t>(memory_.get()) % 64) / sizeof(float);
  prefer_huge_pages(data_, count * sizeof(float));
  if (fill == kZeroed) std::fill_n(data_, count, 0.0f);
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage, last = (start + bytes) & -kHugePage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

void run_tasks(Index count, int threads, void (*task)(const void*, Index), const void* context) {
  Loop loop{count, task, context};
  if (threads == 1 || count <= 1) {
    loop.work(loop.next++, 0);
  } else if (led_team) {
    led_team->lead(loop);
  } else {
    // Always the whole team: libgomp ends and restarts threads when its size changes.
    on_threads(threads, [&] { loop.work(loop.next++, 0); });
  }
  if (loop.out_of_memory) throw std::bad_alloc();
}

void run_with_team(int threads, void (*body)(const void*), const void* context) {
  if (led_team) return body(context);
  Team team(std::min(threads, core_count()));
  std::atomic<int> followers{0};
  std::exception_ptr failure;
  const std::thread::id leader = std::this_thread::get_id();
  on_threads(threads, [&] {
    if (std::this_thread::get_id() == leader) {
      led_team = &team;
      try {
        body(context);
      } catch (const std::exception&) {
        failure = std::current_exception();
      }
      led_team = nullptr;
      team.dismiss();
    } else if (const int seat = ++followers; seat < core_count()) {
      team.follow(seat);
    }
  });
  if (failure) std::rethrow_exception(failure);
}

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = find_instruction_sets();
  return sets;
}

bool is_intel() {
#ifdef __x86_64__
  return Cpuid(0).ebx == signature_INTEL_ebx;
#else
  return false;
#endif
}

const Kernel& find_kernel(const std::string& instruction_set, const std::string& name) {
  for (const InstructionSet& set : instruction_sets()) {
    if (instruction_set != set.name) continue;
    for (const Kernel* table : {set.dot_kernels, set.kernels}) {
      for (const Kernel* kernel = table; kernel && kernel->name; ++kernel) {
        if (name == kernel->name) return *kernel;
      }
    }
  }
  throw std::invalid_argument("this processor has no kernel " + name + " for " + instruction_set);
}

void run_kernel(const std::string& instruction_set, const std::string& name, int threads,
                const std::vector<Tensor>& args) {
  find_kernel(instruction_set, name).run(std::max(threads, 1), args.data(), args.size());
}

void CallList::add(const Kernel& kernel, const std::vector<Tensor>& args) {
  calls_.push_back({&kernel, args_.size(), args.size()});
  args_.insert(args_.end(), args.begin(), args.end());
}

void CallList::replay(int threads) const {
  const auto run_all = [&] {
    for (const Call& call : calls_) call.kernel->run(threads, &args_[call.first], call.count);
  };
  run_with_team(threads, [](const void* body) { (*static_cast<decltype(&run_all)>(body))(); }, &run_all);
}

}  // namespace mamba2
