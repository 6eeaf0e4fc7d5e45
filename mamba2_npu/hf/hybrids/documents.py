"""Padding and packed documents in a converted model, for its mixers and for its attention."""

import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel
from transformers.masking_utils import create_causal_mask, packed_sequence_mask_function

from ...nn.layout import Padding, SeqLayout, is_readable, positions_in_documents
from ...nn.parallel_attention import Slices
from ...ops.library import runs_eagerly
from ...upstream import attention_implementation
from ..cache import pop_cache
from ..inputs import model_layout
from ..stock_cache import state_ids
from .masks import DocumentMask
from .split import SplitMask, use_split_attention


def _is_packed(layout: SeqLayout, mask: Tensor | None, cache: Any) -> bool:
    """Whether a document starts after real tokens of another, in this call or in the cache."""
    if torch.compiler.is_compiling():
        return layout.documents is not None and cache is None
    if layout.documents is not None and layout.documents.values.any():
        return True
    past = 0 if cache is None else int(cache.get_seq_length())
    if layout.restart is None or not past:
        return False
    had_tokens = (mask[:, :past] != 0).any(1) if mask is not None and mask.shape[1] > layout.starts.shape[1] else True  # type: ignore[union-attr]
    return bool((layout.restart & had_tokens).any())


def _skips_ahead(positions: Tensor | None) -> bool:
    """Without a mask, transformers' attention would start a document there, which the mixers do not."""
    return positions is not None and runs_eagerly() and bool((positions.diff() > 1).any())


def layout_of(
    x: Tensor, inputs: dict[str, Any], group: dist.ProcessGroup | None = None
) -> tuple[SeqLayout, Tensor | None]:
    """Of the tokens x [B, T, ...], from a forward's arguments, with the mask [B, T'] among those if there is one."""
    given = inputs.get("attention_mask")
    if isinstance(given, SeqLayout):  # from `add_layout_as_mask`
        return given, None
    mask = given.get("linear_attention") if isinstance(given, dict) else given
    mask = mask if isinstance(mask, Tensor) and mask.dim() == 2 else None
    if (known := inputs.get("seq_layout")) is not None:  # from the language model around this backbone
        return known, mask
    earlier_ids = state_ids(pop_cache(None, dict(inputs)))
    return model_layout(x, inputs | {"attention_mask": mask}, group is None, earlier_ids, group), mask


def _for_slice(model: PreTrainedModel, x: Tensor, kwargs: dict[str, Any], group: dist.ProcessGroup) -> dict[str, Any]:
    """The backbone's arguments for this rank's slice x [B, T, ...], with what it must know of the whole rows."""
    if pop_cache(None, dict(kwargs)) is not None or kwargs.get("use_cache"):
        raise ValueError("a cache cannot be used under context_parallel; load the weights into another model")
    if kwargs.get("output_attentions") or model.config.output_attentions:
        raise ValueError("output_attentions cannot be used under context_parallel, where a rank has only some heads")
    slices, (layout, mask) = Slices.of(x, group), layout_of(x, kwargs, group)
    if kwargs.get("attention_mask") is not mask:
        raise ValueError("under context_parallel, attention_mask must be this rank's slice of a mask [batch, T]")
    kwargs = {key: value for key, value in kwargs.items() if key not in ("seq_idx", "cu_seqlens")}
    kwargs |= {"seq_layout": layout, "use_cache": False}
    if set(model.config.layer_types) == {"linear_attention"}:
        return kwargs

    use_split_attention(model)
    none = x.new_zeros(x.shape[:2], dtype=torch.bool)
    flags = [none if layout.starts is None else layout.starts, ~none if layout.padding is None else layout.padding.real]
    starts, real = slices.whole(torch.stack(flags).int()).bool()
    positions = kwargs.get("position_ids")
    if _is_packed(SeqLayout(Padding(real), starts), None, None):
        positions = slices.own(positions_in_documents(starts, real))
    elif positions is None:
        positions = slices.own(torch.arange(real.shape[1], device=x.device)[None])
    masks = {"full_attention": SplitMask(DocumentMask(starts, real), slices), "linear_attention": mask}
    return kwargs | {"attention_mask": masks, "position_ids": positions}


def add_layout(model: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """Runs before the backbone's forward, and describes the batch once for all its layers."""
    if len(args) > 1:
        names = list(inspect.signature(model.forward).parameters)[1:]
        args, kwargs = args[:1], dict(zip(names, args[1:], strict=False)) | kwargs
    tokens = args[0] if args and args[0] is not None else kwargs.get("input_ids")
    x = kwargs.get("inputs_embeds") if tokens is None else tokens
    if x is not None and (group := getattr(model, "context_group", None)) is not None:
        return args, _for_slice(model, x, kwargs, group)
    cache = pop_cache(None, dict(kwargs))
    if (
        model.config.model_type == "bamba"
        and x is not None
        and cache is not None
        and kwargs.get("position_ids") is None
    ):
        # It would count from 0 again in every call.
        kwargs = kwargs | {"position_ids": torch.arange(x.shape[1], device=x.device)[None] + cache.get_seq_length()}
    if x is None or (x.shape[1] == 1 and kwargs.get("seq_idx") is None and not is_readable(x)):
        return args, kwargs  # looking at a decode step's positions would stall the device
    layout, mask = layout_of(x, kwargs)
    prepared = kwargs.get("attention_mask") is not mask
    kwargs = {key: value for key, value in kwargs.items() if key not in ("seq_idx", "cu_seqlens")}
    kwargs["seq_layout"] = layout
    if prepared or set(model.config.layer_types) == {"linear_attention"}:
        return args, kwargs
    if not _is_packed(layout, mask, cache):
        if mask is None and cache is None and _skips_ahead(kwargs.get("position_ids")):
            kwargs["attention_mask"] = x.new_ones(x.shape[:2], dtype=torch.bool)
        return args, kwargs
    if cache is not None:
        raise ValueError("packed documents were given with a cache, whose attention layers cannot keep them apart")

    # transformers' attention finds the documents in position_ids, but only without a cache and without a mask.
    starts: Any = layout.starts
    real = None if layout.padding is None else layout.padding.real
    positions = positions_in_documents(starts, real)
    embeds = torch.empty((*x.shape[:2], 0), dtype=model.dtype, device=x.device)
    if attention_implementation(model.config) == "sdpa" and runs_eagerly():
        causal: Tensor | None = DocumentMask(starts, real)
    elif real is None or real.all():
        mask, causal = None, create_causal_mask(model.config, embeds, None, None, position_ids=positions)
    else:
        apart = packed_sequence_mask_function(starts.cumsum(1))
        causal = create_causal_mask(model.config, embeds, mask, None, and_mask_function=apart)
    masks = {"full_attention": causal, "linear_attention": mask}
    return args, kwargs | {"use_cache": False, "attention_mask": masks, "position_ids": positions}


def add_layout_as_mask(model: PreTrainedModel, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """`add_layout` for the Mamba-1 families, whose mixers are given nothing but the mask and the cache."""
    if isinstance(kwargs.get("attention_mask"), SeqLayout):  # the language model around this backbone has done it
        return args, kwargs
    args, kwargs = add_layout(model, args, kwargs)
    layout, mask = kwargs.pop("seq_layout", None), kwargs.get("attention_mask")
    if layout is None:
        return args, kwargs
    if model.config.model_type != "jamba":
        return args, kwargs | {"attention_mask": layout}
    if isinstance(mask, dict):
        return args, kwargs | {"attention_mask": mask | {"linear_attention": layout}}
    if "full_attention" not in model.config.layer_types:
        return args, kwargs | {"attention_mask": {"linear_attention": layout}}
    if mask is not None and mask.dim() != 2 and layout.documents is not None:
        raise ValueError(f"packed documents were given with a mask of {mask.dim()} axes; expected [batch, T] or None")
    return args, kwargs
