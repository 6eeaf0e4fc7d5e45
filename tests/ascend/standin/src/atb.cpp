// libatb.so: Linear and RmsNorm with the limits that ATB 8.5 has on an Atlas A2, and its lifecycle enforced.
#include <atb/atb_infer.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <vector>

#include "device.h"

namespace atb {
namespace {

using standin::count;
using standin::die;

constexpr Status kInvalid = 1;
constexpr uint64_t kWorkspaceBytes = 512;

Status refuse(const std::string& message) { return standin::refuse("ATB: " + message, kInvalid); }

template <size_t N>
bool all_zero(const uint8_t (&bytes)[N]) {
  return std::all_of(bytes, bytes + N, [](uint8_t byte) { return byte == 0; });
}

using Shape = std::vector<int64_t>;

Shape shape_of(const Tensor& tensor) {
  return {tensor.desc.shape.dims, tensor.desc.shape.dims + tensor.desc.shape.dimNum};
}

uint64_t element_bytes(const Tensor& tensor) {
  return tensor.desc.dtype == ACL_FLOAT ? 4 : tensor.desc.dtype == ACL_INT8 ? 1 : 2;
}

uint64_t elements(const Tensor& tensor) {
  uint64_t product = 1;
  for (const int64_t size : shape_of(tensor)) product *= size;
  return product;
}

bool is_16_bit(aclDataType dtype) { return dtype == ACL_FLOAT16 || dtype == ACL_BF16; }

std::vector<float> read(const Tensor& tensor) {
  std::vector<float> values(elements(tensor));
  for (size_t i = 0; i < values.size(); ++i) {
    if (tensor.desc.dtype == ACL_FLOAT) values[i] = static_cast<float*>(tensor.deviceData)[i];
    if (tensor.desc.dtype == ACL_FLOAT16) values[i] = static_cast<_Float16*>(tensor.deviceData)[i];
    if (tensor.desc.dtype == ACL_BF16) {
      const uint32_t bits = uint32_t{static_cast<uint16_t*>(tensor.deviceData)[i]} << 16;
      std::memcpy(&values[i], &bits, 4);
    }
  }
  return values;
}

void write(const Tensor& tensor, const std::vector<float>& values) {
  for (size_t i = 0; i < values.size(); ++i) {
    if (tensor.desc.dtype == ACL_FLOAT) static_cast<float*>(tensor.deviceData)[i] = values[i];
    if (tensor.desc.dtype == ACL_FLOAT16) static_cast<_Float16*>(tensor.deviceData)[i] = _Float16(values[i]);
    if (tensor.desc.dtype == ACL_BF16) {
      uint32_t bits;
      std::memcpy(&bits, &values[i], 4);
      const uint16_t to_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
      static_cast<uint16_t*>(tensor.deviceData)[i] = std::isnan(values[i]) ? 0x7FC0 : to_even;
    }
  }
}

std::vector<Tensor> listed(const SVector<Tensor>& tensors) {
  std::vector<Tensor> list;
  for (size_t i = 0; i < tensors.size(); ++i) list.push_back(tensors[i]);
  return list;
}

std::string as_json(const std::vector<Tensor>& tensors) {
  std::string text;
  for (const Tensor& tensor : tensors) {
    std::string sizes;
    for (const int64_t size : shape_of(tensor)) sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
    const aclDataType dtype = tensor.desc.dtype;
    const char* name = dtype == ACL_FLOAT ? "float32" : dtype == ACL_BF16 ? "bfloat16" : "float16";
    text += (text.empty() ? "[[" : ", [[") + sizes + "], \"" + name + "\"]";
  }
  return "[" + text + "]";
}

// Neither contexts nor operations are ever freed, so that a use after destruction is caught.
struct StandinContext final : Context {
  Status SetExecuteStream(aclrtStream value) override {
    if (!alive) die("an ATB context was used after its destruction");
    if (standin::device_of(value) != device) return refuse("the stream is not of the context's device");
    stream = value;
    return 0;
  }

  const int device = standin::current_device();
  aclrtStream stream = nullptr;
  std::atomic<bool> alive{true};
  std::atomic<int> operations{0}, callers{0};
};

using Tensors = std::vector<Tensor>;

class StandinOperation : public Operation {
 public:
  StandinOperation() {
    count("atb_operations");
    count("atb_operations_created");
  }

  void destroy() {
    if (!alive_.exchange(false)) die("an ATB operation was destroyed twice");
    if (context_ != nullptr) --context_->operations;
    count("atb_operations", -1);
  }

  Status InferShape(const SVector<TensorDesc>&, SVector<TensorDesc>&) const override { return kInvalid; }

  Status Setup(const VariantPack& pack, uint64_t& workspace_bytes, Context* context) override {
    const Caller caller(*this, context);
    const Tensors inputs = listed(pack.inTensors), outputs = listed(pack.outTensors);
    if (inputs.size() != GetInputNum() || outputs.size() != GetOutputNum()) return refuse("wrong number of tensors");
    for (const Tensors* tensors : {&inputs, &outputs}) {
      for (const Tensor& tensor : *tensors) {
        if (tensor.desc.format != ACL_FORMAT_ND) return refuse("a tensor's format is not ND");
        if (tensor.desc.shape.dimNum == 0 || elements(tensor) == 0) return refuse("a tensor is empty");
        if (tensor.dataSize != elements(tensor) * element_bytes(tensor)) return refuse("a wrong dataSize");
        if (reinterpret_cast<uintptr_t>(tensor.deviceData) % 32 != 0) return refuse("a tensor is misaligned");
        if (standin::device_holding(tensor.deviceData, tensor.dataSize) != context_->device) {
          return refuse("a tensor is not on the context's device");
        }
      }
    }
    if (const char* problem = check(inputs, outputs)) return refuse(GetName() + ": " + problem);
    set_up_for_ = as_json(inputs);
    workspace_bytes = kWorkspaceBytes;
    return 0;
  }

  Status Execute(const VariantPack& pack, uint8_t* workspace, uint64_t workspace_bytes, Context* context) override {
    standin::wait_while_held();
    const Caller caller(*this, context);
    const Tensors inputs = listed(pack.inTensors), outputs = listed(pack.outTensors);
    const aclrtStream stream = context_->stream;
    if (standin::has_fault("refuse", GetName())) return refuse("the test asked for this failure");
    if (set_up_for_ != as_json(inputs)) return refuse("Execute does not follow a Setup for the same tensors");
    set_up_for_.clear();
    if (workspace_bytes < kWorkspaceBytes || standin::device_holding(workspace, workspace_bytes) != context_->device) {
      return refuse("the workspace is too small or not on the device");
    }
    if (standin::device_of(stream) != standin::current_device()) return refuse("the stream is not of this device");
    if (standin::is_capturing(stream) && executed_) die("an ATB operation was reused during graph capture");
    executed_ = true;

    uint64_t bytes = 0;
    for (const Tensors* tensors : {&inputs, &outputs}) {
      for (const Tensor& tensor : *tensors) bytes += tensor.dataSize;
    }
    standin::log_launch("atb", GetName(), stream,
                        R"("bytes": )" + std::to_string(bytes) + R"(, "inputs": )" + as_json(inputs) +
                            R"(, "outputs": )" + as_json(outputs));
    if (standin::has_fault("skip", GetName()) || !standin::computes_vendor_ops()) return 0;
    return standin::submit(stream, [=] {
      std::memset(workspace, 0xFF, kWorkspaceBytes);  // spoils whatever wrongly shares this memory
      compute(inputs, outputs);
      return ACL_SUCCESS;
    });
  }

 private:
  // What is wrong with these tensors, or null.
  virtual const char* check(const Tensors& inputs, const Tensors& outputs) const = 0;
  virtual void compute(const Tensors& inputs, const Tensors& outputs) const = 0;

  struct Caller {
    Caller(StandinOperation& operation, Context* given) : context(static_cast<StandinContext*>(given)) {
      if (!operation.alive_) die("an ATB operation was used after its destruction");
      if (!context->alive) die("an ATB context was used after its destruction");
      if (context->callers++ != 0) die("two threads are using one ATB context");
      if (operation.context_ == nullptr) ++(operation.context_ = context)->operations;
      if (operation.context_ != context) die("an ATB operation moved to another context");
    }
    ~Caller() { --context->callers; }
    StandinContext* context;
  };

  std::atomic<bool> alive_{true};
  StandinContext* context_ = nullptr;
  std::string set_up_for_;
  bool executed_ = false;
};

class Linear final : public StandinOperation {
 public:
  explicit Linear(const infer::LinearParam& param) : param_(param) {}
  std::string GetName() const override { return "Linear"; }
  uint32_t GetInputNum() const override { return param_.hasBias || param_.enAccum ? 3 : 2; }
  uint32_t GetOutputNum() const override { return 1; }

 private:
  const char* check(const Tensors& inputs, const Tensors& outputs) const override {
    const Shape a = shape_of(inputs[0]), b = shape_of(inputs[1]);
    const aclDataType dtype = inputs[0].desc.dtype;
    if (a.size() != 2 || b.size() != 2) return "the stand-in takes only matrices";
    const int64_t rows = a[param_.transposeA], columns = b[!param_.transposeB];
    if (a[!param_.transposeA] != b[param_.transposeB]) return "the inner sizes differ";
    if (shape_of(outputs[0]) != Shape{rows, columns}) return "the output has the wrong shape";
    if (inputs[1].desc.dtype != dtype || outputs[0].desc.dtype != (param_.enAccum ? ACL_FLOAT : dtype)) {
      return "the dtypes differ";
    }
    const bool plain = !param_.transposeA && param_.transposeB && GetInputNum() == 2;
    if (!is_16_bit(dtype) && !(dtype == ACL_FLOAT && plain)) return "fp32 takes only a @ b.T, without a bias";
    if (param_.hasBias && (elements(inputs[2]) != uint64_t(columns) || inputs[2].desc.dtype != dtype)) {
      return "the bias does not fit";
    }
    return nullptr;
  }

  void compute(const Tensors& inputs, const Tensors& outputs) const override {
    const std::vector<float> a = read(inputs[0]), b = read(inputs[1]);
    const std::vector<float> addend = inputs.size() == 3 ? read(inputs[2]) : std::vector<float>{0};
    const size_t rows = shape_of(outputs[0])[0], columns = shape_of(outputs[0])[1], inner = a.size() / rows;
    std::vector<float> y(rows * columns);
    for (size_t i = 0; i < y.size(); ++i) {
      const size_t row = i / columns, column = i % columns;
      double sum = addend[i % addend.size()];
      for (size_t k = 0; k < inner; ++k) {
        sum += a[param_.transposeA ? k * rows + row : row * inner + k] *
               b[param_.transposeB ? column * inner + k : k * columns + column];
      }
      y[i] = sum;
    }
    write(outputs[0], y);
  }

  const infer::LinearParam param_;
};

class RmsNorm final : public StandinOperation {
 public:
  explicit RmsNorm(const infer::RmsNormParam::Norm& param) : param_(param) {}
  std::string GetName() const override { return "RmsNorm"; }
  uint32_t GetInputNum() const override { return quantises() ? 5 : 2; }
  uint32_t GetOutputNum() const override { return param_.rstd ? 2 : 1; }

 private:
  // torch_npu's plugin reaches RmsNorm only in this mode: int8((norm + beta) / scale + offset).
  bool quantises() const { return param_.quantType != 0; }

  const char* check(const Tensors& inputs, const Tensors& outputs) const override {
    const Tensor &x = inputs[0], &weight = inputs[1];
    if (param_.rstd ? x.desc.dtype != ACL_FLOAT : !is_16_bit(x.desc.dtype)) return "fp32 and rstd go together";
    if (weight.desc.dtype != x.desc.dtype) return "the weight's dtype differs";
    if (outputs[0].desc.dtype != (quantises() ? ACL_INT8 : x.desc.dtype)) return "the output's dtype is wrong";
    if (elements(weight) != uint64_t(shape_of(x).back())) return "the weight does not fit";
    if (weight.dataSize % 32 != 0) return "the last axis is no multiple of 32 bytes";
    if (shape_of(outputs[0]) != shape_of(x)) return "the output has the wrong shape";
    Shape one_per_row = shape_of(x);
    one_per_row.back() = 1;
    if (param_.rstd && shape_of(outputs[1]) != one_per_row) return "rstd has the wrong shape";
    return nullptr;
  }

  void compute(const Tensors& inputs, const Tensors& outputs) const override {
    std::vector<float> x = read(inputs[0]), scales;
    const std::vector<float> weight = read(inputs[1]);
    const size_t width = weight.size();
    for (float* row = x.data(); row != x.data() + x.size(); row += width) {
      double squares = 0;
      for (size_t i = 0; i < width; ++i) squares += row[i] * row[i];
      scales.push_back(1 / std::sqrt(squares / width + param_.epsilon));
      for (size_t i = 0; i < width; ++i) row[i] *= scales.back() * weight[i];
    }
    if (param_.rstd) write(outputs[1], scales);
    if (!quantises()) return write(outputs[0], x);
    const std::vector<float> beta = read(inputs[2]);
    const float scale = read(inputs[3])[0], offset = *static_cast<int8_t*>(inputs[4].deviceData);
    for (size_t i = 0; i < x.size(); ++i) {
      const float level = std::nearbyint((x[i] + beta[i % width]) / scale + offset);
      static_cast<int8_t*>(outputs[0].deviceData)[i] = std::clamp(level, -128.f, 127.f);
    }
  }

  const infer::RmsNormParam::Norm param_;
};

}  // namespace

Status CreateContext(Context** context) {
  if (standin::current_device() < 0) return refuse("this thread has no device");
  *context = new StandinContext;
  count("atb_contexts");
  return 0;
}

Status DestroyContext(Context* given) {
  auto* context = static_cast<StandinContext*>(given);
  if (context->operations != 0) die("an ATB context was destroyed before its operations");
  if (!context->alive.exchange(false)) die("an ATB context was destroyed twice");
  count("atb_contexts", -1);
  return 0;
}

Status DestroyOperation(Operation* operation) {
  static_cast<StandinOperation*>(operation)->destroy();
  return 0;
}

template <class Param>
Status CreateOperation(const Param&, Operation**) {
  return refuse("the stand-in has only Linear and RmsNorm");
}

template <>
Status CreateOperation(const infer::LinearParam& param, Operation** operation) {
  if (!all_zero(param.rsv) || param.matmulType != 0 || param.quantMode != 0) return refuse("a reserved field is set");
  if (param.outDataType != ACL_DT_UNDEFINED || (param.enAccum && param.hasBias)) return refuse("no such Linear");
  *operation = new Linear(param);
  return 0;
}

template <>
Status CreateOperation(const infer::RmsNormParam& param, Operation** operation) {
  const auto& norm = param.normParam;
  if (!all_zero(param.rsv) || !all_zero(norm.rsv) || !all_zero(param.preNormParam.rsv) ||
      !all_zero(param.postNormParam.rsv)) {
    return refuse("a reserved field is set");
  }
  if (param.layerType != infer::RmsNormParam::RMS_NORM_NORM || norm.precisionMode != 0 || norm.modelType != 0) {
    return refuse("no such RmsNorm");
  }
  // ATB checks all four, which also shows that the struct's later members are where we think.
  if (std::min<double>({norm.epsilon, norm.layerNormEps, param.preNormParam.epsilon, param.postNormParam.epsilon}) <
      2e-38) {
    return refuse("an epsilon is not positive");
  }
  *operation = new RmsNorm(norm);
  return 0;
}

// The rest of what torch_npu's plugin links to.
struct Utils {
  static uint64_t GetTensorSize(const Tensor& tensor);
};

uint64_t Utils::GetTensorSize(const Tensor& tensor) { return elements(tensor) * element_bytes(tensor); }

#define ABSENT(Param) \
  namespace infer {   \
  struct Param;       \
  }                   \
  template Status CreateOperation(const infer::Param&, Operation**);
ABSENT(ElewiseParam)
ABSENT(GroupTopkParam)
ABSENT(PagedAttentionParam)
ABSENT(ReshapeAndCacheParam)
ABSENT(RopeParam)
ABSENT(SelfAttentionParam)

}  // namespace atb
