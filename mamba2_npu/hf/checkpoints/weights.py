"""Weight files, read one tensor at a time, and the check that they fill the model exactly."""

import errno
import json
import mmap
import os
import pickle
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME

from .layouts import MISTRAL_WEIGHTS, translate_name
from .sources import first_file, gguf_files, pinned

_MAPPED_SHARE = 1 / 20  # of a file, that may be resident beside the copies made from it
_NAMES_SHOWN = 8


class Place(NamedTuple):
    """Of a tensor in a safetensors file. dtype: as the file spells it."""

    start: int
    size: int
    dtype: str
    shape: torch.Size


def read_header(file: BinaryIO) -> dict[str, Place]:
    """Of a safetensors file. It may promise more than the file holds."""
    file.seek(0)
    start = 8 + int.from_bytes(file.read(8), "little")
    if start > os.fstat(file.fileno()).st_size:
        raise ValueError("it ends within its header")
    places = {}
    for name, entry in json.loads(file.read(start - 8)).items():
        if name != "__metadata__":
            first, last = entry["data_offsets"]
            places[name] = Place(start + first, last - first, entry["dtype"], torch.Size(entry["shape"]))
    return places


class _WeightFile(ABC):
    """A memory-mapped file. The pages read would stay resident, so they are given back now and then.

    forms: each tensor's shape and dtype.
    """

    forms: dict[str, tuple[torch.Size, torch.dtype]]

    def __init__(self, path: str) -> None:
        self.path, self.resident = path, 0
        self.budget = max(int(os.path.getsize(path) * _MAPPED_SHARE), 2**20)
        self.lock = threading.Lock()

    @abstractmethod
    def _tensor(self, name: str) -> Tensor: ...

    @abstractmethod
    def _release_pages(self) -> None:
        """Views that are still in use stay valid."""

    def view(self, name: str, index: Any) -> Tensor:
        with self.lock:
            if self.resident > self.budget // 2:
                self._release_pages()
                self.resident = 0
            values = self._tensor(name)[index]
            self.resident += values.nbytes
        return values

    def blocks(self, name: str) -> list[Any]:
        """The indices of a tensor's parts, none much larger than the budget."""
        shape, dtype = self.forms[name]
        size = shape.numel() * dtype.itemsize
        if not shape or size <= self.budget // 2:
            return [...]
        rows = max(1, shape[0] * self.budget // (2 * size))
        return [slice(start, start + rows) for start in range(0, shape[0], rows)]


class _SafetensorsFile(_WeightFile):
    """safetensors gives pages back only with the whole mapping, and opening a file anew takes long."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        with _explained_errors(path), safe_open(path, "pt") as checked, open(path, "rb") as file:
            self._places = read_header(file)
            samples = {place.dtype: name for name, place in self._places.items()}
            dtypes = {spelling: checked.get_tensor(name).dtype for spelling, name in samples.items()}
            self.forms = {name: (each.shape, dtypes[each.dtype]) for name, each in sorted(self._places.items())}
        with _explained_errors(path), open(path, "rb") as file:
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    def _tensor(self, name: str) -> Tensor:
        shape, dtype = self.forms[name]
        if not shape.numel():
            return torch.empty(shape, dtype=dtype, device="cpu")
        values = torch.frombuffer(self._mapping, dtype=dtype, count=shape.numel(), offset=self._places[name].start)
        return values.view(shape)

    def _release_pages(self) -> None:
        self._mapping.madvise(mmap.MADV_DONTNEED)


class _PickledFile(_WeightFile):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._release_pages()
        self.forms = {name: (tensor.shape, tensor.dtype) for name, tensor in self._tensors.items()}

    def _tensor(self, name: str) -> Tensor:
        return self._tensors[name]

    def _release_pages(self) -> None:
        with _explained_errors(self.path):
            tensors = load_state_dict(self.path, weights_only=True, disable_mmap=False)
        if not isinstance(tensors, Mapping) or not all(isinstance(value, Tensor) for value in tensors.values()):
            raise ValueError(f"{self.path} is not a state_dict; expected tensors by name")
        self._tensors = dict(tensors)


class StoredTensor:
    """A tensor in a file. Like a safetensors slice, it is read by indexing."""

    def __init__(self, file: _WeightFile, name: str) -> None:
        self.file, self.name = file, name
        self.shape, self.dtype = file.forms[name]

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> Tensor:
        """A copy in `self.dtype`, so that the model never depends on the file staying as it is."""
        values = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        for rows in self.file.blocks(self.name):
            values[rows] = self.part(rows)
        return values if index is ... else values[index].clone()

    def part(self, index: Any) -> Tensor:
        """Some of its values, as they are stored. They are a view of the file, so neither keep nor change them."""
        return self.file.view(self.name, index)

    def equals(self, other: "StoredTensor") -> bool:
        return (self.shape, self.dtype) == (other.shape, other.dtype) and all(
            torch.equal(self.part(rows), other.part(rows)) for rows in self.file.blocks(self.name)
        )


@contextmanager
def _explained_errors(path: str) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path} is damaged or holds more than tensors; it is only loaded with weights_only"
        ) from error
    except Exception as error:
        if isinstance(error, MemoryError) or os.strerror(errno.ENOMEM) in str(error):  # torch's is a RuntimeError
            raise MemoryError(f"there is not enough memory to map {path}") from error
        raise ValueError(_truncation(path) or f"{path} is truncated or damaged: {error}") from error


def _truncation(path: str) -> str | None:
    """The tensors that a safetensors file's header promises and the file is too short for."""
    with open(path, "rb") as file:
        try:
            ends = {name: place.start + place.size for name, place in read_header(file).items()}
        except (ValueError, KeyError, TypeError, AttributeError):
            return None
    cut = [name for name in sorted(ends, key=ends.__getitem__) if ends[name] > os.path.getsize(path)]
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
        file = _SafetensorsFile(path) if path.endswith(".safetensors") else _PickledFile(path)
        for name in file.forms:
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
