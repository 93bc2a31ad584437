"""Runs of a table's rows, from which whole columns are taken as text or as numbers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from surefoot.formats import _cells

_SWAP_MARKS = str.maketrans(".,", ",.")


@dataclass(frozen=True)
class SplitRows:
    """Rows that were split into cells one by one."""

    lines: Sequence[int]  # Where each row starts, counting from 1.
    columns: Sequence[Sequence[str]]
    short: Mapping[int, str]  # What is wrong with each row that had too few cells.

    def cells(self, positions: Sequence[int]) -> list[Sequence[str]]:
        """The text of these columns."""
        return [self.columns[position] for position in positions]

    def has_point(self, positions: Sequence[int]) -> bool:
        """Whether a cell in these columns has a full stop."""
        return any("." in "".join(column) for column in self.cells(positions))

    def plain_numbers(self, positions: Sequence[int], mark: str) -> NDArray[np.float64] | None:
        """These columns as a matrix, or None if a cell is anything but a plain, finite number."""
        columns = self.cells(positions)
        if self.short or not all(map(_cells.PLAIN[mark].fits_all, columns)):
            return None
        rows = np.empty((len(self.lines), len(columns)))
        for at, column in enumerate(columns):
            rows[:, at] = _cells.plain_numbers(column, mark)
        return rows if np.isfinite(rows).all() else None


@dataclass(frozen=True)
class Grid:
    """Like `SplitRows`, for lines so regular that NumPy's parser can take any columns from them."""

    lines: Sequence[int]
    texts: Sequence[str]
    delimiter: str
    short: Mapping[int, str] = field(default_factory=dict)

    @classmethod
    def of(cls, piece: str, first_line: int, delimiter: str, width: int) -> Self | None:
        """None unless the lines in `piece` have no quotes, no blank row and `width` cells each."""
        text = piece.replace("\r\n", "\n").removesuffix("\n")
        if '"' in text or "\r" in text:
            return None
        texts = text.split("\n")
        if delimiter == " ":
            regular = "#" not in text and set(map(len, map(str.split, texts))) == {width}
        else:
            regular = set(map(str.count, texts, repeat(delimiter))) == {width - 1}
        blank = re.compile(rf"[\s{re.escape(delimiter)}]*")
        if not regular or any(map(blank.fullmatch, texts)):
            return None
        return cls(range(first_line, first_line + len(texts)), texts, delimiter)

    def cells(self, positions: Sequence[int]) -> list[Sequence[str]]:
        return list(_parse(self.texts, self.delimiter, positions, object).T.tolist())

    def has_point(self, positions: Sequence[int]) -> bool:
        anywhere = "." in "".join(self.texts)
        return anywhere and any("." in "".join(column) for column in self.cells(positions))

    def plain_numbers(self, positions: Sequence[int], mark: str) -> NDArray[np.float64] | None:
        texts, delimiter = self.texts, self.delimiter
        if mark == ",":
            texts = "\n".join(texts).translate(_SWAP_MARKS).split("\n")
            delimiter = delimiter.translate(_SWAP_MARKS)
        try:
            rows = _parse(texts, delimiter, positions, np.float64)
        except ValueError:
            return None
        return rows if np.isfinite(rows).all() else None


Block = SplitRows | Grid


def _parse(
    texts: Sequence[str], delimiter: str, positions: Sequence[int], dtype: type
) -> NDArray[Any]:
    if not positions:
        return np.empty((len(texts), 0), dtype)
    return np.loadtxt(
        texts,
        dtype,
        comments=None,
        delimiter=None if delimiter == " " else delimiter,
        usecols=positions,
        ndmin=2,
        encoding=None,
    )
