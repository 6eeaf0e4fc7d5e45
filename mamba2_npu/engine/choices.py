"""The tokens that the jobs' samplers choose from some rows of a step's logits, with their logprobs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.precision import cast, state_dtype
from .job import Job, fail, failing_only
from .logprobs import Logprobs, Scores
from .sampling import choose_tokens, read_tokens


class Row(NamedTuple):
    """place: among the step's logits. drafts: the tokens that it assumes, after those that the job has."""

    job: Job
    place: int
    drafts: Sequence[int] = ()


class Choices:
    """Making it waits for the device, once. `rows` leaves out those whose processors raised, which ends their jobs.

    logits: [T, V]. chosen: the rows' tokens, if a graph has chosen them already.
    """

    def __init__(self, rows: Sequence[Row], logits: Tensor, chosen: Tensor | None = None) -> None:
        self.rows, self._logits = rows, logits
        if chosen is None and (chosen := self._choose()) is None:
            return
        self._scores: dict[int, tuple[Scores, int]] = {}  # by place, each with its row there
        # Each number by itself: which of equally likely tokens are the top ones depends on how many are asked for.
        for top in {top for row in self.rows if (top := row.job.params.logprobs) is not None}:
            places = {at: row.place for at, row in enumerate(self.rows) if row.job.params.logprobs == top}
            tokens = torch.stack([chosen[at] for at in places])
            scores = Scores(torch.stack([logits[place] for place in places.values()]), tokens, top)
            self._scores |= {place: (scores, at) for at, place in enumerate(places.values())}
        self._tokens = dict(zip((row.place for row in self.rows), read_tokens(chosen), strict=True))

    def _choose(self) -> Tensor | None:
        rows, scores, first = [], [], min(row.place for row in self.rows)
        logits = self._logits[first : max(row.place for row in self.rows) + 1]
        each = cast(logits, state_dtype(logits)).unbind()
        for row in self.rows:
            job = row.job
            try:
                generated = [*job.generated, *row.drafts] if row.drafts else job.generated
                scores.append(job.sampler.process(each[row.place - first], generated))
                rows.append(row)
            except BaseException as error:
                fail([job], error)
        self.rows = rows
        samplers = [row.job.sampler for row in rows]
        return choose_tokens(scores, samplers, lambda at: failing_only([rows[at].job])) if rows else None

    def of(self, row: Row) -> tuple[int, Logprobs | None]:
        if (token := self._tokens[row.place]) is None:
            is_finite = self._logits[row.place].max().isfinite()
            cause = " after the request's biases, bans and processors" if is_finite else ""
            raise FloatingPointError(f"the logits for new token {len(row.job.generated) + 1} are not finite{cause}")
        if row.place not in self._scores:
            return token, None
        scores, at = self._scores[row.place]
        return token, scores.logprobs(at, token)
