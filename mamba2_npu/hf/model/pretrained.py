"""What all our transformers models share: initialisation, strict loading of every layout, and safe saving."""

import math
import os
import pickle
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ClassVar

import torch
import transformers
from safetensors import SafetensorError
from torch import nn
from transformers import initialization as init
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from ...nn.layers import HasBackend
from ...nn.mixer import RECURRENCE_PARAMETERS
from ...quantization import prepare
from ...quantization.bitsandbytes import prevent_repacking
from ...upstream import LoadsItsOwnWeights
from ...utils.dtypes import torch_name
from ..checkpoints.adapters import Adapter, note_source
from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.formats import without_quantization
from ..checkpoints.hub import hub_options
from ..checkpoints.layouts import MISTRAL_CONFIG
from ..checkpoints.reading import read_tensors
from ..checkpoints.saving import save_pretrained
from ..checkpoints.sources import checked_source, first_file, gguf_files, pinned, read_config
from ..checkpoints.weights import is_classifier, open_weights, refuse_misfit, weight_files
from .config import Mamba2Config
from .layer import Mamba2Layer, Mamba2Mixer

_LM_HEAD, _EMBEDDINGS, _SCORE = "lm_head.weight", "backbone.embeddings.weight", "score.weight"
# The type to which weights are quantised as they are read. transformers passes no option of ours on to that stage.
_quantize_on_load: ContextVar[str | None] = ContextVar("quantize_on_load", default=None)


def _stores_a_copy_as_head(paths: list[str]) -> bool:
    stored = open_weights(paths)
    pairs = [(name, name.replace(_LM_HEAD, _EMBEDDINGS)) for name in stored if name.startswith(_LM_HEAD)]
    return all(other in stored and stored[name].equals(stored[other]) for name, other in pairs)


class Mamba2PreTrainedModel(LoadsItsOwnWeights, HasBackend, transformers.PreTrainedModel):
    config: Any
    config_class = Mamba2Config
    base_model_prefix = "backbone"
    supports_gradient_checkpointing = True
    _no_split_modules: ClassVar = ["Mamba2Layer"]  # type: ignore[misc]
    _skip_keys_device_placement: ClassVar = ["cache", "layout", "state"]  # type: ignore[misc]
    _keep_in_fp32_modules_strict: ClassVar = [f"mixer.{name}" for name in RECURRENCE_PARAMETERS]  # type: ignore[misc]
    _can_record_outputs: ClassVar = {"hidden_states": Mamba2Layer}  # type: ignore[misc]
    _can_compile_fullgraph = True

    def __init__(self, config: transformers.Mamba2Config) -> None:
        if isinstance(config, transformers.PreTrainedConfig) and not isinstance(config, Mamba2Config):
            config = Mamba2Config.from_dict(config.to_dict())
        super().__init__(config)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if not isinstance(module, Mamba2Mixer):
            return super()._init_weights(module)
        # transformers' `init` functions leave alone what was loaded from a checkpoint.
        depth = self.config.num_hidden_layers if self.config.rescale_prenorm_residual else 1
        parts: Any = module.in_proj, module.conv1d, module.out_proj
        for part, fan_in in zip(parts, (module.d_model, module.d_conv, module.d_inner * depth), strict=True):
            bound = 1 / math.sqrt(fan_in)
            init.uniform_(part.weight, -bound, bound)
            if part.bias is not None:
                init.uniform_(part.bias, -bound, bound) if part is module.conv1d else init.zeros_(part.bias)
        for name, values in module.initial_recurrence().items():
            init.copy_(getattr(module, name), values)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Open a folder or hub id that holds a checkpoint in any layout or an adapter, or a GGUF file.

        Takes transformers' options, `backend`, and for an adapter `base`, the place to which its base has moved.
        A tensor that is missing, extra, misshapen or truncated is an error.
        """
        if kwargs.get("weights_only") is False:
            raise ValueError("weights_only is False; expected True, since a Mamba2 checkpoint holds only tensors")
        kwargs.setdefault("use_kernels", False)  # no layer of ours has a Hub kernel to look for
        kwargs["dtype"], base = torch_name(kwargs.get("dtype")), kwargs.pop("base", None)
        if pretrained_model_name_or_path is None:
            return super().from_pretrained(None, *args, **kwargs)
        source = checked_source(pretrained_model_name_or_path)
        revision = pinned(source, kwargs)
        adapter_options = kwargs | {"revision": revision} | (kwargs.get("adapter_kwargs") or {})
        if (adapter := Adapter.at(source, adapter_options, base)) is not None:
            return cls._from_adapter(adapter, args, kwargs)
        kwargs |= hub_options(kwargs | {"revision": revision})
        if gguf_files(source, kwargs):
            return cls._from_gguf(Checkpoint(source, kwargs), args, kwargs)
        config_file = first_file(source, (CONFIG_NAME, MISTRAL_CONFIG), kwargs)
        if config_file is None and "config" not in kwargs:
            read_config(source, **hub_options(kwargs))  # it says what is missing
        has_generation_config = first_file(source, (GENERATION_CONFIG_NAME,), kwargs) is not None
        if not has_generation_config and (config_file or "").endswith(MISTRAL_CONFIG):
            kwargs.setdefault("generation_config", transformers.GenerationConfig())  # or it would look for config.json
        try:
            result: Any = super().from_pretrained(source, *args, **kwargs)
        except (SafetensorError, pickle.UnpicklingError, EOFError, RuntimeError, OSError):
            if getattr(revision, "failure", None) and not kwargs.get("variant"):
                weight_files(source, kwargs)  # transformers says that a file does not exist, if the cache lacks it
            # To learn the dtype, transformers opens the weights before we do, and its errors do not say which.
            if kwargs["dtype"] in (None, "auto") and config_file is not None:
                open_weights(weight_files(os.path.dirname(config_file), {}))
            raise
        model = result[0] if kwargs.get("output_loading_info") else result
        prevent_repacking(prepare(model))
        if config_file is not None:
            note_source(model, source, os.path.dirname(config_file), kwargs)
        if model.can_generate() and not has_generation_config:
            # Only transformers' layout stores token ids. The others have them in their translated config.
            for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
                if getattr(model.generation_config, key) is None:
                    setattr(model.generation_config, key, getattr(model.config, key))
        return result

    @classmethod
    def _from_gguf(cls, checkpoint: Checkpoint, args: tuple, kwargs: dict[str, Any]) -> Any:
        dtype = checkpoint.chosen_dtype(kwargs.pop("dtype"))
        options = {key: value for key, value in kwargs.items() if key not in checkpoint.options}
        if (config := options.pop("config", None)) is None:
            values = without_quantization(checkpoint.values)
            config, options = Mamba2Config.from_dict(values, return_unused_kwargs=True, **options)
        if cls.can_generate():
            options.setdefault("generation_config", checkpoint.generation_config(config))
        tensors = checkpoint.tensors(dtype, _quantize_on_load.get())
        result: Any = super().from_pretrained(None, *args, config=config, state_dict=tensors, dtype=dtype, **options)
        model = result[0] if kwargs.get("output_loading_info") else result
        note_source(prepare(model), checkpoint.source, checkpoint.path, checkpoint.options)
        return result

    @classmethod
    def from_checkpoint(cls, source: str, revision: str | None, quantize: str | None, *args: Any, **kwargs: Any) -> Any:
        """`from_pretrained` for a source that is no adapter. With `quantize`, float weights are quantised when read."""
        token = _quantize_on_load.set(quantize)
        try:
            return cls.from_pretrained(source, *args, revision=revision or "main", **kwargs)
        finally:
            _quantize_on_load.reset(token)

    @classmethod
    def _from_adapter(cls, adapter: Adapter, args: tuple, kwargs: dict[str, Any]) -> Any:
        """As in transformers, the adapter stays unmerged. Adapters that it was trained on are merged."""
        name, with_info = kwargs.pop("adapter_name", "default"), kwargs.pop("output_loading_info", False)
        options = {
            key: value for key, value in kwargs.items() if key not in ("revision", "subfolder", "adapter_kwargs")
        }
        given = vars(config) if isinstance(config := kwargs.get("config"), transformers.PreTrainedConfig) else kwargs
        names = {key: given[key] for key in ("id2label", "label2id") if key in given}
        needs_count = cls.__name__.endswith("SequenceClassification") and "id2label" not in names
        if needs_count and (shape := adapter.shape_of("score")):
            options.setdefault("num_labels", shape[0])
        model = adapter.load_base(lambda *base: cls.from_checkpoint(*base, *args, **options))
        adapter.attach(model, name)
        model.config.update(names)  # what the caller gave counts before what the adapter records
        if kwargs.get("generation_config") is not None:
            model.generation_config = kwargs["generation_config"]
        return (
            (model, {"missing_keys": set(), "unexpected_keys": set(), "mismatched_keys": set()}) if with_info else model
        )

    def save_pretrained(self, save_directory: str | os.PathLike, *args: Any, **kwargs: Any) -> None:
        """Save in transformers' layout, with its options, in place of any checkpoint that the folder holds.

        If the save fails, the old checkpoint stays whole. The folder's other files are left alone.
        """
        save_pretrained(transformers.PreTrainedModel.save_pretrained, self, save_directory, *args, **kwargs)

    def load_weights(self, load: Callable[..., Any], state_dict: Any, files: Any, load_config: Any) -> Any:
        packed = load_config.is_quantized and load_config.hf_quantizer.pre_quantized
        if state_dict is None and not packed and not is_deepspeed_zero3_enabled():
            state_dict = self._stored_tensors(files, load_config)
            if any(name != tensor.name for name, tensor in state_dict.items()):
                files = None  # offloading to disk would look the new names up in these files
        info, offload_index = load(state_dict, files)
        self._refuse_misfit(info, load_config)
        return info, offload_index

    def _stored_tensors(self, paths: list[str], load_config: Any) -> dict[str, Any]:
        folder = os.path.dirname(paths[0])
        values = read_config(folder)[0] if first_file(folder, (CONFIG_NAME,), {}) else {}
        tensors = read_tensors(paths, values, load_config.dtype, _quantize_on_load.get(), rename=True)
        if _LM_HEAD in tensors and _EMBEDDINGS in tensors:
            unused = self.get_output_embeddings() is None
            if unused or (self.config.tie_word_embeddings and _stores_a_copy_as_head(paths)):
                del tensors[_LM_HEAD]
        return tensors

    def _refuse_misfit(self, info: Any, load_config: Any) -> None:
        missing, extra = set(info.missing_keys), set(info.unexpected_keys)
        for pair in self.all_tied_weights_keys.items():
            if not missing.issuperset(pair):
                missing.difference_update(pair)
        # Putting another head on a backbone is what these classes are for.
        if self.get_output_embeddings() is None:
            extra.discard(_LM_HEAD)
        if self.base_model is self:
            extra.discard(_SCORE)
        if not is_classifier(self.config.architectures):
            missing.discard(_SCORE)
        resized = {_SCORE} if load_config.ignore_mismatched_sizes else set()
        misshapen = [fault for fault in info.mismatched_keys if fault[0] not in resized]
        refuse_misfit(load_config.pretrained_model_name_or_path, missing, extra, misshapen)
