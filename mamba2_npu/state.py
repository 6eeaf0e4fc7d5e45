"""The fixed-size memory that a block carries from one call to the next."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree


class Mamba2State(NamedTuple):
    """All that a block remembers of its input, in fp32 (fp64 for an fp64 block).

    conv: [batch, d_conv - 1, conv_dim], the convolution's latest inputs, oldest first.
    ssm: [batch, nheads, headdim, d_state].
    """

    conv: Tensor
    ssm: Tensor

    def detach(self) -> "Mamba2State":
        """The same values without their autograd history, for truncated backpropagation."""
        return Mamba2State(self.conv.detach(), self.ssm.detach())

    def clone(self) -> "Mamba2State":
        """A copy that `Mamba2Block.step` can advance without touching this one."""
        return Mamba2State(self.conv.clone(), self.ssm.clone())

    def to(self, device: torch.device | str) -> "Mamba2State":
        """The state on another device."""
        return Mamba2State(self.conv.to(device), self.ssm.to(device))


def restarted(state: Mamba2State, rows: Tensor) -> Mamba2State:
    """The state with no history in `rows` [B] (bool)."""
    rows = rows.to(state.ssm.device)
    return Mamba2State(
        state.conv.masked_fill(rows[:, None, None], 0), state.ssm.masked_fill(rows[:, None, None, None], 0)
    )


# Files written by torch.save and torch.export.save refer to the class by this name.
_pytree._register_namedtuple(Mamba2State, serialized_type_name="mamba2_npu.state.Mamba2State")
torch.serialization.add_safe_globals([Mamba2State])
