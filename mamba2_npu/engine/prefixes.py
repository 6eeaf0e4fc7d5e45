"""Where in a prompt a job starts, and where its state is kept for later ones.

A state cannot be wound back, so a shared prefix helps only if its state was saved at or before its end.
"""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from ..decoder.cache import Cache
from .job import Job
from .pages import BlockTables, PagePool
from .prefix_cache import NEAR_END, SHARED_WEIGHT, CachedPrefix, PrefixCache, fork_weight, shared_length

# Prefilling this many tokens costs about as much as ending a chunk early and copying a state.
SHORTEST_PREFIX = 16
_SHORTEST_LIKELY_PREFIX = 128
_BOOKKEEPING_BYTES = 1024


def entry_bytes(slot_bytes: int, hidden_bytes: int) -> int:
    """Of a cached prefix, without its tokens and its pages."""
    return slot_bytes + hidden_bytes + _BOOKKEEPING_BYTES


def _likely_forks(start: int, end: int) -> set[int]:
    """Prompts mostly differ near their ends, so these are the positions 32, 128, 512... tokens before the end."""
    likely_forks, distance = set(), NEAR_END
    while end - distance - start >= max(_SHORTEST_LIKELY_PREFIX, distance):
        likely_forks.add(end - distance)
        distance *= 4
    return likely_forks


class Prefixes:
    """Moves states, and a hybrid's pages, between the slots and the prefix cache."""

    def __init__(self, slots: Cache, pool: PagePool, tables: BlockTables, hidden_bytes: int, max_bytes: int) -> None:
        self.cache = PrefixCache(max_bytes, entry_bytes(slots.slot_bytes, hidden_bytes), pool)
        self._slots, self._tables = slots, tables

    def start(self, job: Job, others: Iterable[Job]) -> CachedPrefix | None:
        """Fill the job's slot from the longest cached prefix of its prompt, which is returned.

        If one of `others` is about to prefill much more of that prompt, the job is left unstarted, to try again later.
        """
        scored = job.params.prompt_logprobs is not None  # then every token must go through the model
        with self.cache.lock:
            epoch = self.cache.epoch
            found = None if scored else self.cache.longest_prefix(job.prompt, job.partition)
            position = 0 if found is None else found.length
            ahead = {
                other: shared
                for other in others
                if not scored and other.prefilling and other.cache_epoch == epoch and other.partition == job.partition
                if (shared := shared_length(job.prompt, other.prompt)) > other.position
                if shared >= position + SHORTEST_PREFIX and self.cache.fits(shared)
            }
            if ahead:
                leader = max(ahead, key=ahead.__getitem__)
                leader.forks.add(ahead[leader])
                return None
            self.cache.count_prompt(job.prompt, found)
            self._tables.start(job.number, () if found is None else found.pages, position)

        if found is None:
            self._slots.reset_slot(job.slot)
        else:
            self._slots.restore_slot(job.slot, found.state)
        job.started, job.position, job.cache_epoch = True, position, epoch
        fork = self.cache.longest_shared(job.prompt, job.partition)
        least_gain = 1 if found is not None and found.speculative else SHORTEST_PREFIX
        if fork >= position + least_gain:
            job.forks.add(fork)
            position = fork
        job.likely_forks = {at for at in _likely_forks(position, len(job.prompt)) if self.cache.fits(at)}
        return found

    def after_chunk(self, job: Job, hidden: Tensor) -> None:
        """hidden: [d], of the chunk's last token."""
        if job.position in job.forks:
            self._store(job, hidden, SHARED_WEIGHT)
        elif job.position in job.likely_forks:
            self._store(job, hidden, fork_weight(len(job.prompt) - job.position), speculative=True)
        elif not job.prefilling:
            self._store(job, hidden)

    def after_answer(self, job: Job, hidden: Tensor) -> None:
        """Keep the state for a next turn. It has seen all but the last new token."""
        self._store(job, hidden)

    def _store(self, job: Job, hidden: Tensor, weight: float = 1.0, speculative: bool = False) -> None:
        def save() -> tuple[Tensor, Tensor]:
            return self._slots.save_slot(job.slot), hidden.clone()

        if job.position >= SHORTEST_PREFIX:
            tokens = np.concatenate([job.prompt, np.array(job.generated, np.int32)])
            pages = self._tables.pages(job.number, job.position)
            self.cache.store(tokens, job.position, pages, save, job.cache_epoch, weight, speculative, job.partition)
