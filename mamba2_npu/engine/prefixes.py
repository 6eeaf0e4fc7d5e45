"""Where in a prompt a job starts, and where its state is kept for later ones.

A state cannot be wound back, so a shared prefix helps only if a snapshot was taken at or before its end.
"""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from .job import Job
from .prefix_cache import PrefixCache, Snapshot, shared_length
from .slots import Slots

# Reading this many tokens costs about as much as ending a piece early and copying a state.
SHORTEST_PREFIX = 16
_SHORTEST_GUESS = 128
_FIRST_GUESS_FROM_END = 32
_DEFAULT_SNAPSHOTS = 32
_DEFAULT_BYTES = range(2**20, 2**30)
_BOOKKEEPING_BYTES = 1024


def _guesses(start: int, end: int) -> set[int]:
    """Prompts mostly differ towards their ends: the positions 32, 128, 512... tokens before it that spare enough."""
    guesses, distance = set(), _FIRST_GUESS_FROM_END
    while end - distance - start >= max(_SHORTEST_GUESS, distance):
        guesses.add(end - distance)
        distance *= 4
    return guesses


class Prefixes:
    """Moves states between the slots and the prefix cache."""

    def __init__(self, slots: Slots, hidden_bytes: int, max_bytes: int | None) -> None:
        snapshot_bytes = slots.bytes_per_slot + hidden_bytes + _BOOKKEEPING_BYTES
        if max_bytes is None:
            max_bytes = min(max(_DEFAULT_SNAPSHOTS * snapshot_bytes, _DEFAULT_BYTES.start), _DEFAULT_BYTES.stop)
        self.cache = PrefixCache(max_bytes, snapshot_bytes)
        self._slots = slots

    def start(self, job: Job, others: Iterable[Job]) -> Snapshot | None:
        """Fill the job's slot from the longest cached prefix of its prompt, which is returned.

        If one of `others` is about to read much more of that prompt, the job is left unstarted, to try again later.
        """
        epoch = self.cache.epoch
        found = self.cache.longest_prefix(job.prompt)
        position = 0 if found is None else found.length
        ahead = {
            other: shared
            for other in others
            if other.reading and other.cache_epoch == epoch
            if (shared := shared_length(job.prompt, other.prompt)) > other.position
            if shared >= position + SHORTEST_PREFIX and self.cache.fits(shared)
        }
        if ahead:
            leader = max(ahead, key=ahead.__getitem__)
            leader.forks.add(ahead[leader])
            return None

        if found is None:
            self._slots.reset(job.slot)
        else:
            self._slots.restore(job.slot, found.state)
        job.started, job.position, job.cache_epoch = True, position, epoch
        fork = self.cache.longest_shared(job.prompt)
        least_gain = 1 if found is not None and found.guessed else SHORTEST_PREFIX
        if fork >= position + least_gain:
            job.forks.add(fork)
            position = fork
        job.guesses = {guess for guess in _guesses(position, len(job.prompt)) if self.cache.fits(guess)}
        return found

    def after_piece(self, job: Job, hidden: Tensor) -> None:
        """hidden: [d], of the token just read."""
        if job.position in job.forks:
            self._keep(job, hidden, shared=True)
        elif job.position in job.guesses:
            self._keep(job, hidden, guessed=True)
        elif not job.reading:
            self._keep(job, hidden)

    def after_answer(self, job: Job, hidden: Tensor) -> None:
        """Keep the state for a next turn. It has seen all but the last new token."""
        self._keep(job, hidden)

    def _keep(self, job: Job, hidden: Tensor, shared: bool = False, guessed: bool = False) -> None:
        tokens = np.concatenate([job.prompt[: job.position], np.array(job.generated[:-1], np.int32)])
        if len(tokens) >= SHORTEST_PREFIX and self.cache.wants(tokens, job.cache_epoch):
            snapshot = Snapshot(len(tokens), self._slots.save(job.slot), hidden.clone(), guessed)
            self.cache.put(tokens, snapshot, job.cache_epoch, shared)
