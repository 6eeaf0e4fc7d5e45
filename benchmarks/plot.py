"""The picture of the benchmark's results."""

import re
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .scaling import LENGTHS, Point
from .table import Row

COLOURS = dict(zip(LENGTHS, ("#c0392b", "#2874a6", "#7f8c8d"), strict=True))


def _name(shown: str) -> str:
    return re.sub(r" [\d.]+ (ms|tok/s)$", "", shown)


def _draw_speeds(axes: Axes, rows: list[Row]) -> None:
    rows = [row for row in rows if row.unit == "x as fast" and _name(row.ours) != "portable"]
    rows = [
        row
        for row in rows
        if _name(row.against).startswith(("llama.cpp", "transformers at")) or row.work.endswith("`generate`")
    ]
    labels = [f"{row.work.replace('`', '')}: {_name(row.ours)} against {_name(row.against)}" for row in rows]
    colours = ["#e67e22" if "llama" in row.against else "#7f8c8d" for row in rows]
    axes.bar_label(axes.barh(labels, [row.value for row in rows], color=colours), fmt="%.1f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.08)
    axes.invert_yaxis()
    axes.set_xlabel("times as fast")


def _draw_scaling(axes: Axes, points: list[Point], field: str, label: str) -> None:
    for contender, colour in COLOURS.items():
        for backward in (False, True):
            line = [point for point in points if (point.contender, point.backward) == (contender, backward)]
            values = [getattr(point, field) for point in line]
            name = contender + (", with backward" if backward else "")
            axes.plot([point.length for point in line], values, "o--" if backward else "o-", color=colour, label=name)
    axes.set_xscale("log", base=2)
    axes.set(yscale="log", xlabel="T, tokens", ylabel=label)
    axes.grid(alpha=0.3)


def draw(rows: list[Row], points: list[Point], title: str, path: Path) -> None:
    figure = Figure(figsize=(11, 8.5), layout="constrained")
    figure.suptitle(title)
    top, bottom = figure.subfigures(2)
    _draw_speeds(top.subplots(), rows)
    time, memory = bottom.subplots(1, 2)
    _draw_scaling(time, points, "seconds", "one layer, seconds")
    _draw_scaling(memory, points, "mib", "one layer, peak memory growth in MiB")
    bottom.legend(*time.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=90)
