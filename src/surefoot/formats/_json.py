"""JSON Lines, whose rows are arrays or records, and a JSON document that is a list of such rows.

The file is read twice: once to learn what each field holds, and once to convert.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from surefoot._util.progress import advance
from surefoot.formats import _values
from surefoot.formats._cells import Cell
from surefoot.formats._collect import Collector, NoRowsError
from surefoot.formats._columns import VECTOR_KINDS, Choice, Columns, Kind
from surefoot.formats._options import Options
from surefoot.formats._profile import kind_of
from surefoot.formats._source import Source
from surefoot.formats._text import Text
from surefoot.formats._vectors import Vectors

SUFFIXES = (".json", ".jsonl", ".ndjson")

# How much is parsed at a time, which bounds the memory that values take as objects.
BLOCK_CHARACTERS = 1 << 20
_MOST_RARE_FIELDS = 1000
_REWRITE = 'Write a record to a line, as pandas does with to_json(orient="records", lines=True)'


class _Block(NamedTuple):
    numbers: list[int]  # Of each row's line from 1, or of its item in a document.
    columns: dict[str | int, Sequence[Any]]  # By a record's field, or an array's position.


def read_json(source: Source, options: Options) -> Vectors:
    try:
        return _Rows(source, options).read()
    except RecursionError:
        raise source.error("the JSON is nested too deeply") from None


def _is_list_of_rows(value: Any) -> bool:
    listed = isinstance(value, list) and len(value) > 1
    return listed and all(isinstance(row, list | dict) for row in value)


def _fields(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """With nested records' fields under names such as `metadata.title`."""
    for key, value in record.items():
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict):
            value = value[0]
        if isinstance(value, dict) and not _values.is_spark_vector(value):
            yield from _fields(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


class _Rows:
    def __init__(self, source: Source, options: Options) -> None:
        self.source = source
        self.options = options
        self.text = Text(source, options)
        self.document = self._document()
        self.unit = "line" if self.document is None else "item"

    def _parse(self, text: str, line: int) -> Any:
        try:
            return json.loads(text)
        except ValueError as error:
            line += getattr(error, "lineno", 1) - 1
            raise self.source.error(
                f"the JSON is cut short or damaged: line {line:,}, character "
                f"{getattr(error, 'colno', 1):,} ({getattr(error, 'msg', error)})"
            ) from error

    def _document(self) -> list[Any] | None:
        """The rows, unless there is one to a line."""
        with self.text.opened() as text:
            lines = (line.strip() for line in text if not line.isspace())
            first, second = next(lines, ""), next(lines, "")
        if not first:
            raise NoRowsError.of(self.source, "the file has nothing but blank lines")
        if second and first.endswith(("]", "}")):
            return None
        with self.text.opened() as text:
            value = self._parse(text.read(), 1)
        if isinstance(value, list) and all(isinstance(row, list | dict) for row in value):
            return value
        if isinstance(value, dict) and all(isinstance(it, dict) for it in value.values()):
            raise self.source.error(
                f"this JSON is one object of objects, which may be rows or columns. {_REWRITE}"
            )
        if isinstance(value, dict) and value.keys() == {"columns", "index", "data"}:
            raise self.source.error(f'this JSON is as pandas\' orient="split" has it. {_REWRITE}')
        if isinstance(value, dict) and Cell.LIST not in map(_values.classify, value.values()):
            # No record, but a wrapper around the rows, as {"data": [...], "usage": {...}} is.
            inside = [it for it in value.values() if _is_list_of_rows(it)]
            if len(inside) == 1 and "columns" not in value:
                return list(inside[0])
            if inside:
                raise self.source.error(f"this JSON is one object of several parts. {_REWRITE}")
        return [value]

    def _pieces(self) -> Iterator[list[tuple[int, Any]]]:
        if self.document is not None:
            yield list(enumerate(self.document, 1))
            return
        with self.text.opened() as text:
            done = 0
            while lines := text.readlines(BLOCK_CHARACTERS):
                filled = ((at, it) for at, it in enumerate(lines, done + 1) if not it.isspace())
                yield [(at, self._parse(line.rstrip(), at)) for at, line in filled]
                done += len(lines)

    def _blocks(self, passes_done: int) -> Iterator[_Block]:
        first = None
        for piece in filter(None, self._pieces()):
            first = first or piece[0]
            for row in piece:
                self._check_shape(row, first)
            columns: dict[str | int, Sequence[Any]]
            if isinstance(first[1], list):
                columns = dict(enumerate(zip(*(row for _, row in piece), strict=True)))
            else:
                columns = self._by_field([dict(_fields(row)) for _, row in piece])
            yield _Block([number for number, _ in piece], columns)
            size = self.source.size
            advance(passes_done * size + self.source.file.tell(), 2 * size)
        if first is None:
            raise NoRowsError.of(self.source, "the list has no rows")

    def _by_field(self, records: list[dict[str, Any]]) -> dict[str | int, Sequence[Any]]:
        names = dict.fromkeys(chain.from_iterable(records))
        if len(names) > _MOST_RARE_FIELDS + 2 * max(map(len, records)):
            raise self.source.error(
                f"the records have {len(names):,} different fields or more, so their keys seem to "
                "be data, as in a sparse vector. Write each vector as an array"
            )
        return {name: [record.get(name) for record in records] for name in names}

    def _check_shape(self, row: tuple[int, Any], first: tuple[int, Any]) -> None:
        (number, value), (first_number, like) = row, first
        if type(value) is not type(like) or not isinstance(value, list | dict):
            raise self.source.error(
                f"{self.unit} {number:,} holds {json.dumps(value)[:40]}, but the rows must be all "
                "arrays or all records"
            )
        if isinstance(value, list) and len(value) != len(like):
            raise self.source.error(
                f"rows of unequal length: {self.unit} {number:,} has {len(value):,} values, but "
                f"{self.unit} {first_number:,} has {len(like):,}"
            )

    def read(self) -> Vectors:
        counts: defaultdict[str | int, Counter[Cell]] = defaultdict(Counter)
        for block in self._blocks(0):
            for key, values in block.columns.items():
                counts[key] += _values.count_cells(values)
        if not counts:
            raise self.source.error("every row is empty")
        keys, kinds = list(counts), list(map(kind_of, counts.values()))
        lists = [it[Cell.LIST] for it in counts.values()]
        if len(lists) > 1 and set(lists) == {1} and not (self.options.columns or self.options.data):
            raise self.source.error(
                f"each of {len(keys):,} keys, such as {keys[0]!r}, has a list of its own, which "
                'may be a row or a column. Write a line like {"name": "a", "vector": [0.1, 0.2]} '
                "for each row"
            )
        names = [_values.as_text(key) for key in keys] if isinstance(keys[0], str) else None
        columns = Columns(self.source, self.options, names, len(keys))
        choice = columns.choose(lambda these: [kinds[it] for it in these])
        for position in choice.positions:
            if choice.by_kind and kinds[position] is Kind.MIXED:
                raise columns.mixed(f"{columns.describe(position)} holds text")
        vectors = {
            position: _values.VectorColumn(self.source)
            for position in choice.positions
            if kinds[position] in VECTOR_KINDS
        }
        collector = Collector(self.source, self.options)
        for block in self._blocks(1):
            absent = [None] * len(block.numbers)
            cells = {at: block.columns.get(keys[at], absent) for at in choice.wanted}
            self._add(collector, block.numbers, cells, columns, choice, vectors)
        return choice.in_order(collector.finish(choice.names, [*choice.notes, *self.text.notes]))

    def _add(
        self,
        collector: Collector,
        numbers: list[int],
        cells: dict[int, Sequence[Any]],
        columns: Columns,
        choice: Choice,
        vectors: dict[int, _values.VectorColumn],
    ) -> None:
        def where(position: int, row: int) -> str:
            return f"{self.unit} {numbers[row]:,}, {columns.describe(position)}"

        parts = {
            at: vectors[at].matrix(cells[at], partial(where, at))
            if at in vectors
            else _values.as_numbers(cells[at], self.options.decimal)[:, None]
            for at in choice.positions
        }

        def problem(row: int) -> str:
            at = next(at for at, part in parts.items() if not np.isfinite(part[row]).all())
            cell = cells[at][row]
            text = f"{where(at, row)} {_values.fault(cell, at in vectors)}"
            if _values.classify(cell) in (Cell.COMMA, Cell.AMBIGUOUS):
                text += f" unless {self.options.spell('decimal')} names its decimal mark"
            return text

        labels = None
        if choice.id_position is not None:
            labels = list(map(_values.as_text, cells[choice.id_position]))
        collector.add(
            np.hstack([*parts.values()] or [np.empty((len(numbers), 0))]), labels, problem
        )
