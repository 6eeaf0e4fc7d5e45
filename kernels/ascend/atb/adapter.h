// ATB's operations, behind an interface that needs neither ATB's headers nor torch's.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "host/acl.h"

namespace mamba2::atb_ops {

struct Linear {
  bool transpose_a, transpose_b, has_bias;

  bool operator==(const Linear& other) const {
    return std::tie(transpose_a, transpose_b, has_bias) ==
           std::tie(other.transpose_a, other.transpose_b, other.has_bias);
  }
};

struct RmsNorm {
  float epsilon;
  bool returns_rstd;

  bool operator==(const RmsNorm& other) const {
    return std::tie(epsilon, returns_rstd) == std::tie(other.epsilon, other.returns_rstd);
  }
};

// Everything that we set in one of ATB's parameter structs.
using Parameters = std::variant<Linear, RmsNorm>;

inline const std::string& name_of(const Parameters& parameters) {
  static const std::string names[] = {"mamba2_npu::atb_linear", "mamba2_npu::atb_rms_norm"};
  return names[parameters.index()];
}

enum class Dtype { kFloat32, kFloat16, kBFloat16 };

// A contiguous tensor on the device.
struct Operand {
  void* data;
  Dtype dtype;
  std::vector<int64_t> shape;
};

struct Call {
  std::vector<Operand> inputs, outputs;
  acl::Handle stream;
};

// Device memory of that many bytes, which stays valid until the call has run.
using Workspace = std::function<void*(uint64_t)>;

// An operation keeps its device's context alive, so it is always destroyed first.
class Operation {
 public:
  virtual ~Operation() = default;

  // Setup and Execute as one step. An operation remembers its last Setup, so one that is reused must run this way.
  virtual acl::Status run(const Call& call, const Workspace& workspace) = 0;

  // The two steps apart, for an operation that is used once.
  virtual acl::Status setup(const Call& call, uint64_t* workspace_bytes) = 0;
  virtual acl::Status execute(const Call& call, void* workspace, uint64_t workspace_bytes) = 0;
};

// `device` must be this thread's current one.
std::shared_ptr<Operation> create(const Parameters& parameters, int device);

// Each context is destroyed now, or with its last operation.
void release_contexts();

}  // namespace mamba2::atb_ops
