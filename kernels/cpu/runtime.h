// What the kernels and their callers share: tensor views, scratch memory, threads and the table of kernels.
// The standard headers are all included here, ahead of any instruction-set pragma, so that their inline functions
// are compiled for the baseline and are safe to share between the variants.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <numeric>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace mamba2 {

using Index = int64_t;

enum class Dtype : int64_t { kAbsent, kFloat32, kBfloat16, kFloat16, kInt32, kUint8, kNumber };

// A strided view of up to four axes, an absent tensor, or a plain number.
struct Tensor {
  void* data = nullptr;
  Dtype dtype = Dtype::kAbsent;
  Index rank = 0;
  Index size[4] = {};
  Index stride[4] = {};
  double number = 0;

  bool present() const { return dtype != Dtype::kAbsent; }
  Index element_bytes() const {
    return dtype == Dtype::kUint8 ? 1 : dtype == Dtype::kBfloat16 || dtype == Dtype::kFloat16 ? 2 : 4;
  }
  Index offset(Index i, Index j = 0, Index k = 0, Index l = 0) const {
    return i * stride[0] + j * stride[1] + k * stride[2] + l * stride[3];
  }
  bool is_contiguous() const {
    Index expected = 1;
    for (Index axis = rank - 1; axis >= 0; expected *= size[axis--]) {
      if (size[axis] > 1 && stride[axis] != expected) return false;
    }
    return true;
  }
  template <class T>
  T* at(Index elements) const {
    return static_cast<T*>(data) + elements;
  }
  int32_t integer(Index i, Index j = 0) const { return *at<int32_t>(offset(i, j)); }
  Tensor narrowed(Index axis, Index first, Index count) const {
    Tensor part = *this;
    if (present()) part.data = at<char>(first * stride[axis] * element_bytes()), part.size[axis] = count;
    return part;
  }
  // Without its first axis, or with a new one of size 1. An absent tensor stays absent.
  Tensor operator[](Index i) const {
    if (!present()) return {};
    return {narrowed(0, i, 1).data, dtype, rank - 1, {size[1], size[2], size[3]}, {stride[1], stride[2], stride[3]}};
  }
  Tensor batched() const {
    return {data, dtype, rank + 1, {1, size[0], size[1], size[2]}, {0, stride[0], stride[1], stride[2]}};
  }
  Tensor transposed() const { return {data, dtype, 2, {size[1], size[0]}, {stride[1], stride[0]}}; }
};

// Whether it is a float tensor of this shape.
inline bool has_shape(const Tensor& tensor, std::initializer_list<Index> shape) {
  return tensor.dtype < Dtype::kInt32 && tensor.rank == static_cast<Index>(shape.size()) &&
         std::equal(shape.begin(), shape.end(), tensor.size);
}

inline Tensor matrix(float* data, Index rows, Index columns, Index pitch) {
  return {data, Dtype::kFloat32, 2, {rows, columns}, {pitch, 1}};
}

constexpr Index ceil_div(Index value, Index step) { return (value + step - 1) / step; }
constexpr Index round_up(Index value, Index step) { return ceil_div(value, step) * step; }

// Cache-line aligned floats, zeroed unless asked otherwise.
class Floats {
 public:
  enum Fill { kZeroed, kUninitialised };
  explicit Floats(Index count, Fill fill = kZeroed);
  operator float*() const { return data_; }

 private:
  std::unique_ptr<float[]> memory_;
  float* data_;
};

// Asks for huge pages, where the system has them: faulting a large buffer in 4 KiB at a time costs more than filling
// it.
void prefer_huge_pages(void* data, size_t bytes);

// The functions of an OpenMP runtime, by the interface that those of GCC, LLVM and Intel all have. Linking to one
// would add a second runtime beside torch's, whose threads would fight with ours. While they are null, there is one
// thread.
struct OpenMp {
  void (*parallel)(void (*body)(void*), void* context, unsigned threads, unsigned flags);  // GOMP_parallel
  int (*cores)();                                                                          // omp_get_num_procs
  int (*pause)(int kind);  // omp_pause_resource_all, which old runtimes lack
};
extern OpenMp openmp;

// Runs task(context, i) for each i below count, in any order and on any thread, with denormal numbers flushed to zero.
void run_tasks(Index count, int threads, void (*task)(const void*, Index), const void* context);

// Runs body(context) while the other threads stand by for its calls of run_tasks. libgomp puts them to sleep between
// loops once a process has more threads than cores, and waking them takes as long as a short loop does.
void run_with_team(int threads, void (*body)(const void*), const void* context);

struct Kernel {
  const char* name;
  void (*run)(int threads, const Tensor* args, size_t count);
};

struct InstructionSet {
  const char* name;
  const Kernel* kernels;                // ends with a null name
  const Kernel* dot_kernels = nullptr;  // those that replace some of them, with integer dot product instructions
};

// Those that this processor runs, the widest first.
const std::vector<InstructionSet>& instruction_sets();

bool is_intel();

const Kernel& find_kernel(const std::string& instruction_set, const std::string& name);

void run_kernel(const std::string& instruction_set, const std::string& name, int threads,
                const std::vector<Tensor>& args);

// Kernel calls on fixed memory, which can be run many times.
class CallList {
 public:
  void add(const Kernel& kernel, const std::vector<Tensor>& args);
  void replay(int threads) const;

 private:
  struct Call {
    const Kernel* kernel;
    size_t first, count;
  };
  std::vector<Call> calls_;
  std::vector<Tensor> args_;
};

}  // namespace mamba2
