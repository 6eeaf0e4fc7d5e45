#include "host/library.h"

#include <dlfcn.h>

#include <stdexcept>

namespace mamba2 {

void* Library::find(const char* symbol, std::string* why_not) {
  const std::lock_guard lock(mutex_);
  std::string problem;
  void* address = nullptr;
  if (handle_ == nullptr) handle_ = dlopen(file_, RTLD_LAZY | RTLD_LOCAL);
  if (handle_ == nullptr) {
    problem = std::string("cannot load ") + file_ + " (" + dlerror() + ")";
  } else if ((address = dlsym(handle_, symbol)) == nullptr) {
    problem = std::string(file_) + " has no " + symbol;
  }
  if (address == nullptr && why_not != nullptr) *why_not = problem + "; " + remedy_;
  return address;
}

void fail(const std::string& op, const std::string& what) { throw std::runtime_error(op + ": " + what); }

}  // namespace mamba2
