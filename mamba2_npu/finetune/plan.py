"""The memory that each device will need, from a rehearsal of the run's largest step on a model without weights."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..backends.encoding import PLAIN
from ..backends.packing import PANEL
from ..decoder.reader import Checked
from ..hf.checkpoints.origin import plain_name
from ..hf.fit import Outline, weight_bytes
from ..hf.loading import pick_device
from ..quantization import QuantizedWeight, bits_for
from .arguments import Devices
from .recipe import Recipe
from .rehearsal import Rehearsal
from .sharding import cast_modules, units

# How many tensors of a weight's size an optimiser keeps. The others are taken to keep two, as AdamW does.
_MOMENTS = {"sgd": 0, "adafactor": 0, "adagrad": 1, "rmsprop": 1}


class Plan(NamedTuple):
    """In bytes, on each device. step: the peak of activations and gradients. gathered: FSDP2's whole layers.

    host: what the main process holds on the host while it loads or saves.
    """

    weights: int
    optimizer: int
    step: int
    gathered: int
    host: int

    @property
    def gaps(self) -> int:
        """What an allocator keeps between the tensors that come and go. The rule is fitted to runs on glibc."""
        passing = self.step + self.gathered
        return max(min(passing, 256 * 2**20), passing // 4)


def _stand_in(name: str, weight: Tensor, kind: str | None, rehearsal: Rehearsal) -> Tensor:
    if weight.requires_grad or kind is None or (bits := bits_for(name, weight.shape, kind)) is None:
        return rehearsal.hollow(weight)
    *stack, outputs, inputs = weight.shape
    forms, panels = (PLAIN[bits].words(inputs), PLAIN[bits].lines(inputs)), -(-outputs // PANEL)
    parts = (torch.empty(*stack, panels, size, PANEL, dtype=dtype, device="meta") for size, dtype in forms)
    packed, scales = map(rehearsal.hollow, parts)
    return QuantizedWeight(packed, scales, outputs, weight.dtype)


def _make_hollow(model: nn.Module, kind: str | None, rehearsal: Rehearsal) -> None:
    for name, weight in model.named_parameters():
        values = _stand_in(plain_name(name).replace(".token_adapter", ""), weight, kind, rehearsal)
        torch.utils.swap_tensors(weight, nn.Parameter(values, weight.requires_grad))
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, rehearsal.hollow(buffer))


def _bytes(weight: Tensor) -> int:
    return weight.packed.nbytes + weight.scales.nbytes if type(weight) is QuantizedWeight else weight.nbytes


def _trained_bytes(weights: Iterable[Tensor]) -> int:
    return sum(4 * weight.numel() for weight in weights if weight.requires_grad)


def _step_bytes(
    model: Checked, batch: dict[str, Tensor], recipe: Recipe, devices: Devices, rehearsal: Rehearsal
) -> int:
    """A gradient takes its memory during the backward, unless it has it from an earlier pass or in DDP's buckets."""
    shards = devices.number if devices.sharded else 1
    are_kept = recipe.gradient_accumulation_steps > 1 or devices.number > shards

    def reduce(weight: Tensor) -> None:
        weight.grad = None
        rehearsal.count(0 if are_kept else 4 * weight.numel() // shards)

    for weight in model.parameters():
        if weight.requires_grad:
            weight.register_post_accumulate_grad_hook(reduce)
    rehearsal.count(_trained_bytes(set(model.parameters())) // shards if are_kept else 0)
    if recipe.activation_checkpointing:
        model.activation_checkpointing_enable()
    with rehearsal:
        with torch.autocast("cpu", devices.dtype, enabled=devices.dtype != torch.float32):
            loss = model.train()(**batch, use_cache=False, **{"skip_logits": True} if model.can_generate() else {}).loss
        loss.backward()
    return rehearsal.peak


def _gathered_bytes(model: nn.Module, devices: Devices) -> int:
    """The root's weights stay gathered. A layer's weights and gradients lie once more in a collective's buffer."""
    layers = [set(unit.parameters()) for unit in units(model)[:-1]]
    root = set(model.parameters()).difference(*layers)
    sizes = [sum(map(_bytes, layer)) for layer in layers]
    weights = max(sizes, default=0) + (max(sizes, default=0) if devices.reshard_after_forward else sum(sizes))
    gradients = 2 * max(map(_trained_bytes, layers), default=0)
    return sum(map(_bytes, root)) + _trained_bytes(root) + weights + gradients


def plan_memory(stored: Outline, model: nn.Module, batch: dict[str, Tensor], recipe: Recipe, devices: Devices) -> Plan:
    """stored: the base. model: from `outlined_model`, which this uses up. batch: one device's largest."""
    present = pick_device()  # without torch_npu there is no such device, and a CPU's codes are a little larger
    device = present if present.type == devices.kind else torch.device("cpu")
    size = partial(weight_bytes, stored.model, stored.dtype, device=device)
    base_bytes, kind, rehearsal = size(stored.quantize, packed=stored.packed), stored.quantize, Rehearsal()
    trained = _trained_bytes(set(model.parameters()))
    weights = trained + (0 if recipe.lora is None else base_bytes)
    moments = trained * _MOMENTS.get(recipe.trainer.get("optim", ""), 2)
    for module in cast_modules(model, devices.dtype) if devices.sharded else ():
        module.to(devices.dtype)
    if stored.packed is not None:  # whichever of our types is nearer in size stands for the publisher's
        kind = min(("int4", "int8"), key=lambda each: abs(size(each, packed=None) - base_bytes))
    _make_hollow(model, kind, rehearsal)
    step = _step_bytes(model, batch, recipe, devices, rehearsal)
    if not devices.sharded:
        return Plan(weights, moments, step, 0, weights)
    shards = devices.number
    return Plan(weights // shards, moments // shards, step, _gathered_bytes(model, devices), max(weights, moments))
