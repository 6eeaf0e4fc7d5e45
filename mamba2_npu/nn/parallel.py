"""Context parallelism: each rank of a process group holds one slice of every row, and all work at the same time.

The recurrence is linear in its state. So each rank works out what its slice adds to a state and how much it decays one,
the ranks exchange those, and each then scans its slice from the true state. The traffic does not depend on the length.
"""

import re
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from ..backends.portable.indexing import take_tokens
from ..backends.precision import state_dtype
from ..ops.checks import step_size_range
from ..state import NO_DOCUMENT, Mamba2State
from . import mamba1, mixer
from .layout import SeqLayout
from .mixer import MixerParts

_MIXES_TOKENS = re.compile("Attention|Attn|MHA")  # in a class's name
_LOG_DECAY_FLOOR = -60.0  # far below rounding; smaller weights would be denormal numbers, which are slow


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, group: Any) -> Tensor:
        ctx.group, gathered = group, value.new_empty(dist.get_world_size(group), *value.shape)
        dist.all_gather(list(gathered), value.contiguous(), group)
        return gathered

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total[dist.get_rank(ctx.group)], None


def all_gather(value: Tensor, group: Any) -> Tensor:
    """[...] -> [ranks, ...]. In the backward, each rank's value gets the sum of all ranks' gradients."""
    return _AllGather.apply(value, group)


def last_known(values: Tensor, default: Tensor | None = None) -> Tensor:
    """int64 [ranks, B] -> [batch]: the last that is not NO_DOCUMENT, or else `default`."""
    known = values.new_full(values.shape[1:], NO_DOCUMENT) if default is None else default
    for value in values:
        known = torch.where(value == NO_DOCUMENT, known, value)
    return known


def join_layout(
    layout: SeqLayout, position_ids: Tensor | None, cu_seqlens: Any, state_ids: Tensor | None, group: Any
) -> SeqLayout:
    """The layout of this rank's slice, whose first real token is now compared with the earlier ranks' last."""
    if cu_seqlens is not None and layout.seq_idx is None:
        raise ValueError("cu_seqlens cannot say whether a document goes on from the rank before; give seq_idx")
    labels = position_ids if layout.seq_idx is None else layout.seq_idx
    if labels is None:
        return layout
    last: Any = SeqLayout(layout.padding, seq_idx=labels.long()).next_ids(None)
    earlier = all_gather(last, group)[: dist.get_rank(group)]
    previous, first = last_known(earlier, None if layout.seq_idx is None else state_ids), layout.move(labels)[:, 0]
    restart = (previous != NO_DOCUMENT) & (first <= previous if layout.seq_idx is None else first != previous)
    starts = layout.move_back(F.pad(restart[:, None], (0, labels.shape[1] - 1)))
    return SeqLayout(layout.padding, starts if layout.starts is None else starts | layout.starts, layout.seq_idx)


def _in_last_document(layout: SeqLayout, like: Tensor) -> Tensor:
    """bool [batch, T]: the real tokens of each row's last document, after `layout.move`."""
    real = torch.ones_like(like[..., 0], dtype=torch.bool) if layout.padding is None else layout.padding.moved_real
    return real if layout.documents is None else real & (layout.documents.values == layout.documents.values[:, -1:])


def _keeps_history(layout: SeqLayout, like: Tensor) -> Tensor:
    """bool [batch]: whether no document starts in the row."""
    return like.new_ones(len(like), dtype=torch.bool) if layout.starts is None else ~layout.starts.any(1)


def _conv_effect(xBC: Tensor, layout: SeqLayout, history: int) -> tuple[Tensor, Tensor]:
    """What xBC [batch, T, W] puts into a conv state, [batch, K - 1, W], and how far it shifts one, [batch]."""
    batch, length, _ = xBC.shape
    ends = torch.full((batch,), length, device=xBC.device) if layout.padding is None else layout.padding.lengths
    index = ends[:, None] + torch.arange(-history, 0, device=xBC.device)
    kept = (index >= 0) & _in_last_document(layout, xBC).gather(1, index.clamp(min=0))
    added = take_tokens(xBC, index.clamp(min=0)).masked_fill(~kept[..., None], 0)
    return added.to(state_dtype(xBC)), torch.where(_keeps_history(layout, xBC), ends.clamp(max=history), history)


def _shifted(conv: Tensor, added: Tensor, places: Tensor) -> Tensor:
    history = conv.shape[1]
    index = places.long()[:, None] + torch.arange(history, device=conv.device)
    return take_tokens(F.pad(conv, (0, 0, 0, history)), index) + added


def _by_group(x: Tensor, groups: int) -> Tensor:
    """[batch, T, H, P] -> [batch, G, T, H / G * P]."""
    return x.flatten(2).unflatten(-1, (groups, -1)).transpose(1, 2)


def _masked(values: Tensor, kept: Tensor | None) -> Tensor:
    return values if kept is None else values.masked_fill(~kept[..., None, None], 0)


class _AddedState(torch.autograd.Function):
    """The sum over tokens of weight * outer(x, B), [batch, H, P, N]. It saves only what the scan saves anyway.

    x: [batch, T, H, P]. B: [batch, T, G, N]. weights: [batch, T, H].
    kept: bool [batch, T], the tokens that count, or None for all. A weight of 0 alone would let a NaN through.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, B: Tensor, weights: Tensor, kept: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, B, weights, kept)
        x, B = _masked(x, kept), _masked(B, kept).to(weights.dtype)
        with torch.autocast(x.device.type, enabled=False):
            added = _by_group(x * weights[..., None], B.shape[2]).mT @ B.transpose(1, 2)
        return added.reshape(len(x), *x.shape[2:], B.shape[3])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_added: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, B, weights, kept = ctx.saved_tensors
        x, B = _masked(x, kept), _masked(B, kept).to(weights.dtype)
        d_added = d_added.reshape(len(x), B.shape[2], -1, B.shape[3])
        with torch.autocast(x.device.type, enabled=False):
            dB = (_by_group(x * weights[..., None], B.shape[2]) @ d_added).transpose(1, 2)
            d_weighted = (B.transpose(1, 2) @ d_added.mT).transpose(1, 2).reshape(x.shape)
        d_weights = (d_weighted * x).sum(-1)
        return _masked(d_weighted.mul_(weights[..., None]), kept), _masked(dB, kept), d_weights, None


def _ssm_effect(parts: MixerParts, x: Tensor, B: Tensor, dt: Tensor, layout: SeqLayout) -> tuple[Tensor, Tensor]:
    """What these tokens' scan adds to an ssm state, [batch, H, P, N], and how much of one it keeps, [batch, H]."""
    dtype, kept = state_dtype(x), None if layout.is_dense else _in_last_document(layout, dt)
    dt = dt if kept is None else dt.masked_fill(~kept[..., None], 0)
    steps = F.softplus(dt.to(dtype) + parts.dt_bias.to(dtype)).clamp(*step_size_range(parts.dt_limit))
    steps = steps if layout.padding is None else steps * layout.padding.moved_real[..., None]
    # Summed from the end, the recent tokens, which matter most, keep their digits.
    to_end = F.pad(steps * -parts.A_log.to(dtype).exp(), (0, 0, 0, 1)).flip(1).cumsum(1).flip(1)
    decay = to_end.clamp(min=_LOG_DECAY_FLOOR).exp() * (to_end > _LOG_DECAY_FLOOR)
    added = _AddedState.apply(x, B, steps * decay[:, 1:], kept)
    return added, decay[:, 0] * _keeps_history(layout, x)[:, None]


def _decayed(ssm: Tensor, added: Tensor, kept: Tensor) -> Tensor:
    kept = kept if kept.dim() == ssm.dim() else kept[..., None, None]  # Mamba-1 decays each value by itself
    return ssm.masked_fill(kept == 0, 0) * kept + added  # a product alone would carry a NaN into the next document


def _across_ranks(first: Tensor, added: Tensor, change: Tensor, apply: Any, group: Any) -> tuple[Tensor, Tensor]:
    """The state that enters this rank's slice and the one after the last rank's, from each rank's effect on a state."""
    gathered = all_gather(torch.cat([added.flatten(), change.to(added.dtype).flatten()]), group)
    states = [first]
    for each in gathered:
        states.append(apply(states[-1], each[: added.numel()].view_as(added), each[added.numel() :].view_as(change)))
    # Through the stack even the first rank's state depends on the exchange, so every rank joins its backward.
    stacked = torch.stack(states)
    return stacked[dist.get_rank(group)], stacked[-1]


def prefill(
    parts: MixerParts, x: Tensor, layout: SeqLayout, state: Mamba2State | None, group: Any
) -> tuple[Tensor, Mamba2State]:
    """`mixer.prefill` for this rank's slice x [batch, T, d]. Both states are those of the whole row, on every rank."""
    if not x.numel():
        raise ValueError("this rank's slice is empty; expected at least one token, which may be masked")
    zeros = Mamba2State(*(x.new_zeros(shape, dtype=state_dtype(x)) for shape in mixer.state_shapes(parts, len(x))))
    first, history = zeros if state is None else state, parts.d_conv - 1
    mixer.check_state(parts, first, len(x), x)
    size = mixer.segment_length(parts, x, parts.in_proj, parts.norm, parts.out_proj) or x.shape[1]
    layouts = layout.split((*range(0, x.shape[1], size), x.shape[1])) if size < x.shape[1] else [layout]
    segments = x.split(size, 1)

    @cache
    def projected(index: int) -> tuple[Tensor | None, Tensor, Tensor, Tensor]:
        return mixer.branches(parts, parts.in_proj(layouts[index].move(segments[index])))

    # Only the last segments are projected ahead of this exchange. The others' backward then frees memory as it goes.
    added, places = zeros.conv, 0
    for index in range(len(layouts))[-2 if layout.is_dense and size >= history else 0 :]:
        more, shift = _conv_effect(projected(index)[2], layouts[index], history)
        added, places = _shifted(added, more, shift), (shift + places).clamp(max=history)  # type: ignore[assignment]
    conv, last_conv = _across_ranks(first.conv, added, places, _shifted, group)  # type: ignore[arg-type]

    added, kept, convolved = zeros.ssm, torch.ones_like(zeros.ssm[..., 0, 0]), []
    for index, each in enumerate(layouts):
        mlp, z, xBC, dt = projected(index)
        xBC, conv = mixer.convolve(parts, xBC, each.initial(conv), each)
        operands = mixer.split_xBC(parts, xBC)
        more, decay = _ssm_effect(parts, operands[0], operands[1], dt, each)
        added, kept = _decayed(added, more, decay), decay * kept
        convolved.append((mlp, z, operands, dt))
    ssm, last_ssm = _across_ranks(first.ssm, added, kept, _decayed, group)

    outputs = []
    for (mlp, z, operands, dt), each in zip(convolved, layouts, strict=True):
        y, ssm = mixer.scan(parts, *operands, dt, each.initial(ssm), each)
        outputs.append(each.move_back(parts.out_proj(mixer.gate(parts, mlp, y, z))))
    ids = first.seq_idx
    if state is not None and layout.seq_idx is not None:
        ids = last_known(all_gather(layout.next_ids(None), group), ids)  # type: ignore[arg-type]
    return torch.cat(outputs, dim=1), Mamba2State(last_conv, last_ssm, ids)


def mix_mamba1(parts: mamba1.Mamba1Parts, x: Tensor, z: Tensor, layout: SeqLayout, group: dist.ProcessGroup) -> Tensor:
    """`mamba1.mix` for this rank's slice. What it adds to a state has no shorter form here, so it is scanned twice."""
    added, places = _conv_effect(x, layout, parts.d_conv - 1)
    conv, _ = _across_ranks(torch.zeros_like(added), added, places, _shifted, group)
    x, _ = mixer.convolve(parts, x, layout.initial(conv), layout)
    selection, dtype = mamba1.select(parts, x), state_dtype(x)
    _, added = mamba1.scan(parts, x, None, layout, None, selection)
    steps = F.softplus(selection.dt.to(dtype) + (0 if selection.dt_bias is None else selection.dt_bias.to(dtype)))
    total = steps.masked_fill(~_in_last_document(layout, x)[..., None], 0).sum(1)
    kept = (total[..., None] * -parts.A_log.to(dtype).exp()).exp() * _keeps_history(layout, x)[:, None, None]
    ssm, _ = _across_ranks(torch.zeros_like(added), added, kept, _decayed, group)
    return mamba1.scan(parts, x, z, layout, layout.initial(ssm), selection)[0]


def _takes_group(module: nn.Module) -> bool:
    """Not by `hasattr`, which PEFT's wrappers pass on to what they wrap."""
    return hasattr(type(module), "context_group") or "context_group" in vars(module)


def _sees_whole_rows(module: nn.Module) -> bool:
    """Whether it mixes tokens in a way that is not split. A module or its class may say so itself."""
    said = vars(module).get("sees_whole_rows", getattr(type(module), "sees_whole_rows", None))
    is_recurrent = isinstance(module, nn.RNNBase) or (hasattr(module, "A_log") and not hasattr(module, "context_group"))
    return (is_recurrent or bool(_MIXES_TOKENS.search(type(module).__name__))) if said is None else said


def check_splittable(module: nn.Module) -> None:
    """Refuse what `context_parallel` cannot split. This needs neither weights nor a process group."""
    named = module.named_modules()
    refused = [(name or "the module", type(each).__name__) for name, each in named if _sees_whole_rows(each)]
    if getattr(getattr(module, "active_peft_config", None), "is_prompt_learning", False):
        refused.append(("the module", "model with a learned prompt"))
    if refused:
        raise ValueError("{} is a {}, which context_parallel cannot split over ranks".format(*refused[0]))
    if not any(map(_takes_group, module.modules())):
        raise ValueError(f"{type(module).__name__} holds no Mamba2Block")


def context_parallel(module: Any, group: Any = None) -> Any:
    """Split each row over the ranks of `group` (by default all), in place. Each rank then passes its own slice.

    module: a `Mamba2Block`, our language model, a converted one, or any module that mixes tokens only through those.
    Gradients are each rank's share, which DDP or FSDP2 then combines.
    """
    if not dist.is_initialized():
        raise RuntimeError("context_parallel needs a process group; call torch.distributed.init_process_group first")
    check_splittable(module)
    for each in filter(_takes_group, module.modules()):
        each.context_group = dist.group.WORLD if group is None else group
    return module
