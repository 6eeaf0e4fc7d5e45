"""Nemotron's head for multi-token prediction, from which the engine takes drafts.

It is no part of the model, so training, adapters and `state_dict` never see it. It takes memory only once read.
"""

import copy
import logging
from typing import Any

import torch
from torch import nn

from ..quantization import is_quantized, kind_on, prepare, quantized_kind
from .checkpoints.published import HEAD_PREFIX, Published
from .checkpoints.reading import Tensors, head_tensors
from .checkpoints.weights import refuse_misfit

logger = logging.getLogger(__name__)
_IN_FP32 = ("gate.weight", "e_score_correction_bias")


def empty_head(config: Any) -> nn.Module:
    """The model's own kinds of layers. The first also joins the head's two inputs, and the last has the final norm."""
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHBlock, NemotronHRMSNorm

    config = copy.deepcopy(config)
    config.layers_block_type = config.mtp_layers_block_type
    if not config.layers_block_type or set(config.layers_block_type) - {"full_attention", "moe"}:
        raise ValueError(f"its layers are {config.layers_block_type}; expected only attention and experts")
    width, head = config.hidden_size, nn.Module()
    head.layers = layers = nn.ModuleList(
        NemotronHBlock(config, index) for index in range(len(config.layers_block_type))
    )
    layers[0].eh_proj = nn.Linear(2 * width, width, bias=False)
    for index, name in ((0, "enorm"), (0, "hnorm"), (-1, "final_layernorm")):
        layers[index].add_module(name, NemotronHRMSNorm(width, eps=config.layer_norm_epsilon))
    return head


def _check_fit(head: nn.Module, tensors: Tensors) -> None:
    wanted = head.state_dict(prefix=HEAD_PREFIX)
    shapes = ((name, tensors[name].shape, wanted[name].shape) for name in wanted.keys() & tensors.keys())
    misshapen = [each for each in shapes if each[1] != each[2]]
    refuse_misfit("the checkpoint", wanted.keys() - tensors.keys(), tensors.keys() - wanted.keys(), misshapen)


def _read(model: Any, published: Published) -> nn.Module:
    weight = next(each for name, each in model.get_input_embeddings().named_parameters() if "weight" in name)
    # Publishers leave the head in 16 bits. Rounding it can change which drafts are made, but never an answer.
    kind = kind_on(weight.device, quantized_kind(model) or "int8") if is_quantized(model) else None
    tensors = head_tensors(published.stored_tensors(weight.dtype), weight.dtype, kind)
    with torch.device("meta"):
        head = empty_head(model.config).requires_grad_(False).eval()
    _check_fit(head, tensors)
    values = {
        name.removeprefix(HEAD_PREFIX): tensor[...].to(torch.float32 if name.endswith(_IN_FP32) else weight.dtype)
        for name, tensor in tensors.items()
    }
    head.load_state_dict(values, assign=True)
    return prepare(head).to(weight.device)


@torch.no_grad()
def read_mtp_head(model: nn.Module) -> nn.Module | None:
    """The head of the model's checkpoint, on the model's device, in its dtype, and quantised if the model is.

    None if there is none. The model runs without it, so one that cannot be read only gives a warning.
    """
    published: Published | None = vars(model).get("published")
    if published is None or not published.tensors or not getattr(model.config, "num_nextn_predict_layers", 0):
        return None
    try:
        return _read(model, published)
    except (OSError, ValueError, MemoryError, torch.OutOfMemoryError) as error:
        logger.warning("The checkpoint's %s* head cannot be used, so it makes no drafts: %s", HEAD_PREFIX, str(error))
        return None
