"""Checks the ids and filters that users pass."""

from typing import Any

import numpy as np

from surefoot._arrays import HostArray, to_host
from surefoot._errors import BadTypeError, BadValueError
from surefoot._inputs import as_array

LARGEST_ID = 2**63 - 1


def _as_vector(value: Any, name: str) -> HostArray:
    if isinstance(value, set | frozenset):
        value = list(value)
    array = np.atleast_1d(to_host(as_array(value, name)))
    if array.ndim != 1:
        raise BadValueError(f"{name} must have one axis, not shape {array.shape}")
    return array


def as_ids(value: Any, name: str) -> HostArray:
    """A new int64 array of non-negative ids."""
    array = _as_vector(value, name)
    if len(array):
        if array.dtype.kind not in "iu":
            raise BadTypeError(f"{name} must be integers, not {array.dtype}")
        for extreme in (int(array.min()), int(array.max())):
            if not 0 <= extreme <= LARGEST_ID:
                raise BadValueError(f"{name} must lie between 0 and 2**63 - 1, but holds {extreme}")
    return array.astype(np.int64)


def as_new_ids(value: Any, rows: int) -> HostArray:
    ids = as_ids(value, "ids")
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
