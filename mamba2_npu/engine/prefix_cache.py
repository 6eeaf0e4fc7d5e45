"""States of token sequences that were prefilled before, bounded in bytes."""

import threading
from bisect import bisect_left, bisect_right, insort
from collections import Counter, OrderedDict
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .arguments import TokenIds

_TOKEN_BYTES = np.dtype(np.int32).itemsize


class CachedPrefix(NamedTuple):
    """A sequence after `length` tokens. The last hidden state [d] gives its next token without a step."""

    length: int
    state: Tensor
    hidden: Tensor
    kv: tuple[Tensor, ...] = ()  # a hybrid's keys and values, in segments that longer prefixes share
    speculative: bool = False  # saved where a later prompt may diverge from this one, not where one is known to


def shared_length(first: TokenIds, second: TokenIds) -> int:
    """How many tokens the two have in common at their start."""
    length = min(len(first), len(second))
    differs = np.flatnonzero(first[:length] != second[:length])
    return int(differs[0]) if differs.size else length


class PrefixCache:
    """Saved states by their tokens. Keys are kept sorted, which puts a prompt next to those most like it.

    Most snapshots are never used, so those that were are dropped last, as long as they fill at most half the cache.
    Clearing starts a new `epoch`, and snapshots of sequences begun in an earlier one are turned away.
    """

    def __init__(self, max_bytes: int, snapshot_bytes: int, kv_token_bytes: int = 0) -> None:
        self.max_bytes = max_bytes
        self.bytes = 0
        self.epoch = 0
        self._snapshot_bytes = snapshot_bytes
        self._token_bytes = _TOKEN_BYTES + kv_token_bytes
        self._segment_users = Counter[int]()  # by id; a segment's bytes count once
        self._lock = threading.RLock()  # any thread may clear it
        self._keys: list[bytes] = []
        self._unused: OrderedDict[bytes, CachedPrefix] = OrderedDict()
        self._used: OrderedDict[bytes, CachedPrefix] = OrderedDict()

    def fits(self, length: int) -> bool:
        return self._snapshot_bytes + length * self._token_bytes <= self.max_bytes

    def wants(self, tokens: TokenIds, epoch: int) -> bool:
        """Whether a snapshot after `tokens` is worth the copy."""
        key = tokens.tobytes()
        return epoch == self.epoch and self.fits(len(tokens)) and key not in self._unused and key not in self._used

    def put(self, tokens: TokenIds, snapshot: CachedPrefix, epoch: int, shared: bool = False) -> None:
        """`shared` says that more than one prompt is known to start with `tokens`."""
        with self._lock:
            if not self.wants(tokens, epoch):
                return
            key = tokens.tobytes()
            self._count(key, snapshot, 1)
            while self.bytes > self.max_bytes:
                self._evict()
            insort(self._keys, key)
            (self._used if shared else self._unused)[key] = snapshot

    def longest_prefix(self, tokens: TokenIds, use: bool = True) -> CachedPrefix | None:
        """The snapshot that covers most of `tokens`. With `use`, it then counts as used."""
        with self._lock:
            while index := bisect_right(self._keys, tokens.tobytes()):
                key = self._keys[index - 1]
                length = shared_length(tokens, np.frombuffer(key, np.int32))
                if length * _TOKEN_BYTES == len(key):
                    if use:
                        self._used[key] = (self._unused if key in self._unused else self._used).pop(key)
                    return self._used.get(key) or self._unused[key]
                tokens = tokens[:length]  # a longer prefix would have sorted after `key`
            return None

    def longest_shared(self, tokens: TokenIds) -> int:
        """How many of `tokens` some cached sequence starts with, whether or not it has a snapshot there."""
        with self._lock:
            index = bisect_left(self._keys, tokens.tobytes())
            neighbours = self._keys[max(index - 1, 0) : index + 1]
        return max((shared_length(tokens, np.frombuffer(key, np.int32)) for key in neighbours), default=0)

    def clear(self, keep: TokenIds | None = None) -> None:
        """Only the snapshot that covers most of `keep` stays."""
        with self._lock:
            kept = None if keep is None else self.longest_prefix(keep)
            self.epoch += 1
            self.bytes = 0
            self._keys.clear()
            self._segment_users.clear()
            self._unused.clear()
            self._used.clear()
            if keep is not None and kept is not None:
                self.put(keep[: kept.length], kept, self.epoch)

    def _evict(self) -> None:
        crowded = len(self._used) > len(self._unused) + 1
        key, snapshot = (self._used if crowded or not self._unused else self._unused).popitem(last=False)
        del self._keys[bisect_left(self._keys, key)]
        self._count(key, snapshot, -1)

    def _count(self, key: bytes, snapshot: CachedPrefix, change: int) -> None:
        """Add a snapshot to `bytes` (1), or take it away (-1)."""
        self.bytes += change * (self._snapshot_bytes + len(key))
        for segment in snapshot.kv:
            before = self._segment_users.pop(id(segment), 0)
            if after := before + change:
                self._segment_users[id(segment)] = after
            if not (before and after):
                self.bytes += change * segment.nbytes
