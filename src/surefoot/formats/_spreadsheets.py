"""What spreadsheets add to a table that is not data: a row of totals, and dates as numbers."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surefoot.formats._source import Source
from surefoot.formats._vectors import Vectors

_SUMMARY = re.compile(
    r"(?i)(?:(?:grand |overall )?totals?|sum|all|mean|average|avg|totale|totaal|summe|gesamt\w*"
    r"|suma|somme|итого|всего|合计|总计|合計|総計|총?합계|общий итог|eindtotaal"
    r"|totale? (?:g[ée]n[ée]rale?|geral|complessivo))\W*"
)
_DATE = re.compile(r"(?i:(?:.*[_ .-])?(?:date|datum|fecha)(?:[_ .-].*)?)|.*[a-z]Date")
# From 1954 to 2064, as days since 1900.
_SERIAL_DATES = (20_000, 60_000)
# Larger tables seldom come from a spreadsheet, and may not fit in memory.
_MOST_SUMMED = 1 << 22


def without_totals(source: Source, vectors: Vectors, line: int, texts: Sequence[str]) -> Vectors:
    """Drop the last row, on `line`, if its other cells call it a total and its numbers agree."""
    word = next((text.strip() for text in texts if _SUMMARY.fullmatch(text.strip())), None)
    count = len(vectors.rows) - 1
    was_skipped = len(vectors.skipped) and vectors.skipped[-1] == count + len(vectors.skipped)
    if word is None or count < 2 or was_skipped:
        return vectors
    with np.errstate(all="ignore"):
        last, sums = vectors.rows[-1], vectors.rows[:-1].sum(axis=0)

        def agrees(wanted: NDArray[Any]) -> bool:
            """As far as a rounded figure can, in most columns."""
            return bool(np.mean(np.isclose(last, wanted, rtol=5e-3, atol=0)) > 0.5)

        if not (agrees(sums) or agrees(sums / count)):
            if agrees(sums / 2) or "total" in word.lower().split()[1:]:
                raise source.error(
                    f"line {line:,} is a {word!r} below what may be subtotals. Delete such rows"
                )
            return vectors
    return replace(
        vectors,
        rows=vectors.rows[:-1],
        ids=None if vectors.ids is None else vectors.ids[:-1],
        labels=vectors.labels and vectors.labels[:-1],
        notes=(*vectors.notes, f"left out line {line:,}, whose {word!r} sums up the rows above"),
    )


def ends_with_sums(vectors: Vectors) -> bool:
    """Whether the last row, whatever it is called, is the others' sum beyond likely chance."""
    rows = vectors.rows
    if len(rows) < 6 or rows.size > _MOST_SUMMED or len(set(rows[-1].tolist())) < 2:
        return False
    with np.errstate(all="ignore"):
        agrees = np.allclose(rows[-1], rows[:-1].sum(axis=0), rtol=1e-6, atol=0)
    # Small whole numbers agree by chance, as do rows that are mostly zero.
    telling = (rows[-1] % 1).any() or np.abs(rows[-1]).max() > 100
    return bool(agrees and telling and np.count_nonzero(rows[:-1].any(axis=1)) > 2)


def serial_dates(vectors: Vectors) -> str | None:
    """The name of a column of dates that lost their format, and became counts of days."""
    if vectors.columns and len(vectors.columns) == vectors.rows.shape[1] > 1:
        for name, column in zip(vectors.columns, vectors.rows[:1000].T, strict=True):
            low, high = _SERIAL_DATES
            if _DATE.fullmatch(name) and low <= column.min() and column.max() <= high:
                return name
    return None
