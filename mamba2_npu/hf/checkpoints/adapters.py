"""PEFT adapters, and finding the base model that each was trained on."""

import json
import os
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn
from transformers import AutoTokenizer, GenerationConfig, PreTrainedModel
from transformers.utils import (
    ADAPTER_CONFIG_NAME,
    ADAPTER_SAFE_WEIGHTS_NAME,
    CONFIG_NAME,
    GENERATION_CONFIG_NAME,
    logging,
)

from ...families import HYBRIDS
from ...quantization import QuantizedWeight, is_quantized, quantize, released_kind
from ...upstream import save_under_original_names
from .base_record import BASE_RECORD, check_config, check_rounding
from .hub import hub_options
from .origin import ADAPTER_WEIGHTS, holds_adapter, is_packed, set_origin, weights_digest
from .published import remember_published
from .saving import watch_peft_models
from .sources import checked_source, first_file, pinned
from .weights import open_weights, refuse_misfit


def note_source(model: PreTrainedModel, source: str, path: str, options: Mapping[str, Any]) -> None:
    """The last step of loading a checkpoint: the model gets what its saves and adapters need to know of it.

    path: the source's local folder. If that also holds an adapter of this model, the model gets it.
    """
    set_origin(model, source, path, options, is_adapter=False)
    remember_published(model, source, options)
    watch_peft_models()
    if model.config.model_type in HYBRIDS:  # our readers give transformers some tensors under their new names
        save_under_original_names(model)
    if holds_adapter(path):
        adapter = Adapter(source, os.path.join(path, ADAPTER_CONFIG_NAME), options, None)
        if adapter.is_its_own_base and "config" in adapter.record:  # earlier records may have the adapter's digest
            adapter.check_base(model)
        if adapter.is_its_own_base and not getattr(model, "peft_config", None):  # transformers did not read the files
            adapter.attach(model, "default")


def name_classes(config: Any, labels: list[str]) -> None:
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: index for index, label in enumerate(labels)}


class Adapter:
    """An adapter's folder or hub id, and all that it records. `moved_to` is where the user says that its base is."""

    record: dict[str, Any]

    def __init__(self, source: str, config_path: str, options: Mapping[str, Any], moved_to: Any) -> None:
        self.source, self.folder, self.hub_options = source, os.path.dirname(config_path), hub_options(options)
        self.base_options = hub_options({**options, "revision": None, "subfolder": None})
        self.config = json.loads(Path(config_path).read_bytes())
        if self.config.get("alora_invocation_tokens"):
            raise ValueError(f"{source} is an activated LoRA, which only peft.PeftModel can run")
        self.record = json.loads(Path(path).read_bytes()) if (path := self.file(BASE_RECORD)) else {}
        if self.record and self.weights() and self.record["adapter_sha256"] != weights_digest(self.folder, True):
            self.record = {}  # another program has since saved another adapter here
        self.base_name, self.moved_to = self.config.get("base_model_name_or_path") or "", moved_to
        # In a chain of adapters, a model that has moved is the base of the first.
        is_for_inner = os.path.isfile(os.path.join(self.base_name, BASE_RECORD)) and moved_to is not None
        self.inner_moved_to = moved_to if is_for_inner and os.path.isfile(Path(moved_to, CONFIG_NAME)) else None
        if self.inner_moved_to is not None:
            self.moved_to = None
        elif moved_to is not None:
            self.base_name = checked_source(moved_to)
        is_beside = self.record.get("relative_path") == "." and moved_to is None
        is_named = bool(self.base_name) and os.path.realpath(self.base_name) == os.path.realpath(source)
        self.is_its_own_base = is_beside or is_named

    @classmethod
    def at(cls, source: str, options: Mapping[str, Any], base: str | os.PathLike | None = None) -> "Adapter | None":
        """None for a model, and for an adapter in its base's own folder, which transformers opens as one model."""
        options = {**options, "revision": pinned(source, options)}
        path = first_file(source, (ADAPTER_CONFIG_NAME,), options)
        if path is None and base is not None:
            raise ValueError(f"a base was given, but {source} is not an adapter")
        adapter = None if path is None else cls(source, path, options, base)
        return None if adapter is None or (adapter.is_its_own_base and adapter.file(CONFIG_NAME)) else adapter

    def file(self, *names: str) -> str | None:
        return first_file(self.source, names, self.hub_options)

    def weights(self) -> str:
        if (path := first_file(self.source, ADAPTER_WEIGHTS, self.hub_options, required=True)) is None:
            raise FileNotFoundError(f"{self.source} has {ADAPTER_CONFIG_NAME} but no {ADAPTER_SAFE_WEIGHTS_NAME}")
        return path

    def shape_of(self, *modules: str) -> list[int] | None:
        """The shape of one of these modules' whole weights, if the adapter stores it."""
        path = self.weights()
        ends = tuple(f".{module}{wrapped}.weight" for module in modules for wrapped in ("", ".base_layer"))
        return next((tensor.get_shape() for name, tensor in open_weights([path]).items() if name.endswith(ends)), None)

    def base(self) -> tuple[str, str | None]:
        """The base's folder or hub id, and its pinned revision. A folder with other weights is refused."""
        if not (named := self.base_name):
            raise ValueError(f"{self.source} has no base_model_name_or_path; give the folder or hub id as `base`")
        if self.is_its_own_base:
            raise ValueError(f"{named} names itself as its base: it was saved over the adapter that it was trained on")
        advice = "if the base has moved, give its folder as `base` (--base in a command)"
        digest = self.record.get("weights_sha256")
        if "weights_sha256" in self.record and digest is None and self.moved_to is None:
            raise ValueError(
                f"{named} did not hold the weights under {self.source} when that was saved; "
                "give the folder that does as `base` (--base in a command)"
            )
        if digest is None or not (os.path.isabs(named) or os.path.exists(named)):
            if os.path.isabs(named) and not os.path.exists(named):
                raise FileNotFoundError(f"{named}, the base of {self.source}, is not a folder; {advice}")
            revision = self.config.get("revision") if named == self.config.get("base_model_name_or_path") else None
            return checked_source(named), pinned(named, self.base_options | {"revision": revision})
        beside = os.path.normpath(os.path.join(os.path.realpath(self.folder), self.record.get("relative_path", named)))
        for folder in dict.fromkeys([named, beside] if self.moved_to is None else [named]):
            if os.path.exists(folder) and weights_digest(checked_source(folder), holds_adapter(folder)) == digest:
                return folder, None
        # The quantised model that was made in memory may have been saved. `check_rounding` then recognises it.
        if self.moved_to and self.record.get("quantized_sample") and os.path.exists(named) and is_packed(named, {}):
            return named, None
        found = "holds other weights" if os.path.exists(named) else "is not a folder"
        raise ValueError(f"the base that {self.source} was trained on was not found: {named} {found}; {advice}")

    def check_base(self, model: PreTrainedModel) -> None:
        """Refuse a model that has been loaded already, if the record shows that it is not this adapter's base.

        A model that is quantised, where the adapter's base was not, passes. So does one that we did not load.
        """
        self._check_weights(model)
        check_config(self.source, self.record, model)
        check_rounding(self.source, self.record, model)

    def _check_weights(self, model: PreTrainedModel) -> None:
        origin, digest = getattr(model, "origin", None), self.record.get("weights_sha256")
        is_saved_copy = self.record.get("quantized_sample") and is_quantized(model)  # `check_rounding` decides
        if origin is not None and digest is not None and not is_saved_copy and origin.digest() != digest:
            raise ValueError(f"{origin.name} holds other weights than those that {self.source} was trained on")

    @property
    def quantized_kind(self) -> str | None:
        """The type that gives the integers it was trained on. A record without a config is an earlier version's."""
        kind = self.record.get("quantize")
        return kind if kind is None or "config" in self.record else released_kind(kind)

    def load_base(self, load: Callable[[str, str | None, str | None], Any], *seen: str) -> Any:
        """The model that this adapter goes on. `load(source, revision, quantize)` opens one that is no adapter."""
        if (identity := os.path.realpath(self.folder)) in seen:
            raise ValueError(f"{self.source} is in a circle of adapters that name each other as their base")
        source, revision = self.base()
        options, kind = self.base_options | {"revision": revision}, self.quantized_kind
        if (inner := Adapter.at(source, options, self.inner_moved_to)) is None:
            kind_to_make = None if kind is None or is_packed(source, options) else kind
            verbosity = logging.get_verbosity()
            if self.shape_of("score"):  # transformers would report the head as new, before the adapter fills it
                logging.set_verbosity_error()
            try:
                model = load(source, revision, kind_to_make)
            finally:
                logging.set_verbosity(verbosity)
        else:
            model = inner.apply(inner.load_base(load, *seen, identity))
        if getattr(model, "peft_config", None):
            raise ValueError(f"{self.source} was trained on the adapter {source}, which cannot be merged")
        if kind is not None and (inner is not None or kind_to_make):
            model = quantize(model, kind, device="cpu")  # the very type recorded, which the model then remembers
        if not os.path.exists(source):  # `base` has checked a folder's
            self._check_weights(model)
        check_config(self.source, self.record, model)
        check_rounding(self.source, self.record, model)

        rows = len(model.get_input_embeddings().weight)
        if shape := self.shape_of("embeddings", "embed_tokens", "lm_head"):
            rows = shape[0]
        elif self.file("tokenizer_config.json"):
            rows = max(rows, len(AutoTokenizer.from_pretrained(self.source, **self.hub_options)))
        if rows != len(model.get_input_embeddings().weight):
            model.resize_token_embeddings(rows)
        if hasattr(model, "score") and len(labels := self.record.get("labels", [])) == model.config.num_labels:
            name_classes(model.config, labels)
        if self.file(GENERATION_CONFIG_NAME):
            model.generation_config = GenerationConfig.from_pretrained(self.folder)
        return model

    def _dequantize_replaced(self, model: nn.Module) -> None:
        """PEFT loads the floats of `modules_to_save` into copies of the base's modules, which codes could not hold."""
        endings = tuple(self.config.get("modules_to_save") or ())
        replaced = (module for name, module in model.named_modules() if name.endswith(endings))
        for part in [part for module in replaced for part in module.modules()]:
            for name, weight in list(part.named_parameters(recurse=False)):
                if type(weight) is QuantizedWeight:
                    setattr(part, name, nn.Parameter(weight.dequantize(), requires_grad=False))

    def apply(self, model: PreTrainedModel) -> Any:
        """`model` with this adapter, which is merged where that is possible and exact."""
        from peft import PeftModel
        from peft.tuners.trainable_tokens import TrainableTokensLayer
        from peft.tuners.tuners_utils import BaseTunerLayer

        self.weights()
        self._dequantize_replaced(model)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            adapted: Any = PeftModel.from_pretrained(model, self.folder, torch_device="cpu").eval()
        vars(adapted).pop("save_pretrained", None)  # a circle of references, which would keep the weights in memory
        if adapted.active_peft_config.is_prompt_learning:
            raise ValueError(f"{self.source} is a learned prompt; expected an adapter of the weights, such as LoRA")
        uses = Counter(id(parameter) for _, parameter in adapted.named_parameters(remove_duplicate=False))
        layers = (module for module in adapted.modules() if isinstance(module, BaseTunerLayer))
        # Trained tokens replace their rows in every use of a tied embedding, so they merge exactly.
        wrapped = (layer.get_base_layer() for layer in layers if not isinstance(layer, TrainableTokensLayer))
        # A merge would change every use of a shared weight and round a quantized one again, and PEFT cannot merge
        # into a depthwise convolution, or a bias into a layer that has none.
        has_bias = getattr(adapted.active_peft_config, "lora_bias", False)
        stays_apart = is_quantized(model) or any(
            getattr(module, "groups", 1) > 1
            or (has_bias and getattr(module, "bias", None) is None)
            or any(uses[id(parameter)] > 1 for parameter in module.parameters())
            for module in wrapped
        )
        model = adapted.get_base_model() if stays_apart else adapted.merge_and_unload().requires_grad_()
        set_origin(model, self.source, self.folder, self.hub_options, is_adapter=True)
        return model

    def attach(self, model: PreTrainedModel, name: str) -> None:
        """Add this adapter to `model` unmerged, as one that transformers' own methods can switch and save."""
        import peft

        self._dequantize_replaced(model)
        model.add_adapter(peft.PeftConfig.from_pretrained(self.folder), name)
        stored = peft.load_peft_weights(os.path.dirname(self.weights()), device="cpu")
        weights = {key.removeprefix("base_model.model."): value for key, value in stored.items()}
        result: Any = peft.set_peft_model_state_dict(model.eval(), weights, name)
        # Trained tokens of a tied head are those of the embeddings, and are stored once.
        tied = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
        missing = [key for key in result.missing_keys if name in key.split(".") and key not in tied]
        refuse_misfit(self.source, missing, result.unexpected_keys, ())
