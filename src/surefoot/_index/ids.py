"""Checks the ids, groups and masks that users pass."""

import numbers
from collections.abc import Set, ValuesView
from typing import Any

import numpy as np

from surefoot._errors import BadTypeError, BadValueError
from surefoot._util.arrays import HostArray, to_host
from surefoot._util.failures import warn
from surefoot._util.validation import as_array

LARGEST_ID = 2**63 - 1


def _as_exact(value: Any, name: str) -> HostArray:
    """A host array, with Python's integers and booleans as they are."""
    if isinstance(value, Set | ValuesView):
        value = list(value)
    array = to_host(as_array(value, name))
    if array.dtype == np.float64 and getattr(value, "dtype", None) != np.float64 and array.size:
        return _from_objects(np.array(value, object), name)  # `as_array` may have rounded them
    return array


def _as_vector(value: Any, name: str) -> HostArray:
    array = np.atleast_1d(_as_exact(value, name))
    if array.ndim != 1:
        raise BadValueError(f"{name} must have one axis, not shape {array.shape}")
    return array


def _from_objects(items: HostArray, name: str) -> HostArray:
    if all(isinstance(item, bool | np.bool_) for item in items.flat):
        return items.astype(bool)
    for item in items.flat:
        if isinstance(item, bool) or not isinstance(item, numbers.Integral):
            raise BadTypeError(f"{name} must be integers, not {type(item).__name__} such as {item}")
        if abs(int(item)) > LARGEST_ID:
            raise BadValueError(f"{name} must not go beyond 2**63 - 1, but holds {item}")
    return items.astype(np.int64)


def as_integers(value: Any, name: str) -> HostArray:
    """Of any shape and integer dtype."""
    array = _as_exact(value, name)
    if array.size and array.dtype.kind not in "iu":
        raise BadTypeError(f"{name} must be integers, not {array.dtype}")
    return array


def as_ids(value: Any, name: str, lowest: int = 0) -> HostArray:
    """A new int64 array of ids."""
    array = as_integers(_as_vector(value, name), name)
    for extreme in (int(array.min()), int(array.max())) if len(array) else ():
        if not lowest <= extreme <= LARGEST_ID:
            span = f"{'-2**63 + 1' if lowest == -LARGEST_ID else lowest} and 2**63 - 1"
            raise BadValueError(f"{name} must lie between {span}, but holds {extreme}")
    return array.astype(np.int64)


def as_groups(value: Any, name: str, count: int, what: str) -> HostArray:
    """A new int64 array, with a group for each of `count` rows or queries, or one for all."""
    if count != 1 and (isinstance(value, numbers.Integral) or getattr(value, "ndim", None) == 0):
        return np.repeat(as_groups(value, name, 1, what), count)
    if isinstance(value, set | frozenset):
        raise BadTypeError(f"{name} must hold one group for each of the {what}, so not a set")
    try:
        array = _as_vector(value, name)
        groups = as_ids(array.view(np.uint8) if array.dtype == bool else array, name, -LARGEST_ID)
    except BadTypeError as error:
        advice = "other labels need one dict from label to number, for all rows and queries"
        raise BadTypeError(f"{error}; groups are integers, and {advice}") from None
    if len(groups) != count:
        raise BadValueError(
            f"{name} has {len(groups)} entries, but there are {count} {what}; "
            "give one group for each, or a single number for all"
        )
    return groups


def as_new_ids(value: Any, rows: int) -> HostArray:
    ids = as_ids(value, "ids")
    if isinstance(value, set | frozenset) and len(value) > 1:
        warn("ids is a set, which has no order, so any row may get any id; pass a list")
    if len(ids) != rows:
        raise BadValueError(f"there are {len(ids)} ids for {rows} rows")
    ordered = np.sort(ids)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    if len(repeated):
        raise BadValueError(f"ids must be unique, but {repeated[0]} appears more than once")
    return ids


def as_filter(value: Any) -> HostArray:
    """A boolean mask indexed by id, or an array of ids."""
    array = _as_vector(value, "allow")
    return array if array.dtype == bool else as_ids(array, "allow")
