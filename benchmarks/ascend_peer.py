"""What is known of the forward of So-cean/mamba-ascendc (commit 973a37e), the fastest public Mamba2 for Ascend.

It takes and gives fp32, multiplies in fp16, and ends with the gate. Its code is not here, so its replay is recorded.
"""

from . import ascend_model
from .ascend_workloads import Shape

# Our model's replay of its three kernels' own source, traced on the emulator at the default shape: 130, 163 and 183.
# Its README has 632 for a 910B3.
REPLAYED_US = 476


def launch_bytes(shape: Shape) -> dict[str, int]:
    """The large tensors that each launch reads or writes, once each. Scratch and per-token terms are left out."""
    tokens = shape.batch * shape.length
    x, B = tokens * shape.heads * shape.headdim, tokens * shape.groups * shape.d_state
    states = x * shape.d_state // 128
    return {
        "x, B and C to fp16": (4 + 2) * (x + 2 * B),
        "those to each chunk's outputs and state, in fp32": 2 * (x + 2 * B) + 4 * (x + states),
        "those, C, x and z to y": 4 * (x + states) + 2 * B + 3 * 4 * x,
    }


def least_microseconds(shape: Shape) -> float:
    """The least that the model could give: its launches at the memory's full rate, as it treats the vendor's ops."""
    return sum(ascend_model.of_vendor_op(moved, 0, False).microseconds for moved in launch_bytes(shape).values())
