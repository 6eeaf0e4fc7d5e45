"""A GGUF model's metadata and tensors, in one file or split over several."""

import math
import os
import pickle
from functools import lru_cache
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch

from .names import part_names

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Entry(NamedTuple):
    """A tensor in a file. Its shape has the inputs last, as in torch."""

    path: str
    name: str
    kind: gguf.GGMLQuantizationType
    shape: torch.Size
    offset: int

    def rows(self, first: int, count: int) -> np.ndarray:
        """Their bytes. They are read and not mapped, so that the file's pages do not stay in the process."""
        block, block_bytes = gguf.GGML_QUANT_SIZES[self.kind]
        size = self.shape[-1] // block * block_bytes
        return np.fromfile(self.path, np.uint8, count * size, offset=self.offset + first * size).reshape(count, size)

    def whole(self) -> torch.Tensor:
        values = gguf.dequantize(self.rows(0, math.prod(self.shape[:-1])), self.kind)
        return torch.from_numpy(values).view(self.shape)


class Contents(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, Entry]


class _Reader(gguf.GGUFReader):
    """It slices its `data` several times for each token. As a plain array, that takes a third of a memmap's time."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, np.asarray(value) if isinstance(value, np.memmap) else value)


def _parse(path: str) -> Contents:
    try:
        reader = _Reader(path)
        metadata = {key: field.contents() for key, field in reader.fields.items()}
    except (ValueError, IndexError, KeyError) as error:
        raise ValueError(
            f"{path} is truncated, is no GGUF file, or has a type that the gguf package does not know: {error}"
        ) from error
    if reader.endianess != gguf.GGUFEndian.LITTLE:
        raise ValueError(f"{path} is big-endian; expected a little-endian GGUF file")
    entries = (
        Entry(path, each.name, each.tensor_type, torch.Size(each.shape[::-1].tolist()), each.data_offset)
        for each in reader.tensors
    )
    return Contents(metadata, {entry.name: entry for entry in entries})


@lru_cache(maxsize=16)  # a load asks several times, and a vocabulary takes seconds
def _read(path: str, _stamp: tuple[int, ...]) -> Contents:
    """The tokens are made anew once the reader is gone. Scattered among its arrays, they would pin 100 MB of those."""
    return pickle.loads(pickle.dumps(_parse(path)))


def read_contents(path: str) -> Contents:
    """Of the model that this file belongs to."""
    parts = []
    for name in part_names(path):
        stat = os.stat(name)
        parts.append(_read(os.path.abspath(name), (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)))
    if (count := parts[0].metadata.get("split.count") or 1) != len(parts):
        raise ValueError(f"{path} is one of {count} parts; expected their names to end as -00001-of-{count:05}.gguf")
    return Contents(parts[0].metadata, {name: entry for part in parts for name, entry in part.tensors.items()})
