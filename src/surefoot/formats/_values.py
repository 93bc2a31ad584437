"""Cells as Python values, which is how JSON and Arrow's less regular columns give them."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surefoot.formats import _cells
from surefoot.formats._cells import Cell
from surefoot.formats._lists import list_items
from surefoot.formats._source import Source

_NUMBERS = {bool, int, float, Decimal}
_VECTORS = (Cell.LIST, Cell.VECTOR_LIKE)
# A sparse vector's size is only a promise, for which memory is taken.
_LONGEST_SPARSE = 1 << 20
_WKT = re.compile(r"(?i)(?:SRID=\d+;)?(?:MULTI)?(?:POINT|LINESTRING|POLYGON)[ ZM]*\(")


def count_cells(values: Sequence[Any]) -> Counter[Cell]:
    if set(map(type, values)) <= _NUMBERS:
        return Counter({Cell.NUMBER: len(values)})
    if _cells.are_short_vectors(values):
        return Counter({Cell.VECTOR_LIKE: len(values)})
    return Counter(map(classify, values))


def classify(value: Any) -> Cell:
    if type(value) in _NUMBERS:
        return Cell.NUMBER
    if isinstance(value, str):
        return Cell.TEXT if _cells.is_word(value) else _cells.classify(value)
    if value is None or value == []:
        return Cell.MISSING
    if is_spark_vector(value):
        return Cell.LIST
    if isinstance(value, dict):
        items = list(value.values())
        coordinates = len(items) > 1 and all(type(item) is float for item in items)
        holds_vector = any(classify(item) in _VECTORS for item in items)
        return Cell.VECTOR_LIKE if coordinates or holds_vector else Cell.TEXT
    if not isinstance(value, list | tuple):
        return Cell.TEXT
    if value and type(value[0]) in _NUMBERS:
        return Cell.LIST
    kinds = set(map(classify, value))
    if len(value) == 1 and kinds == {Cell.LIST} and isinstance(value[0], list):
        return Cell.LIST
    if kinds.intersection(_VECTORS) or (isinstance(value, tuple) and type(value[-1]) is float):
        return Cell.VECTOR_LIKE
    if len(value) > 1 and _are_records_of_numbers(value):
        return Cell.VECTOR_LIKE
    # Whole numbers in quotes are more often codes.
    numeric = Cell.POINT in kinds or Cell.AMBIGUOUS in kinds or value[0] is None
    return (
        Cell.LIST if numeric and Cell.TEXT not in kinds and kinds != {Cell.MISSING} else Cell.TEXT
    )


def _are_records_of_numbers(items: Sequence[Any]) -> bool:
    """As in MongoDB's [{"$numberDouble": "0.5"}, ...]. Whole numbers alone are more often codes."""
    if not all(isinstance(item, dict) for item in items):
        return False
    fields = [field for item in items for field in item.values()]
    kinds, fractions = set(map(classify, fields)), {Cell.POINT, Cell.AMBIGUOUS}
    return kinds <= {Cell.NUMBER, *fractions} and (
        bool(kinds & fractions) or float in map(type, fields)
    )


def is_spark_vector(value: Any) -> bool:
    """Spark ML keeps a vector as a record: dense if `type` is 1, and sparse if it is 0."""
    return (
        isinstance(value, dict)
        and {"type", "values"} <= value.keys() <= {"type", "size", "indices", "values"}
        and value["type"] in (0, 1)
    )


def as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    # JSON can hold half of a surrogate pair, which no output could.
    return "" if value is None else str(value).encode(errors="backslashreplace").decode()


def as_numbers(values: Sequence[Any], decimal: str | None) -> NDArray[np.float64]:
    """With NaN for each that is not a number."""
    if set(map(type, values)) <= {bool, float}:
        return np.array(values, np.float64)
    return np.array([_as_number(value, decimal) for value in values], np.float64)


def _as_number(value: Any, decimal: str | None) -> float | None:
    if isinstance(value, str):
        doubtful = not decimal and "," in value and _cells.classify(value) is Cell.AMBIGUOUS
        return None if doubtful else _cells.number(value, decimal or ".")
    try:
        return float(value) if type(value) in _NUMBERS else None
    except OverflowError:
        return None


def as_vector(value: Any) -> NDArray[np.float64] | None:
    """None if it is missing, or no vector that can be read."""
    if isinstance(value, str):
        items = list_items(value)
        return _cells.numbers(items, ".") if items else None
    if is_spark_vector(value):
        return as_vector(value["values"]) if value["type"] else _dense(value)
    if isinstance(value, dict):
        inside = [item for item in value.values() if classify(item) in _VECTORS]
        sparse = "indices" in value or len(inside) > 1
        return None if sparse else as_vector(inside[0] if inside else list(value.values()))
    if not isinstance(value, list) or not value:
        return None
    if len(value) == 1 and isinstance(value[0], list | dict):
        return as_vector(value[0])
    return as_numbers(value, None)


def _dense(sparse: dict[str, Any]) -> NDArray[np.float64] | None:
    size, indices, values = (sparse.get(key) for key in ("size", "indices", "values"))
    if not (
        isinstance(size, int)
        and 0 < size <= _LONGEST_SPARSE
        and isinstance(indices, list)
        and isinstance(values, list)
        and len(indices) == len(values)
        and all(isinstance(index, int) and 0 <= index < size for index in indices)
    ):
        return None
    vector = np.zeros(size)
    vector[indices] = as_numbers(values, None)
    return vector


class VectorColumn:
    """A column with a whole vector in each cell, taken a block at a time."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._length = 0

    def matrix(self, values: Sequence[Any], where: Callable[[int], str]) -> NDArray[np.float64]:
        """A cell that cannot be read gives a row of NaN. `where(i)` is the place of cell i."""
        vectors = list(map(as_vector, values))
        self._length = self._length or next((len(it) for it in vectors if it is not None), 0)
        rows = np.full((len(values), self._length or 1), np.nan)
        for row, vector in enumerate(vectors):
            if vector is None:
                continue
            if len(vector) != self._length:
                raise self._source.error(
                    f"rows of unequal length: {where(row)} has {len(vector):,} values, but "
                    f"earlier rows have {self._length:,}"
                )
            rows[row] = vector
        return rows


def fault(value: Any, vector: bool) -> str:
    """What is wrong with a cell that gave NaN, to follow its place."""
    shown = value.strip() if isinstance(value, str) else value
    if shown is None or shown == "":
        return "is empty"
    if isinstance(shown, str) and _WKT.match(shown):
        return (
            f"holds {shown[:40]!r}, which is WKT and is not read; a point needs its latitude (y) "
            "and longitude (x) in two columns"
        )
    shown = repr(shown[:40]) if isinstance(shown, str) else repr(shown)[:40]
    return f"holds {shown}, which is not a {'list of numbers' if vector else 'number'}"
