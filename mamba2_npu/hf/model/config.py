"""The model's configuration."""

import os
from typing import Any

import transformers
from huggingface_hub.dataclasses import strict

from ..checkpoints.formats import without_quantization
from ..checkpoints.layouts import FLA_KEYS, translate_config
from ..checkpoints.sources import read_config


@strict
class Mamba2Config(transformers.Mamba2Config):
    """transformers' `Mamba2Config`, which also reads the state-spaces and Mistral layouts."""

    # PEFT refuses out_proj for "mamba2", whose fused kernel would bypass an adapter; ours calls the module.
    # Files still say "mamba2", so that transformers opens them.
    model_type = "mamba2_npu"

    def __post_init__(self, **kwargs: Any) -> None:
        kwargs.pop("model_type", None)
        if others := kwargs.keys() & FLA_KEYS:
            raise ValueError(f"Mamba2Config has no {min(others)}; its name here is {FLA_KEYS[min(others)]}")
        super().__post_init__(**kwargs)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"model_type": transformers.Mamba2Config.model_type}

    def to_diff_dict(self) -> dict[str, Any]:
        # With this flag, transformers scales out_proj down again after it has loaded the weights.
        return super().to_diff_dict() | {"rescale_prenorm_residual": False}

    @classmethod
    def get_config_dict(
        cls, pretrained_model_name_or_path: Any, **kwargs: Any
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        values, unused = read_config(pretrained_model_name_or_path, **kwargs)
        return translate_config(without_quantization(values)), unused

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        return super().from_dict(translate_config(config_dict), **kwargs)

    @classmethod
    def from_json_file(cls, json_file: str | os.PathLike) -> "Mamba2Config":
        return cls.from_dict(read_config(json_file)[0])
