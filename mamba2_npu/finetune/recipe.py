"""A recipe holds all the settings of a run. It comes from a YAML file and from flags."""

import dataclasses
import difflib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from ..utils import dtypes
from ..utils.resources import data_dir
from ..utils.text_files import codec_name

Strings = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Column = Literal["text", "prompt", "completion", "messages", "label"]
_QUANTIZED_TYPES = " or ".join(dtypes.QUANTIZED_BITS)


class Recipe(BaseModel):
    """Each field is a key of the YAML file and a flag of the command."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    output_dir: str = Field(min_length=1, description="where the model, its checkpoints and the loss plot go")

    model: str | None = Field(None, description="the folder or hub id of the model to start from")
    revision: str | None = Field(None, description="the hub model's branch, tag or commit")
    architecture: str | dict[str, Any] | None = Field(
        None, description="train from scratch: a shipped size, a config.json, or config keys"
    )
    tokenizer: str | None = Field(None, description="a folder, a hub id or 'bytes'; by default the model's")
    chat_template: str | None = Field(
        None, description="a Jinja file, a model whose chat template to borrow, or 'default'; by default the model's"
    )
    lora: dict[str, Any] | None = Field(None, description="train adapters only: the arguments of peft.LoraConfig")
    quantize: str | None = Field(
        None, description=f"{_QUANTIZED_TYPES}: quantise the model while loading it, and train the adapters on top"
    )
    merge: bool = Field(False, description="also save the model with its adapters merged, in OUTPUT_DIR/merged")

    data: Strings = Field([], description="files, folders or patterns to train on")
    eval_data: Strings = Field([], description="held-out files; by default a share of the data")
    dataset: str | None = Field(None, description="a hub data set to train on")
    dataset_config: str | None = Field(None, description="the hub data set's configuration")
    dataset_split: str = Field("train", description="the hub data set's split to train on")
    eval_split: str | None = Field(None, description="the hub data set's held-out split")
    columns: dict[Column, str] = Field({}, description="the data's own names for columns, as {prompt: question}")
    encoding: str = Field("utf-8", description="the encoding of the data's text files, such as cp1252 or utf-16")
    chat: bool = Field(False, description="make a chat of each prompt and completion, as generate --chat does")
    held_out: float = Field(
        0.05, ge=0, lt=1, description="the share held out, in whole documents, up to 1,000 sequences"
    )
    max_length: int = Field(1024, ge=2, description="tokens in a batch row")
    packing: bool = Field(True, description="fill each row with several documents")

    epochs: float = Field(1, gt=0, description="passes over the data")
    max_steps: int | None = Field(None, gt=0, description="optimiser steps, in place of epochs")
    batch_size: int = Field(8, gt=0, description="rows in one forward pass on one device")
    gradient_accumulation_steps: int = Field(1, gt=0, description="forward passes in one optimiser step")
    learning_rate: float = Field(1e-4, ge=0, description="AdamW's peak learning rate")
    lr_scheduler_type: str = Field("cosine", description="a transformers schedule")
    warmup_steps: float = Field(0.03, ge=0, description="a number of steps or, below 1, a share of the run")
    weight_decay: float = Field(0.1, ge=0, description="never applied to A_log, D, dt_bias, norms or biases")
    seed: int = Field(0, ge=0, lt=2**32, description="for initialisation, the held-out share and the data's order")

    device: Literal["auto", "npu", "cuda", "cpu"] = Field("auto", description="auto, npu, cuda or cpu")
    precision: str = Field(
        "auto", description=f"{', '.join(dtypes.NAMES)}; auto is fp32 on a CPU, else bf16 if it can be"
    )
    activation_checkpointing: bool = Field(False, description="recompute activations in the backward to save memory")
    fsdp: bool = Field(False, description="shard the model over the launcher's processes with FSDP2")
    context_parallel: int = Field(1, gt=0, description="split each row over this many of the launcher's processes")

    eval_steps: float = Field(0.25, gt=0, description="steps between evaluations or, below 1, a share of the run")
    save_steps: int = Field(500, gt=0, description="steps between checkpoints")
    save_minutes: float = Field(15, gt=0, description="the longest time between checkpoints")
    keep_checkpoints: int = Field(2, gt=0, description="how many checkpoints stay on disk")
    report_to: Strings = Field([], description="Trainer's integrations, such as tensorboard or wandb")
    trainer: dict[str, Any] = Field({}, description="other arguments of transformers.TrainingArguments")

    @field_validator("precision")
    @classmethod
    def _short_name(cls, name: str) -> str:
        """run.json stores the short name, so that a run resumes under either spelling."""
        if name not in dtypes.NAMES:
            raise ValueError(f"expected one of {', '.join(dtypes.NAMES)}")
        return dtypes.SHORT_NAMES.get(name, name)

    @field_validator("quantize")
    @classmethod
    def _known_type(cls, kind: str | None) -> str | None:
        if kind is not None and kind not in dtypes.QUANTIZED_BITS:
            raise ValueError(f"expected {_QUANTIZED_TYPES}")
        return kind

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        return codec_name(name)

    @model_validator(mode="after")
    def _is_consistent(self) -> "Recipe":
        problems = {
            "give either --model, to fine-tune, or --architecture, to train from scratch": (self.model is None)
            == (self.architecture is None),
            "training from scratch needs --tokenizer: a folder, a hub id or 'bytes'": self.model is None
            and self.tokenizer is None,
            "give either --data with files, or --dataset with a hub data set": bool(self.data) == bool(self.dataset),
            "lora adapts a trained model, so it needs --model": self.lora is not None and self.model is None,
            "revision needs --model with a hub id": self.revision and (not self.model or Path(self.model).exists()),
            "encoding is for files, so it needs --data or --eval-data": self.encoding != "utf-8"
            and not (self.data or self.eval_data),
            "quantised weights are frozen, so quantize needs lora": self.quantize and self.lora is None,
            "merge needs lora": self.merge and self.lora is None,
            "eval_split and dataset_config need --dataset": (self.eval_split or self.dataset_config)
            and not self.dataset,
            "dataset_split needs --dataset": self.dataset_split != "train" and not self.dataset,
            "held_out takes a share of the data, so it cannot go with --eval-data or --eval-split": (
                self.held_out != Recipe.model_fields["held_out"].default and (self.eval_data or self.eval_split)
            ),
            "give either --eval-data or --eval-split": self.eval_data and self.eval_split,
        }
        for message, applies in problems.items():
            if applies:
                raise ValueError(message)
        return self


# A flag for one key of a set also removes the recipe's values for the others.
_ALTERNATIVES = [
    {"model", "architecture"},
    {"data", "dataset"},
    {"epochs", "max_steps"},
    {"eval_data", "eval_split", "held_out"},
]


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = []
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark)
            seen.append(key.value)
        return super().construct_mapping(node, deep)


# PyYAML would read 1e-8, which has no decimal point, as text.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")


def parse_yaml(source: str | BinaryIO) -> Any:
    return yaml.load(source, _Loader)


def _refuse_unknown_keys(given: Iterable[Any], known: Iterable[str], where: str) -> None:
    names = list(known)
    for key in given:
        if key not in names:
            close = difflib.get_close_matches(str(key), names, n=1)
            raise ValueError(f"unknown key {key!r} in {where}" + (f"; did you mean {close[0]!r}?" if close else ""))


def check_arguments(given: Mapping[str, Any], target: Any, where: str) -> None:
    """Check a mapping that is passed on to the dataclass `target`, which would take the text "false" for true."""
    types = {field.name: field.type for field in dataclasses.fields(target)}
    _refuse_unknown_keys(given, types, where)
    for key, value in given.items():
        expected = getattr(types[key], "__name__", types[key])
        if isinstance(value, str) and expected in ("bool", "int", "float"):
            raise ValueError(
                f"{where}.{key} is the text {value!r}; expected a value of type {expected}, with no quotes"
            )


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(data_dir("configs").glob("*.yaml"))}


def _read(name: str) -> dict[str, Any]:
    shipped = shipped_recipes()
    path = Path(name) if Path(name).is_file() else shipped.get(name.removeprefix("configs/").removesuffix(".yaml"))
    if path is None:
        raise FileNotFoundError(f"no recipe file {name}; the shipped recipes are {', '.join(shipped)}")
    with path.open("rb") as file:
        values = parse_yaml(file) or {}
    if not isinstance(values, dict):
        raise ValueError(f"{name} is not a recipe: expected lines of `key: value`")
    return values


def load_recipe(name: str | None = None, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Read a YAML file, or a shipped recipe by name. An override's key may reach into a mapping, as "lora.r"."""
    values = {} if name is None else _read(name)
    _refuse_unknown_keys(values, Recipe.model_fields, f"recipe {name}")
    overrides = overrides or {}
    for keys in _ALTERNATIVES:
        if keys & overrides.keys():
            values = {key: value for key, value in values.items() if key not in keys}
    for path, value in overrides.items():
        *parents, key = path.split(".")
        mapping = values
        for parent in parents:
            if mapping.get(parent) is None:
                mapping[parent] = {}
            mapping = mapping[parent]
            if not isinstance(mapping, dict):
                raise ValueError(f"cannot set {path}: {parent} is {mapping!r}, not a mapping")
        mapping[key] = value
    _refuse_unknown_keys(values, Recipe.model_fields, "the overrides")
    try:
        return Recipe(**values)
    except ValidationError as error:
        raise ValueError("; ".join(map(_describe, error.errors()))) from None


def _describe(error: Any) -> str:
    if not error["loc"]:
        return str(error["ctx"]["error"])
    key = error["loc"][0]
    if error["type"] == "missing":
        return f"{key} is not set: give --{key.replace('_', '-')}"
    return f"{key} is {error['input']!r}: {error['msg'].removeprefix('Value error, ')}"
