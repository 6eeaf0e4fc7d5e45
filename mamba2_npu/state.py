"""The fixed-size memory that a block carries from one call to the next."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .upstream import GetAttrKey, register_pytree_node

NO_DOCUMENT = torch.iinfo(torch.int64).min


class Mamba2State:
    """All that a block remembers of its input. It unpacks as the pair `conv, ssm`, in fp32 (fp64 for an fp64 block).

    conv: [batch, d_conv - 1, conv_dim], the convolution's latest inputs, oldest first.
    ssm: [batch, nheads, headdim, d_state].
    seq_idx: int64 [batch], the id of each row's current document, or NO_DOCUMENT. None until a call gives ids.
    """

    conv: Tensor
    ssm: Tensor
    seq_idx: Tensor | None

    # Not `__init__`, because unpickling calls only `__new__`, and stored states hold their tensors as its arguments.
    def __new__(cls, conv: Tensor, ssm: Tensor, seq_idx: Tensor | None = None) -> "Mamba2State":
        state = object.__new__(cls)
        state.conv, state.ssm, state.seq_idx = conv, ssm, seq_idx
        return state

    def __getnewargs__(self) -> tuple[Tensor, Tensor]:
        return self.conv, self.ssm

    def __len__(self) -> int:
        return 2

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.conv, self.ssm))

    def __getitem__(self, index: Any) -> Any:
        return (self.conv, self.ssm)[index]

    def __repr__(self) -> str:
        return f"Mamba2State(conv={self.conv!r}, ssm={self.ssm!r}, seq_idx={self.seq_idx!r})"

    def map(self, change: Callable[[Tensor], Tensor]) -> "Mamba2State":
        """The state with `change` applied to each tensor, for example to select rows."""
        return Mamba2State(change(self.conv), change(self.ssm), None if self.seq_idx is None else change(self.seq_idx))

    def detach(self) -> "Mamba2State":
        """The same values without their autograd history, for truncated backpropagation."""
        return self.map(lambda value: value.detach())

    def clone(self) -> "Mamba2State":
        """A copy that `Mamba2Block.step` can advance without touching this one."""
        return self.map(lambda value: value.clone(memory_format=torch.contiguous_format))

    def to(self, device: torch.device | str) -> "Mamba2State":
        """The state on another device."""
        return self.map(lambda value: value.to(device))


def as_state(state: object) -> Mamba2State:
    """`state`, which may also be a plain (conv, ssm) pair."""
    if isinstance(state, Mamba2State):
        return state
    if not isinstance(state, (tuple, list)) or len(state) != 2:
        raise TypeError(f"state is a {type(state).__name__}; expected a Mamba2State(conv, ssm), as init_state makes")
    return Mamba2State(*state)


def _tensors(state: Mamba2State) -> list[Tensor]:
    return [state.conv, state.ssm] if state.seq_idx is None else [state.conv, state.ssm, state.seq_idx]


Sequence.register(Mamba2State)
# Files written by torch.save and torch.export.save refer to the class by its name.
torch.serialization.add_safe_globals([Mamba2State])
register_pytree_node(
    Mamba2State,
    lambda state: (_tensors(state), None),
    lambda tensors, _: Mamba2State(*tensors),
    serialized_type_name="mamba2_npu.state.Mamba2State",
    flatten_with_keys_fn=lambda state: (
        [(GetAttrKey(name), t) for name, t in zip(("conv", "ssm", "seq_idx"), _tensors(state), strict=False)],
        None,
    ),
)
