"""The cost model and the count of scalar instructions, on cases that can be worked out by hand."""

import struct

import numpy as np
import pytest

from benchmarks import ascend_model as model
from benchmarks import ascend_scalar
from tests.ascend.emulator import CUBE_CORE, Launch, Pipe, Step, Work

VECTOR_MICROSECOND = (0, Pipe.V, Work.VECTOR, model.CYCLES_PER_US - model.VECTOR_START_CYCLES, 0)


def microseconds(*steps, instructions=(0, 0, 0)):
    """Of one block, whose steps are (core, pipe, work, amount, new bytes), less the launch."""
    launch = Launch("kernel", True, [], [], 0, np.array([(0, *step) for step in steps], Step))
    return pytest.approx(model.of_kernel(launch, instructions).microseconds - model.LAUNCH_US)


def test_pipes_overlap_unless_a_flag_orders_them():
    load = (0, Pipe.MTE2, Work.COPY, 2 * model.FROM_L2["vector"], 0)
    flag = (0, Pipe.MTE2, Work.SET, 0, 0), (0, Pipe.V, Work.WAIT, 1, 0)
    assert microseconds(load, VECTOR_MICROSECOND) == 2
    assert microseconds(load, *flag, VECTOR_MICROSECOND) == 3


def test_a_vector_core_waits_for_the_write_back():
    result = (CUBE_CORE, Pipe.FIX, Work.COPY, 5 * model.TO_L2["cube"], 0)
    flag = (CUBE_CORE, Pipe.FIX, Work.SET, 0, 0), (0, Pipe.S, Work.WAIT, 1, 0)
    assert microseconds(result, *flag, VECTOR_MICROSECOND) == 6


def test_new_bytes_come_from_memory():
    size = model.FROM_MEMORY["vector"]
    assert microseconds((0, Pipe.MTE2, Work.COPY, size, size)) == 1


def test_short_rows_are_slow_even_from_the_cache():
    assert microseconds((0, Pipe.MTE2, Work.COPY_SHORT_ROWS, model.SHORT_ROWS, 0)) == 1


def test_a_slow_scalar_unit_starves_the_pipes():
    assert microseconds(*[VECTOR_MICROSECOND] * 4, instructions=(12 * model.CYCLES_PER_US, 0, 0)) == 12 + 1


def test_each_core_s_instructions_are_counted(tmp_path):
    source = tmp_path / "barriers.cpp"
    source.write_text(
        """
        #include "kernel_operator.h"
        extern "C" __global__ __aicore__ void barriers(int64_t count) {
          KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_MIX_AIC_1_2);
          if ASCEND_IS_AIC return;
          for (int64_t left = count * (AscendC::GetSubBlockIdx() + 1); left > 0; --left) AscendC::PipeBarrier<PIPE_V>();
        }
        """
    )
    few, many = (ascend_scalar.instructions(source, "barriers", 2, struct.pack("q", count)) for count in (100, 200))
    added = np.subtract(many, few).tolist()
    assert 200 <= added[0] <= 400  # a barrier and the loop's own instructions
    assert added == [added[0], 2 * added[0], 0] * 2
