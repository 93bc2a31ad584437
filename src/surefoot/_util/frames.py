"""What pandas, polars and Arrow tables know of their columns, which an array of them forgets."""

import re
from collections.abc import Iterable
from typing import Any

from surefoot._errors import BadTypeError, BadValueError

_POLARS_TIMES = re.compile(r"(?:(?:List|Array)\()*(?:Date|Time|Duration)")


def column_names(value: Any) -> tuple[str, ...] | None:
    """None unless it is a table whose columns are all named by text."""
    if not hasattr(type(value), "columns"):
        return None
    names = value.column_names if hasattr(type(value), "column_names") else value.columns
    named = isinstance(names, Iterable) and all(isinstance(name, str) for name in names)
    return tuple(names) if named else None


def check_column_order(value: Any, name: str, wanted: tuple[str, ...] | None) -> None:
    """Refuse a table that has the data's columns in another order."""
    names = wanted and column_names(value)
    if wanted and names and names != wanted and sorted(names) == sorted(wanted):
        at = next(at for at in range(len(names)) if names[at] != wanted[at])
        raise BadValueError(
            f"{name} have the data's columns in another order: column {at} is {names[at]!r}, but "
            f"the data's is {wanted[at]!r}. Select them in the data's order, or pass "
            f"{name}.to_numpy() to match them by position"
        )


def check_no_times(value: Any, name: str) -> None:
    """polars turns dates and times beside numbers into counts, in a unit that nobody chose."""
    if type(value).__module__.startswith("polars.") and hasattr(value, "to_numpy"):
        types = value.schema if hasattr(value, "columns") else {value.name: value.dtype}
        for column, dtype in types.items():
            if _POLARS_TIMES.match(str(dtype)):
                raise BadTypeError(
                    f"{name} must hold real numbers, but column {column!r} holds {dtype}"
                )
