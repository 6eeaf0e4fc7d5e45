"""How many drafts a decode step verifies: as many as promise the most tokens for its time, which may be none."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate
from time import perf_counter

from ..decoder.batch import Chunk
from .job import Job
from .lookup import Lookup
from .pages import BlockTables
from .sampling import MOST_DRAFTS
from .step_times import StepTimes
from .verifier import Verifier

_LEAST_CHANCE = 0.1
_LEAST_GAIN = 1.05  # the estimates are rough
_CAPTURE_STEPS = 2.0  # a size gets its graph once doing without has lost about the time that capturing takes
_CONTEXT_UNIT = 1024  # steps count as alike while their contexts add up to the same power of two of these


class Speculation:
    def __init__(self, tables: BlockTables) -> None:
        self._tables = tables
        self._all_times: dict[tuple[int, int], StepTimes] = {}
        self._times, self._started = StepTimes(0), 0.0
        self._lost_steps: defaultdict[int, float] = defaultdict(float)

    def start_step(self, decodes: dict[Job, Chunk], verifier: Verifier) -> dict[Job, Chunk] | None:
        """The same chunks with drafts after their tokens, or None for a plain step."""
        self._started = perf_counter()
        if len(decodes) >= max(verifier.sizes, default=0):
            self._times = StepTimes(len(decodes))
            return None
        kind = len(decodes), (sum(job.position for job in decodes) // _CONTEXT_UNIT).bit_length()
        if kind not in self._all_times:
            self._all_times[kind] = StepTimes(len(decodes))
        self._times = self._all_times[kind]
        if self._times.plain is None:
            return None
        offers = [(chance, job) for job in decodes for chance in self._chances(job)]
        offers.sort(key=lambda offer: -offer[0])
        if not (count := self._best_count([chance for chance, _ in offers], len(decodes), verifier)):
            return None
        counts = Counter(job for _, job in offers[:count])
        if not all(self._tables.make_room(job.number, job.position + count) for job, count in counts.items()):
            return None
        return {job: _with_drafts(job, chunk, counts[job]) for job, chunk in decodes.items()}

    def end_step(self, rows: int) -> None:
        self._times.add(rows, perf_counter() - self._started)

    def _chances(self, job: Job) -> Iterator[float]:
        """That the job's first draft is accepted, that its first two are, and so on."""
        if job.lookup is None:
            job.lookup = Lookup(job.prompt)
        job.lookup.follow(job.generated)
        chance = 1.0
        for depth in range(min(MOST_DRAFTS, job.max_new_tokens - len(job.generated) - 1)):
            if (chance := chance * job.lookup.chance(depth)) < _LEAST_CHANCE:
                return
            yield chance

    def _best_count(self, chances: list[float], sequences: int, verifier: Verifier) -> int:
        """How many drafts to take, of those with these chances, from the likeliest on."""
        tokens = list(accumulate(chances, initial=float(sequences)))
        speeds = {sequences: _LEAST_GAIN}  # by rows, over a plain step's
        for rows in verifier.sizes_for(sequences, len(chances)):
            speeds[rows] = tokens[min(rows - sequences, len(chances))] / sequences / self._times.cost(rows)
        best = max(speeds, key=speeds.__getitem__)
        ready = max((rows for rows in speeds if rows == sequences or verifier.has(rows)), key=speeds.__getitem__)
        if best != ready:
            self._lost_steps[best] += (1 - speeds[ready] / speeds[best]) * self._times.cost(ready)
            if self._lost_steps[best] >= _CAPTURE_STEPS:
                ready, self._lost_steps[best] = best, 0
        return min(ready - sequences, len(chances))


def _with_drafts(job: Job, chunk: Chunk, count: int) -> Chunk:
    if not count or job.lookup is None:
        return chunk
    return chunk._replace(token_ids=[*chunk.token_ids, *job.lookup.drafts(count)])
