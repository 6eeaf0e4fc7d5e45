"""PEFT adapters, and finding the base model that each was trained on."""

import hashlib
import json
import os
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, GenerationConfig, PreTrainedModel
from transformers.utils import (
    ADAPTER_CONFIG_NAME,
    ADAPTER_SAFE_WEIGHTS_NAME,
    ADAPTER_WEIGHTS_NAME,
    CONFIG_NAME,
    GENERATION_CONFIG_NAME,
    logging,
)

from ...quantization import is_quantized, quantize, quantized_kind
from .sources import checked_source, first_file, hub_options, read_config
from .weights import open_weights, refuse_misfit, weight_files

BASE_RECORD = "base_model.json"
_ADAPTER_WEIGHTS = (ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME)


def _weight_paths(folder: str) -> list[str]:
    if os.path.isfile(os.path.join(folder, ADAPTER_CONFIG_NAME)):
        return [path] if (path := first_file(folder, _ADAPTER_WEIGHTS, {})) else []
    return weight_files(folder, {})


def _stamps(folder: str) -> list[tuple[int, int]]:
    return [(stat.st_size, stat.st_mtime_ns) for stat in map(os.stat, _weight_paths(folder))]


def weights_digest(folder: str) -> str:
    """Identifies the model or adapter in a folder by its weight files, whatever else is edited there."""
    digests = []
    for path in _weight_paths(folder):
        with open(path, "rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").digest())
    return hashlib.sha256(b"".join(digests)).hexdigest()


def name_as_base(model: PreTrainedModel, source: str, folder: str, options: Mapping[str, Any]) -> None:
    """Give the model the name that PEFT and TRL will record and reload, so that it leads to these very weights.

    They keep no revision, subfolder or working folder, so any of those becomes the files' absolute folder.
    """
    is_exact = not os.path.isdir(source) and options.get("revision") in (None, "main") and not options.get("subfolder")
    name = source if is_exact else os.path.abspath(folder)
    if variant := options.get("variant"):  # no name leads to a variant, and this one makes that an error
        name = f"{name} ({variant})"
    model.name_or_path = model.config.name_or_path = name
    vars(model)["file_stamps"] = _stamps(name) if os.path.isdir(name) else None


def base_digest(model: PreTrainedModel) -> str | None:
    """The digest of the folder that the model was loaded from, or None if that no longer holds the same files."""
    folder, stamps = model.name_or_path or "", getattr(model, "file_stamps", None)
    return weights_digest(folder) if stamps and os.path.isdir(folder) and _stamps(folder) == stamps else None


def name_classes(config: Any, labels: list[str]) -> None:
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: index for index, label in enumerate(labels)}


def record_base(staging: Path, destination: Path, model: PreTrainedModel, digest: Callable[[], str | None]) -> None:
    """If `staging` holds an adapter of `model`, record what PEFT does not.

    That is the base's quantised type, a classifier's labels, and how to recognise a local base and find it from
    `destination`.
    """
    if not (config := staging / ADAPTER_CONFIG_NAME).exists():
        return
    record: dict[str, Any] = {"quantize": kind} if (kind := quantized_kind(model)) else {}
    if hasattr(model, "score"):
        record["labels"] = [label for _, label in sorted((model.config.id2label or {}).items())]
    if os.path.isabs(base := json.loads(config.read_bytes()).get("base_model_name_or_path") or ""):
        relative = os.path.relpath(os.path.realpath(base), os.path.realpath(destination))
        if relative == "." and not (destination / CONFIG_NAME).exists():
            raise ValueError(f"{base} holds the adapter that this one was trained on; save it in another folder")
        record |= {"weights_sha256": digest(), "relative_path": relative}
    if record:
        record["adapter_sha256"] = weights_digest(str(staging))
        (staging / BASE_RECORD).write_text(json.dumps(record, indent=2) + "\n")


class Adapter:
    """An adapter's folder or hub id, and all that it records. `moved_to` is where the user says that its base is."""

    record: dict[str, Any]

    def __init__(self, source: str, config_path: str, options: Mapping[str, Any], moved_to: Any) -> None:
        self.source, self.folder, self.hub_options = source, os.path.dirname(config_path), hub_options(options)
        self.config = json.loads(Path(config_path).read_bytes())
        if self.config.get("alora_invocation_tokens"):
            raise ValueError(f"{source} is an activated LoRA, which only peft.PeftModel can run")
        self.record = json.loads(Path(path).read_bytes()) if (path := self.file(BASE_RECORD)) else {}
        if (
            self.record
            and self.file(*_ADAPTER_WEIGHTS)
            and self.record["adapter_sha256"] != weights_digest(self.folder)
        ):
            self.record = {}  # PEFT has since saved another adapter here
        self.base_name, self.moved_to = self.config.get("base_model_name_or_path") or "", moved_to
        # In a chain of adapters, a model that has moved is the base of the first.
        is_for_inner = os.path.isfile(os.path.join(self.base_name, BASE_RECORD)) and moved_to is not None
        self.inner_moved_to = moved_to if is_for_inner and os.path.isfile(Path(moved_to, CONFIG_NAME)) else None
        if self.inner_moved_to is not None:
            self.moved_to = None
        elif moved_to is not None:
            self.base_name = checked_source(moved_to)
        if not self.base_name:
            raise ValueError(f"{source} has no base_model_name_or_path; give the folder or hub id as `base`")
        is_beside = self.record.get("relative_path") == "." and moved_to is None
        self.is_its_own_base = is_beside or os.path.realpath(self.base_name) == os.path.realpath(source)

    @classmethod
    def at(cls, source: str, options: Mapping[str, Any], base: str | os.PathLike | None = None) -> "Adapter | None":
        """None for a model, and for an adapter in its base's own folder, which transformers opens as one model."""
        path = first_file(source, (ADAPTER_CONFIG_NAME,), options)
        if path is None and base is not None:
            raise ValueError(f"a base was given, but {source} is not an adapter")
        adapter = None if path is None else cls(source, path, options, base)
        return None if adapter is None or (adapter.is_its_own_base and adapter.file(CONFIG_NAME)) else adapter

    def file(self, *names: str) -> str | None:
        return first_file(self.source, names, self.hub_options)

    def shape_of(self, *modules: str) -> list[int] | None:
        """The shape of one of these modules' whole weights, if the adapter stores it."""
        if (path := self.file(*_ADAPTER_WEIGHTS)) is None:
            raise FileNotFoundError(f"{self.source} has {ADAPTER_CONFIG_NAME} but no {ADAPTER_SAFE_WEIGHTS_NAME}")
        ends = tuple(f".{module}{wrapped}.weight" for module in modules for wrapped in ("", ".base_layer"))
        return next((tensor.get_shape() for name, tensor in open_weights([path]).items() if name.endswith(ends)), None)

    def base(self) -> tuple[str, str | None]:
        """The base's folder or hub id, and its revision. A folder with other weights than the recorded is refused."""
        named = self.base_name
        if self.is_its_own_base:
            raise ValueError(f"{named} names itself as its base: it was saved over the adapter that it was trained on")
        advice = "if the base has moved, give its folder as `base` (--base in a command)"
        digest = self.record.get("weights_sha256")
        if "weights_sha256" in self.record and digest is None and self.moved_to is None:
            raise ValueError(f"{named} had changed when {self.source} was saved, so it is not its base; {advice}")
        if digest is None:
            if os.path.isabs(named) and not os.path.isdir(named):
                raise FileNotFoundError(f"{named}, the base of {self.source}, is not a folder; {advice}")
            return checked_source(named), self.config.get("revision")
        beside = os.path.normpath(os.path.join(os.path.realpath(self.folder), self.record["relative_path"]))
        for folder in dict.fromkeys([named, beside] if self.moved_to is None else [named]):
            if os.path.isdir(folder) and weights_digest(folder) == digest:
                return folder, None
        found = "holds other weights" if os.path.isdir(named) else "is not a folder"
        raise ValueError(f"the base that {self.source} was trained on was not found: {named} {found}; {advice}")

    def load_base(self, load: Callable[[str, str | None, str | None], Any], *seen: str) -> Any:
        """The model that this adapter goes on. `load(source, revision, quantize)` opens one that is no adapter."""
        if (identity := os.path.realpath(self.folder)) in seen:
            raise ValueError(f"{self.source} is in a circle of adapters that name each other as their base")
        source, revision = self.base()
        options, kind = self.hub_options | {"revision": revision, "subfolder": None}, self.record.get("quantize")
        if (inner := Adapter.at(source, options, self.inner_moved_to)) is None:
            is_packed = kind and "quantization_config" in read_config(source, **options)[0]
            verbosity = logging.get_verbosity()
            if self.shape_of("score"):  # transformers would report the head as new, before the adapter fills it
                logging.set_verbosity_error()
            try:
                model = load(source, revision, None if is_packed else kind)
            finally:
                logging.set_verbosity(verbosity)
        else:
            model = inner.apply(inner.load_base(load, *seen, identity))
            if hasattr(model, "peft_config") and model.peft_config:
                raise ValueError(f"{self.source} was trained on the adapter {source}, which cannot be merged")
            model = model if kind is None else quantize(model, kind, device="cpu")  # the very type recorded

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

    def apply(self, model: PreTrainedModel) -> Any:
        """`model` with this adapter, which is merged where that is possible and exact."""
        from peft import PeftModel
        from peft.tuners.trainable_tokens import TrainableTokensLayer
        from peft.tuners.tuners_utils import BaseTunerLayer

        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            adapted: Any = PeftModel.from_pretrained(model, self.source, torch_device="cpu", **self.hub_options).eval()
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
        name_as_base(model, self.source, self.folder, self.hub_options)
        return model

    def attach(self, model: PreTrainedModel, name: str) -> None:
        """Add this adapter to `model` unmerged, as one that transformers' own methods can switch and save."""
        import peft

        model.add_adapter(peft.PeftConfig.from_pretrained(self.source, **self.hub_options), name)
        stored = peft.load_peft_weights(self.source, device="cpu", **self.hub_options)
        weights = {key.removeprefix("base_model.model."): value for key, value in stored.items()}
        result: Any = peft.set_peft_model_state_dict(model.eval(), weights, name)
        # Trained tokens of a tied head are those of the embeddings, and are stored once.
        tied = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
        missing = [key for key in result.missing_keys if name in key.split(".") and key not in tied]
        refuse_misfit(self.source, missing, result.unexpected_keys, ())
