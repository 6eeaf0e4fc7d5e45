"""How many drafts a decode step verifies: as many as promise the most tokens for its time, which may be none."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from functools import partial
from itertools import accumulate
from time import perf_counter
from typing import NamedTuple

from ..decoder.batch import Chunk
from .head_drafts import MOST_HEAD_DRAFTS, HeadDrafts
from .job import Job
from .lookup import Lookup
from .pages import BlockTables
from .sampling import MOST_DRAFTS
from .step_times import StepTimes
from .verifier import Verifier

# Of a draft that is considered. The text's is higher, since free prose has a weak match at most tokens.
_LEAST_HEAD_CHANCE, _LEAST_TEXT_CHANCE = 0.1, 0.15
_LEAST_GAIN = 1.05  # the estimates are rough
_CAPTURE_STEPS = 2.0  # a size gets its graph once doing without has lost about the time that capturing takes
_CONTEXT_UNIT = 1024  # steps count as alike while their contexts add up to the same power of two of these


Chances = dict[Job, list[float]]


class _Option(NamedTuple):
    """jobs: one for each draft on offer, the likeliest first. speeds: by the pass's rows, over a plain step's."""

    jobs: list[Job]
    by_head: Collection[Job]
    speeds: dict[int, float]


class Speculation:
    """A job's drafts come from its text, or from the checkpoint's head for multi-token prediction if it has one."""

    def __init__(self, tables: BlockTables, head: HeadDrafts | None = None) -> None:
        self._tables, self._head = tables, head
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
        counts, by_head = self._choose(list(decodes), verifier)
        if not counts or not all(self._tables.make_room(job.number, job.position + n) for job, n in counts.items()):
            return None
        drafts = {job: job.lookup.drafts(n) for job, n in counts.items() if job.lookup and job not in by_head}
        if self._head is not None and (wanted := {job: n for job, n in counts.items() if job in by_head}):
            own, seconds = self._head.drafts(wanted)
            drafts |= own
            self._started += seconds  # they are timed apart, since the text's drafts take none
        return {
            job: chunk._replace(token_ids=[*chunk.token_ids, *drafts.get(job, ())]) for job, chunk in decodes.items()
        }

    def end_step(self, rows: int) -> None:
        self._times.add(rows, perf_counter() - self._started)
        if self._head is not None:
            self._head.end_step()

    def _choose(self, jobs: list[Job], verifier: Verifier) -> tuple[Counter[Job], Collection[Job]]:
        """How many drafts each job gets, and the jobs that get them from the head."""
        from_text = {job: _chances(job, _lookup(job).chance, MOST_DRAFTS, _LEAST_TEXT_CHANCE) for job in jobs}
        if self._head is None and not any(from_text.values()):  # most steps of free prose
            return Counter(), ()
        options = [self._option(from_text, {}, 0, verifier)]
        if (head := self._head) is not None and (plain := self._times.plain) is not None:
            from_head = {
                job: _chances(job, partial(head.chance, job), MOST_HEAD_DRAFTS, _LEAST_HEAD_CHANCE) for job in jobs
            }
            for depth in range(1, 1 + max(map(len, from_head.values()))):
                better = {
                    job: each[:depth] for job, each in from_head.items() if sum(each[:depth]) > sum(from_text[job])
                }
                if better:
                    options.append(self._option(from_text, better, depth * head.cost(len(better), plain), verifier))
        best = max(options, key=lambda option: max(option.speeds.values()))
        count = self._ready_rows(best.speeds, len(jobs), verifier) - len(jobs)
        return Counter(best.jobs[:count]), best.by_head

    def _option(self, from_text: Chances, from_head: Chances, head_cost: float, verifier: Verifier) -> _Option:
        """The head's drafts replace the text's. head_cost: in plain steps."""
        offers = [(chance, job) for job, chances in (from_text | from_head).items() for chance in chances]
        offers.sort(key=lambda offer: -offer[0])
        sequences = len(from_text)
        tokens = list(accumulate((chance for chance, _ in offers), initial=float(sequences)))
        speeds = {sequences: _LEAST_GAIN}
        for rows in verifier.sizes_for(sequences, len(offers)):
            speeds[rows] = tokens[min(rows - sequences, len(offers))] / sequences / (self._times.cost(rows) + head_cost)
        return _Option([job for _, job in offers], from_head.keys(), speeds)

    def _ready_rows(self, speeds: dict[int, float], sequences: int, verifier: Verifier) -> int:
        """The fastest number of rows that has its graph, or is now worth one."""
        best = max(speeds, key=speeds.__getitem__)
        ready = max((rows for rows in speeds if rows == sequences or verifier.has(rows)), key=speeds.__getitem__)
        if best != ready:
            self._lost_steps[best] += (1 - speeds[ready] / speeds[best]) * self._times.cost(ready)
            if self._lost_steps[best] >= _CAPTURE_STEPS:
                ready, self._lost_steps[best] = best, 0
        return ready


def _lookup(job: Job) -> Lookup:
    if job.lookup is None:
        job.lookup = Lookup(job.prompt)
    job.lookup.follow(job.generated)
    return job.lookup


def _chances(job: Job, chance_at: Callable[[int], float], most: int, least: float) -> list[float]:
    """That the job's first draft is accepted, that its first two are, and so on."""
    chances, chance = [], 1.0
    for depth in range(min(most, job.max_new_tokens - len(job.generated) - 1)):
        if (chance := chance * chance_at(depth)) < least:
            break
        chances.append(chance)
    return chances
