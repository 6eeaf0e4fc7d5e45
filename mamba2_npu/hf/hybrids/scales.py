"""Whether transformers has dropped a checkpoint's scales, as it does with ModelOpt's and with most experts'."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.formats import MODELOPT_CONFIG
from ..checkpoints.sources import checked_source, first_file
from ..checkpoints.streamed import StoredWeight

_AT_HAND = {"local_files_only": True}
_STACKS = {"input_linear.weight": "experts.gate_up_proj", "output_linear.weight": "experts.down_proj"}
_ROWS_COMPARED = slice(0, 16)
_LARGEST_DISTANCE = 0.5  # relative. Rounding and training stay far below it, and random or unscaled weights above 1


def _has_other_experts(stacks: Mapping[str, Tensor], source: str) -> bool:
    """Whether a few rows of each quantised stack of experts are not what the files hold."""
    for name, stored in Checkpoint(source, _AT_HAND).tensors(torch.bfloat16).items():
        for theirs, ours in _STACKS.items():
            name = name.replace(theirs, ours)
        stack = stacks.get(name.partition("layers.")[2])
        if isinstance(stored, StoredWeight) and stack is not None and stack.shape == stored.shape:
            expected, found = stored.part((0, _ROWS_COMPARED)).float(), stack[0, _ROWS_COMPARED].detach().cpu()
            if not (found.float() - expected).norm() <= _LARGEST_DISTANCE * expected.norm():
                return True
    return False


def _has_lost_scales(model: PreTrainedModel) -> bool:
    stated: Any = getattr(model.config, "quantization_config", None)
    is_quantized = getattr(model, "is_quantized", False)
    if stated and not is_quantized:  # transformers does not know the format
        return True
    stacks = {
        name.partition("layers.")[2]: weight
        for name, weight in model.named_parameters()
        if ".experts." in name and weight.dim() == 3 and type(weight) is nn.Parameter and not weight.is_meta
    }
    if not model.name_or_path or hasattr(model, "origin"):  # it was not loaded, or we have loaded it
        return False
    try:
        source = checked_source(model.name_or_path)
        if not is_quantized:
            return first_file(source, (MODELOPT_CONFIG,), _AT_HAND) is not None
        return bool(stacks) and _has_other_experts(stacks, source)
    except OSError:  # its files are not at hand, so there is nothing to compare with
        return False


def refuse_lost_scales(model: nn.Module) -> None:
    loaded = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if loaded is not None and _has_lost_scales(loaded):
        source = loaded.name_or_path
        raise ValueError(
            f"{source or 'the model'} is quantised, and transformers has loaded some of its weights without their "
            f"scales, so its answers would be wrong. Open it with mamba2_npu.load_model({source!r})"
        )
