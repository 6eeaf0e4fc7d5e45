"""Continuous batching: what the worker does in one step."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from .arguments import TokenIds
from .eval_mode import EvalMode
from .inbox import Inbox
from .job import Job
from .logprobs import token_logprobs
from .prefixes import Prefixes
from .runner import Runner
from .sampling import choose_tokens

# A chunk joins another's pass over the weights if that adds no more padding than a pass of its own would cost.
_MOST_PADDING = 16
_MOST_SCORED_ROWS = 256  # bounds the logits that a prompt's logprobs hold at once


def fail(jobs: Sequence[Job], error: BaseException) -> None:
    """End the jobs' requests with `error`."""
    traceback.clear_frames(error.__traceback__)  # or a request that is kept would keep the step's tensors
    # Raised again in the caller, these would end its thread or its loop without a word.
    if isinstance(error, (StopIteration, StopAsyncIteration)) or not isinstance(error, Exception):
        cause, error = error, RuntimeError(f"the request was ended by {error!r}")
        error.__cause__ = cause
    for job in jobs:
        job.request._end("error", error)


@contextmanager
def _failing_only(jobs: Sequence[Job]) -> Iterator[None]:
    """A failure inside ends these jobs and no others."""
    try:
        yield
    except BaseException as error:
        fail(jobs, error)


class Scheduler:
    """A step admits requests to free slots, prefills one chunk's worth of prompts, and decodes a token for the rest."""

    def __init__(self, runner: Runner, inbox: Inbox, chunk_length: int, cache_bytes: int | None, frozen: bool) -> None:
        self._runner = runner
        self.kv, self.max_length = runner.kv, runner.max_length
        self._inbox = inbox
        self._chunk_length = chunk_length
        self._jobs: list[Job] = []  # those whose prompts were last prefilled longest ago come first
        self._waiting_for_memory = False
        self._frozen = frozen
        self._idle_periods = 0
        self._eval_mode = EvalMode(runner.model)
        hidden_bytes = runner.model.config.hidden_size * max(runner.model.dtype.itemsize, 4)
        self.prefixes = Prefixes(runner.pool, runner.kv, hidden_bytes, cache_bytes)
        if frozen:
            self._eval_mode.hold()
            try:
                self._prepare_runner()
            finally:
                self._eval_mode.release()
        inbox.on_idle = self._eval_mode.release

    def step(self) -> None:
        self._admit()
        if self._jobs:
            with _failing_only(self._jobs):
                self._prepare_model()
        for job in self._live():
            if not job.started:
                with _failing_only([job]):
                    self._start(job)
        if chunks := self._choose_chunks():
            with _failing_only(list(chunks)):
                self._prefill(chunks)
        if decoding := self._choose_decoding():
            with _failing_only(decoding):
                token_ids, slots = [job.generated[-1] for job in decoding], [job.slot for job in decoding]
                outputs = self._runner.decode(token_ids, slots)
                self._count_graphs()
                self._extend(decoding, *outputs)

    def release_ended(self) -> None:
        """Free the slots and the KV memory of the requests that have ended."""
        self._jobs = self._live()
        for slot in self.kv.sequences.keys() - {job.slot for job in self._jobs}:
            self.kv.release(slot)

    def close(self) -> None:
        """Free the slots, graphs and cache now: a failed request's traceback may keep the scheduler itself."""
        self.prefixes.cache.clear()
        self._inbox.on_idle = None
        self._eval_mode.release()
        del self.prefixes, self._runner, self._eval_mode, self._jobs

    def _live(self) -> list[Job]:
        return [job for job in self._jobs if job.request.finish_reason is None]

    def _admit(self) -> None:
        self.release_ended()
        free = sorted(set(range(self._runner.max_batch)) - {job.slot for job in self._jobs})

        def admit(job: Job) -> bool:
            if not free or not self.kv.admit(free[0], len(job.prompt), len(job.prompt) + job.max_new_tokens):
                return False
            job.slot = free.pop(0)
            self._jobs.append(job)
            return True

        if not self._waiting_for_memory:  # or newcomers could keep a running request waiting for ever
            self._inbox.take(admit)

    def _prepare_model(self) -> None:
        """A change to a model cannot be detected reliably, so assume one wherever the caller was free to make it."""
        idle_periods = self._inbox.idle_periods
        stale = not self._frozen and idle_periods != self._idle_periods
        if stale:
            self._eval_mode.release()  # the model may have other modules now
        self._eval_mode.hold()
        if stale:
            self.prefixes.cache.clear()
            self._prepare_runner()
            self._idle_periods = idle_periods

    def _prepare_runner(self) -> None:
        self._runner.prepare()
        self._count_graphs()

    def _count_graphs(self) -> None:
        self._inbox.counts.graph_batch_sizes = () if self._runner.graphs is None else self._runner.graphs.sizes

    def _start(self, job: Job) -> None:
        found = self.prefixes.start(job, self._live())
        if not job.started:
            return
        job.request.cached_tokens = job.position
        counts = self._inbox.counts
        with self._inbox.lock:
            counts.cached_tokens += job.position
            counts.cache_hits += found is not None
            counts.cache_misses += found is None
        if found is not None and not job.prefilling:
            self._answer({job: found.hidden})

    def _choose_chunks(self) -> dict[Job, TokenIds]:
        """The next chunk of the prompt whose turn it is, and any others that fit beside it in `chunk_length`."""
        chunks: dict[Job, TokenIds] = {}
        width = 0
        for job in self._live():
            if job.prefilling:
                chunk = job.next_chunk(self._chunk_length)
                padded = (len(chunks) + 1) * max(width, len(chunk))
                padding = padded - len(chunks) * width - len(chunk)
                if padded <= self._chunk_length and padding <= _MOST_PADDING:
                    chunks[job] = chunk
                    width = max(width, len(chunk))
        self._jobs.sort(key=chunks.__contains__)
        return dict(sorted(chunks.items(), key=lambda item: item[0].slot))

    def _choose_decoding(self) -> list[Job]:
        """The answers in progress that have memory for another token, by slot."""
        decoding, self._waiting_for_memory = [], False
        for job in self._live():
            if job.generated:
                with _failing_only([job]):
                    if self.kv.make_room(job.slot):
                        decoding.append(job)
                    else:
                        self._waiting_for_memory = True
        return sorted(decoding, key=lambda job: job.slot)

    def _prefill(self, chunks: dict[Job, TokenIds]) -> None:
        hidden = self._runner.prefill(list(chunks.values()), [job.slot for job in chunks])
        finished: dict[Job, Tensor] = {}
        for job, rows in zip(chunks, hidden, strict=True):
            self._inbox.counts.read_tokens += len(rows)
            with _failing_only([job]):
                self._score(job, rows)
                job.position += len(rows)
                self.prefixes.after_chunk(job, rows[-1])
                if not job.prefilling:
                    finished[job] = rows[-1]
        self._answer(finished)

    def _score(self, job: Job, hidden: Tensor) -> None:
        """Add the logprobs of the prompt tokens that follow a chunk's hidden states [T, d], if they are wanted."""
        if job.params.prompt_logprobs is None:
            return
        scores = job.request.prompt_logprobs
        if not scores:
            scores.append(None)
        following = job.prompt[job.position + 1 : job.position + 1 + len(hidden)].tolist()
        for start in range(0, len(following), _MOST_SCORED_ROWS):
            tokens = following[start : start + _MOST_SCORED_ROWS]
            logits = self._runner.logits(hidden[start : start + len(tokens)])
            scores += token_logprobs(logits, tokens, job.params.prompt_logprobs)

    def _answer(self, last_hidden: dict[Job, Tensor]) -> None:
        """Start the answers to whole prompts, from the hidden states [d] of their last tokens."""
        for job in last_hidden:
            if not job.max_new_tokens:
                self._finish(job, "length")
        if jobs := [job for job in last_hidden if job.max_new_tokens]:
            hidden = torch.stack([last_hidden[job] for job in jobs])
            self._extend(jobs, hidden, self._runner.logits(hidden))

    def _extend(self, jobs: Sequence[Job], hidden: Tensor, logits: Tensor) -> None:
        """Give each job its next token. hidden: [B, d]. logits: [B, V]."""
        scores: dict[int, Tensor] = {}
        for row, job in enumerate(jobs):
            with _failing_only([job]):
                scores[row] = job.sampler.process(logits[row], job.generated)
        if not (scored := [jobs[row] for row in scores]):
            return
        samplers = [job.sampler for job in scored]
        tokens = choose_tokens(list(scores.values()), samplers, lambda at: _failing_only([scored[at]]))
        for row, token in zip(scores, tokens, strict=True):
            with _failing_only([jobs[row]]):
                self._add_token(jobs[row], token, hidden[row], logits[row])

    def _add_token(self, job: Job, token: int | None, hidden: Tensor, logits: Tensor) -> None:
        """hidden [d] and logits [V] are those that gave the token."""
        if token is None:
            cause = " after the request's biases, bans and processors" if logits.max().isfinite() else ""
            raise FloatingPointError(f"the logits for new token {len(job.generated) + 1} are not finite{cause}")
        top = job.params.logprobs
        logprobs = None if top is None else token_logprobs(logits[None], [token], top)[0]
        if not job.request._add_token(token, logprobs):
            return
        reason = job.advance(token)
        if job.on_token is not None:
            job.on_token(token)
        if reason is not None:
            self.prefixes.after_answer(job, hidden)
            self._finish(job, reason)

    def _finish(self, job: Job, reason: str) -> None:
        self.kv.release(job.slot)
        job.request._end(reason, stop_string=job.stop_string)
