"""Measured figures as rows of a Markdown table."""

from dataclasses import dataclass

HEADER = "| work | ours | against | result |\n|---|---|---|---|"


@dataclass
class Row:
    """One comparison."""

    work: str
    ours: str
    against: str
    value: float
    unit: str

    def __str__(self) -> str:
        value = f"{self.value:.2f}" if self.unit.startswith("x") else f"{self.value:.0f}"
        return f"| {self.work} | {self.ours} | {self.against} | {value} {self.unit} |"


@dataclass
class Timings:
    """The seconds that contenders took for one piece of work, of `tokens` tokens if it is shown as a rate."""

    work: str
    seconds: dict[str, float]
    tokens: int | None = None

    def _shown(self, name: str) -> str:
        seconds = self.seconds[name]
        return f"{name} " + (f"{seconds * 1e3:.1f} ms" if self.tokens is None else f"{self.tokens / seconds:.1f} tok/s")

    def rate(self, ours: str) -> list[Row]:
        return [Row(self.work, ours, "", self.tokens / self.seconds[ours], "tok/s")]

    def time(self, ours: str, other: str) -> list[Row]:
        ratio = self.seconds[ours] / self.seconds[other]
        return [Row(self.work, self._shown(ours), self._shown(other), ratio, "x the time")]

    def speed(self, ours: str, other: str) -> list[Row]:
        ratio = self.seconds[other] / self.seconds[ours]
        return [Row(self.work, self._shown(ours), self._shown(other), ratio, "x as fast")]
