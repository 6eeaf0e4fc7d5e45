"""One mixer's state on its way through one call."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..mixer import MixerParts, mix, mix_step
from ..state import Mamba2State, restarted


@dataclass(slots=True)
class Carry:
    """The mixer reads `before` and fills `after`. The cache is written later, so a checkpointed layer can run twice.

    before: None means no history.
    in_place: advance `before` itself, by one token, at `slots`; `after` stays empty.
    recorded: how many of the call's last tokens must be undoable.
    after: the states one token apart that end with the call's last.
    """

    before: Mamba2State | None
    in_place: bool = False
    slots: Tensor | None = None
    recorded: int = 0
    after: list[Mamba2State] = field(default_factory=list)


def _unchanged(x: Tensor) -> Tensor:
    return x


def mix_carrying(
    parts: MixerParts, x: Tensor, attention_mask: Tensor | None, seq_idx: Tensor | None, carry: Carry | None
) -> Tensor:
    """`mix` for x [B, T, d], with the states in `carry`."""
    if carry is None:
        return mix(parts, x, attention_mask, seq_idx)[0]
    if carry.in_place:
        return mix_step(parts, x.squeeze(1), carry.before, carry.slots).unsqueeze(1)  # type: ignore[arg-type]
    length = x.shape[1]
    first_end = max(length - carry.recorded, 1)
    if first_end >= length:
        y, state = mix(parts, x, attention_mask, seq_idx, carry.before)
        carry.after = [state]
        return y

    # The projections still see all tokens at once, which is what makes verifying a draft cheap.
    projected, core = parts.in_proj(x), parts._replace(in_proj=_unchanged, out_proj=_unchanged)
    outputs, states, state = [], [], carry.before  # type: ignore[assignment]
    for start, end in zip((0, *range(first_end, length)), range(first_end, length + 1), strict=True):
        mask = None if attention_mask is None else attention_mask[:, start:end]
        if start and seq_idx is not None:
            state = restarted(state, seq_idx[:, start] != seq_idx[:, start - 1])
        y, state = mix(core, projected[:, start:end], mask, None if seq_idx is None else seq_idx[:, start:end], state)
        outputs.append(y)
        states.append(state)
    carry.after = states
    return parts.out_proj(torch.cat(outputs, dim=1))


def is_shared(value: Tensor) -> bool:
    """Whether autograd or inference mode forbids updating `value` in place."""
    return value.requires_grad or (value.is_inference() and not torch.is_inference_mode_enabled())


def steppable(value: Tensor) -> Tensor:
    """`value`, or a copy if a step may not advance it."""
    return value.detach().clone(memory_format=torch.contiguous_format) if is_shared(value) else value.contiguous()


def cast(value: Tensor, dtype: torch.dtype) -> Tensor:
    """`value.to(dtype)`, without its cost per decoded token when there is nothing to do."""
    return value if value.dtype == dtype else value.to(dtype)
