"""The backbone's decode step on a CPU, as a graph of the decoder over the caller's own states."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ...backends import graph_capture
from ...backends.graphs import CannotCapture
from ...decoder import families
from ...decoder.batch import Batch
from ...decoder.bypass import CannotBypass
from ...decoder.decoder import run_stack
from ...decoder.reader import Reader
from ...nn.pool import StatePool, is_writable
from ...ops.linear import may_skip_ops
from ...ops.step import checked_slots


class DecodeStep:
    """x [B, d] -> the final hidden states [B, d], with the modules' result bit for bit.

    It raises CannotCapture if only calling the modules would be right. They also name what does not fit.
    """

    @torch.no_grad()
    def __init__(self, backbone: nn.Module, x: Tensor, pool: StatePool) -> None:
        self._states = states = pool.tensors()
        read = Reader(backbone, vars(backbone).get("backend"), x.device, x.dtype)
        if type(x) is not Tensor or not x.numel() or not may_skip_ops() or not read.on_cpu_kernels:
            raise CannotCapture
        try:
            stack = families.mamba2(read, backbone)
        except CannotBypass as reason:
            raise CannotCapture from reason
        specs = [each for spec in read.specs for each in spec.per_slot.values()]
        fit = all(
            type(state) is Tensor and is_writable(state) and (state.shape[1:], state.dtype) == spec[:2]
            for state, spec in zip(states, specs, strict=True)
        )
        norms = [stack.norm, *(block.norm for block in stack.blocks)]
        fit = fit and all(norm.weight.dtype == x.dtype for norm in norms)
        capture = graph_capture(x.device)
        if not fit or capture is None or read.calls_modules or read.has_adapters or not read.on_cpu_kernels:
            raise CannotCapture
        with torch.inference_mode(False):
            self._x = torch.empty(x.shape, dtype=x.dtype, device="cpu")
            self._rows = torch.arange(len(x) + 1, dtype=torch.int32, device="cpu")
            self._slots = self._rows[:-1].clone()
        unused = self._slots[:0]
        batch = Batch(unused, unused, unused, self._rows, self._slots, unused, unused, len(x), 1)
        cache = [{"conv": state.conv, "ssm": state.ssm} for state in pool]
        self._graph = capture(lambda: run_stack(stack, self._x, batch, cache))

    def takes(self, x: Tensor, pool: StatePool) -> bool:
        same_input = x.shape == self._x.shape and x.dtype == self._x.dtype
        return same_input and all(new is old for new, old in zip(pool.tensors(), self._states, strict=True))

    def __call__(self, x: Tensor, slots: Tensor | None, then: Callable[[], object] | None) -> Tensor:
        """Either all the states advance and `then` is called, or nothing happens."""
        self._x.copy_(x.detach())
        self._slots.copy_(
            self._rows[:-1] if slots is None else checked_slots(slots, len(x), len(self._states[0]), x.device)
        )
        torch.autograd.graph.increment_version(self._states)  # a backward that saved the old values must fail
        return self._graph.replay(then).clone()
