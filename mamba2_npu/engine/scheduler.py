"""Continuous batching: what the worker does in one step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backends.precision import cast, state_dtype
from ..backends.transfer import upload, wait_for
from ..decoder.batch import Chunk
from .eval_mode import EvalMode
from .inbox import Inbox
from .job import Job, fail
from .logprobs import Logprobs, Scores
from .memory import MOST_PADDED_CHUNKS, MOST_SCORED_ROWS, Plan
from .pages import BlockTables, PagePool
from .params import MaxLength
from .prefixes import Prefixes
from .runner import Runner
from .sampling import choose_tokens, read_tokens
from .slots import Slots


class _Rows(NamedTuple):
    """Jobs that are due a token, with their hidden states [B, d] and logits [B, V]."""

    jobs: list[Job]
    hidden: Tensor
    logits: Tensor


def _not_finite(job: Job, logits: Tensor) -> FloatingPointError:
    cause = " after the request's biases, bans and processors" if logits.max().isfinite() else ""
    return FloatingPointError(f"the logits for new token {len(job.generated) + 1} are not finite{cause}")


@contextmanager
def _failing_only(jobs: Sequence[Job]) -> Iterator[None]:
    """A failure inside ends these jobs and no others."""
    try:
        yield
    except BaseException as error:
        fail(jobs, error)


class Scheduler:
    """A step gives out the slots, then runs each answer's next token and a chunk's worth of prompts."""

    def __init__(self, runner: Runner, inbox: Inbox, plan: Plan, frozen: bool) -> None:
        self._runner, self._on_device = runner, runner.device.type != "cpu"
        pool = PagePool(runner.cache)
        self.tables = BlockTables(pool, plan.kv_cache_bytes, runner.max_batch, runner.max_positions)
        self.prefixes = Prefixes(runner.cache, pool, self.tables, runner.hidden_bytes, plan.cache_bytes)
        limits = {"kv_cache_bytes": self.tables.max_tokens, "max_position_embeddings": runner.max_positions}
        self.max_length = min((MaxLength(most, cause) for cause, most in limits.items() if most), default=None)
        self._inbox = inbox
        self._chunk_length = plan.piece_length
        self.slots = Slots(runner.cache, self.tables, inbox, runner.max_batch)
        self._unread: list[tuple[Job, Scores, list[int]]] = []  # of prompts' tokens, on their way from the device
        self._frozen = frozen
        self._idle_periods = 0
        self._eval_mode = EvalMode(runner.model)
        if frozen:
            self._prepare_runner()
        inbox.on_idle = self._eval_mode.release

    def step(self) -> None:
        self.slots.assign()
        if self.slots.running:
            with _failing_only(self.slots.running):
                self._prepare_model()
        for job in self.slots.running:
            if not job.started and job.request.finish_reason is None:
                with _failing_only([job]):
                    self._start(job)
        decodes, prompts = self._choose_decodes(), self._choose_chunks()
        if decodes or prompts:
            with _failing_only([*decodes, *prompts]):
                self._run(decodes, prompts)

    def close(self) -> None:
        """Free the slots, graphs and cache now: a failed request's traceback may keep the scheduler itself."""
        self.prefixes.cache.clear()
        self._inbox.on_idle = None
        self._eval_mode.release()
        del self.prefixes, self._runner, self._eval_mode, self.slots

    def _live(self) -> list[Job]:
        return [job for job in self.slots.running if job.request.finish_reason is None]

    def _prepare_model(self) -> None:
        """A change to a model cannot be detected reliably, so assume one wherever the caller was free to make it."""
        idle_periods = self._inbox.idle_periods
        if not self._frozen and idle_periods != self._idle_periods:
            self._eval_mode.release()  # the model may have other modules now
            self.prefixes.cache.clear()
            self._prepare_runner()
            self._idle_periods = idle_periods
        if self._runner.calls_modules:  # the decoder's own layers have no train mode
            self._eval_mode.hold()

    def _prepare_runner(self) -> None:
        self._runner.prepare()
        self._count_graphs()

    def _count_graphs(self) -> None:
        self._inbox.counts.graph_batch_sizes = self._runner.graph_batch_sizes

    def _start(self, job: Job) -> None:
        found = self.prefixes.start(job, self._live())
        if not job.started:
            job.turn += 1
            return
        job.request.cached_tokens = job.position
        counts = self._inbox.counts
        with self._inbox.lock:
            counts.cached_tokens += job.position
            counts.cache_hits += found is not None
            counts.cache_misses += found is None
        if found is not None and not job.prefilling:
            self._answer({job: found.hidden})

    def _choose_decodes(self) -> dict[Job, Chunk]:
        """The last token of each answer in progress that has memory for it."""
        decodes = {}
        for job in self._live():
            if job.generated:
                try:  # here and in `_extend`, `_failing_only` would cost more than the work that it guards
                    if self.tables.make_room(job.number, job.position):
                        pages = self.tables.claims[job.number].block_table
                        decodes[job] = Chunk(job.generated[-1:], job.slot, job.position, pages, job.adapter)
                        job.turn += 1
                except BaseException as error:
                    fail([job], error)
        return decodes

    def _choose_chunks(self) -> dict[Job, Chunk]:
        """The next chunks of the prompts whose turn it is, up to `piece_length` tokens together."""
        chunks: dict[Job, Chunk] = {}
        room, longest = self._chunk_length, 0
        for job in self._live():
            if room and job.prefilling:
                token_ids = job.next_chunk(room)
                longest = max(longest, len(token_ids))
                if self._on_device and (len(chunks) + 1) * longest > MOST_PADDED_CHUNKS * self._chunk_length:
                    break
                pages = self.tables.pages(job.number, job.position + len(token_ids))
                chunks[job] = Chunk(token_ids, job.slot, job.position, pages, job.adapter)
                room -= len(token_ids)
                job.turn += len(token_ids)
        if chunks:
            self.slots.running.sort(key=chunks.__contains__)
        return chunks

    def _run(self, decodes: dict[Job, Chunk], prompts: dict[Job, Chunk]) -> None:
        jobs = list(decodes)
        hidden, logits, *chosen = self._runner.step([*decodes.values(), *prompts.values()], len(jobs), jobs)
        self._count_graphs()
        for job in jobs:
            job.position += 1
        if chosen:
            self._add_tokens(jobs, range(len(jobs)), chosen[0], hidden, logits)
        elif not prompts:
            self._extend(jobs, hidden, logits)
        else:
            lengths = [len(chunk.token_ids) for chunk in prompts.values()]
            finished = self._after_chunks(list(prompts), hidden[len(jobs) :].split(lengths))
            self._answer(finished, _Rows(jobs, hidden[: len(jobs)], logits))

    def _after_chunks(self, jobs: Sequence[Job], hidden: Sequence[Tensor]) -> dict[Job, Tensor]:
        """hidden: [T, d] for each job's chunk. Returns the last hidden state [d] of each prompt that is now whole."""
        finished: dict[Job, Tensor] = {}
        for job, rows in zip(jobs, hidden, strict=True):
            self._inbox.counts.read_tokens += len(rows)
            with _failing_only([job]):
                self._score(job, rows)
                job.position += len(rows)
                self.prefixes.after_chunk(job, rows[-1])
                if not job.prefilling:
                    finished[job] = rows[-1]
        return finished

    def _score(self, job: Job, hidden: Tensor) -> None:
        """Ask for the logprobs of the prompt tokens that follow a chunk's hidden states [T, d], if they are wanted."""
        if job.params.prompt_logprobs is None:
            return
        if not job.request.prompt_logprobs:
            job.request.prompt_logprobs.append(None)
        following = job.prompt[job.position + 1 : job.position + 1 + len(hidden)].tolist()
        for start in range(0, len(following), MOST_SCORED_ROWS):
            tokens = following[start : start + MOST_SCORED_ROWS]
            logits = self._runner.logits(hidden[start : start + len(tokens)], [job.adapter] * len(tokens))
            scores = Scores(logits, upload(np.array(tokens, np.int64), logits.device), job.params.prompt_logprobs)
            self._unread.append((job, scores, tokens))

    def _add_prompt_logprobs(self) -> None:
        """The host must have waited for the device since `_score`."""
        unread, self._unread = self._unread, []
        for job, scores, tokens in unread:
            with _failing_only([job]):
                top = job.params.prompt_logprobs or 0
                job.request.prompt_logprobs.extend([scores.logprobs(*each, top) for each in enumerate(tokens)])

    def _answer(self, last_hidden: dict[Job, Tensor], decoded: _Rows | None = None) -> None:
        """Start the answers to whole prompts, from the hidden states [d] of their last tokens.

        The step's `decoded` rows get their tokens with them, since each choice waits for the device.
        """
        rows = decoded if decoded is not None and decoded.jobs else None
        if jobs := [job for job in last_hidden if job.max_new_tokens]:
            with _failing_only(jobs):
                hidden = torch.stack([last_hidden[job] for job in jobs])
                logits = self._runner.logits(hidden, [job.adapter for job in jobs])
                if rows is not None:
                    hidden, logits = torch.cat([rows.hidden, hidden]), torch.cat([rows.logits, logits])
                rows = _Rows(jobs if rows is None else rows.jobs + jobs, hidden, logits)
        if rows is not None:
            with _failing_only(rows.jobs):
                self._extend(*rows)
        if self._unread:  # no token was read
            wait_for(self._runner.device)
            self._add_prompt_logprobs()
        for job in last_hidden:
            if not job.max_new_tokens:
                self._finish(job, "length")

    def _extend(self, jobs: Sequence[Job], hidden: Tensor, logits: Tensor) -> None:
        """Give each job its next token, from its row of hidden [B, d] and of logits [B, V]."""
        rows, scores = cast(logits, state_dtype(logits)).unbind(), {}
        for row, job in enumerate(jobs):
            try:
                scores[row] = job.sampler.process(rows[row], job.generated)
            except BaseException as error:
                fail([job], error)
        if scored := [jobs[row] for row in scores]:
            samplers = [job.sampler for job in scored]
            tokens = choose_tokens(list(scores.values()), samplers, lambda at: _failing_only([scored[at]]))
            self._add_tokens(scored, list(scores), tokens, hidden, rows)

    def _add_tokens(
        self,
        jobs: Sequence[Job],
        rows: Sequence[int],
        chosen: Tensor,
        hidden: Tensor,
        logits: Tensor | Sequence[Tensor],
    ) -> None:
        """rows: each job's place in hidden [B, d] and in logits [B, V]. Reading `chosen` is the step's one wait."""
        tops = {at: job.params.logprobs for at, job in enumerate(jobs) if job.params.logprobs is not None}
        if tops:
            wanted = torch.stack([logits[rows[at]] for at in tops]), torch.stack([chosen[at] for at in tops])
            scores, places = Scores(*wanted, max(tops.values())), list(tops)
        tokens = read_tokens(chosen)
        self._add_prompt_logprobs()
        for at, (job, row, token) in enumerate(zip(jobs, rows, tokens, strict=True)):
            try:
                if token is None:
                    raise _not_finite(job, logits[row])
                logprobs = scores.logprobs(places.index(at), token, tops[at]) if at in tops else None
                if (reason := self._add_token(job, token, logprobs)) is not None:
                    self.prefixes.after_answer(job, hidden[row])
                    self._finish(job, reason)
            except BaseException as error:
                fail([job], error)

    def _add_token(self, job: Job, token: int, logprobs: Logprobs | None) -> str | None:
        """Returns the finish reason if the answer ends with the token."""
        if not job.request._add_token(token, logprobs):
            return None
        reason = job.advance(token)
        if job.on_token is not None:
            job.on_token(token)
        return reason

    def _finish(self, job: Job, reason: str) -> None:
        self.tables.release(job.number)
        job.request._end(reason, stop_string=job.stop_string)
