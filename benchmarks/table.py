"""Measured figures beside their targets."""

from dataclasses import dataclass

HEADER = "| work | ours | against | result | target |\n|---|---|---|---|---|"


@dataclass
class Row:
    """One comparison. `value` should lie between `at_least` and `at_most`, where those are given."""

    work: str
    ours: str
    against: str
    value: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None

    @property
    def target(self) -> str:
        if self.at_least is not None:
            return f"≥ {self.at_least:g}" + ("" if self.value >= self.at_least else " **missed**")
        if self.at_most is not None:
            return f"≤ {self.at_most:g}" + ("" if self.value <= self.at_most else " **missed**")
        return ""

    def __str__(self) -> str:
        value = f"{self.value:.2f}" if self.unit.startswith("x") else f"{self.value:.0f}"
        return f"| {self.work} | {self.ours} | {self.against} | {value} {self.unit} | {self.target} |"


@dataclass
class Timings:
    """The seconds that contenders took for one piece of work, of `tokens` tokens if it is shown as a rate."""

    work: str
    seconds: dict[str, float]
    tokens: int | None = None

    def _shown(self, name: str) -> str:
        seconds = self.seconds[name]
        return f"{name} " + (f"{seconds * 1e3:.1f} ms" if self.tokens is None else f"{self.tokens / seconds:.1f} tok/s")

    def time(self, ours: str, other: str, at_most: float | None = None) -> list[Row]:
        ratio = self.seconds[ours] / self.seconds[other]
        return [Row(self.work, self._shown(ours), self._shown(other), ratio, "x the time", at_most=at_most)]

    def speed(self, ours: str, other: str, at_least: float | None = None) -> list[Row]:
        """No row if `other` is an optional peer that is not installed."""
        if other not in self.seconds:
            return []
        ratio = self.seconds[other] / self.seconds[ours]
        return [Row(self.work, self._shown(ours), self._shown(other), ratio, "x as fast", at_least)]
