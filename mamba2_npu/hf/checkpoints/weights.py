"""Weight files, read one tensor at a time, and the check that they fill the model exactly."""

import errno
import json
import os
import pickle
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME

from .layouts import MISTRAL_WEIGHTS, translate_name
from .sources import first_file, gguf_files, pinned

_MAPPED_SHARE = 1 / 20  # of a file, that may be resident beside the copies made from it
_NAMES_SHOWN = 8


class _WeightFile:
    """A memory-mapped file. The pages read stay resident until it is unmapped, so it is mapped anew now and then."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.budget = max(int(os.path.getsize(path) * _MAPPED_SHARE), 2**20)
        self.lock = threading.Lock()
        self.tensors, self.resident = _map(path), 0

    def blocks(self, name: str) -> Iterator[tuple[Any, Tensor]]:
        """The tensor as pairs of an index and its values, none much larger than the budget."""
        shape, size = self.tensors[name].shape, self.tensors[name].nbytes
        rows = max(1, shape[0] * self.budget // (2 * size)) if shape and size else 0
        for index in [slice(start, start + rows) for start in range(0, shape[0], rows)] if rows else [...]:
            yield index, self.view(name, index)

    def view(self, name: str, index: Any) -> Tensor:
        if self.resident > self.budget // 2:
            self.tensors, self.resident = _map(self.path), 0
        values = self.tensors[name][index]
        self.resident += values.nbytes
        return values


class StoredTensor:
    """A tensor in a file. Like a safetensors slice, it is read by indexing."""

    def __init__(self, file: _WeightFile, name: str) -> None:
        self.file, self.name = file, name
        self.shape, self.dtype = file.tensors[name].shape, file.tensors[name].dtype

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> Tensor:
        """A copy in `self.dtype`, so that the model never depends on the file staying as it is."""
        with self.file.lock:
            values = torch.empty(self.shape, dtype=self.dtype, device="cpu")
            for rows, block in self.file.blocks(self.name):
                values[rows] = block
        return values if index is ... else values[index].clone()

    def part(self, index: Any) -> Tensor:
        """Some of its values, as they are stored, without reading the rest."""
        with self.file.lock:
            return self.file.view(self.name, index).clone()

    def equals(self, other: "StoredTensor") -> bool:
        return (self.shape, self.dtype) == (other.shape, other.dtype) and all(
            torch.equal(block, other.file.tensors[other.name][rows]) for rows, block in self.file.blocks(self.name)
        )


def _map(path: str) -> dict[str, Tensor]:
    try:
        tensors = load_state_dict(path, weights_only=True, disable_mmap=False)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path} is damaged or holds more than tensors; it is only loaded with weights_only"
        ) from error
    except Exception as error:
        if isinstance(error, MemoryError) or os.strerror(errno.ENOMEM) in str(error):  # torch's is a RuntimeError
            raise MemoryError(f"there is not enough memory to map {path}") from error
        raise ValueError(_truncation(path) or f"{path} is truncated or damaged: {error}") from error
    if not isinstance(tensors, Mapping) or not all(isinstance(value, Tensor) for value in tensors.values()):
        raise ValueError(f"{path} is not a state_dict; expected tensors by name")
    return dict(tensors)


def _truncation(path: str) -> str | None:
    """The tensors that a safetensors file's header promises and the file is too short for."""
    size = os.path.getsize(path)
    with open(path, "rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(start - 8)) if start <= size else {}
            ends = {name: entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"}
        except (ValueError, KeyError, TypeError, AttributeError):
            return None
    cut = [name for name in sorted(ends, key=ends.__getitem__) if start + ends[name] > size]
    return f"{path} is truncated: it ends before the end of {_listed(cut)}" if cut else None


def weight_files(source: str, options: Mapping[str, Any]) -> list[str]:
    """The files that a loader would read the source's weights from."""
    names = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME, MISTRAL_WEIGHTS)
    options = {**options, "revision": pinned(source, options)}
    if parts := gguf_files(source, options):
        return parts
    path = first_file(source, names, options, required=True)
    if path is None or not path.endswith(".json"):
        return [] if path is None else [path]
    with open(path, "rb") as file:
        shards = sorted(set(json.load(file)["weight_map"].values()))
    return [found for name in shards if (found := first_file(source, (name,), options, required=True))]


def open_weights(paths: Iterable[str]) -> dict[str, StoredTensor]:
    """Every tensor of these files, under its name in transformers' layout. No values are read yet."""
    stored: dict[str, StoredTensor] = {}
    for path in paths:
        file = _WeightFile(path)
        for name in file.tensors:
            if (key := translate_name(name)) in stored:
                raise ValueError(f"the checkpoint holds {key} twice, in {stored[key].file.path} and in {path}")
            stored[key] = StoredTensor(file, name)
    return stored


def _listed(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def is_classifier(architectures: Iterable[str] | None) -> bool:
    """Whether a checkpoint whose config names these classes holds a classifier's head."""
    return any(name.endswith("SequenceClassification") for name in architectures or ())


def refuse_misfit(source: object, missing: Iterable[str], extra: Iterable[str], misshapen: Iterable[Any]) -> None:
    """Raise if there is any fault. `misshapen` holds (name, the checkpoint's shape, the model's shape)."""
    faults = {
        "missing": sorted(missing),
        "extra": sorted(extra),
        "misshapen": sorted(f"{name} ({list(found)}, expected {list(wanted)})" for name, found, wanted in misshapen),
    }
    if found := [f"{kind}: {_listed(names)}" for kind, names in faults.items() if names]:
        raise ValueError(f"the tensors of {source} do not fit its config; {'; '.join(found)}")
