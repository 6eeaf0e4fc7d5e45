"""Continuous batching: what the worker does in one step."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backends.transfer import upload, wait_for
from ..decoder.batch import Chunk
from .choices import Choices, Row
from .eval_mode import EvalMode
from .head_drafts import HeadDrafts
from .inbox import Inbox
from .job import Job, fail, failing_only
from .logprobs import Scores
from .memory import MOST_PADDED_CHUNKS, MOST_SCORED_ROWS, Plan
from .pages import BlockTables, PagePool
from .params import MaxLength
from .prefixes import Prefixes
from .runner import Runner
from .slots import Slots
from .speculation import Speculation
from .verifier import Verifier


class _Rows(NamedTuple):
    """Jobs that are due a token, with their hidden states [B, d] and logits [B, V]."""

    jobs: list[Job]
    hidden: Tensor
    logits: Tensor


class Scheduler:
    """A step gives out the slots, then runs each answer's next token and a chunk's worth of prompts."""

    def __init__(self, runner: Runner, inbox: Inbox, plan: Plan, frozen: bool, speculate: bool) -> None:
        self._runner, self._on_device = runner, runner.device.type != "cpu"
        pool = PagePool(runner.cache)
        self.tables = BlockTables(pool, plan.kv_cache_bytes, runner.max_batch, runner.max_positions)
        self.prefixes = Prefixes(runner.cache, pool, self.tables, runner.hidden_bytes, plan.cache_bytes)
        limits = {"kv_cache_bytes": self.tables.max_tokens, "max_position_embeddings": runner.max_positions}
        self.max_length = min((MaxLength(most, cause) for cause, most in limits.items() if most), default=None)
        self._inbox = inbox
        self._chunk_length, self._verified_rows = plan.piece_length, plan.verified_rows
        self.slots = Slots(runner.cache, self.tables, inbox, runner.max_batch)
        self._unread: list[tuple[Job, Scores, list[int]]] = []  # of prompts' tokens, on their way from the device
        self._head = None if runner.mtp is None else HeadDrafts(runner.head, self.tables)
        self._speculation = Speculation(self.tables, self._head) if speculate else None
        self._frozen = frozen
        self._idle_periods = 0
        self._eval_mode = EvalMode(runner.model)
        if frozen:
            self._prepare_runner()
        inbox.on_idle = self._eval_mode.release

    def step(self) -> None:
        self.slots.assign()
        if self.slots.running:
            with failing_only(self.slots.running):
                self._prepare_model()
        for job in self.slots.running:
            if not job.started and job.request.finish_reason is None:
                with failing_only([job]):
                    self._start(job)
        decodes, prompts = self._choose_decodes(), self._choose_chunks()
        if decodes or prompts:
            with failing_only([*decodes, *prompts]):
                if (
                    prompts
                    or self.slots.awaits_neighbours
                    or self._speculation is None
                    or (verifier := self._runner.verifier(self._verified_rows)) is None
                ):
                    self._run(decodes, prompts)
                else:
                    self._speculate(self._speculation, verifier, decodes)

    def close(self) -> None:
        """Free the slots, graphs and cache now: a failed request's traceback may keep the scheduler itself."""
        self.prefixes.cache.clear()
        self._inbox.on_idle = None
        self._eval_mode.release()
        del self.prefixes, self._runner, self._eval_mode, self.slots, self._head, self._speculation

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
        if found is not None and self._head is not None:
            self._head.follow(job, found.hidden[None])
        if found is not None and not job.prefilling:
            self._answer({job: found.hidden})

    def _choose_decodes(self) -> dict[Job, Chunk]:
        """The last token of each answer in progress that has memory for it."""
        decodes = {}
        for job in self._live():
            if job.generated:
                try:  # here and for each token, `failing_only` would cost more than the work that it guards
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
        for row, job in enumerate(jobs):
            job.position += 1
            if self._head is not None:
                self._head.follow(job, hidden[row : row + 1])
        if not prompts:
            self._extend(jobs, hidden, logits, *chosen)
        else:
            lengths = [len(chunk.token_ids) for chunk in prompts.values()]
            finished = self._after_chunks(list(prompts), hidden[len(jobs) :].split(lengths))
            self._answer(finished, _Rows(jobs, hidden[: len(jobs)], logits))

    def _speculate(self, speculation: Speculation, verifier: Verifier, decodes: dict[Job, Chunk]) -> None:
        """A step that only decodes, with drafts if they promise to gain time."""
        drafted = speculation.start_step(decodes, verifier)
        outputs = None
        if (
            drafted is not None and verifier.pages == self._runner.cache.pages
        ):  # or else making room has moved the pages
            outputs = verifier.verify(list(drafted.values()), lambda chunks: self._runner.step(chunks, len(chunks)))
        if drafted is None or outputs is None:
            self._run(decodes, {})
            speculation.end_step(len(decodes))
        else:
            self._accept(verifier, drafted, *outputs)
            speculation.end_step(len(outputs[0]))

    def _accept(self, verifier: Verifier, chunks: dict[Job, Chunk], hidden: Tensor, logits: Tensor) -> None:
        """Give each job the tokens that steps of its own would, for as long as its drafts have foreseen them.

        hidden [T, d] and logits [T, V] are those of the chunks: each an answer's last token, and then its drafts.
        """
        starts = dict(
            zip(chunks, accumulate((len(each.token_ids) for each in chunks.values()), initial=0), strict=False)
        )
        drafts = {job: list(chunk.token_ids[1:]) for job, chunk in chunks.items()}
        accepted, reasons, going = dict.fromkeys(chunks, 0), dict[Job, str](), dict.fromkeys(chunks)
        while going:
            # A device chooses for all rows at once, to be waited for once. A CPU only for those that will count.
            choices = Choices(
                [
                    Row(job, starts[job] + at, drafts[job][accepted[job] : at])
                    for job in going
                    for at in range(accepted[job], 1 + (len(drafts[job]) if self._looks_ahead(job) else accepted[job]))
                ],
                logits,
            )
            for row in choices.rows:
                job = row.job
                if job not in going:
                    job.sampler.reuse_noise()
                    continue
                job.position += 1
                if (reason := self._add_token(choices, row)) is not None:
                    reasons[job] = reason
                is_foreseen = job.generated[-1:] == drafts[job][accepted[job] :][:1]
                if is_foreseen and reason is None and job.request.finish_reason is None and self._inbox.has_work():
                    accepted[job] += 1
                else:
                    del going[job]
            going = {job: None for job in going if job.request.finish_reason is None}
        verifier.keep(list(accepted.values()))
        with self._inbox.lock:
            self._inbox.counts.draft_tokens += sum(map(len, drafts.values()))
            self._inbox.counts.accepted_tokens += sum(accepted.values())
        for job, count in accepted.items():
            job.turn += count
            if self._head is not None and job.request.finish_reason is None:
                self._head.follow(job, hidden[starts[job] : starts[job] + count + 1])
            if job in reasons:
                self._end_answer(job, reasons[job], hidden[starts[job] + count])

    def _looks_ahead(self, job: Job) -> bool:
        """A grammar and a user's processor remember what they are shown, so they see only tokens that count."""
        return self._on_device and job.sampler.grammar is None and job.params.logits_processor is None

    def _after_chunks(self, jobs: Sequence[Job], hidden: Sequence[Tensor]) -> dict[Job, Tensor]:
        """hidden: [T, d] for each job's chunk. Returns the last hidden state [d] of each prompt that is now whole."""
        finished: dict[Job, Tensor] = {}
        for job, rows in zip(jobs, hidden, strict=True):
            self._inbox.counts.read_tokens += len(rows)
            with failing_only([job]):
                self._score(job, rows)
                job.position += len(rows)
                if self._head is not None:
                    self._head.follow(job, rows)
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
            with failing_only([job]):
                job.request.prompt_logprobs.extend([scores.logprobs(*each) for each in enumerate(tokens)])

    def _answer(self, last_hidden: dict[Job, Tensor], decoded: _Rows | None = None) -> None:
        """Start the answers to whole prompts, from the hidden states [d] of their last tokens.

        The step's `decoded` rows get their tokens with them, since each choice waits for the device.
        """
        rows = decoded if decoded is not None and decoded.jobs else None
        if jobs := [job for job in last_hidden if job.max_new_tokens]:
            with failing_only(jobs):
                hidden = torch.stack([last_hidden[job] for job in jobs])
                logits = self._runner.logits(hidden, [job.adapter for job in jobs])
                if rows is not None:
                    hidden, logits = torch.cat([rows.hidden, hidden]), torch.cat([rows.logits, logits])
                rows = _Rows(jobs if rows is None else rows.jobs + jobs, hidden, logits)
        if rows is not None:
            with failing_only(rows.jobs):
                self._extend(*rows)
        if self._unread:  # no token was read
            wait_for(self._runner.device)
            self._add_prompt_logprobs()
        for job in last_hidden:
            if not job.max_new_tokens:
                self._finish(job, "length")

    def _extend(self, jobs: Sequence[Job], hidden: Tensor, logits: Tensor, chosen: Tensor | None = None) -> None:
        """Give each job its next token, from its row of hidden [B, d] and of logits [B, V], or from `chosen` [B]."""
        choices = Choices([Row(job, index) for index, job in enumerate(jobs)], logits, chosen)
        if choices.rows:
            self._add_prompt_logprobs()
        for row in choices.rows:
            if (reason := self._add_token(choices, row)) is not None:
                self._end_answer(row.job, reason, hidden[row.place])

    def _add_token(self, choices: Choices, row: Row) -> str | None:
        """Returns the finish reason if the answer ends with the token."""
        job = row.job
        try:
            token, logprobs = choices.of(row)
            if not job.request._add_token(token, logprobs):
                return None
            reason = job.advance(token)
            if job.on_token is not None:
                job.on_token(token)
            return reason
        except BaseException as error:
            fail([job], error)
            return None

    def _end_answer(self, job: Job, reason: str, hidden: Tensor) -> None:
        """hidden: [d], of the last token that the job's slot has seen."""
        with failing_only([job]):
            if self._head is not None:
                self._head.catch_up([job])
            self.prefixes.after_answer(job, hidden)
            self._finish(job, reason)

    def _finish(self, job: Job, reason: str) -> None:
        self.tables.release(job.number)
        job.request._end(reason, stop_string=job.stop_string)
