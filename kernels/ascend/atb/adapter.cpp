// Compiled against the installed ATB's own headers; libatb.so is loaded at first use.
#include "atb/adapter.h"

#include <atb/atb_infer.h>

#include <map>
#include <mutex>

namespace mamba2::atb_ops {
namespace {

Library library("libatb.so", "install NNAL of your CANN's version, and source its atb/set_env.sh");

// ATB has a C++ interface only, so these are mangled names.
Function<atb::Status(atb::Context**)> create_context(library, "_ZN3atb13CreateContextEPPNS_7ContextE");
Function<atb::Status(atb::Context*)> destroy_context(library, "_ZN3atb14DestroyContextEPNS_7ContextE");
Function<atb::Status(atb::Operation*)> destroy_operation(library, "_ZN3atb16DestroyOperationEPNS_9OperationE");
Function<atb::Status(const atb::infer::LinearParam&, atb::Operation**)> create_linear(
    library, "_ZN3atb15CreateOperationINS_5infer11LinearParamEEEiRKT_PPNS_9OperationE");
Function<atb::Status(const atb::infer::RmsNormParam&, atb::Operation**)> create_rms_norm(
    library, "_ZN3atb15CreateOperationINS_5infer12RmsNormParamEEEiRKT_PPNS_9OperationE");

// One per device, not per thread: a context reserves 96 MiB of the device for tilings.
struct Context {
  explicit Context(const std::string& op) : acl_context(acl::current_context(op)) {
    destroy_context.required(op);
    acl::check(op, "atb::CreateContext", create_context.required(op)(&handle));
  }

  ~Context() {
    const auto destroy = [](void* context) { return destroy_context.optional()(static_cast<atb::Context*>(context)); };
    acl::release_when_idle("ATB's context", acl_context, destroy, handle);
  }

  acl::Handle acl_context;
  atb::Context* handle = nullptr;
  std::recursive_mutex mutex;  // ATB promises no thread safety, and the stream is part of the context's state
};

struct Contexts {
  std::mutex mutex;
  std::map<int, std::shared_ptr<Context>> by_device;
};

// Never destroyed: static destructors run after ACL has shut down.
Contexts& contexts() {
  static Contexts* const instance = new Contexts;
  return *instance;
}

std::shared_ptr<Context> context_of(int device, const std::string& op) {
  const std::lock_guard lock(contexts().mutex);
  auto& context = contexts().by_device[device];
  if (context == nullptr) context = std::make_shared<Context>(op);
  return context;
}

atb::Status instantiate(const Linear& linear, const std::string& op, atb::Operation** operation) {
  atb::infer::LinearParam param;
  param.transposeA = linear.transpose_a;
  param.transposeB = linear.transpose_b;
  param.hasBias = linear.has_bias;
  return create_linear.required(op)(param, operation);
}

atb::Status instantiate(const RmsNorm& norm, const std::string& op, atb::Operation** operation) {
  atb::infer::RmsNormParam param;
  param.layerType = atb::infer::RmsNormParam::RMS_NORM_NORM;
  param.normParam.epsilon = norm.epsilon;
  param.normParam.rstd = norm.returns_rstd;
  return create_rms_norm.required(op)(param, operation);
}

atb::Tensor describe(const Operand& operand) {
  atb::Tensor tensor;
  tensor.desc.dtype = operand.dtype == Dtype::kFloat32   ? ACL_FLOAT
                      : operand.dtype == Dtype::kFloat16 ? ACL_FLOAT16
                                                         : ACL_BF16;
  tensor.desc.format = ACL_FORMAT_ND;
  tensor.deviceData = operand.data;
  tensor.dataSize = operand.dtype == Dtype::kFloat32 ? 4 : 2;
  for (const int64_t size : operand.shape) {
    tensor.desc.shape.dims[tensor.desc.shape.dimNum++] = size;
    tensor.dataSize *= size;
  }
  return tensor;
}

atb::VariantPack describe(const Call& call) {
  atb::VariantPack pack;
  for (const Operand& input : call.inputs) pack.inTensors.push_back(describe(input));
  for (const Operand& output : call.outputs) pack.outTensors.push_back(describe(output));
  return pack;
}

class OwnedOperation final : public Operation {
 public:
  OwnedOperation(const Parameters& parameters, int device) : context_(context_of(device, name_of(parameters))) {
    const std::string& op = name_of(parameters);
    destroy_operation.required(op);
    const auto create_one = [&](const auto& value) { return instantiate(value, op, &handle_); };
    acl::check(op, "atb::CreateOperation", std::visit(create_one, parameters));
  }

  ~OwnedOperation() override { destroy_operation.optional()(handle_); }

  acl::Status run(const Call& call, const Workspace& workspace) override {
    const std::lock_guard lock(context_->mutex);
    uint64_t bytes = 0;
    if (const acl::Status status = setup(call, &bytes)) return status;
    return execute(call, bytes > 0 ? workspace(bytes) : nullptr, bytes);
  }

  acl::Status setup(const Call& call, uint64_t* workspace_bytes) override {
    const std::lock_guard lock(context_->mutex);
    if (const acl::Status status = context_->handle->SetExecuteStream(call.stream)) return status;
    return handle_->Setup(describe(call), *workspace_bytes, context_->handle);
  }

  acl::Status execute(const Call& call, void* workspace, uint64_t workspace_bytes) override {
    const std::lock_guard lock(context_->mutex);
    if (const acl::Status status = context_->handle->SetExecuteStream(call.stream)) return status;
    return handle_->Execute(describe(call), static_cast<uint8_t*>(workspace), workspace_bytes, context_->handle);
  }

 private:
  std::shared_ptr<Context> context_;
  atb::Operation* handle_ = nullptr;
};

}  // namespace

std::shared_ptr<Operation> create(const Parameters& parameters, int device) {
  return std::make_shared<OwnedOperation>(parameters, device);
}

void release_contexts() {
  const std::lock_guard lock(contexts().mutex);
  contexts().by_device.clear();
}

}  // namespace mamba2::atb_ops
