// y = 2 x on 64 floats per core, written correctly and, chosen by `mistake`, with each mistake that must be refused.
#include "kernel_operator.h"

using namespace AscendC;

// test_emulator.py reads each name, and from its comment the words of the refusal.
enum Mistake : int64_t {
  kNone,
  kBuffersPastTheChip,      // unified buffer overflow
  kNoRoomForSelect,         // needs the last 8 KiB
  kTooManyBuffers,          // more than 64 buffers
  kTooManyQueueBuffers,     // more than 8 queue buffers
  kSecondPipe,              // only one may exist
  kCopyPastBuffer,          // buffer overflow
  kVectorPastBuffer,        // buffer overflow
  kStridePastBuffer,        // buffer overflow
  kGatherPastBuffer,        // buffer overflow
  kReadPastTensor,          // global memory overflow
  kWritePastTensor,         // global memory overflow
  kMisalignedCopy,          // misaligned
  kMisalignedOperand,       // misaligned
  kCopyRoundsDown,          // round its size down
  kTooManyRows,             // blockCount is out of range
  kTooMuchPadding,          // padding is out of range
  kMaskTooWide,             // mask is out of range
  kTooManyRepeats,          // out of range for its field
  kStrideWraps,             // out of range for its field
  kZeroBlockStride,         // block stride of 0
  kShortCompare,            // multiple of 256 bytes
  kBFloat16Arithmetic,      // unsupported dtype: bf16
  kIntegerExp,              // unsupported dtype: int32
  kCastWithoutRounding,     // unsupported dtype or rounding
  kPartialOverlap,          // overlap in part
  kRunningSumInOneCall,     // operands overlap
  kUnwrittenOutput,         // uninitialised data reaches global memory
  kGarbageOperand,          // uninitialised data reaches global memory
  kGarbageInSum,            // uninitialised data reaches global memory
  kGarbageCondition,        // uninitialised data reaches global memory
  kGarbageScalar,           // uninitialised data is read
  kNoQueue,                 // this read on V after a write on MTE2
  kNoBarrierBeforeRead,     // this read on V after a write on V
  kNoBarrierBeforeWrite,    // this write on V after a read on V
  kNoFlagBeforeScalarRead,  // this read on S after a write on V
  kNoFlagAfterScalarWrite,  // this read on V after a write on S
  kNoFlagBeforeIndices,     // this write on S after a write on V
  kFlagSetTooEarly,         // this read on S after a write on V
  kOverlappingLoads,        // this write on MTE2 after a write on MTE2
  kOverlappingStores,       // orders MTE3 and MTE3
  kReadBackUnordered,       // orders MTE3 and MTE2
  kWaitWithoutSet,          // deadlock
  kSetTwice,                // set twice
  kFlagLeftSet,             // is left set
  kUseAfterFree,            // use after FreeTensor
  kQueueExhausted,          // deadlock
  kQueueEmpty,              // the queue is empty
  kCoresWriteSameBytes,     // two cores write the same bytes
  kCoreReadsAnothers,       // reads bytes that another writes
  kCachedReadOfOutput,      // through a cache
};

extern "C" __global__ __aicore__ void twice(GM_ADDR x_data, GM_ADDR y_data, Mistake mistake) {
  constexpr int32_t n = 64;
  const int64_t first = GetBlockIdx() * n;
  GlobalTensor<float> x, y;
  x.SetGlobalBuffer(reinterpret_cast<__gm__ float*>(x_data));
  y.SetGlobalBuffer(reinterpret_cast<__gm__ float*>(y_data));

  TPipe pipe;
  TQue<TPosition::VECIN, 1> inputs;
  TQue<TPosition::VECOUT, 1> outputs;
  TBuf<TPosition::VECCALC> scratch_buffer, spare;
  pipe.InitBuffer(inputs, mistake == kTooManyQueueBuffers ? 9 : 1, n * sizeof(float));
  pipe.InitBuffer(outputs, 1, n * sizeof(float));
  pipe.InitBuffer(scratch_buffer, 4 * n * sizeof(float));
  if (mistake == kBuffersPastTheChip) pipe.InitBuffer(spare, 191 * 1024);
  if (mistake == kNoRoomForSelect) pipe.InitBuffer(spare, 183 * 1024);
  for (int i = 0; mistake == kTooManyBuffers && i < 62; ++i) pipe.InitBuffer(spare, 32);
  if (mistake == kSecondPipe) TPipe another;
  const LocalTensor<float> scratch = scratch_buffer.Get<float>();
  const LocalTensor<uint8_t> bits = scratch[n].ReinterpretCast<uint8_t>();

  LocalTensor<float> in = inputs.AllocTensor<float>();
  if (mistake == kQueueExhausted) inputs.AllocTensor<float>();
  if (mistake == kQueueEmpty) inputs.DeQue<float>();
  if (mistake == kCopyPastBuffer) DataCopy(in, x, n + 8);
  if (mistake == kReadPastTensor) DataCopy(in, x[n + 1], n);
  if (mistake == kMisalignedCopy) DataCopy(in[1], x, 8);
  if (mistake == kCopyRoundsDown) DataCopy(in, x, 9);
  if (mistake == kTooManyRows) DataCopyPad(in, x, {4096, 4, 0, 0, 0}, {});
  if (mistake == kTooMuchPadding) DataCopyPad(in, x, {1, 4, 0, 0, 0}, {true, 9, 0, 0.0f});
  if (mistake == kOverlappingLoads) DataCopy(in, x, 8);
  DataCopy(in, mistake == kCoreReadsAnothers ? y[n - first] : x[first], n);
  if (mistake != kNoQueue) {
    inputs.EnQue(in);
    in = inputs.DeQue<float>();
  }

  LocalTensor<float> out = outputs.AllocTensor<float>();
  if (mistake == kVectorPastBuffer) Abs(scratch, in, n + 1);
  if (mistake == kStridePastBuffer) Abs(scratch, in, 8, 2, {1, 1, 8, 8});
  if (mistake == kMisalignedOperand) Abs(scratch, in[4], 8);
  if (mistake == kMaskTooWide) Abs(scratch, in, 65, 1, {});
  if (mistake == kTooManyRepeats) Abs(scratch, in, 8, 256, {});
  if (mistake == kStrideWraps) Abs(scratch, in, 8, 1, {1, 1, 256, 8});
  if (mistake == kZeroBlockStride) Abs(scratch, in, n, 1, {0, 1, 8, 8});
  if (mistake == kShortCompare) CompareScalar(bits, in, 0.0f, CMPMODE::LT, 8);
  if (mistake == kBFloat16Arithmetic) Abs(scratch.ReinterpretCast<bfloat16_t>(), in.ReinterpretCast<bfloat16_t>(), n);
  if (mistake == kIntegerExp) Exp(scratch.ReinterpretCast<int32_t>(), in.ReinterpretCast<int32_t>(), n);
  if (mistake == kCastWithoutRounding) Cast(scratch.ReinterpretCast<bfloat16_t>(), in, RoundMode::CAST_NONE, n);
  if (mistake == kPartialOverlap) Abs(scratch[8], scratch, n);
  if (mistake == kRunningSumInOneCall) Add(scratch[n], scratch[n], scratch, 3 * n);
  if (mistake == kNoRoomForSelect) Select(out, bits, in, 0.0f, SELMODE::VSEL_TENSOR_SCALAR_MODE, n);
  if (mistake == kGarbageScalar) scratch.GetValue(0);
  if (mistake == kGatherPastBuffer) {
    Duplicate(scratch.ReinterpretCast<uint32_t>(), uint32_t{4 * n}, 8);
    PipeBarrier<PIPE_V>();
    Gather(out, in, scratch.ReinterpretCast<uint32_t>(), 0, 8);
  }

  if (mistake == kFlagSetTooEarly) SetFlag<HardEvent::V_S>(0);
  Muls(scratch, in, 1.0f, mistake == kGarbageOperand || mistake == kGarbageInSum ? n - 1 : n);
  if (mistake == kFlagSetTooEarly) WaitFlag<HardEvent::V_S>(0);
  if (mistake == kFlagSetTooEarly || mistake == kNoFlagBeforeScalarRead) scratch.GetValue(0);
  if (mistake == kNoBarrierBeforeWrite) Abs(in, in, n);
  if (mistake != kNoBarrierBeforeRead) PipeBarrier<PIPE_V>();
  if (mistake == kNoFlagBeforeIndices) CreateVecIndex(scratch, 0.0f, n);
  if (mistake == kNoFlagAfterScalarWrite) {
    PipeBarrier<PIPE_ALL>();
    scratch.SetValue(0, 1.0f);
  }
  if (mistake == kUseAfterFree) inputs.FreeTensor(in);
  Add(out, in, mistake == kGarbageInSum ? in : scratch, mistake == kUnwrittenOutput ? n - 1 : n);
  if (mistake == kGarbageInSum || mistake == kGarbageCondition) PipeBarrier<PIPE_V>();
  if (mistake == kGarbageInSum) WholeReduceSum(out, scratch, n, 1, 1, 1, 8);
  if (mistake == kGarbageCondition) Select(out, bits, out, 0.0f, SELMODE::VSEL_TENSOR_SCALAR_MODE, n);
  inputs.FreeTensor(in);
  outputs.EnQue(out);

  out = outputs.DeQue<float>();
  if (mistake == kOverlappingStores) DataCopy(y[first], out, 8);
  DataCopy(y[mistake == kWritePastTensor       ? first + 1
             : mistake == kCoresWriteSameBytes ? first / n * (n - 1)
                                               : first],
           out, n);
  outputs.FreeTensor(out);
  if (mistake == kReadBackUnordered) DataCopy(inputs.AllocTensor<float>(), y[first], n);
  if (mistake == kCachedReadOfOutput) y.GetValue(first);
  if (mistake == kWaitWithoutSet) WaitFlag<HardEvent::V_S>(0);
  if (mistake == kSetTwice || mistake == kFlagLeftSet) SetFlag<HardEvent::V_S>(0);
  if (mistake == kSetTwice) SetFlag<HardEvent::V_S>(0);
}

// Spreads each of 16 fp16 values over a block of y. Only the first `loaded` of them are read from x.
extern "C" __global__ __aicore__ void spread_halves(GM_ADDR x_data, GM_ADDR y_data, uint32_t loaded) {
  GlobalTensor<half> x, y;
  x.SetGlobalBuffer(reinterpret_cast<__gm__ half*>(x_data));
  y.SetGlobalBuffer(reinterpret_cast<__gm__ half*>(y_data));
  TPipe pipe;
  TBuf<TPosition::VECCALC> values, blocks;
  pipe.InitBuffer(values, 16 * sizeof(half));
  pipe.InitBuffer(blocks, 256 * sizeof(half));

  DataCopyPad(values.Get<half>(), x, {1, 2 * loaded, 0, 0, 0}, {});
  PipeBarrier<PIPE_ALL>();
  Brcb(blocks.Get<half>(), values.Get<half>(), 2, {});
  PipeBarrier<PIPE_ALL>();
  DataCopy(y, blocks.Get<half>(), 256);
}

// Mistakes that only the sanitizers see: an `index` of 4 overruns the array, and one of 2^16 overflows.
extern "C" __global__ __aicore__ void scalar_code(int64_t index) {
  int32_t values[4] = {};
  int32_t* volatile first = values;
  first[index % 8] = static_cast<int32_t>(index) * 65536;
}
