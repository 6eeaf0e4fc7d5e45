// Runs the CPU kernels without Python, so that they can be tested under an emulator or with sanitizers.
// Usage: driver INSTRUCTION_SET. It answers each call on standard input (see driver.py) with its tensors' bytes.
// Without an argument, it lists the processor's instruction sets.
#include <iostream>

#include "runtime.h"
#ifdef MAMBA2_EMULATED_VNNI
#include "vnni.h"
#endif

extern "C" void GOMP_parallel(void (*)(void*), void*, unsigned, unsigned);
extern "C" int omp_get_num_procs();

namespace {

template <class T>
T read_value() {
  T value{};
  std::cin.read(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc == 1) {
    for (const mamba2::InstructionSet& set : mamba2::instruction_sets()) std::cout << set.name << '\n';
    return 0;
  }
  mamba2::openmp = {GOMP_parallel, omp_get_num_procs, nullptr};
#ifdef MAMBA2_EMULATED_VNNI
  vnni::emulate();
#endif
  std::ios::sync_with_stdio(false);
  for (std::string kernel; std::getline(std::cin, kernel);) {
    const auto threads = read_value<int64_t>(), count = read_value<int64_t>();
    std::vector<mamba2::Tensor> args;
    std::vector<std::vector<char>> buffers;  // exactly as long as each view, so that any overrun shows
    for (int64_t i = 0; i < count; ++i) {
      mamba2::Tensor& view = args.emplace_back(read_value<mamba2::Tensor>());
      std::vector<char>& buffer = buffers.emplace_back(read_value<int64_t>());
      std::cin.read(buffer.data(), buffer.size());
      view.data = buffer.data();
    }
    mamba2::run_kernel(argv[1], kernel, threads, args);
    for (const std::vector<char>& buffer : buffers) std::cout.write(buffer.data(), buffer.size());
    std::cout.flush();
  }
}
