"""The language model inside Nemotron's checkpoints for images, video and speech."""

import re
from collections.abc import Mapping
from typing import Any

from . import formats
from .streamed import Stored, StoredWeight
from .weights import StoredTensor

TEXT_CONFIGS = ("text_config", "llm_config")
_TEXT_MODEL = "nemotron_h"
_PREFIX = re.compile(r"(model\.)?language_model\.|llm\.")
# NeMo's names, and those of a bare backbone -> Nemotron-H's.
_RENAMED = {
    r"^(model\.)?(?=layers\.|embeddings\.|norm_f\.)": "backbone.",
    r"^model\.embed_tokens\.": "backbone.embeddings.",
    r"^model\.norm\.": "backbone.norm_f.",
    r"\._fp32_params\.": ".",
}
_TRANSPOSED_STACKS = {"gate_and_up_projs": "up_proj", "down_projs": "down_proj"}


def text_config(values: Mapping[str, Any]) -> dict[str, Any] | None:
    """The config of the language model, if this is that of a multimodal Nemotron."""
    for key in TEXT_CONFIGS:
        if isinstance(text := values.get(key), dict) and text.get("model_type") == _TEXT_MODEL:
            shared = (*formats.KEYS, "dtype", "torch_dtype")
            config = {key: values[key] for key in shared if values.get(key)}
            config |= {key: value for key, value in text.items() if value is not None or key not in shared}
            config.pop("auto_map", None)  # it names the whole checkpoint's code
            return config | {"architectures": ["NemotronHForCausalLM"]}
    return None


def text_name(name: str) -> str | None:
    """The name that a tensor has in the language model on its own, if it is one of that model's."""
    if prefix := _PREFIX.match(name):
        name = name[prefix.end() :]
    elif not name.startswith(("backbone.", "lm_head.", "mtp.")):
        return None
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return None if name.endswith("_extra_state") else name


def text_tensors(stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    return {ours: tensor for name, tensor in stored.items() if (ours := text_name(name))}


def _transposed_expert(stack: Stored, expert: int) -> StoredWeight:
    shape = stack.shape[:0:-1]
    return StoredWeight(stack.name, shape, None, stack.dtype, lambda at: (stack.part((expert, slice(None), *at)).T,))


def with_single_experts(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """NeMo stacks the experts as [E, I, O]."""
    result: dict[str, Stored] = {}
    for name, tensor in tensors.items():
        path, _, last = name.rpartition(".")
        if projection := _TRANSPOSED_STACKS.get(last):
            experts = range(tensor.shape[0])
            result |= {f"{path}.{index}.{projection}.weight": _transposed_expert(tensor, index) for index in experts}
        else:
            result[name] = tensor
    return result
