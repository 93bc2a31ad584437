"""CSV, TSV and other delimited text, as people really save it.

No decision rests on the first rows alone. In general the file is read twice: once to learn what
each column holds and which decimal mark is in use, and once to convert. A table of plain numbers
is read once, on the decisions that its first block gives, as long as the rest agrees with them.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from surefoot._errors import BadValueError
from surefoot._util.progress import advance
from surefoot.formats import _cells, _values
from surefoot.formats._blocks import Block, Grid, SplitRows
from surefoot.formats._cells import Cell
from surefoot.formats._collect import Collector, NoRowsError
from surefoot.formats._columns import VECTOR_KINDS, Choice, Columns, Kind
from surefoot.formats._layout import find_delimiter, find_layout
from surefoot.formats._options import Options
from surefoot.formats._profile import ColumnProfile, Example
from surefoot.formats._records import DelimitedText, Record, is_blank, split
from surefoot.formats._source import Source
from surefoot.formats._spreadsheets import ends_with_sums, serial_dates, without_totals
from surefoot.formats._vectors import Vectors


class Cells(Protocol):
    """Where a table's cells come from."""

    notes: list[str]

    def pieces(self, delimiter: str, width: int, first_line: int) -> Iterator[Grid | list[Record]]:
        """The rows from `first_line` on."""


def read_table(source: Source, options: Options) -> Vectors:
    text = DelimitedText(source, options)
    sample = text.sample()
    delimiter = options.delimiter or find_delimiter(sample)
    return read_cells(source, options, text, delimiter, list(split(sample, delimiter)))


def read_cells(
    source: Source, options: Options, cells: Cells, delimiter: str, sample: list[Record]
) -> Vectors:
    table = _Table(source, options, cells, delimiter, sample)
    return table.read_in_one_pass() or table.read_in_two_passes()


def _counts_rows(column: NDArray[np.float64]) -> bool:
    start = column[:1000]
    return len(start) > 2 and start[0] in (0, 1) and bool(np.all(np.diff(start) == 1))


def _count(block: Block, profiles: list[ColumnProfile]) -> None:
    columns = block.cells([profile.position for profile in profiles])
    for profile, cells in zip(profiles, columns, strict=True):
        profile.add(block.lines, cells)


def _labels(block: Block, choice: Choice) -> list[str] | None:
    if choice.id_position is None:
        return None
    return list(map(str.strip, block.cells([choice.id_position])[0]))


class _Table:
    def __init__(
        self, source: Source, options: Options, text: Cells, delimiter: str, sample: list[Record]
    ) -> None:
        self.source = source
        self.options = options
        self.text = text
        self.delimiter = delimiter
        self.layout = find_layout(source, options, sample)
        # Commas between cells speak for a decimal point.
        self.between_commas = delimiter == "," and self.layout.width > 1
        self.vectors: dict[int, _values.VectorColumn] = {}
        self.columns = Columns(source, options, self.layout.names, self.layout.width)
        self.profiles: dict[int, ColumnProfile] = {}
        self.empty_rows = 0
        self.last_block: Block | None = None

    def read_in_one_pass(self) -> Vectors | None:
        """What `read_in_two_passes` would give, or None at the first sign that it might not be."""
        blocks = self._blocks()
        try:
            first = next(blocks)
            choice = self._choose([first])
            mark, notes = self._decimal_mark(choice.positions)
        except BadValueError:
            return None
        settled = self.options.decimal or self.between_commas or mark == ","
        settled = settled or self._first(Cell.POINT, choice.positions) is not None
        left_out = [ColumnProfile(position) for position in self.profiles.keys() - choice.positions]
        collector = Collector(self.source, self.options)
        for block in chain([first], blocks):
            rows = block.plain_numbers(choice.positions, mark)
            # Until the mark is settled, a later 1.234 may be ambiguous.
            if rows is None or (not settled and block.has_point(choice.positions)):
                return None
            collector.add_complete(rows, _labels(block, choice))
            _count(block, left_out)
        if any(profile.kind is not self.profiles[profile.position].kind for profile in left_out):
            return None
        return self._finish(collector, choice, notes)

    def read_in_two_passes(self) -> Vectors:
        choice = self._choose(self._blocks(passes=2))
        mark, notes = self._decimal_mark(choice.positions)
        collector = Collector(self.source, self.options)
        lists = [it for it in choice.positions if self.profiles[it].kind in VECTOR_KINDS]
        self.vectors = {position: _values.VectorColumn(self.source) for position in lists}
        for block in self._blocks(passes=2, done=1):
            rows = None if lists else block.plain_numbers(choice.positions, mark)
            if rows is None:
                self._convert(collector, block, choice, mark)
            else:
                collector.add_complete(rows, _labels(block, choice))
        return self._finish(collector, choice, notes)

    def _finish(self, collector: Collector, choice: Choice, mark_notes: list[str]) -> Vectors:
        notes = [*choice.notes, *self.text.notes, *self.layout.notes, *mark_notes]
        if self.empty_rows:
            notes.append(f"rows of nothing but delimiters, not counted: {self.empty_rows:,}")
        vectors = choice.in_order(collector.finish(choice.names, notes))
        if choice.by_kind and (name := serial_dates(vectors)):
            raise self.source.error(
                f"column {name!r} seems to hold dates as counts of days, which may or may not "
                f"belong to the vector. Name the columns with {self.options.spell('columns')}"
            )
        others = sorted(set(range(self.layout.width)).difference(choice.positions))
        if self.last_block and choice.positions and others:
            texts = [column[-1] for column in self.last_block.cells(others)]
            line = self.last_block.lines[-1]
            rest = without_totals(self.source, vectors, line, texts)
            if rest is vectors and choice.by_kind and ends_with_sums(vectors):
                raise self.source.error(
                    f"line {line:,} is the sum of the rows above. Delete it if it is a total, or "
                    f"keep it by naming the columns with {self.options.spell('columns')}"
                )
            vectors = rest
        if choice.by_kind and len(choice.positions) > 1 and _counts_rows(vectors.rows[:, 0]):
            doubt = (
                f"{self.columns.describe(choice.positions[0])} counts the rows, yet is part of the "
                f"vector; if it is an index, say so with {self.options.spell('id_column')}"
            )
            return replace(vectors, notes=(*vectors.notes, doubt))
        return vectors

    def _blocks(self, passes: int = 1, done: int = 0) -> Iterator[Block]:
        """Every row, at least one to a block. For progress, `done` of `passes` came before."""
        layout, size = self.layout, self.source.size
        first_line = layout.line + (layout.names is not None)
        self.empty_rows = 0
        for piece in self.text.pieces(self.delimiter, layout.width, first_line):
            block = piece if isinstance(piece, Grid) else self._tidy(piece)
            if block.lines:
                self._check_for_header(block)
                self.last_block = block
                yield block
            advance(done * size + self.source.file.tell(), passes * size)
        if self.last_block is None:
            problem = f"there are no rows below the header on line {layout.line}"
            raise NoRowsError.of(self.source, problem)

    def _check_for_header(self, block: Block) -> None:
        """Where tables were appended, a header of numbers would pass for a row."""
        names = self.layout.names
        if not names or _cells.number(names[-1], ".") is None:
            return
        last = block.cells([len(names) - 1])[0]
        if names[-1] not in last:
            return
        rows = [list(row) for row in zip(*block.cells(range(len(names))), strict=True)]
        may_be_a_row = names[0].isdigit() and any(row[-1].isdigit() for row in rows if row != names)
        if names in rows and not may_be_a_row:
            raise self.source.error(
                f"line {block.lines[rows.index(names)]:,} repeats the header, as where tables were "
                "appended. Delete it, or keep each table in a file of its own and give the folder"
            )

    def _tidy(self, records: list[Record]) -> SplitRows:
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
        return SplitRows(lines, list(zip(*rows, strict=True)), short)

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
                cause = self._cause_of_length(line, cells)
                raise self.source.error(f"rows of unequal length: {problem}. {cause}")
        cells[:] = cells[: layout.width] + [""] * (layout.width - len(cells))
        return problem

    def _cause_of_length(self, line: int, cells: list[str]) -> str:
        layout = self.layout
        if len(cells) < layout.width:
            return f"It reads {self.delimiter.join(cells)[:40]!r}; the file may be cut short"
        cause = f"A cell may hold an unquoted {self.delimiter!r}"
        if layout.names and (line, len(cells)) == (layout.line + 1, layout.width + 1):
            cause += ", or the header may lack a name for the first column, as R writes it"
        return cause

    def _choose(self, blocks: Iterable[Block]) -> Choice:
        """Choose columns by what these blocks hold, which is left in `self.profiles`."""

        def kinds_of(positions: Sequence[int]) -> list[Kind]:
            profiles = list(map(ColumnProfile, positions))
            for block in blocks:
                _count(block, profiles)
            self.profiles = dict(zip(positions, profiles, strict=True))
            return [profile.kind for profile in profiles]

        choice = self.columns.choose(kinds_of)
        for position in choice.positions:
            profile = self.profiles[position]
            if choice.by_kind and profile.kind is Kind.MIXED:
                kinds = (Cell.TEXT, Cell.LIST, Cell.VECTOR_LIKE, Cell.FRAGMENT)
                text = next(filter(None, map(profile.examples.get, kinds)))
                raise self.columns.mixed(self._show(text))
        return choice

    def _first(self, kind: Cell, positions: list[int]) -> Example | None:
        examples = (self.profiles[position].examples.get(kind) for position in positions)
        return min(filter(None, examples), default=None)

    def _where(self, line: int, position: int) -> str:
        return f"line {line:,}, {self.columns.describe(position)}"

    def _show(self, example: Example) -> str:
        return f"{self._where(example.line, example.position)} holds {example.cell.strip()[:40]!r}"

    def _decimal_mark(self, positions: list[int]) -> tuple[str, list[str]]:
        """The mark of these columns, and notes on what was assumed."""
        if self.options.decimal:
            return self.options.decimal, []
        point, comma, ambiguous = (
            self._first(kind, positions) for kind in (Cell.POINT, Cell.COMMA, Cell.AMBIGUOUS)
        )
        option = self.options.spell("decimal")
        remedy = f"Name the decimal mark, '.' or ',', with {option}"
        if point and comma:
            raise self.source.error(
                f"decimal marks differ: {self._show(point)}, but {self._show(comma)}. "
                f"Correct one. {remedy}"
            )
        if comma and self.delimiter == "," and comma.cell.strip().startswith("("):
            raise self.source.error(
                f"{self._show(comma)}, which may be a pair or a negative number. Write a vector in "
                f"square brackets, or say that the comma is a decimal mark with {option}"
            )
        if self.options.marks is not None:
            example = comma or (None if point else ambiguous)
            self.options.marks[self.source.name] = example and (bool(comma), self._show(example))
        if comma:
            return ",", ["numbers have a decimal comma"]
        if point or not ambiguous:
            return ".", []
        # Every separator is followed by three digits.
        if self.delimiter == ";" or (
            self.delimiter != "," if "," in ambiguous.cell else self._may_be_thousands(positions)
        ):
            readings = [_cells.number(ambiguous.cell, mark) for mark in _cells.MARKS]
            raise self.source.error(
                f"{self._show(ambiguous)}, which may mean {readings[0]:g} or {readings[1]:g}, and "
                f"no other cell settles it. {remedy}"
            )
        if "," in ambiguous.cell:
            return ".", [
                f"{self._show(ambiguous)}: commas in numbers were taken to separate thousands; "
                f"{option} can say otherwise"
            ]
        return ".", []

    def _may_be_thousands(self, positions: list[int]) -> bool:
        """A program that writes three decimals writes 980.000, and seldom only zeros last."""
        profiles = [self.profiles[position] for position in positions]
        grouped = [it for it in profiles if Cell.AMBIGUOUS in it.examples]
        return not self.between_commas and (
            any(it.has_small_whole for it in grouped)
            or (
                any(it.has_small_whole for it in profiles)
                and not any(it.has_third_decimal for it in grouped)
            )
        )

    def _convert(self, collector: Collector, block: Block, choice: Choice, mark: str) -> None:
        """Add a block that holds more than plain numbers."""
        columns = block.cells(choice.positions)
        parts = [
            self._values(block.lines, position, cells, mark)
            for position, cells in zip(choice.positions, columns, strict=True)
        ]

        def problem(row: int) -> str:
            if row in block.short:
                return block.short[row]
            at = next(at for at, part in enumerate(parts) if not np.isfinite(part[row]).all())
            position, cell = choice.positions[at], columns[at][row].strip()
            fault = _values.fault(cell, position in self.vectors)
            text = f"{self._where(block.lines[row], position)} {fault}"
            if collector.seen + row == 0 and _cells.classify(cell) is Cell.TEXT:
                text += f" (if that line is the header, say so with {self.options.spell('header')})"
            return text

        complete = np.ones(len(block.lines), bool)
        complete[list(block.short)] = False
        rows = np.hstack(parts or [np.empty((len(block.lines), 0))])
        collector.add(rows, _labels(block, choice), problem, complete)

    def _values(
        self, lines: Sequence[int], position: int, cells: Sequence[str], mark: str
    ) -> NDArray[np.float64]:
        """One column as a matrix, which is wide if each cell holds a whole vector."""
        if position not in self.vectors:
            return _cells.numbers(cells, mark)[:, None]
        return self.vectors[position].matrix(cells, lambda row: self._where(lines[row], position))
