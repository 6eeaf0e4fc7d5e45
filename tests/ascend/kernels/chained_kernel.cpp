// (a b) b, for squares of 64, with the first product going from L0C straight to L1.
#include "common/cube.h"

using namespace mamba2;

enum Mistake : int64_t { kNone, kNoFlag, kPastTheBuffer, kWrongRounding };

extern "C" __global__ __aicore__ void chain(GM_ADDR a, GM_ADDR b, GM_ADDR y, int64_t mistake) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
  if ASCEND_IS_AIV
    return;
  AscendC::TPipe pipe;
  Cube<bfloat16_t> cube;
  Sums sum(2);
  Operands<bfloat16_t> operands(3 * 64 * 64, 1);
  operands.open();
  const Matrix<bfloat16_t> left = operands.add(64, 64), right = operands.add(64, 64), kept = operands.add(64, 64);
  left.load(a, 0);
  right.load(b, 0);
  operands.hand_over();
  sum.open();
  cube.add_product<kAsStored, kAsStored>(sum, left, right);
  sum.hand_over();
  if (mistake == kWrongRounding) AscendC::Fixpipe<bfloat16_t, float, AscendC::CFG_NZ>(kept.data, sum.data, {});
  sum.store(mistake == kPastTheBuffer ? kept.columns(16, 64) : kept, 0);
  sum.close();
  if (mistake != kNoFlag) sync<AscendC::HardEvent::FIX_MTE1>();
  cube.multiply<kAsStored, kAsStored>(sum, y, 0, kept, right);
  operands.close();
}
