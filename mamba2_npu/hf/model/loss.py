"""The next-token loss, computed a few hundred positions at a time so that all the logits never exist at once."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import register_flop_formula

from ...backends.precision import state_dtype
from ...nn.layers import Projection, is_plain, scaled
from ...nn.layout import SeqLayout
from ...nn.parallel import all_gather, last_known
from ...ops.checks import INTEGERS, check_tensor, check_values
from ...ops.library import recomputed_gradients
from ...ops.linear import autocast_dtype
from ...state import NO_DOCUMENT
from ...upstream import is_fsdp_managed, is_transformed

IGNORED = -100
LOGITS_PER_CHUNK = 2**24
MIN_ROWS_PER_CHUNK = 384  # fewer would make the GEMMs wait for the weight to stream from memory
WEIGHT_ROWS_PER_SLAB = 4096


def next_token_targets(
    x: Tensor,
    layout: SeqLayout,
    labels: Any,
    shift_labels: Tensor | None = None,
    ignore_index: int = IGNORED,
    group: Any = None,
) -> Tensor:
    """What each position of x [B, T, ...] predicts: the label of the next real token of its document, or IGNORED.

    labels: [B, T]. shift_labels [B, T], if given, already holds each position's own target.
    group: the ranks that the rows are split over, if they are.
    """
    given = labels if shift_labels is None else shift_labels
    check_tensor("labels", given, x.shape[:2], INTEGERS)
    given = given.to(x.device, torch.long)
    # Offset, so that the zeros which `move` fills in stand for IGNORED.
    offset, layout = (given - IGNORED).masked_fill(given == ignore_index, 0), layout.to(x.device)
    if shift_labels is not None:
        return offset + IGNORED
    moved = F.pad(layout.move(offset if layout.starts is None else offset.masked_fill(layout.starts, 0)), (0, 1))
    if group is not None:  # the last real token predicts the first of a later rank
        ends = torch.full_like(moved[:, 0], x.shape[1]) if layout.padding is None else layout.padding.lengths.long()
        later = all_gather(moved[:, 0].masked_fill(ends == 0, NO_DOCUMENT), group)[dist.get_rank(group) + 1 :]
        moved = moved.scatter(1, ends[:, None], last_known(later.flip(0), torch.zeros_like(ends))[:, None])
    return layout.move_back(moved[:, 1:]) + IGNORED


def _chunks(targets: Tensor, vocabulary: int) -> tuple[Tensor, ...]:
    """The indices of the labelled positions, in even chunks."""
    labelled = (targets != IGNORED).nonzero().squeeze(1)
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
        for start in range(0, len(d_weight), WEIGHT_ROWS_PER_SLAB):  # in slabs, to keep the temporary small
            slab = slice(start, start + WEIGHT_ROWS_PER_SLAB)
            d_weight[slab] += kernels.linear_bwd(d_logits[:, slab], x, weight[slab], False, True, backend)[1]
        del logits, d_logits
    return loss, d_hidden, d_weight


def _zeroed_outputs(
    hidden: Tensor, weight: Tensor, targets: Tensor, need_dhidden: bool, need_dweight: bool, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        hidden.new_zeros((), dtype=state_dtype(hidden)),
        hidden.new_zeros(hidden.shape if need_dhidden else (0,)),
        hidden.new_zeros(weight.shape if need_dweight else (0,), dtype=state_dtype(hidden)),
    )


def _keep_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:], *inputs[:3])


def _scale_gradients(ctx: Any, d_loss: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    d_hidden, d_weight, *inputs = ctx.saved_tensors
    if torch.is_grad_enabled():  # `create_graph`, to which the saved gradients would be constants
        return recomputed_gradients(lambda x, w, ids: summed_cross_entropy(F.linear(x, w), ids), ctx, inputs, [d_loss])
    scaled = (
        gradient * d_loss if needed and d_loss is not None else None
        for gradient, needed in zip((d_hidden, d_weight), ctx.needs_input_grad, strict=False)
    )
    return (*scaled, None, None, None, None)


_linear_cross_entropy.register_fake(_zeroed_outputs)
register_flop_formula(torch.ops.mamba2_npu.linear_cross_entropy)(
    lambda hidden, weight, targets, *needs, **_: 2 * hidden[0] * weight[0] * weight[1] * (1 + needs[0] + needs[1])
)
_linear_cross_entropy.register_autograd(_scale_gradients, setup_context=_keep_gradients)


def _vocabulary(head: Any) -> int:
    return getattr(head, "original_module", head).out_features  # PEFT's wrapper for trainable tokens hides it


def _is_only_a_gemm(head: Any) -> bool:
    """Whether calling `head` would do nothing but multiply by its weight."""
    # FSDP's hooks have nothing left to do once the final norm's have gathered the weight, which makes it a Parameter.
    plain = type(head).forward is nn.Linear.forward if is_fsdp_managed(head) else is_plain(head, nn.Linear)
    return plain and type(head.weight) in (nn.Parameter, Tensor) and head.bias is None


def _gathers_its_weight(head: nn.Module) -> bool:
    """Each call is then a collective operation, and ranks may differ in their numbers of chunks."""
    if not is_fsdp_managed(head):
        return False
    from torch.distributed.fsdp import FSDPModule

    return any(isinstance(module, FSDPModule) for module in head.modules())


def summed_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """logits [R, V] and targets [R] -> the sum in fp32 (fp64 for fp64)."""
    return F.cross_entropy(logits.to(state_dtype(logits)), targets, reduction="sum")


def _loss_through_module(hidden: Tensor, head: Projection, targets: Tensor, scale: float) -> Tensor:
    """The summed loss for any head: each chunk's logits are dropped, and computed again in the backward."""

    def summed(x: Tensor, target: Tensor) -> Tensor:
        return summed_cross_entropy(scaled(head(x), scale), target)

    chunks = _chunks(targets, _vocabulary(head.module))
    if len(chunks) == 1 or _gathers_its_weight(head.module):
        rows = torch.cat(chunks)
        return summed(hidden[rows], targets[rows])
    return torch.stack([checkpoint(summed, hidden[rows], targets[rows], use_reentrant=False) for rows in chunks]).sum()


def causal_lm_loss(
    hidden: Tensor,
    head: Projection,
    targets: Tensor,
    logits: Tensor | None = None,
    num_items_in_batch: Tensor | int | None = None,
    group: Any = None,
    scale: float = 1,
) -> Tensor:
    """The mean cross entropy of `head(hidden) * scale`, for hidden [B, T, d], against `next_token_targets` [B, T].

    logits: those, if they exist already. num_items_in_batch: the divisor, in place of the number of targets.
    With no target at all the loss is 0.
    group: the ranks that the rows are split over. Without a divisor, each then gets the mean over the whole rows.
    """
    hidden, targets = hidden.flatten(0, 1), targets.flatten()
    size = _vocabulary(head.module) if logits is None else logits.shape[-1]
    valid = (targets == IGNORED) | ((targets >= 0) & (targets < size))
    check_values("labels", targets, valid, f"token ids below {size}, or {IGNORED}")
    if logits is None and (is_transformed() or torch.jit.is_tracing()):  # the chunks depend on the labels' values
        logits = scaled(head(hidden), scale)[None]
    if logits is not None:
        total = summed_cross_entropy(logits.flatten(0, 1), targets.to(logits.device))
    elif not _is_only_a_gemm(head.module) or (dtype := autocast_dtype(weight := head.module.weight)) == torch.float16:
        total = _loss_through_module(hidden, head, targets, scale)  # only the backward knows fp16's loss scale
    else:
        needs = (torch.is_grad_enabled() and value.requires_grad for value in (hidden, weight))
        rows = scaled(hidden, scale).to(dtype)
        total = _linear_cross_entropy(rows, weight.to(dtype), targets, *needs, head.backend)[0]

    count = (targets != IGNORED).sum() if num_items_in_batch is None else num_items_in_batch
    count = torch.as_tensor(count, device=total.device).reshape(())
    if group is not None and num_items_in_batch is None:
        total, count = all_gather(total, group).sum(), all_gather(count, group).sum()
    return total / count.masked_fill(count == 0, 1)
