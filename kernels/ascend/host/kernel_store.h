// Kernel binaries: each is registered once per device, and unloaded with its last user.
#pragma once

#include <string>
#include <utility>

#include "host/acl.h"

namespace mamba2 {

// One entry point on one device, and one user of its binary. Thread-safe.
class Kernel {
 public:
  // `device` must be this thread's current one.
  Kernel(const std::string& binary_path, const std::string& entry, int device);
  ~Kernel();
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;

  const std::string& name() const { return name_; }
  int device() const { return binary_.second; }

  // ACL copies `arguments` before it returns, also into a graph that is being captured.
  acl::Status launch(uint32_t blocks, acl::Handle stream, void* arguments, size_t bytes) const;

 private:
  std::string name_;
  std::pair<std::string, int> binary_;  // its path and device
  acl::Handle function_ = nullptr;
};

}  // namespace mamba2
