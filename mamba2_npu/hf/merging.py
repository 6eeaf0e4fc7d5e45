"""An adapter and its base as one float model, ready to be saved."""

import os
from typing import Any

import torch
from torch import nn

from ..quantization import QuantizedWeight
from .checkpoints.adapters import Adapter
from .checkpoints.sources import checked_source, pinned
from .loading import load_base


def _dequantized(model: nn.Module) -> Any:
    names: dict[int, list[str]] = {}  # tied weights stay tied
    for name, weight in model.named_parameters(remove_duplicate=False):
        if type(weight) is QuantizedWeight:
            names.setdefault(id(weight), []).append(name)
    for uses in names.values():
        weight = nn.Parameter(model.get_parameter(uses[0]).dequantize())
        for name in uses:
            path, _, key = name.rpartition(".")
            setattr(model.get_submodule(path), key, weight)
    return model


def load_merged(
    name_or_path: str | os.PathLike,
    *,
    dtype: torch.dtype | str = "auto",
    revision: str | None = None,
    base: str | os.PathLike | None = None,
) -> Any:
    """The adapter merged into its base, on the CPU, by default in the dtype that the base is stored in.

    A quantised base becomes floats with the rounded values, since those are what the adapter was trained on.
    """
    source = checked_source(name_or_path)
    revision = pinned(source, {"revision": revision})
    if (adapter := Adapter.at(source, {"revision": revision}, base)) is None:
        raise ValueError(f"{source} is not an adapter, or lies in its base's own folder; expected an adapter's folder")
    model = adapter.apply(_dequantized(load_base(adapter, dtype)))
    if getattr(model, "peft_config", None):
        raise ValueError(
            f"{source} cannot be merged: it adapts conv1d, a tied or shared weight or another library's quantised one, "
            "or adds a bias. Run it as it is"
        )
    return model


def narrow_to_stored(model: Any) -> None:
    """Give an fp32 model the dtype of its checkpoint again, in the weights that are quantised or lose nothing by it."""
    config = model.published.config if hasattr(model, "published") else {}
    dtype = getattr(torch, config.get("dtype") or config.get("torch_dtype") or "float32")
    for weight in model.parameters():
        if type(weight) is QuantizedWeight or torch.equal(weight, weight.to(dtype).to(weight.dtype)):
            weight.data = weight.data.to(dtype)
