"""Drafts from Nemotron's head for multi-token prediction: what it is fed, how often it is right, and what it costs."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from statistics import median_low
from time import perf_counter

import torch
from torch import Tensor

from ..decoder.batch import Chunk
from .head_runner import HeadRunner
from .job import Job
from .pages import BlockTables

MOST_HEAD_DRAFTS = 4  # each takes a pass of the head
_MOST_WAITING = 32  # states of one job. While the head makes no drafts, it reads its weights once for so many
_MOST_SINGLY = 3  # so few states go through a graph, one after another
# What is assumed until the engine's own answers show otherwise.
_PRIOR_CHANCE, _PRIOR_WEIGHT, _FIRST_GUESS = 0.7, 2, 0.15  # the last in plain steps
_MEMORY = 0.995  # how much of the record outlasts a step, so that a head that has been given up is tried again
_SAMPLES, _LEAST_SAMPLES, _LIFETIME = 5, 3, 512  # of times. The first may have captured a graph


class HeadDrafts:
    """The head attends to keys and values of its own, made of each position's hidden state and the token after it.

    A job's latest states wait in `job.head_states`, and the last always does: its next token may not be known yet, and
    the first draft starts from it. So a job that starts from a cached prefix writes that prefix's last position anew.
    If that page is shared, the others' drafts may change, but no answer does.
    """

    def __init__(self, runner: Callable[[], HeadRunner], tables: BlockTables) -> None:
        self._runner, self._tables, self._steps = runner, tables, 0
        # By whether the job is greedy and by the draft's index: the hits, and the trials.
        self._records: defaultdict[tuple[bool, int], list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._seconds: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_SAMPLES))  # by jobs
        self._unscored: list[tuple[Job, int, list[int]]] = []  # each with its answer's length before the drafts

    def follow(self, job: Job, hidden: Tensor) -> None:
        """hidden: [T, d], of the last tokens before `job.position`."""
        waiting = job.head_states
        job.head_states = hidden.clone() if waiting is None else torch.cat([waiting, hidden])
        # A prompt's pages may be cached for other jobs at once.
        if job.position <= len(job.prompt) or len(job.head_states) > _MOST_WAITING:
            self.catch_up([job])

    def catch_up(self, jobs: Sequence[Job]) -> None:
        """Write the pages for all but the last state of each job."""
        while behind := {job: states for job in jobs if (states := job.head_states) is not None and len(states) > 1}:
            singly = max(map(len, behind.values())) - 1 <= _MOST_SINGLY
            chunks, parts = [], []
            for job, states in behind.items():
                start, count = job.position - len(states), 1 if singly else len(states) - 1
                chunks.append(self._chunk(job, job.tokens(start + 1, start + 1 + count), start))
                parts.append(states[:count])
                job.head_states = states[count:] if singly else states[count:].clone()
            self._runner().write_pages(chunks, torch.cat(parts))

    def _chunk(self, job: Job, following: Sequence[int], start: int) -> Chunk:
        return Chunk(following, job.slot, start, self._tables.claims[job.number].block_table, job.adapter)

    def drafts(self, counts: Mapping[Job, int]) -> tuple[dict[Job, list[int]], float]:
        """So many for each job, which has pages for them, and the seconds that their passes took."""
        jobs, spent = sorted(counts, key=lambda job: -counts[job]), 0.0
        self.catch_up(jobs)
        hidden = torch.cat([job.head_states for job in jobs if job.head_states is not None])
        tokens = {job: job.generated[-1:] for job in jobs}
        for depth in range(counts[jobs[0]]):
            started, jobs = perf_counter(), [job for job in jobs if counts[job] > depth]
            chunks = [self._chunk(job, tokens[job][-1:], job.position - 1 + depth) for job in jobs]
            chosen, hidden = self._runner().draft(chunks, hidden[: len(jobs)])
            for job, token in zip(jobs, chosen, strict=True):
                tokens[job].append(token)
            self._seconds[len(jobs)].append(seconds := perf_counter() - started)
            spent += seconds
        drafts = {job: each[1:] for job, each in tokens.items()}
        self._unscored = [(job, len(job.generated), each) for job, each in drafts.items()]
        return drafts, spent

    def chance(self, job: Job, depth: int) -> float:
        """That the draft with this index is right, if those before it are."""
        hits, trials = self._records[job.params.greedy, depth]
        prior = self.chance(job, depth - 1) if depth else _PRIOR_CHANCE
        return (hits + _PRIOR_WEIGHT * prior) / (trials + _PRIOR_WEIGHT)

    def cost(self, jobs: int, plain_seconds: float) -> float:
        """Of one pass for so many jobs, in plain steps."""
        samples = self._seconds[jobs]
        return median_low(samples) / plain_seconds if len(samples) >= _LEAST_SAMPLES else _FIRST_GUESS

    def end_step(self) -> None:
        """Compare the step's drafts with the tokens that it gave, of which only the last can differ."""
        for job, start, drafts in self._unscored:
            for depth, (draft, token) in enumerate(zip(drafts, job.generated[start:], strict=False)):
                record = self._records[job.params.greedy, depth]
                record[:] = record[0] + (draft == token), record[1] + 1
        self._unscored, self._steps = [], self._steps + 1
        for record in self._records.values():
            record[:] = record[0] * _MEMORY, record[1] * _MEMORY
        if self._steps % _LIFETIME == 0:  # the machine's load changes
            self._seconds.clear()
