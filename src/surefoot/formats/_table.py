"""CSV, TSV and other delimited text, as people really save it.

The file is read twice. The first pass learns what each column holds and which decimal mark is in
use, so that no decision rests on the first rows alone. The second pass converts.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import filterfalse, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from surefoot._progress import advance
from surefoot.formats import _cells
from surefoot.formats._cells import Cell
from surefoot.formats._collect import Collector
from surefoot.formats._columns import Columns, Kind
from surefoot.formats._layout import find_layout
from surefoot.formats._options import Options
from surefoot.formats._records import DelimitedText, Grid, Record, find_delimiter, is_blank, split
from surefoot.formats._source import Source
from surefoot.formats._vectors import Vectors

# A column counts as text only below this share of numbers. It is low so that doubt ends in a
# message and not in a column left out.
_LEAST_SHARE_OF_NUMBERS = 0.1
_MARK_OF = {Cell.POINT: ".", Cell.COMMA: ","}


class _Block(NamedTuple):
    lines: Sequence[int]
    columns: Sequence[Sequence[str]]
    short: dict[int, str]  # What is wrong with each row that had too few cells.


class _Example(NamedTuple):
    line: int
    position: int
    cell: str


@dataclass
class _Census:
    """What one column holds."""

    counts: Counter[Cell] = field(default_factory=Counter)
    examples: dict[Cell, _Example] = field(default_factory=dict)
    # The decimal marks under which every cell so far is a plain number.
    plain: set[str] = field(default_factory=lambda: set(_cells.MARKS))

    def add(self, block: _Block, position: int) -> None:
        cells = block.columns[position]
        for kind, mark in _MARK_OF.items():
            joined = _cells.plain_run(cells, mark)
            if joined is None:
                self.plain.discard(mark)
                continue
            self.counts[Cell.NUMBER] += len(cells)
            if mark in joined:
                self.plain &= {mark}
                # Plain numbers have nothing more to tell once one of them has settled the mark.
                for line, cell in zip(block.lines, cells, strict=True):
                    if kind in self.examples:
                        break
                    self.examples.setdefault(_cells.classify(cell), _Example(line, position, cell))
            return
        others = Counter(filterfalse(_cells.is_word, cells))
        self.counts[Cell.TEXT] += len(cells) - others.total()
        # The first word serves as an example of text, and has been counted.
        words = dict.fromkeys(islice(filter(_cells.is_word, cells), 1), 0)
        for cell, count in {**words, **others}.items():
            kind = _cells.classify(cell)
            self.counts[kind] += count
            if kind not in self.examples:
                self.examples[kind] = _Example(block.lines[cells.index(cell)], position, cell)

    @property
    def kind(self) -> Kind:
        present = self.counts.total() - self.counts[Cell.MISSING]
        if not present:
            return Kind.EMPTY
        if self.counts[Cell.LIST] * 2 >= present:
            return Kind.LIST
        numbers = present - self.counts[Cell.TEXT] - self.counts[Cell.LIST]
        if numbers * 2 >= present:
            return Kind.NUMBER
        return Kind.MIXED if numbers >= _LEAST_SHARE_OF_NUMBERS * present else Kind.TEXT


def read_table(source: Source, options: Options) -> Vectors:
    return _Table(source, options).read()


def _counts_rows(column: NDArray[np.float64]) -> bool:
    start = column[:1000]
    return len(start) > 2 and start[0] in (0, 1) and bool(np.all(np.diff(start) == 1))


class _Table:
    def __init__(self, source: Source, options: Options) -> None:
        self.source = source
        self.options = options
        self.text = DelimitedText(source, options)
        sample = self.text.sample()
        self.delimiter = options.delimiter or find_delimiter(sample)
        self.layout = find_layout(source, options, list(split(sample, self.delimiter)))
        self.columns = Columns(source, options, self.layout.names, self.layout.width)
        self.notes = [*self.text.notes, *self.layout.notes]
        self.census: dict[int, _Census] = {}
        self.list_lengths: dict[int, int] = {}
        self.empty_rows = 0

    def read(self) -> Vectors:
        choice = self.columns.choose(self._survey)
        for census in map(self.census.__getitem__, choice.positions):
            if choice.by_kind and census.kind is Kind.MIXED:
                text = census.examples.get(Cell.TEXT) or census.examples[Cell.LIST]
                raise self.source.error(
                    f"{self._show(text)}, and that column has some numbers but more text. Say "
                    f"what it is with {self.options.spell('columns')} or "
                    f"{self.options.spell('id_column')}"
                )
        mark = self.options.decimal or self._decimal_mark(choice.positions)
        collector = Collector(self.source, self.options)
        for block in self._blocks(second_pass=True):
            self._convert(collector, block, choice.positions, choice.id_position, mark)
        if self.empty_rows:
            self.notes.append(f"rows of nothing but delimiters, not counted: {self.empty_rows:,}")
        vectors = collector.finish(choice.names, [*choice.notes, *self.notes])
        if choice.by_kind and len(choice.positions) > 1 and _counts_rows(vectors.rows[:, 0]):
            doubt = (
                f"{self.columns.describe(choice.positions[0])} counts the rows, yet is part of the "
                f"vector; if it is an index, say so with {self.options.spell('id_column')}"
            )
            return replace(vectors, notes=(*vectors.notes, doubt))
        return vectors

    def _blocks(self, second_pass: bool) -> Iterator[_Block]:
        layout, size = self.layout, self.source.size
        first_line = layout.line + (layout.names is not None)
        self.empty_rows = 0
        found = False
        for piece in self.text.pieces(self.delimiter, layout.width, first_line):
            block = _Block(*piece, {}) if isinstance(piece, Grid) else self._tidy(piece)
            if block.lines:
                found = True
                yield block
            advance(second_pass * size + self.source.file.tell(), 2 * size)
        if not found:
            raise self.source.error(f"there are no rows below the header on line {layout.line}")

    def _tidy(self, records: list[Record]) -> _Block:
        width = self.layout.width
        lines: list[int] = []
        rows: list[list[str]] = []
        short: dict[int, str] = {}
        for line, cells in records:
            # In a table of one column, a quoted blank is a missing value and not a blank row.
            if is_blank(cells) and not (cells == [""] and width == 1):
                self.empty_rows += len(cells) > 1
                continue
            if len(cells) != width and (problem := self._fit(line, cells)):
                short[len(rows)] = problem
            lines.append(line)
            rows.append(cells)
        return _Block(lines, list(zip(*rows, strict=True)), short)

    def _fit(self, line: int, cells: list[str]) -> str | None:
        """Give `cells` the table's width, and say what is wrong if the row is to be skipped."""
        layout = self.layout
        too_long = not is_blank(cells[layout.width :])
        problem = None
        if too_long or len(cells) < layout.least_width:
            problem = (
                f"line {line:,} has {len(cells):,} {'cells' if len(cells) > 1 else 'cell'}, but "
                f"{'the header on ' if layout.names else ''}line {layout.line} has "
                f"{layout.width if too_long else layout.least_width:,}"
            )
            if too_long or not self.options.skip_incomplete:
                cause = (
                    f"A cell may hold an unquoted {self.delimiter!r}"
                    if too_long
                    else f"It reads {self.delimiter.join(cells)[:40]!r}; the file may be cut short"
                )
                raise self.source.error(f"rows of unequal length: {problem}. {cause}")
        cells[:] = cells[: layout.width] + [""] * (layout.width - len(cells))
        return problem

    def _survey(self, positions: Sequence[int]) -> list[Kind]:
        self.census = {position: _Census() for position in positions}
        for block in self._blocks(second_pass=False):
            for position, census in self.census.items():
                census.add(block, position)
        return [census.kind for census in self.census.values()]

    def _show(self, example: _Example) -> str:
        where = f"line {example.line:,}, {self.columns.describe(example.position)}"
        return f"{where} holds {example.cell.strip()[:40]!r}"

    def _decimal_mark(self, positions: list[int]) -> str:
        def first(kind: Cell) -> _Example | None:
            examples = (self.census[position].examples.get(kind) for position in positions)
            return min(filter(None, examples), default=None)

        show = self._show
        point, comma, ambiguous = first(Cell.POINT), first(Cell.COMMA), first(Cell.AMBIGUOUS)
        remedy = f"Name the decimal mark, '.' or ',', with {self.options.spell('decimal')}"
        if point and comma:
            raise self.source.error(
                f"decimal marks differ: {show(point)}, but {show(comma)}. Correct one. {remedy}"
            )
        if comma:
            self.notes.append("numbers have a decimal comma")
            return ","
        if point or not ambiguous:
            return "."
        # Every separator is followed by three digits. Commas between cells speak for a decimal
        # point, but semicolons are used under either mark.
        if self.delimiter == ";" or ("," in ambiguous.cell and self.delimiter != ","):
            readings = [_cells.number(ambiguous.cell, mark) for mark in _cells.MARKS]
            raise self.source.error(
                f"{show(ambiguous)}, which may mean {readings[0]:g} or {readings[1]:g}, and no "
                f"other cell settles it. {remedy}"
            )
        if "," in ambiguous.cell:
            self.notes.append(
                f"{show(ambiguous)}: commas in numbers were taken to separate thousands; "
                f"{self.options.spell('decimal')} can say otherwise"
            )
        return "."

    def _convert(
        self,
        collector: Collector,
        block: _Block,
        positions: list[int],
        id_position: int | None,
        mark: str,
    ) -> None:
        parts = [self._values(block, position, mark) for position in positions]

        def problem(row: int) -> str:
            if row in block.short:
                return block.short[row]
            good = [bool(np.isfinite(part[row]).all()) for part in parts]
            position = positions[good.index(False)]
            cell = block.columns[position][row].strip()
            where = f"line {block.lines[row]:,}, {self.columns.describe(position)}"
            if not cell:
                return f"{where} is empty"
            wanted = "list of numbers" if self.census[position].kind is Kind.LIST else "number"
            text = f"{where} holds {cell[:40]!r}, which is not a {wanted}"
            if collector.seen + row == 0 and _cells.classify(cell) is Cell.TEXT:
                text += f" (if that line is the header, say so with {self.options.spell('header')})"
            return text

        complete = np.ones(len(block.lines), bool)
        complete[list(block.short)] = False
        labels = None if id_position is None else list(map(str.strip, block.columns[id_position]))
        rows = np.hstack(parts or [np.empty((len(block.lines), 0))])
        collector.add(rows, labels, problem, complete)

    def _values(self, block: _Block, position: int, mark: str) -> NDArray[np.float64]:
        census = self.census[position]
        if mark in census.plain:
            return _cells.plain_numbers(block.columns[position], mark)[:, None]
        if census.kind is Kind.LIST:
            return self._lists(block, position)
        return _cells.numbers(block.columns[position], mark)[:, None]

    def _lists(self, block: _Block, position: int) -> NDArray[np.float64]:
        """A column with a whole vector in each cell."""
        if position not in self.list_lengths:
            first = self.census[position].examples[Cell.LIST]
            self.list_lengths[position] = len(_cells.list_items(first.cell))
        length = self.list_lengths[position]
        values = np.full((len(block.lines), length), np.nan)
        for row, cell in enumerate(block.columns[position]):
            items = _cells.list_items(cell)
            if items and len(items) != length:
                raise self.source.error(
                    f"rows of unequal length: line {block.lines[row]:,}, "
                    f"{self.columns.describe(position)} has {len(items):,} values, but earlier "
                    f"rows have {length:,}"
                )
            if items:
                values[row] = _cells.numbers(items, ".")
        return values
