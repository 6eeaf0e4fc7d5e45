"""The model's configuration."""

import os
from typing import Any

import transformers
from huggingface_hub.dataclasses import strict
from transformers.utils import CONFIG_NAME

from .layouts import MISTRAL_CONFIG, translate_config
from .sources import first_file


def read_config(name_or_path: str | os.PathLike, **hub_options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """A checkpoint's config.json, or else Mistral's params.json, as it is; and the options that were not used."""
    if not os.path.isfile(name_or_path):
        path = first_file(name_or_path, (CONFIG_NAME, MISTRAL_CONFIG), hub_options)
        if path is not None:
            hub_options["_configuration_file"] = os.path.basename(path)
    values, unused = transformers.PreTrainedConfig.get_config_dict(name_or_path, **hub_options)
    if not values:
        raise OSError(f"{name_or_path} has neither {CONFIG_NAME} nor {MISTRAL_CONFIG}; expected a model's checkpoint")
    return values, unused


@strict
class Mamba2Config(transformers.Mamba2Config):
    """transformers' `Mamba2Config`, which also reads the state-spaces and Mistral layouts."""

    # PEFT refuses out_proj for "mamba2", whose fused kernel would bypass an adapter; ours calls the module.
    # Files still say "mamba2", so that transformers opens them.
    model_type = "mamba2_npu"

    def __post_init__(self, **kwargs: Any) -> None:
        kwargs.pop("model_type", None)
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
        return translate_config(values), unused

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        return super().from_dict(translate_config(config_dict), **kwargs)

    @classmethod
    def from_json_file(cls, json_file: str | os.PathLike) -> "Mamba2Config":
        return cls.from_dict(cls._dict_from_json_file(json_file))
