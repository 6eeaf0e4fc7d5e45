"""One pass of calibration text through a model, which rounds each projection just before the text reaches it.

So a projection sees the inputs of the quantised model, and only one float matrix and one layer's activations are needed
at a time.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backends.encoding import PLAIN
from .floats import Floats, Rows, UnreadWeight
from .gptq import Moments, round_for
from .rounding import checked_rows
from .weight import QuantizedWeight

# Every expert also gets a sample of all tokens, so that one that the text seldom or never reaches is calibrated too.
_SAMPLE_TOKENS = 1024
_SAMPLE_WEIGHT = 0.25  # of those tokens, against the expert's own
_HEADS = ("lm_head", "score")


@dataclass(eq=False)
class Waiting:
    """A float weight, and each module that has it, with its name there. without_data: rounds some of its rows."""

    floats: Floats
    bits: int
    for_npu: bool
    places: list[tuple[nn.Module, str]]
    without_data: Callable[[Rows], tuple[Tensor, Tensor]]

    @property
    def weight(self) -> Tensor:
        return getattr(*self.places[0])

    def matrix(self, *expert: int) -> Tensor:
        return checked_rows(self.floats, (*expert, slice(0, self.floats.shape[-2]))).float()

    def replace(self, weight: Tensor) -> None:
        parameter = nn.Parameter(weight.to(self.weight.device, self.weight.dtype), requires_grad=False)
        for module, key in self.places:
            setattr(module, key, parameter)


class _AtTheHead(Exception):
    """The logits of so many tokens would be larger than anything else."""


def checked_ids(model: nn.Module, ids: object) -> Tensor:
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    if not embeddings:
        raise ValueError(f"calibration is token ids, but a {type(model).__name__} has no embeddings")
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64):
        found = f"has dtype {ids.dtype}" if isinstance(ids, Tensor) else f"is a {type(ids).__name__}"
        raise TypeError(f"calibration {found}; expected a tensor of token ids")
    if ids.dim() != 2 or ids.numel() == 0:
        raise ValueError(f"calibration has shape {list(ids.shape)}; expected [rows, tokens], with at least one token")
    if not 0 <= int(ids.min()) <= int(ids.max()) < (size := embeddings[0].weight.shape[0]):
        raise ValueError(f"calibration has ids from {int(ids.min())} to {int(ids.max())}; expected 0 to {size - 1}")
    return ids.to(embeddings[0].weight.device, torch.int64)


def _matrix(waiting: Waiting, moments: Moments, *expert: int) -> Tensor:
    floats = waiting.floats
    if not moments.total.diagonal().sum().isfinite():
        raise ValueError(f"the inputs of {floats.name} overflow on the calibration text; load it again, in fp32")
    words, scales = round_for(moments, waiting.matrix(*expert), waiting.bits, waiting.for_npu)
    return QuantizedWeight.from_rows(
        floats.shape[-2:], PLAIN[waiting.bits], waiting.weight.dtype, lambda at: (words[at], scales[at])
    )


def _round_experts(module: Any, stacks: dict[str, Waiting], x: Tensor, chosen: Tensor) -> None:
    """x: the tokens [T, I]. chosen: the experts [T, K] that each goes to."""
    is_gated = hasattr(module, "gate_up_proj")
    up = "gate_up_proj" if is_gated else "up_proj"
    sample = x[torch.linspace(0, len(x) - 1, min(len(x), _SAMPLE_TOKENS), device="cpu").long()]
    rounded: dict[str, list[Tensor]] = {key: [] for key in stacks}

    def weight_for(inputs: Tensor, key: str, expert: int) -> Tensor:
        if key not in stacks:
            return getattr(module, key)[expert]
        moments = Moments(inputs.shape[-1]).add(inputs[: len(sample)], _SAMPLE_WEIGHT).add(inputs[len(sample) :])
        rounded[key].append(_matrix(stacks[key], moments, expert))
        return rounded[key][-1]

    for expert in range(getattr(module, up).shape[0]):
        inputs = torch.cat([sample, x[(chosen == expert).any(-1)]])
        hidden = F.linear(inputs, weight_for(inputs, up, expert).to(x.device))
        gate, *value = hidden.chunk(2, -1) if is_gated else (hidden,)
        weight_for(module.act_fn(gate) * value[0] if is_gated else module.act_fn(gate), "down_proj", expert)
    for key, waiting in stacks.items():
        waiting.replace(torch.stack(rounded.pop(key)))


def _stop(*_: object) -> None:
    raise _AtTheHead


def _run(model: nn.Module, ids: Tensor, hooks: dict[nn.Module, Callable[..., None]]) -> None:
    heads = {module: _stop for name, module in model.named_modules() if name.rpartition(".")[2] in _HEADS}
    options = {"use_cache": False} if hasattr(getattr(model, "config", None), "use_cache") else {}
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        for module, hook in (hooks | heads).items():
            stack.enter_context(module.register_forward_pre_hook(hook))
        with contextlib.suppress(_AtTheHead), torch.autocast("cpu", enabled=False):
            model.eval()(ids, **options)


def calibrate(model: nn.Module, ids: Tensor, weights: list[Waiting]) -> None:
    """Round those of `weights` that the ids [rows, T] reach, and take them out of the list to free their floats."""
    # A weight that several layers share stays as it is until all of their inputs are known.
    shared: dict[Waiting, Moments] = {}

    def before(module: nn.Module, args: tuple[Tensor, ...]) -> None:
        own = {key: waiting for waiting in weights for owner, key in waiting.places if owner is module}
        if (waiting := own.get("weight")) and len(waiting.places) > 1:
            if waiting not in shared:
                shared[waiting] = Moments(args[0].shape[-1])
            if type(waiting.weight) is UnreadWeight:
                waiting.replace(waiting.matrix())
            shared[waiting].add(args[0])
            return
        if waiting:
            waiting.replace(_matrix(waiting, Moments(args[0].shape[-1]).add(args[0])))
        elif own:
            _round_experts(module, own, *args[:2])
        for waiting in own.values():
            weights.remove(waiting)

    _run(model, ids, {module: before for waiting in weights for module, _ in waiting.places})
    for waiting, moments in shared.items():
        waiting.replace(_matrix(waiting, moments))
        weights.remove(waiting)
