"""Padding and packed documents in a converted model, for its mixers and for its attention."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.masking_utils import create_causal_mask, packed_sequence_mask_function

from ...nn.layout import SeqLayout, is_readable, positions_in_documents
from ...ops.library import runs_eagerly
from ...upstream import attention_implementation
from ..cache import pop_cache
from ..inputs import model_layout
from ..stock_cache import state_ids
from .masks import DocumentMask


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


def layout_of(x: Tensor, inputs: dict[str, Any]) -> tuple[SeqLayout, Tensor | None]:
    """Of the tokens x [B, T, ...], from a forward's arguments, with the mask [B, T'] among those if there is one."""
    given = inputs.get("attention_mask")
    if isinstance(given, SeqLayout):  # from `add_layout_as_mask`
        return given, None
    mask = given.get("linear_attention") if isinstance(given, dict) else given
    mask = mask if isinstance(mask, Tensor) and mask.dim() == 2 else None
    earlier_ids = state_ids(pop_cache(None, dict(inputs)))
    return model_layout(x, inputs | {"attention_mask": mask}, cached=True, state_ids=earlier_ids), mask


def add_layout(model: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """Runs before the backbone's forward, and describes the batch once for all its layers."""
    if len(args) > 1:
        names = list(inspect.signature(model.forward).parameters)[1:]
        args, kwargs = args[:1], dict(zip(names, args[1:], strict=False)) | kwargs
    tokens = args[0] if args and args[0] is not None else kwargs.get("input_ids")
    x = kwargs.get("inputs_embeds") if tokens is None else tokens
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
    if prepared or set(model.config.layer_types) == {"linear_attention"} or not _is_packed(layout, mask, cache):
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
