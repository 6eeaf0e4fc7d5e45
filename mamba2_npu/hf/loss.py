"""The next-token loss, computed a few hundred positions at a time so that all the logits never exist at once."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..backends import checked_name
from ..layers import Linear
from ..ops.linear import autocast_dtype

IGNORED = -100
LOGITS_PER_CHUNK = 2**24
MIN_ROWS_PER_CHUNK = 128  # fewer would make the products wait for the weight to stream from memory
WEIGHT_ROWS_PER_SLAB = 4096


def next_token_targets(labels: Tensor, attention_mask: Tensor | None = None, seq_idx: Tensor | None = None) -> Tensor:
    """What each position predicts: the label of the next unmasked token of its document, or IGNORED. All are [B, T]."""
    length = labels.shape[1]
    positions = torch.arange(length, device=labels.device).expand_as(labels)
    real = torch.ones_like(labels, dtype=torch.bool) if attention_mask is None else attention_mask != 0
    if attention_mask is None:
        following = positions + 1
    else:
        first_real_from = positions.masked_fill(~real, length).flip(1).cummin(1).values.flip(1)
        following = F.pad(first_real_from[:, 1:], (0, 1), value=length)
    predicts = real & (following < length)
    following = following.clamp(max=length - 1)
    if seq_idx is not None:
        predicts = predicts & (seq_idx.gather(1, following) == seq_idx)
    return labels.gather(1, following).masked_fill(~predicts, IGNORED)


def _sum_dtype(value: Tensor) -> torch.dtype:
    return torch.promote_types(value.dtype, torch.float32)


def _chunks(targets: Tensor, vocabulary: int) -> tuple[Tensor, ...]:
    """The indices of the labelled positions, in even chunks."""
    labelled = (targets != IGNORED).nonzero().squeeze(1)
    present = targets[labelled]
    outside = present[(present < 0) | (present >= vocabulary)]
    if len(outside):
        raise ValueError(f"labels hold {outside[0].item()}; expected a token id below {vocabulary}, or {IGNORED}")
    rows = max(LOGITS_PER_CHUNK // vocabulary, MIN_ROWS_PER_CHUNK)
    return labelled.tensor_split(max(1, -(-len(labelled) // rows)))


@torch.library.custom_op("mamba2_npu::linear_cross_entropy", mutates_args=())
def _linear_cross_entropy(
    hidden: Tensor, weight: Tensor, targets: Tensor, need_dhidden: bool, need_dweight: bool, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The summed loss of hidden [R, d] @ weight [V, d].T against targets [R], with its two gradients.

    Taking the gradients while a chunk's logits are at hand saves the backward from computing them again.
    """
    kernels = torch.ops.mamba2_npu
    loss, d_hidden, d_weight = _zeroed_outputs(hidden, weight, targets, need_dhidden, need_dweight, backend)
    for rows in _chunks(targets, len(weight)):
        x, target = hidden[rows], targets[rows, None]
        logits = kernels.linear_fwd(x, weight, None, backend).to(loss.dtype)
        logits -= logits.amax(1, keepdim=True)
        picked = logits.gather(1, target)
        total = logits.exp_().sum(1, keepdim=True)
        loss += (total.log() - picked).sum()
        if not (need_dhidden or need_dweight):
            continue
        d_logits = logits.div_(total).scatter_add_(1, target, torch.full_like(picked, -1)).to(x.dtype)
        if need_dhidden:
            d_hidden[rows] = kernels.linear_bwd(d_logits, x, weight, True, False, backend)[0]
        for start in range(0, len(d_weight), WEIGHT_ROWS_PER_SLAB):  # whole, each term would be as large as the sum
            slab = slice(start, start + WEIGHT_ROWS_PER_SLAB)
            d_weight[slab] += kernels.linear_bwd(d_logits[:, slab], x, weight[slab], False, True, backend)[1]
        del logits, d_logits
    return loss, d_hidden, d_weight


def _zeroed_outputs(
    hidden: Tensor, weight: Tensor, targets: Tensor, need_dhidden: bool, need_dweight: bool, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        hidden.new_zeros((), dtype=_sum_dtype(hidden)),
        hidden.new_zeros(hidden.shape if need_dhidden else (0,)),
        hidden.new_zeros(weight.shape if need_dweight else (0,), dtype=_sum_dtype(hidden)),
    )


def _keep_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:])


def _scale_gradients(ctx: Any, d_loss: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    scaled = (
        gradient * d_loss if needed and d_loss is not None else None
        for gradient, needed in zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
    )
    return (*scaled, None, None, None, None)


_linear_cross_entropy.register_fake(_zeroed_outputs)
_linear_cross_entropy.register_autograd(_scale_gradients, setup_context=_keep_gradients)


def _is_sharded(head: nn.Module) -> bool:
    return getattr(head, "_is_fsdp_managed_module", False)


def _is_plain_product(head: nn.Module) -> bool:
    """Whether calling `head` would do nothing but multiply by its weight."""
    # FSDP's hooks have nothing left to do once the final norm's have gathered the weight, which makes it a Parameter.
    hooks = head._forward_hooks or head._forward_pre_hooks or head._backward_hooks or head._backward_pre_hooks
    return (
        type(head).forward in (nn.Linear.forward, Linear.forward)
        and "forward" not in vars(head)
        and (not hooks or _is_sharded(head))
        and type(head.weight) in (nn.Parameter, Tensor)
        and head.bias is None
    )


def _loss_through_module(hidden: Tensor, head: nn.Module, targets: Tensor) -> Tensor:
    """The summed loss for any head: each chunk's logits are dropped, and computed again in the backward."""

    def summed(x: Tensor, target: Tensor) -> Tensor:
        logits = head(x)
        return F.cross_entropy(logits.to(_sum_dtype(logits)), target, reduction="sum")

    chunks = _chunks(targets, head.out_features)  # type: ignore[arg-type]
    if len(chunks) == 1 or _is_sharded(head):  # each call of a sharded head is a collective, so processes must agree
        rows = torch.cat(chunks)
        return summed(hidden[rows], targets[rows])
    return torch.stack([checkpoint(summed, hidden[rows], targets[rows], use_reentrant=False) for rows in chunks]).sum()


def causal_lm_loss(
    hidden: Tensor,
    head: nn.Module,
    labels: Tensor,
    *,
    attention_mask: Tensor | None = None,
    seq_idx: Tensor | None = None,
    shift_labels: Tensor | None = None,
    num_items_in_batch: Tensor | int | None = None,
    backend: str | None = None,
) -> Tensor:
    """The mean cross entropy of `head(hidden)` against the next tokens, in fp32 (fp64 for fp64).

    hidden: [B, T, d]. labels, attention_mask, seq_idx: [B, T]. `shift_labels` [B, T], if given, holds each position's
    own target and replaces them. `num_items_in_batch` replaces the number of targets as the divisor. With no target at
    all the loss is 0.
    """
    given = labels if shift_labels is None else shift_labels
    if given.shape != hidden.shape[:2]:
        raise ValueError(f"labels have shape {tuple(given.shape)}; expected {tuple(hidden.shape[:2])}, like the input")
    targets = given.to(hidden.device, torch.long)
    if shift_labels is None:
        mask, documents = (None if value is None else value.to(hidden.device) for value in (attention_mask, seq_idx))
        targets = next_token_targets(targets, mask, documents)
    hidden, targets = hidden.flatten(0, 1), targets.flatten()

    weight: Any = head.weight if _is_plain_product(head) else None
    # fp16 gradients need the loss scale, which only the backward knows.
    if weight is None or autocast_dtype(weight) == torch.float16:
        total = _loss_through_module(hidden, head, targets)
    else:
        dtype = autocast_dtype(weight)
        needs = (torch.is_grad_enabled() and value.requires_grad for value in (hidden, weight))
        total = _linear_cross_entropy(hidden.to(dtype), weight.to(dtype), targets, *needs, checked_name(backend))[0]

    count = (targets != IGNORED).sum() if num_items_in_batch is None else num_items_in_batch
    count = torch.as_tensor(count, device=total.device).reshape(())
    return total / count.masked_fill(count == 0, 1)
