"""Which jobs run: the slots are shared evenly among their owners, who take turns if there are too few."""

from collections import Counter
from collections.abc import Collection

from ..decoder.cache import Cache
from .inbox import Inbox
from .job import Job, Owner, fail, tickets
from .pages import BlockTables

# A job keeps its slot for this many tokens against one that has had a turn, and against one that has not.
TURN, SHORT_TURN = 256, 4
SWAP_BYTES = 2**30  # of the host's memory, for the states of jobs that wait for their next turn


class Slots:
    """One owner's jobs start in the order they came, and never displace each other while they can go on.

    A job that gives up its slot is swapped out: its state is copied and its pages stay, so nothing is computed twice.
    running: those whose prompts were last prefilled longest ago come first.
    """

    def __init__(self, cache: Cache, tables: BlockTables, inbox: Inbox, max_batch: int) -> None:
        self.running: list[Job] = []
        self._swapped: list[Job] = []
        self._cache, self._tables, self._inbox, self._max_batch = cache, tables, inbox, max_batch
        self._most_swapped = max(SWAP_BYTES // max(cache.slot_bytes, 1), 1)

    @property
    def awaits_neighbours(self) -> bool:
        """Whether a waiting job will join others that run. Its prefill then changes how their step rounds."""
        return self._max_batch > 1 and bool(self._swapped or self._inbox.first_jobs())

    def release_ended(self) -> None:
        """Free the slots and the pages of the requests that have ended."""
        for jobs in (self.running, self._swapped):
            for job in [job for job in jobs if job.request.finish_reason is not None]:
                self._tables.release(job.number)
                job.state = None
                jobs.remove(job)

    def assign(self) -> None:
        self.release_ended()
        while self._assign_one():
            self.release_ended()

    def _waiting(self) -> list[Job]:
        """The next job of each owner that has one."""
        next_jobs = {job.owner: job for job in self._inbox.first_jobs()}
        for job in self._swapped:
            next_jobs.pop(job.owner, None)
        # Those that have not started may be waiting for the prefix of one that has.
        for job in sorted(self._swapped, key=lambda job: not job.started):
            if job.owner not in next_jobs and self._has_pages(job):
                next_jobs[job.owner] = job
        return list(next_jobs.values())

    def _assign_one(self) -> bool:
        if not (waiting := self._waiting()):
            return False
        held = Counter(branch for job in self.running for branch in job.branches)
        is_full = len(self.running) == self._max_batch
        stalled = [job for job in self.running if not self._has_pages(job)]
        states = sum(job.state is not None for job in self._swapped)
        verdicts: dict[object, list[Job]] = {}  # hundreds may wait, of whom most are alike to those that run
        for job in sorted(waiting, key=lambda job: _rank(job, held, is_full)):
            kind = tuple(filter(held.__contains__, job.branches)), len(job.branches), job.slot < 0, job.state is None
            if is_full and kind not in verdicts:
                room = self._most_swapped - states + (job.state is not None)
                verdicts[kind] = [each for each in self.running if _yields(each, job, held, each in stalled, room)]
            yielding = verdicts.get(kind, [])
            if (is_full and not yielding) or not (job.slot >= 0 or self._admit(job, waiting, stalled)):
                continue
            if is_full:
                self._swap_out(max(yielding, key=lambda each: _excess(each, held, each in stalled)))
            self._run(job)
            return True
        return False

    def _has_pages(self, job: Job, without: Collection[int] = ()) -> bool:
        """Whether it could take its next step, if the jobs with the numbers `without` were gone."""
        tokens = job.position + 1 if job.generated else len(job.prompt)
        return self._tables.would_grant(job.number, tokens, len(job.prompt) + job.max_new_tokens, without)

    def _admit(self, job: Job, waiting: list[Job], stalled: list[Job]) -> bool:
        """Set pages aside for a new job, unless newcomers such as it could keep an older one waiting for ever."""
        if not self._has_pages(job) or any(each.owner == job.owner for each in stalled):
            return False
        admitted = [*self.running, *self._swapped]
        served = {each.owner for each in self.running if each not in stalled}
        for older in (*stalled, *self._swapped, *waiting):
            if older.number > job.number or older.owner in served or self._has_pages(older):
                continue
            if self._has_pages(older, without={each.number for each in admitted if each.number > older.number}):
                return False
        self._inbox.take(job)
        return self._tables.admit(job.number, len(job.prompt), len(job.prompt) + job.max_new_tokens)

    def _swap_out(self, job: Job) -> None:
        self.running.remove(job)
        self._swapped.append(job)
        job.waiting_since = next(tickets)
        self._inbox.counts.preemptions += 1
        try:
            job.state = self._cache.save_slot(job.slot).cpu() if job.started else None
        except BaseException as error:
            fail([job], error)

    def _run(self, job: Job) -> None:
        job.slot, job.turn = min(set(range(self._max_batch)) - {each.slot for each in self.running}), 0
        self.running.append(job)
        if job in self._swapped:
            self._swapped.remove(job)
        state, job.state = job.state, None
        try:
            if state is not None:
                self._cache.restore_slot(job.slot, state)
        except BaseException as error:
            fail([job], error)


def _rank(job: Job, held: Counter[Owner], is_full: bool) -> tuple[list[int], int, int]:
    """The least goes first. Of newcomers that must displace a job that is the shortest, but a free slot goes by age."""
    length = len(job.prompt) + job.max_new_tokens if is_full and job.slot < 0 else 0
    return [held.get(branch, 0) for branch in job.branches], length, job.waiting_since


def _yields(running: Job, waiting: Job, held: Counter[Owner], is_stalled: bool, room: int) -> bool:
    """Whether one job must give its slot to the other. room: for how many more states that are swapped out."""
    had_turn = waiting.slot >= 0
    if is_stalled and had_turn:  # it may be the only one that can finish, and so free pages
        return True
    for branch, other in zip(running.branches, waiting.branches, strict=False):
        if branch != other:
            if held[branch] > held[other] + 1:  # a reserve is kept for this, which one owner's turns cannot use up
                return room + held[branch] > 1
            if held[other] or (room <= 0 and running.started):
                return False
            return is_stalled or running.turn >= (TURN if had_turn else SHORT_TURN)
    return False


def _excess(job: Job, held: Counter[Owner], is_stalled: bool) -> tuple[bool, list[int], bool, int]:
    """Of the jobs that must give up their slots, the one with the most of this does."""
    return is_stalled, [held[branch] for branch in job.branches], not job.started, job.turn
