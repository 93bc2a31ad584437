"""Draws a result of `bench knn` as SVG: queries a second against recall."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from surefoot._bench.knn_table import title
from surefoot._bench.svg import document, short, text

_WIDTH, _HEIGHT = 820, 460
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 540, 84, 410
_LABELS_LEFT, _LINE_HEIGHT = _RIGHT + 34, 16
# The curves' colours stay apart for readers who confuse red and green.
_OURS, _EXACT, _CURVES, _GRID = "#1a7f64", "#6e7781", ("#0072b2", "#d55e00"), "#e6e8eb"

Entry = dict[str, Any]


@dataclass(frozen=True)
class _Axes:
    """The ticks, which span the plot. Rates are on a logarithmic scale."""

    queries: int
    recalls: list[float]
    rates: list[float]

    @classmethod
    def around(cls, entries: list[Entry], queries: int) -> "_Axes":
        missed = max(0.05, *(1 - entry["recall"] for entry in entries))
        step = next(step for step in (0.01, 0.02, 0.05, 0.1, 0.2) if missed <= 7 * step)
        recalls = [round(1 - step * at, 2) for at in range(math.ceil(missed / step), -1, -1)]
        rates = [queries / entry["seconds"] for entry in entries]
        powers = range(math.floor(math.log10(min(rates))), math.floor(math.log10(max(rates))) + 2)
        ticks = [factor * 10.0**power for power in powers for factor in (1, 2, 5)]
        low = max((tick for tick in ticks if tick <= min(rates)), default=ticks[0])
        high = min(tick for tick in ticks if tick > max(rates))
        return cls(queries, recalls, [tick for tick in ticks if low <= tick <= high])

    def x(self, recall: float) -> float:
        return round(_RIGHT - (1 - recall) / (1 - self.recalls[0]) * (_RIGHT - _LEFT), 1)

    def y(self, rate: float) -> float:
        share = math.log(rate / self.rates[0], self.rates[-1] / self.rates[0])
        return round(_BOTTOM - share * (_BOTTOM - _TOP), 1)

    def point(self, entry: Entry) -> tuple[float, float]:
        return self.x(entry["recall"]), self.y(self.queries / entry["seconds"])

    def marks(self) -> Iterator[str]:
        for recall in self.recalls:
            yield _line([(self.x(recall), _TOP), (self.x(recall), _BOTTOM)], _GRID)
            yield text(self.x(recall), _BOTTOM + 18, f"{recall:g}", size=12)
        for rate in self.rates:
            yield _line([(_LEFT, self.y(rate)), (_RIGHT, self.y(rate))], _GRID)
            yield text(_LEFT - 8, self.y(rate) + 4, short(rate), "end", 12)
        yield text(12, _TOP - 14, "Queries a second", "start", 12)
        yield text((_LEFT + _RIGHT) / 2, _BOTTOM + 38, "Recall against float64", size=12)


def chart(result: dict[str, Any], threads: int) -> str:
    """An exact contender is a point, and an approximate one a curve through its settings."""
    ours, approximate = result["surefoot"], result["approximate"]
    axes = _Axes.around([*ours, *result["peers"], *approximate], result["queries"])
    by_peer = itertools.groupby(approximate, lambda entry: entry["contender"])
    curves = [list(entries) for _, entries in by_peer]
    series = [
        *zip(curves, itertools.cycle(_CURVES)),
        *(([entry], _EXACT) for entry in result["peers"]),
        *(([entry], _OURS) for entry in ours),
    ]
    hardware = "; ".join(dict.fromkeys(_hardware(entry["device"], threads) for entry in ours))
    marks = [text(12, 24, title(result), "start", 14), text(12, 43, hardware, "start", 12)]
    marks += axes.marks()
    for entries, colour in series:
        points = [axes.point(entry) for entry in entries]
        marks.append(_line(points, colour, 2))
        marks += (_dot(point, colour, 6 if colour == _OURS else 3.5) for point in points)
    for entry in ours:  # Whatever lies under this line is slower, and no more accurate.
        x, y = axes.point(entry)
        marks.append(f'<path d="M{_LEFT} {y}H{x}" stroke="{_OURS}" stroke-dasharray="4 4"/>')
    marks += _labels([(entries[-1], colour) for entries, colour in series], axes)
    return document(_WIDTH, _HEIGHT, marks)


def _hardware(device: dict[str, Any], threads: int) -> str:
    return str(device["model"]) + (f", {threads} threads" if device["kind"] == "cpu" else "")


def _labels(ends: list[tuple[Entry, str]], axes: _Axes) -> Iterator[str]:
    """Beside the plot, each as near to the height of its series' last point as the others allow."""
    y = -math.inf
    ends = sorted(ends, key=lambda end: end[0]["seconds"])
    for at, (entry, colour) in enumerate(ends):
        point = axes.point(entry)
        lowest = _BOTTOM - _LINE_HEIGHT * (len(ends) - 1 - at)
        y = min(max(point[1], y + _LINE_HEIGHT), lowest)
        swatch = [(_LABELS_LEFT - 18, y), (_LABELS_LEFT - 6, y)]
        yield _line(swatch, colour, 2)
        if point[0] > _RIGHT - _LINE_HEIGHT:  # From farther, it would pass for part of a curve.
            yield _line([point, swatch[0]], colour, 0.5)
        seconds = entry["build_seconds"]
        built = f"{seconds:,.1f} s" if seconds >= 1 else f"{math.ceil(seconds * 1e3)} ms"
        yield text(_LABELS_LEFT, y + 4, f"{entry['contender']}, built in {built}", "start", 12)


def _line(points: Sequence[tuple[float, float]], colour: str, width: float = 1) -> str:
    path = " ".join(f"{x:g},{y:g}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="{width}"/>'


def _dot(point: tuple[float, float], colour: str, radius: float) -> str:
    return f'<circle cx="{point[0]:g}" cy="{point[1]:g}" r="{radius}" fill="{colour}"/>'
