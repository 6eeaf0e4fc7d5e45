"""A model's checkpoint as the loader sees it, whatever its format."""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig
from transformers.utils import GENERATION_CONFIG_NAME

from ...families import HYBRIDS
from .compressed import is_ours
from .formats import format_of, quantization_config, without_quantization
from .gguf.config import generation_config
from .gguf.container import read_contents
from .gguf.names import SUFFIX
from .hub import hub_options
from .multimodal import text_config
from .reading import Tensors, read_tensors
from .sources import first_file, pinned, read_config
from .weights import open_weights, weight_files


class Checkpoint:
    """A quantised format that we do not read is refused at once, before any weights are downloaded.

    values: its whole config. text: that of its language model. stored_as: its format, if that is one that we read.
    """

    def __init__(self, source: str, options: Mapping[str, Any]) -> None:
        self.source, self.options = source, hub_options({**options, "revision": pinned(source, options)})
        self.values = read_config(source, **self.options)[0]
        self.text = text_config(self.values) or self.values
        self.quantization = quantization_config(self.text)
        self.stored_as = format_of(self.quantization)

    @property
    def is_hybrid(self) -> bool:
        return self.text.get("model_type") in HYBRIDS

    @cached_property
    def files(self) -> list[str]:
        if not (files := weight_files(self.source, self.options)):
            raise FileNotFoundError(f"{self.source} has no weight files; a GGUF file in it is opened by its own name")
        return files

    @property
    def is_gguf(self) -> bool:
        return self.files[0].endswith(SUFFIX)

    @property
    def path(self) -> str:
        """Its local folder, or its first GGUF file."""
        return self.files[0] if self.is_gguf else os.path.dirname(self.files[0])

    @property
    def needs_our_reader(self) -> bool:
        return self.stored_as is not None or self.text is not self.values or self.is_gguf

    def refuse_rounding_again(self) -> None:
        if self.stored_as is not None and not is_ours(self.quantization):
            raise ValueError(
                f"{self.source} is quantised already, in {self.stored_as.name}; run it as it is, or quantise the "
                "model's float checkpoint"
            )

    def hybrid_config(self) -> PreTrainedConfig:
        return AutoConfig.for_model(**without_quantization(self.text))

    def generation_config(self, config: PreTrainedConfig) -> GenerationConfig:
        if self.is_gguf:
            return GenerationConfig(**generation_config(read_contents(self.path)))
        if first_file(self.source, (GENERATION_CONFIG_NAME,), self.options):
            return GenerationConfig.from_pretrained(self.source, **self.options)
        # A config object drops settings such as do_sample, which older checkpoints keep in config.json.
        return GenerationConfig.from_model_config({**self.text, **config.to_dict()})

    def _stored_dtype(self) -> torch.dtype:
        tensors = () if self.quantization or self.is_gguf else open_weights(self.files).values()
        largest = max(tensors, key=lambda tensor: tensor.shape.numel(), default=None)
        return torch.float32 if largest is None else largest.dtype

    def chosen_dtype(self, dtype: torch.dtype | str | None) -> torch.dtype:
        """None and "auto" stand for the one in the config, or else for that of a float checkpoint's weights."""
        if dtype in (None, "auto"):
            dtype = self.text.get("dtype") or self.text.get("torch_dtype") or self._stored_dtype()
        if not isinstance(chosen := getattr(torch, dtype, None) if isinstance(dtype, str) else dtype, torch.dtype):
            raise ValueError(f"dtype is {dtype!r}; expected a torch dtype, its name, or 'auto'")
        return chosen

    def tensors(self, dtype: torch.dtype, kind: str | None = None) -> Tensors:
        return read_tensors(self.files, self.values, dtype, kind)
