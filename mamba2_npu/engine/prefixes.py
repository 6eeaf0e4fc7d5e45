"""Where in a prompt a job starts, and where its state is kept for later ones.

A state cannot be wound back, so a shared prefix helps only if its state was saved at or before its end.
"""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from ..nn.pool import StatePool
from .job import Job
from .kv_cache import KvCache
from .prefix_cache import CachedPrefix, PrefixCache, shared_length

# Prefilling this many tokens costs about as much as ending a chunk early and copying a state.
SHORTEST_PREFIX = 16
_SHORTEST_LIKELY_PREFIX = 128
_FIRST_LIKELY_FORK_FROM_END = 32
_DEFAULT_SNAPSHOTS = 32
_DEFAULT_SNAPSHOT_TOKENS = 2048  # for a hybrid's keys and values
_DEFAULT_BYTES = range(2**20, 2**30)
_BOOKKEEPING_BYTES = 1024


def _likely_forks(start: int, end: int) -> set[int]:
    """Prompts mostly differ near their ends, so these are the positions 32, 128, 512... tokens before the end."""
    likely_forks, distance = set(), _FIRST_LIKELY_FORK_FROM_END
    while end - distance - start >= max(_SHORTEST_LIKELY_PREFIX, distance):
        likely_forks.add(end - distance)
        distance *= 4
    return likely_forks


class Prefixes:
    """Moves states, and a hybrid's keys and values, between the slots and the prefix cache."""

    def __init__(self, pool: StatePool, kv: KvCache, hidden_bytes: int, max_bytes: int | None) -> None:
        snapshot_bytes = sum(tensor[0].nbytes for tensor in pool.tensors()) + hidden_bytes + _BOOKKEEPING_BYTES
        if max_bytes is None:
            typical = snapshot_bytes + _DEFAULT_SNAPSHOT_TOKENS * kv.shape.token_bytes
            max_bytes = min(max(_DEFAULT_SNAPSHOTS * typical, _DEFAULT_BYTES.start), _DEFAULT_BYTES.stop)
        self.cache = PrefixCache(max_bytes, snapshot_bytes, kv.shape.token_bytes)
        self._pool, self._kv = pool, kv

    def start(self, job: Job, others: Iterable[Job]) -> CachedPrefix | None:
        """Fill the job's slot from the longest cached prefix of its prompt, which is returned.

        If one of `others` is about to prefill much more of that prompt, the job is left unstarted, to try again later.
        """
        epoch = self.cache.epoch
        scored = job.params.prompt_logprobs is not None  # then every token must go through the model
        found = None if scored else self.cache.longest_prefix(job.prompt)
        position = 0 if found is None else found.length
        ahead = {
            other: shared
            for other in others
            if not scored and other.prefilling and other.cache_epoch == epoch
            if (shared := shared_length(job.prompt, other.prompt)) > other.position
            if shared >= position + SHORTEST_PREFIX and self.cache.fits(shared)
        }
        if ahead:
            leader = max(ahead, key=ahead.__getitem__)
            leader.forks.add(ahead[leader])
            return None

        if found is None:
            self._pool.reset(job.slot)
        else:
            self._pool.restore(job.slot, found.state)
        self._kv.start(job.slot, () if found is None else found.kv)
        job.started, job.position, job.cache_epoch = True, position, epoch
        fork = self.cache.longest_shared(job.prompt)
        least_gain = 1 if found is not None and found.speculative else SHORTEST_PREFIX
        if fork >= position + least_gain:
            job.forks.add(fork)
            position = fork
        job.likely_forks = {at for at in _likely_forks(position, len(job.prompt)) if self.cache.fits(at)}
        return found

    def after_chunk(self, job: Job, hidden: Tensor) -> None:
        """hidden: [d], of the chunk's last token."""
        if job.position in job.forks:
            self._keep(job, hidden, shared=True)
        elif job.position in job.likely_forks:
            self._keep(job, hidden, speculative=True)
        elif not job.prefilling:
            self._keep(job, hidden)

    def after_answer(self, job: Job, hidden: Tensor) -> None:
        """Keep the state for a next turn. It has seen all but the last new token."""
        self._keep(job, hidden)

    def _keep(self, job: Job, hidden: Tensor, shared: bool = False, speculative: bool = False) -> None:
        tokens = np.concatenate([job.prompt[: job.position], np.array(job.generated[:-1], np.int32)])
        if len(tokens) >= SHORTEST_PREFIX and self.cache.wants(tokens, job.cache_epoch):
            shorter = self.cache.longest_prefix(tokens, use=False) if self._kv.shape.layers else None
            kv = self._kv.save(job.slot, () if shorter is None else shorter.kv)
            entry = CachedPrefix(len(tokens), self._pool.save(job.slot), hidden.clone(), kv, speculative)
            self.cache.put(tokens, entry, job.cache_epoch, shared)
