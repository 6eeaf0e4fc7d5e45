"""How long decode steps take with each number of rows, as far as recent ones show."""

from collections import defaultdict, deque
from statistics import median_low

_SAMPLES, _LEAST_SAMPLES = 5, 2  # the first may have captured a graph
_FIRST_GUESS = 0.1  # of a plain step's time, for each draft
_LIFETIME = 512  # steps, after which all is measured anew, since the machine's load changes


class StepTimes:
    """For steps of so many sequences. A plain step has as many rows."""

    def __init__(self, sequences: int) -> None:
        self._sequences, self._steps = sequences, 0
        self._samples: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_SAMPLES))
        self._seconds: dict[int, float] = {}

    def add(self, rows: int, seconds: float) -> None:
        self._steps += 1
        if self._steps % _LIFETIME == 0:
            self._samples.clear()
            self._seconds.clear()
        self._samples[rows].append(seconds)
        if len(self._samples[rows]) >= _LEAST_SAMPLES:
            self._seconds[rows] = median_low(self._samples[rows])

    @property
    def plain(self) -> float | None:
        """A plain step's seconds, once they are known."""
        return self._seconds.get(self._sequences) or None

    def cost(self, rows: int) -> float:
        """In plain steps. For a number not yet measured, each draft costs as much as at the nearest that is."""
        plain, drafts = self._seconds[self._sequences], rows - self._sequences
        if not (known := [each for each in self._seconds if each > self._sequences]):
            return 1 + _FIRST_GUESS * drafts
        nearest = min(known, key=lambda each: abs(each - rows))
        return 1 + max(self._seconds[nearest] / plain - 1, 0) * drafts / (nearest - self._sequences)
