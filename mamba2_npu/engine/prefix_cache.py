"""States of token sequences that were prefilled before, bounded in bytes."""

import hashlib
import threading
from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from .arguments import TokenIds
from .pages import PagePool

_TOKEN_BYTES = np.dtype(np.int32).itemsize
_FOLLOWING_TOKENS = 16
# An entry's weight says how likely a coming prompt is to start from it. At the end of a prompt or an answer it is 1.
SHARED_WEIGHT = 4.0  # of a point where prompts have diverged
NEAR_END = 32  # tokens


def partition_of(adapter: str | None, salt: str | None) -> bytes:
    """What the keys of a part of the cache start with. A prompt finds only the prefixes in its own part."""
    return hashlib.sha256(ascii((adapter, salt)).encode()).digest()


SHARED = partition_of(None, None)


@dataclass(eq=False)
class CachedPrefix:
    """A sequence after `length` tokens. The last hidden state [d] gives its next token without a step."""

    key: bytes  # its partition, and then its tokens
    pages: Sequence[int]  # a hybrid's keys and values. Longer prefixes, and running requests, share them
    weight: float
    following: bytes  # how the last sequence that came this way went on
    speculative: bool  # saved where a later prompt may diverge from this one, not where one is known to
    parent: "CachedPrefix | None"  # the longest cached prefix of it
    state: Tensor = field(init=False)
    hidden: Tensor = field(init=False)

    @property
    def tokens(self) -> TokenIds:
        return np.frombuffer(self.key, np.int32, offset=len(SHARED))

    @property
    def length(self) -> int:
        return (len(self.key) - len(SHARED)) // _TOKEN_BYTES


def shared_length(first: TokenIds, second: TokenIds) -> int:
    """How many tokens the two have in common at their start."""
    length = min(len(first), len(second))
    differs = np.flatnonzero(first[:length] != second[:length])
    return int(differs[0]) if differs.size else length


def fork_weight(distance: int) -> float:
    """The weight of a point `distance` tokens before a prompt's end. Prompts mostly differ near their ends."""
    return NEAR_END / max(distance, NEAR_END)


def _following(tokens: TokenIds, length: int) -> bytes:
    return tokens[length : length + _FOLLOWING_TOKENS].tobytes()


class PrefixCache:
    """Saved states by their tokens. Keys are kept sorted, which puts a prompt next to those most like it.

    Without an entry, the prompts that would have started from it start from its parent. So the entry to evict is the
    one with the least weight x tokens beyond its parent, for each byte that it frees, and the parent takes its weight.
    Weights halve in as many prompts as the cache holds entries.

    Clearing starts a new `epoch`, and states of sequences begun in an earlier one are turned away. Any thread may
    clear, so an entry's pages last only while `lock` is held.
    """

    def __init__(self, max_bytes: int, state_bytes: int, pool: PagePool) -> None:
        self.max_bytes = max_bytes
        self.bytes = 0  # read without the lock, so it is set only when a change is complete
        self.epoch = 0
        self.lock = threading.RLock()
        self._state_bytes = state_bytes
        self._pool = pool
        if pool.page_bytes:
            pool.most += max(max_bytes - state_bytes, 0) // pool.page_bytes
        self._entries: dict[bytes, CachedPrefix] = {}
        self._keys: list[bytes] = []
        self._page_users = Counter[int]()  # a page's bytes count once

    def fits(self, length: int) -> bool:
        pages = self._pool.pages_for(length)
        key_bytes = len(SHARED) + length * _TOKEN_BYTES
        return self._state_bytes + key_bytes + pages * self._pool.page_bytes <= self.max_bytes

    def store(
        self,
        tokens: TokenIds,
        length: int,
        pages: Sequence[int],
        save: Callable[[], tuple[Tensor, Tensor]],
        epoch: int,
        weight: float = 1.0,
        speculative: bool = False,
        partition: bytes = SHARED,
    ) -> None:
        """Keep the first `length` of `tokens`, unless all that fills the cache is worth more.

        save: gives the state and the hidden state. It is called only if they are kept, and after room has been made.
        """
        prefix = tokens[:length]
        key = partition + prefix.tobytes()
        with self.lock:
            if epoch != self.epoch or not self.fits(length) or key in self._entries:
                return
            following, parent = _following(tokens, length), self.longest_prefix(prefix, partition)
            entry = CachedPrefix(key, pages, weight, following, speculative, parent)
            self._add(entry)
            # Other prompts may be waiting for a shared prefix, and a new conversation must get its chance.
            pinned = entry if weight >= SHARED_WEIGHT or (parent is None and not speculative) else None
            while self._size() > self.max_bytes:
                self._remove(min((each for each in self._entries.values() if each is not pinned), key=self._worth))
            try:
                if entry.key in self._entries:
                    entry.state, entry.hidden = save()
            except BaseException:
                self._remove(entry)
                raise
            finally:
                self.bytes = self._size()

    def count_prompt(self, tokens: TokenIds, found: CachedPrefix | None) -> None:
        """A prompt starts, from `found`."""
        with self.lock:
            if not self._entries:
                return
            capacity = len(self._entries) * self.max_bytes / self.bytes
            decay = 0.5 ** (1 / capacity)
            for entry in self._entries.values():
                entry.weight *= decay
            if found is not None:
                following = _following(tokens, found.length)
                if found.following and following.startswith(found.following):
                    # It goes on as the last one did, so it is a next turn. Its own states will serve the one after.
                    found.weight = fork_weight(len(tokens) - found.length)
                else:
                    found.weight += SHARED_WEIGHT
                found.following = following

    def longest_prefix(self, tokens: TokenIds, partition: bytes = SHARED) -> CachedPrefix | None:
        """The entry that covers most of `tokens`."""
        wanted = partition + tokens.tobytes()
        with self.lock:
            index = bisect_right(self._keys, wanted)
            # Whatever sorts between a prefix and `wanted` starts with that prefix too.
            entry = self._entries[self._keys[index - 1]] if index else None
            while entry is not None and not wanted.startswith(entry.key):
                entry = entry.parent
            return entry

    def longest_shared(self, tokens: TokenIds, partition: bytes = SHARED) -> int:
        """How many of `tokens` some cached sequence starts with, whether or not it has a state there."""
        with self.lock:
            index = bisect_left(self._keys, partition + tokens.tobytes())
            neighbours = self._keys[max(index - 1, 0) : index + 1]
            others = [self._entries[key].tokens for key in neighbours if key.startswith(partition)]
        return max((shared_length(tokens, other) for other in others), default=0)

    def clear(self, keep: TokenIds | None = None) -> None:
        """Only the entry that covers most of `keep` stays."""
        with self.lock:
            kept = None if keep is None else self.longest_prefix(keep)
            self.epoch += 1
            held = self._page_users
            self._entries, self._keys, self._page_users = {}, [], Counter()
            if kept is not None:
                kept.parent = None
                self._add(kept)
            self._pool.release(held)
            self.bytes = self._size()

    def _size(self) -> int:
        states = len(self._keys) * self._state_bytes + sum(map(len, self._keys))
        return states + len(self._page_users) * self._pool.page_bytes

    def _worth(self, entry: CachedPrefix) -> float:
        spared = entry.length - (0 if entry.parent is None else entry.parent.length)
        shared = bisect_left(entry.pages, True, key=lambda page: self._page_users[page] == 1)  # these come first
        freed = self._state_bytes + len(entry.key) + (len(entry.pages) - shared) * self._pool.page_bytes
        return entry.weight * spared / freed

    def _add(self, entry: CachedPrefix) -> None:
        for other in self._entries.values():
            if other.parent is entry.parent and other.key.startswith(entry.key):
                other.parent = entry
        self._entries[entry.key] = entry
        insort(self._keys, entry.key)
        self._pool.retain(page for page in entry.pages if page not in self._page_users)
        self._page_users.update(entry.pages)

    def _remove(self, entry: CachedPrefix) -> None:
        del self._entries[entry.key], self._keys[bisect_left(self._keys, entry.key)]
        for other in self._entries.values():
            if other.parent is entry:
                other.parent = entry.parent
        if entry.parent is not None:
            entry.parent.weight += entry.weight
        self._page_users.subtract(entry.pages)
        unused = [page for page in entry.pages if not self._page_users[page]]
        for page in unused:
            del self._page_users[page]
        self._pool.release(unused)
