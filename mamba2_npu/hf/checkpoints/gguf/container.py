"""A GGUF model's metadata and tensors, in one file or split over several.

The gguf package's reader makes two arrays of each token, which takes seconds for a vocabulary, so we read the header.
"""

import math
import mmap
import os
import struct
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from .names import part_names

if TYPE_CHECKING:
    from gguf import GGMLQuantizationType

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
Stamp = tuple[int, ...]

# A value's type -> its letter for `struct`.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_VERSIONS = (2, 3)


class Entry(NamedTuple):
    """A tensor in a file. Its shape has the inputs last, as in torch."""

    path: str
    name: str
    kind: "GGMLQuantizationType"
    shape: torch.Size
    offset: int
    row_bytes: int

    def rows(self, first: int, count: int) -> np.ndarray:
        """Their bytes. They are read and not mapped, so that the file's pages do not stay in the process."""
        size = self.row_bytes
        return np.fromfile(self.path, np.uint8, count * size, offset=self.offset + first * size).reshape(count, size)

    def whole(self) -> torch.Tensor:
        import gguf

        values = gguf.dequantize(self.rows(0, math.prod(self.shape[:-1])), self.kind)
        return torch.from_numpy(values).view(self.shape)


class Contents(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, Entry]


class _Header:
    """Reads on from `at`. Past the file's end, it raises `struct.error`."""

    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.at = data, 0

    def unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self.data, self.at)
        self.at += struct.calcsize(f"<{layout}")
        return values

    def strings(self, count: int) -> list[str]:
        data, at, size, strings = self.data, self.at, len(self.data), []
        for _ in range(count):
            start = at + _LENGTH.size
            if (at := start + _LENGTH.unpack_from(data, at)[0]) > size:
                raise struct.error("it ends within a string")
            strings.append(data[start:at].decode())
        self.at = at
        return strings

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self.strings(count)
        if kind == _ARRAY:
            return [self.values(*self.unpack("IQ")) for _ in range(count)]
        return list(self.unpack(f"{count}{_NUMBERS[kind]}"))


def _contents(path: str, header: _Header) -> Contents:
    import gguf  # only those who open such a file wait for this

    magic, version, tensors, keys = header.unpack("4sIQQ")
    if magic != b"GGUF":
        raise ValueError(f"it starts with {magic!r}")
    if version not in _VERSIONS:
        found = "big-endian" if version >> 24 in _VERSIONS else f"of version {version}"
        raise ValueError(f"it is {found}; expected a little-endian one of version 2 or 3")
    metadata = {header.strings(1)[0]: header.values(header.unpack("I")[0], 1)[0] for _ in range(keys)}
    listed: list[tuple[Any, ...]] = [
        (header.strings(1)[0], header.unpack(f"{header.unpack('I')[0]}Q")[::-1], *header.unpack("IQ"))
        for _ in range(tensors)
    ]
    start, entries = header.at + -header.at % metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT), {}
    for name, shape, number, offset in listed:
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind := gguf.GGMLQuantizationType(number)]
        row_bytes = shape[-1] // block * block_bytes
        if name in entries or shape[-1] % block:
            raise ValueError(f"{name} is listed twice, or its rows are no whole blocks")
        if start + offset + math.prod(shape[:-1]) * row_bytes > len(header.data):
            raise ValueError(f"it ends before the end of {name}")
        entries[name] = Entry(path, name, kind, torch.Size(shape), start + offset, row_bytes)
    return Contents(metadata, entries)


@lru_cache(maxsize=16)  # a load asks several times
def _read(path: str, _stamp: Stamp) -> Contents:
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _contents(path, _Header(data))
    except (struct.error, ValueError, LookupError, TypeError, ZeroDivisionError, RecursionError) as error:
        raise ValueError(
            f"{path} is truncated, is no GGUF file that we read, or has a type that the gguf package lacks: {error}"
        ) from error


def stamp_of(path: str) -> Stamp:
    """It changes when the file does. That of a missing file is empty."""
    with suppress(FileNotFoundError):
        stat = os.stat(path)
        return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return ()


def read_contents(path: str) -> Contents:
    """Of the model that this file belongs to."""
    parts = [_read(os.path.abspath(name), stamp_of(name)) for name in part_names(path)]
    if (count := parts[0].metadata.get("split.count") or 1) != len(parts):
        raise ValueError(f"{path} is one of {count} parts; expected their names to end as -00001-of-{count:05}.gguf")
    return Contents(parts[0].metadata, {name: entry for part in parts for name, entry in part.tensors.items()})
