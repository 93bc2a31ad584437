"""Parquet and Arrow (Feather) tables, with a column of lists or with columns of numbers."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surefoot._util.arrays import release_pages
from surefoot._util.progress import advance
from surefoot.formats import _values
from surefoot.formats._cells import Cell
from surefoot.formats._collect import Collector, NoRowsError
from surefoot.formats._columns import VECTOR_KINDS, Columns, Kind, is_named_vector
from surefoot.formats._optional import require
from surefoot.formats._options import Options
from surefoot.formats._profile import kind_of
from surefoot.formats._source import Source
from surefoot.formats._spool import block_rows
from surefoot.formats._vectors import Vectors

# The length of a list is unknown until one is read, so a batch is sized for long ones.
_ASSUMED_LIST_LENGTH = 1024
# How many values tell what a column of text or of records holds.
_SAMPLE_ROWS = 128
_LONGEST_DIGEST = 64

# Goes through the file: batches of about so many rows, with at least these columns.
Batches = Callable[[int, list[str]], Iterable[Any]]


def read_arrow(source: Source, options: Options) -> Vectors:
    parquet = source.bytes_at(0, 4) == b"PAR1" or source.suffix == ".parquet"
    name = "Parquet" if parquet else "Arrow"
    pa = require("pyarrow", name)
    mapped = source.map(0, np.uint8, (source.size,))
    content = pa.py_buffer(mapped)

    def open_file() -> Any:
        if parquet:
            return require("pyarrow.parquet", name).ParquetFile(pa.BufferReader(content))
        whole = source.bytes_at(0, 6) == b"ARROW1"
        return (pa.ipc.open_file if whole else pa.ipc.open_stream)(pa.BufferReader(content))

    def batches(step: int, columns: list[str]) -> Iterator[Any]:
        if parquet:
            found = file.iter_batches(step, columns=columns, use_threads=False)
        elif hasattr(file, "get_batch"):
            found = map(file.get_batch, range(file.num_record_batches))
        else:
            found = open_file()
        read = 0
        for batch in found:
            # Offsets are read straight from the file, and a damaged one would crash the process.
            for column in columns:
                batch.column(column).validate(full=True)
            for start in range(0, len(batch), step):
                yield batch.slice(start, step)
            read += batch.nbytes
            if options.memory_bytes and read > options.memory_bytes:
                release_pages(mapped)
                read = 0

    try:
        file = open_file()
        if not (file.metadata.num_rows if parquet else any(map(len, batches(1, [])))):
            raise NoRowsError.of(source, "the table has no rows")
        schema = file.schema_arrow if parquet else file.schema
        parts = _by_field(pa, schema, batches) if options.coordinates else (schema, batches)
        table = _Table(pa, source, options, *parts)
        return table.read(file.metadata.num_rows if parquet else None)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if getattr(error, "errno", None):  # The disk's fault, not the file's.
            raise
        if isinstance(error, MemoryError):
            raise source.error(
                f"a part of the {name} file is damaged, or too large for memory ({error})"
            ) from error
        raise source.error(f"the {name} file is cut short or damaged ({error})") from error


def _by_field(pa: Any, schema: Any, batches: Batches) -> tuple[Any, Batches]:
    """With records' fields as columns like `place.lat`, since their names give their order."""

    def fields(name: str, column: Any) -> Iterator[tuple[str, Any]]:
        column = getattr(column, "storage", column)
        # Spark's vector is a record too.
        if pa.types.is_struct(column.type) and column.type.get_field_index("indices") < 0:
            for field, child in zip(column.type, column.flatten(), strict=True):
                yield from fields(f"{name}.{field.name}", child)
        else:
            yield name, column

    leaves = [
        (field.name, name, column.type)
        for field in schema
        for name, column in fields(field.name, pa.nulls(0, field.type))
    ]

    def flat_batches(step: int, columns: list[str]) -> Iterator[Any]:
        parents = list(dict.fromkeys(parent for parent, name, _ in leaves if name in columns))
        for batch in batches(step, parents):
            yield pa.RecordBatch.from_pydict(
                dict(pair for name in parents for pair in fields(name, batch.column(name)))
            )

    return pa.schema([leaf[1:] for leaf in leaves], schema.metadata), flat_batches


class _Table:
    def __init__(
        self, pa: Any, source: Source, options: Options, schema: Any, batches: Batches
    ) -> None:
        self.pa = pa
        self.source = source
        self.options = options
        self.schema = schema
        self.batches = batches
        self.names: list[str] = schema.names
        if len(set(self.names)) < len(self.names):
            raise source.error("two columns have the same name")
        self.kinds = [self._kind(field.type) for field in schema]
        # Those whose type does not say enough go by way of Python's values.
        self.irregular = {at for at, kind in enumerate(self.kinds) if kind is Kind.TEXT}
        for name in (schema.pandas_metadata or {}).get("index_columns", ()):
            if name in self.names and self.kinds[self.names.index(name)] is Kind.NUMBER:
                self.kinds[self.names.index(name)] = Kind.IDENTIFIER
        self.columns = Columns(source, options, self.names, len(self.names))
        self.digits: list[int] = []
        self.choice = self.columns.choose(self._kinds_of)
        for position in self.choice.positions:
            if self.kinds[position] is Kind.TEXT and position not in self.digits:
                raise source.error(
                    f"{self.columns.describe(position)} holds {schema[position].type}, not numbers"
                )
        as_text = [it for it in self.choice.positions if it in self.irregular]
        if self.choice.by_kind and 0 < len(as_text) < len(self.choice.positions):
            raise source.error(
                f"{self.columns.describe(as_text[0])} holds numbers as text, so it may or may not "
                f"belong to the vector. Name the columns with {options.spell('columns')}"
            )
        lists = [it for it in self.choice.positions if self.kinds[it] in VECTOR_KINDS]
        self.vectors = {position: _values.VectorColumn(source) for position in lists}
        self.lengths: dict[int, int] = {}

    def _kind(self, arrow_type: Any) -> Kind:
        types = self.pa.types
        arrow_type = getattr(arrow_type, "storage_type", arrow_type)
        if types.is_dictionary(arrow_type):
            return Kind.NUMBER if self._kind(arrow_type.value_type) is Kind.NUMBER else Kind.TEXT
        listed = (types.is_list, types.is_large_list, types.is_fixed_size_list)
        if any(test(arrow_type) for test in listed):
            return Kind.LIST if self._kind(arrow_type.value_type) is Kind.NUMBER else Kind.TEXT
        numbers = (types.is_integer, types.is_floating, types.is_decimal, types.is_boolean)
        return Kind.NUMBER if any(test(arrow_type) for test in numbers) else Kind.TEXT

    def _kinds_of(self, positions: Sequence[int]) -> list[Kind]:
        samples = self._samples([it for it in positions if it in self.irregular])
        fractions = False
        for position, values in samples.items():
            counts = _values.count_cells(values)
            kind = kind_of(counts)
            if values and isinstance(values[0], bytes):
                one_size = len(set(map(len, values))) == 1 and len(values[0]) > _LONGEST_DIGEST
                named = is_named_vector(self.names[position])
                kind = Kind.VECTOR_LIKE if one_size or named else Kind.TEXT
            elif kind is Kind.NUMBER and isinstance(values[0], str):
                if counts[Cell.POINT] or counts[Cell.COMMA] or counts[Cell.AMBIGUOUS]:
                    fractions = True
                else:
                    self.digits.append(position)
            self.kinds[position] = Kind.TEXT if kind in (Kind.MIXED, Kind.FRAGMENT) else kind
        # Whole numbers in a column of text are codes, unless the table keeps numbers as text.
        for position in () if fractions else self.digits:
            self.kinds[position] = Kind.TEXT
        return [self.kinds[position] for position in positions]

    def _holds_only_times(self, arrow_type: Any) -> bool:
        """Times but no fractions. Those are no vector, and Python cannot represent them all."""
        nested = "timestamp[" in str(arrow_type) and not re.search("float|double", str(arrow_type))
        return nested or bool(self.pa.types.is_temporal(arrow_type))

    def _samples(self, positions: list[int]) -> dict[int, list[Any]]:
        """The first values of each of these columns that are not null."""
        wanting = [it for it in positions if not self._holds_only_times(self.schema[it].type)]
        samples: dict[int, list[Any]] = {position: [] for position in wanting}
        names = [self.names[position] for position in wanting]
        for batch in self.batches(_SAMPLE_ROWS, names) if wanting else ():
            for position in wanting:
                if (column := batch.column(self.names[position])).null_count < len(column):
                    samples[position] = [it for it in column.to_pylist() if it is not None]
            if not (wanting := [position for position in wanting if not samples[position]]):
                break
        return samples

    def read(self, total: int | None) -> Vectors:
        needed = [self.names[position] for position in self.choice.wanted]
        step = block_rows(len(needed) + _ASSUMED_LIST_LENGTH * len(self.vectors))
        collector = Collector(self.source, self.options)
        for batch in self.batches(step, needed):
            self._add(collector, batch)
            if total:
                advance(collector.seen, total)
        if not collector.seen:
            raise self.source.error("the table is damaged: it promises rows, but holds none")
        return self.choice.in_order(collector.finish(self.choice.names, self.choice.notes))

    def _where(self, position: int, row: int) -> str:
        return f"row {row:,} (counting from 0), {self.columns.describe(position)}"

    def _add(self, collector: Collector, batch: Any) -> None:
        first = collector.seen
        parts = [self._part(batch, position, first) for position in self.choice.positions]

        def problem(row: int) -> str:
            at = next(at for at, (_, good) in enumerate(parts) if not good[row])
            position = self.choice.positions[at]
            fault = "holds a missing value, NaN or infinity"
            if position in self.irregular:
                cell = batch.column(self.names[position])[row].as_py()
                fault = _values.fault(cell, position in self.vectors)
            return f"{self._where(position, first + row)} {fault}"

        labels = None
        if self.choice.id_position is not None:
            cells = batch.column(self.names[self.choice.id_position]).to_pylist()
            labels = list(map(_values.as_text, cells))
        rows = np.hstack([values for values, _ in parts] or [np.empty((len(batch), 0))])
        complete = np.ones(len(batch), bool)
        for _, good in parts:
            complete &= good
        collector.add(rows, labels, problem, complete)

    def _part(self, batch: Any, position: int, first: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """One column's values as a matrix, and which of its rows are complete."""
        column = batch.column(self.names[position])
        column = getattr(column, "storage", column)
        if position in self.irregular:
            cells = column.to_pylist()
            if position in self.vectors:
                vectors = self.vectors[position]
                values = vectors.matrix(cells, lambda row: self._where(position, first + row))
            else:
                values = _values.as_numbers(cells, self.options.decimal)[:, None]
            return values, np.asarray(np.isfinite(values).all(axis=1))
        if self.kinds[position] is not Kind.LIST:
            values, good = self._numbers(column)
            return values[:, None], good
        lengths = np.asarray(column.value_lengths().fill_null(0))
        filled = lengths > 0
        if filled.any():
            self.lengths.setdefault(position, int(lengths[filled][0]))
        length = self.lengths.get(position, 0)
        if len(wrong := np.flatnonzero(filled & (lengths != length))):
            row = wrong[0]
            raise self.source.error(
                f"rows of unequal length: {self._where(position, first + row)} has "
                f"{lengths[row]:,} values, but earlier rows have {length:,}"
            )
        flat, flat_good = self._numbers(column.flatten())
        shape = (int(filled.sum()), length)
        values = np.zeros((len(column), length), flat.dtype)
        values[filled] = flat.reshape(shape)
        good = filled.copy()
        good[filled] = flat_good.reshape(shape).all(axis=1)
        return values, good

    def _numbers(self, array: Any) -> tuple[NDArray[Any], NDArray[Any]]:
        """A flat array's values in a dtype that nulls do not change, and which are usable."""
        if self.pa.types.is_dictionary(array.type):
            array = array.dictionary_decode()
        if self.pa.types.is_decimal(array.type):
            # Arrow's direct cast rounds twice, and so misses the nearest float64.
            array = array.cast(self.pa.string()).cast(self.pa.float64())
        present = array.is_valid().to_numpy(zero_copy_only=False)
        stored = array.drop_null().to_numpy(zero_copy_only=False)
        values = np.zeros(len(array), stored.dtype)
        values[present] = stored
        return values, present & np.isfinite(values)
