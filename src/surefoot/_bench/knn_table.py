"""The text of a result of `bench knn`."""

import math
from collections.abc import Iterator
from typing import Any

from surefoot._bench.table import format_table

_EXACT = ("", "ms", "wrong", "against the fastest peer", "recall", "one query", "build", "first")
_APPROXIMATE = ("approximate", "ms", "wrong", "surefoot against it", "recall", "one query", "build")


def title(result: dict[str, Any]) -> str:
    words = "{shape}: {rows:,} x {dims}, {queries:,} queries, k={k}".format(**result)
    return words if result["metric"] == "euclidean" else f"{words}, {result['metric']}"


def describe(result: dict[str, Any]) -> str:
    ours, approximate = result["surefoot"], result["approximate"]
    rows = [(*_row(entry, entry["speedup"]), _ms(entry["first_seconds"])) for entry in ours]
    rows += [(*_row(entry, None), "") for entry in result["peers"]]
    if approximate:
        best = min(entry["seconds"] for entry in ours)
        rows += [("",) * len(_EXACT), (*_APPROXIMATE, "")]
        rows += [(*_row(entry, entry["seconds"] / best), "") for entry in approximate]
    key = f"Times are in ms. The first {result['checked']:,} queries were checked in float64."
    details = (line for entry in ours for line in _details(entry))
    return "\n".join(
        [title(result), format_table(_EXACT, rows), key, *details, *result["notes"], ""]
    )


def _row(entry: dict[str, Any], ratio: float | None) -> tuple[str, ...]:
    # Rounded down, so that only a perfect recall reads as 1.
    recall = math.floor(round(entry["recall"] * 1e4, 6)) / 1e4
    return (
        ", ".join(entry[key] for key in ("contender", "setting") if key in entry),
        _ms(entry["seconds"]),
        f"{entry['wrong']:.1%}",
        f"{ratio:.{1 if ratio >= 1 else 2}f}x" if ratio else "",
        f"{recall:.4f}",
        _ms(entry["single_seconds"], 3),
        _ms(entry["build_seconds"]),
    )


def _details(ours: dict[str, Any]) -> Iterator[str]:
    yield "{device[name]} is {device[model]}: {precision}, {retried} retried".format(**ours)
    steady, first = (f"{100 * ours[key]:.3g}%" for key in ("scanned", "first_scanned"))
    yield f"  scanned {steady} of the rows, and {first} in the first search"
    warm_up = ours["warm_up"]
    yield (
        f"  {'steady' if ours['steady'] else 'NOT steady'} after {warm_up['searches']:,} searches "
        f"in {_ms(warm_up['seconds'])} ms, of which the slowest took {_ms(warm_up['slowest'])}"
    )
    if "seconds_from_host" in ours:
        yield f"from NumPy, building the index too: {ours['seconds_from_host']:.3f} s"


def _ms(seconds: float, places: int = 2) -> str:
    return f"{seconds * 1e3:,.{places}f}"
