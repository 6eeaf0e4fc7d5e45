"""The reading of qemu's log, from which the Arm benchmark takes its counts."""

import pytest

from benchmarks.arm_counts import executed


def block(address, symbol, instructions=0):
    listing = [f"IN: {symbol}\n", *["0x00400580:  d503201f  nop\n"] * instructions, "\n"] if instructions else []
    return [*listing, f"Trace 0: {address} [0000/0000/0001/0000] {symbol}\n"]


def test_a_block_counts_each_time_that_it_runs_within_the_kernel():
    before = block("0xa0", "main", 100) + block("0xb0", "memcpy", 7)
    within = block("0xc0", "_ZN6mamba210run_kernelE", 3) + block("0xb0", "memcpy") * 2 + block("0xd0", "", 5)
    assert executed(before + within + block("0xe0", "main", 50) + block("0xb0", "memcpy")) == 3 + 2 * 7 + 5
    with pytest.raises(RuntimeError, match="no instruction"):
        executed(before)
