"""Filters for each query: checks what users pass, and drops excluded ids from answers."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from surefoot._errors import BadTypeError, BadValueError
from surefoot._index.ids import LARGEST_ID, as_groups, as_ids, as_integers
from surefoot._protocols.search import Nearest
from surefoot._search.groups import NO_GROUP, GroupFilter
from surefoot._search.reductions import TopK, blank
from surefoot._util.arrays import Array, HostArray, beside, namespace, span, to_host

# Excluded rows are often not among the nearest, so a long list is first met with fewer spare ones.
_FIRST_SPARE, _GROWTH = 32, 8


class Filters(NamedTuple):
    """Each holds an entry for every query."""

    groups: GroupFilter | None = None
    exclude: HostArray | None = None
    """(queries, e) ids, padded with -1."""

    def of(self, some: slice | HostArray) -> "Filters":
        groups, exclude = self
        return Filters(
            groups and groups._replace(named=groups.named[some]),
            None if exclude is None else exclude[some],
        )


NO_FILTERS = Filters()


def as_filters(queries: int, in_group: Any, not_in_group: Any, exclude: Any) -> Filters:
    inside, outside = (
        None if value is None else as_groups(value, name, queries, "queries")
        for name, value in (("in_group", in_group), ("not_in_group", not_in_group))
    )
    groups = None if outside is None else GroupFilter(outside, False)
    if inside is not None:
        groups = GroupFilter(np.where(inside == outside, NO_GROUP, inside), True)
    return Filters(groups, None if exclude is None else _as_excluded(exclude, queries))


def _as_excluded(value: Any, queries: int) -> HostArray | None:
    if hasattr(value, "to_pylist"):
        value = value.to_pylist()
    elif getattr(value, "is_nested", False):
        value = value.unbind()
    if getattr(value, "ndim", 1) == 1:
        value = _padded(value)
    ids = as_integers(value, "exclude")
    if ids.ndim != 2 or len(ids) != queries:
        raise BadValueError(
            f"exclude must have a row of ids for each of the {queries} queries, padded with -1, "
            f"not shape {ids.shape}. For one id each, pass ids[:, None]; for ids that no query "
            "may have, use allow"
        )
    if not ids.size:
        return None
    for extreme in (int(ids.min()), int(ids.max())):
        if not -1 <= extreme <= LARGEST_ID:
            raise BadValueError(f"exclude must hold ids, or -1 as padding, not {extreme}")
    return ids.astype(np.int64)


def _padded(lists: Any) -> Any:
    """Collections of ids, of any lengths, as a matrix. Anything else is left as it is."""
    if isinstance(lists, str | bytes | dict) or not isinstance(lists, Collection):
        raise BadTypeError(f"exclude must hold ids for each query, not {type(lists).__name__}")
    listed = [isinstance(each, Collection) and getattr(each, "ndim", 1) for each in lists]
    if not any(listed):
        return lists
    if not all(listed):
        at = next(at for at, is_list in enumerate(listed) if not is_list)
        raise BadTypeError(f"exclude[{at}] is no list of ids; an empty list excludes nothing")
    rows = [as_ids(each, "exclude", lowest=-1) for each in lists]
    matrix = np.full((len(rows), max(map(len, rows), default=0)), -1)
    for padded, row in zip(matrix, rows, strict=True):
        padded[: len(row)] = row
    return matrix


def is_excluded(exclude: HostArray, owners: HostArray, ids: Array) -> Array:
    """Whether each id is in its owner's row of `exclude`: a binary search, where the ids are."""
    width = exclude.shape[1]
    ordered, places = beside(np.sort(exclude).ravel(), ids), beside(owners * width, ids)
    while width > 1:
        half = width // 2
        places, width = places + half * (ordered[places + half] <= ids), width - half
    return ordered[places] == ids


def nearest_not_excluded(
    search: Callable[[HostArray, int], Nearest], exclude: HostArray, k: int, pairs: int
) -> Nearest:
    """The best k that are not excluded are among the best k + e.

    `search(positions, k)` answers some of the queries, and is asked for at most `pairs` at once.
    """
    answers, counts = TopK(k).collector(len(exclude)), np.count_nonzero(exclude >= 0, axis=1)
    short, spare = np.arange(len(exclude)), max(k, _FIRST_SPARE)
    while len(short):
        wanted, still_short = k + min(spare, int(counts[short].max())), []
        size = max(1, pairs // wanted)
        for some in (short[start : start + size] for start in range(0, len(short), size)):
            found = search(some, wanted)
            best = _first_kept(found, exclude[span(some)], k)
            unsettled = to_host((best.ids[:, -1] < 0) & (found.ids[:, -1] >= 0))
            answers.keep(some, best, ~unsettled)
            still_short.append(some[unsettled])
        short, spare = np.concatenate(still_short), spare * _GROWTH
    return answers.result()


def _first_kept(found: Nearest, exclude: HostArray, k: int) -> Nearest:
    owners = np.arange(len(exclude))[:, None]
    kept = ~is_excluded(exclude, owners, found.ids)
    # The others all go to one more column, which is cut off.
    ranks = kept.cumsum(1)
    places = beside(owners, ranks), namespace(ranks).where(kept & (ranks <= k), ranks - 1, k)
    keys, ids = blank((len(exclude), k + 1), found.ids)
    keys[places], ids[places] = found
    return Nearest(keys[:, :k], ids[:, :k])
