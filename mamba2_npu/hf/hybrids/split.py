"""A converted model under `context_parallel`: its attention, its routers' loss, and the modules that can be split."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from ...nn.parallel import all_gather
from ...nn.parallel_attention import Slices
from ...upstream import attention_implementation
from .masks import DocumentMask

_ATTENTION = "mamba2_npu_context_parallel"
_ROPE_BY_LENGTH = ("dynamic", "longrope")  # these would take the slice's last position for the row's


@dataclass(frozen=True)
class SplitMask:
    """Stands in for the attention's mask: that of the whole rows, and where they are cut."""

    whole: DocumentMask
    slices: Slices


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **options: object
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, SplitMask):  # another model, built on the same config object
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    attend = partial(attention_mask.whole.attend, dropout_p=options["dropout"], scale=options["scaling"])
    return attention_mask.slices.attend(query, key, value, attend), None


def use_split_attention(model: PreTrainedModel) -> None:
    if attention_implementation(model.config) != _ATTENTION:
        model.set_attn_implementation(_ATTENTION)


AttentionInterface.register(_ATTENTION, _attention)
AttentionMaskInterface.register(_ATTENTION, AttentionMaskInterface()["sdpa"])


def mark_splittable(module: nn.Module) -> None:
    """Tell `context_parallel` about one of transformers' own modules, in a backbone that `add_layout` describes."""
    if "Attention" in type(module).__name__:
        vars(module)["sees_whole_rows"] = False
    elif getattr(module, "rope_type", None) in _ROPE_BY_LENGTH:
        vars(module)["sees_whole_rows"] = True


def balance_loss(router_logits: Sequence[Tensor], top_k: int, mask: Tensor | None, group: dist.ProcessGroup) -> Tensor:
    """transformers' auxiliary loss over the whole rows, from each layer's [B * T, experts] for this rank's slice.

    mask: [B, T]. The loss is a product of two means over the tokens, so the ranks add up their sums first.
    """
    first = router_logits[0]
    real = (first.new_ones(len(first), 1) if mask is None else mask.reshape(-1, 1)).to(first.device, torch.float32)
    sums = first.new_zeros(2, first.shape[1], dtype=torch.float32)
    for logits in router_logits:
        shares = logits.to(first.device).softmax(-1)
        chosen = torch.zeros_like(shares).scatter(1, shares.topk(top_k).indices, 1)
        sums = sums + (torch.stack([chosen, shares]).float() * real).sum(1)
    chosen, shares = all_gather(sums, group).sum(0)
    rows = chosen.sum() / top_k
    return (chosen * shares).sum() / rows.square() * len(shares)
