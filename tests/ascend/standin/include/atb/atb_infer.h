// The part of ATB 8.5's binary interface that we use. torch_npu's ATB plugin was compiled against the real headers,
// and a test has it drive the stand-in, which confirms these layouts.
#pragma once

#include <cstdint>
#include <string>

#include "acl/acl.h"

namespace atb {

using Status = int32_t;

template <class T>
class SVector {
 public:
  void push_back(const T& item) { items_[size_++] = item; }
  size_t size() const { return size_; }
  const T& operator[](size_t index) const { return (heap_ != nullptr ? heap_ : items_)[index]; }

 private:
  size_t capacity_ = 0, size_ = 0;
  T items_[65];
  T* heap_ = nullptr;
};

struct Dims {
  int64_t dims[8];
  uint64_t dimNum = 0;
};

struct TensorDesc {
  aclDataType dtype = ACL_DT_UNDEFINED;
  aclFormat format = ACL_FORMAT_UNDEFINED;
  Dims shape;
};

struct Tensor {
  TensorDesc desc;
  void* deviceData = nullptr;
  void* hostData = nullptr;
  uint64_t dataSize = 0;
};

struct VariantPack {
  SVector<Tensor> inTensors, outTensors;
};

class Context {
 public:
  virtual ~Context() = default;
  virtual Status SetExecuteStream(aclrtStream stream) = 0;
};

class Operation {
 public:
  virtual ~Operation() = default;
  virtual std::string GetName() const = 0;
  virtual Status InferShape(const SVector<TensorDesc>& inputs, SVector<TensorDesc>& outputs) const = 0;
  virtual uint32_t GetInputNum() const = 0;
  virtual uint32_t GetOutputNum() const = 0;
  virtual Status Setup(const VariantPack& pack, uint64_t& workspace_bytes, Context* context) = 0;
  virtual Status Execute(const VariantPack& pack, uint8_t* workspace, uint64_t workspace_bytes, Context* context) = 0;
};

namespace infer {

struct LinearParam {
  bool transposeA = false, transposeB = true, hasBias = true;
  aclDataType outDataType = ACL_DT_UNDEFINED;
  bool enAccum = false;
  uint8_t matmulType = 0, quantMode = 0;
  uint8_t rsv[21] = {};
};

struct RmsNormParam {
  enum RmsNormType : int { RMS_NORM_UNDEFINED, RMS_NORM_NORM };
  struct Norm {
    int quantType = 0;
    float epsilon = 1e-5f;
    double layerNormEps = 1e-5;
    bool rstd = false;
    int precisionMode = 0, modelType = 0, dynamicQuantType = 0;
    uint8_t rsv[32] = {};
  };
  struct WithResidual {
    int quantType = 0;
    float epsilon = 1e-5f;
    bool hasBias = false;
    uint8_t rsv[23] = {};
  };
  RmsNormType layerType = RMS_NORM_UNDEFINED;
  Norm normParam;
  WithResidual preNormParam, postNormParam;
  uint8_t rsv[8] = {};
};

}  // namespace infer
}  // namespace atb
