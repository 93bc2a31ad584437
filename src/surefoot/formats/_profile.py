"""Counts what a column of text holds, to tell its kind and its decimal mark."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import filterfalse, islice
from typing import NamedTuple

from surefoot.formats import _cells
from surefoot.formats._cells import Cell
from surefoot.formats._columns import Kind

# A column counts as text only below this share of numbers. It is low so that an unclear column
# gives an error, and is not silently left out.
_LEAST_SHARE_OF_NUMBERS = 0.1
_SMALL_WHOLE = re.compile(r"\0 *+[-+]?+\d{1,3}+ *+(?=\0)")
_LAST_DECIMAL = re.compile(r"\.\d\d[1-9]")


class Example(NamedTuple):
    line: int
    position: int
    cell: str


class ColumnProfile:
    """The column at `position`, with an early example of each kind of cell that matters."""

    def __init__(self, position: int) -> None:
        self.position = position
        self.examples: dict[Cell, Example] = {}
        self._counts: Counter[Cell] = Counter()
        # Numbers in a format that has been seen already skip the slow `classify`.
        self._known = _cells.WHOLE
        # Signs that 1.200 has a thousands point: 980 beside it, and never a third decimal.
        self.has_small_whole = self.has_third_decimal = False

    def add(self, lines: Sequence[int], cells: Sequence[str]) -> None:
        unknown = self._known.mismatches(cells)
        if unknown and _cells.are_short_vectors(cells):
            self._counts[Cell.VECTOR_LIKE] += len(cells)
            self.examples.setdefault(Cell.VECTOR_LIKE, Example(lines[0], self.position, cells[0]))
            return
        others = Counter(filterfalse(_cells.is_word, unknown))
        self._counts[Cell.NUMBER] += len(cells) - len(unknown)
        self._counts[Cell.TEXT] += len(unknown) - others.total()
        # The first word serves as an example of text, and has been counted.
        first_word = dict.fromkeys(islice(filter(_cells.is_word, unknown), 1), 0)
        for cell, count in (first_word | others).items():
            kind = Cell.NUMBER if self._known.fits(cell) else _cells.classify(cell)
            self._counts[kind] += count
            if kind not in self.examples:
                self.examples[kind] = Example(lines[cells.index(cell)], self.position, cell)
                self._learn(kind)
        if self._known in (_cells.WHOLE, _cells.WHOLE_OR_AMBIGUOUS):
            run = "\0".join(["", *cells, ""])
            self.has_small_whole = self.has_small_whole or bool(_SMALL_WHOLE.search(run))
            self.has_third_decimal = self.has_third_decimal or bool(_LAST_DECIMAL.search(run))

    def _learn(self, kind: Cell) -> None:
        if kind in (Cell.POINT, Cell.COMMA):
            self._known = _cells.PLAIN["." if kind is Cell.POINT else ","]
        elif kind is Cell.AMBIGUOUS and self._known is _cells.WHOLE:
            self._known = _cells.WHOLE_OR_AMBIGUOUS

    @property
    def kind(self) -> Kind:
        return kind_of(self._counts)


def kind_of(counts: Counter[Cell]) -> Kind:
    """What a column holds, by how many of its cells are of each kind."""
    present = counts.total() - counts[Cell.MISSING]
    if not present:
        return Kind.EMPTY
    if counts[Cell.LIST] * 2 >= present:
        return Kind.LIST
    vectors = counts[Cell.LIST] + counts[Cell.VECTOR_LIKE]
    numbers = present - counts[Cell.TEXT] - counts[Cell.FRAGMENT] - vectors
    if counts[Cell.FRAGMENT] * 2 > present:
        return Kind.FRAGMENT
    if vectors > numbers and vectors >= _LEAST_SHARE_OF_NUMBERS * present:
        return Kind.VECTOR_LIKE
    if numbers * 2 >= present:
        return Kind.NUMBER
    return Kind.MIXED if numbers >= _LEAST_SHARE_OF_NUMBERS * present else Kind.TEXT
