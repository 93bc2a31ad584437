"""A short path for very many queries that each want the nearest of few rows."""

import secrets
from typing import cast

from surefoot._errors import DeviceFaultError, OutOfMemoryError
from surefoot._protocols.backend import CompileError
from surefoot._protocols.search import FewRowsStore, Nearest, Store
from surefoot._search.stats import Stats
from surefoot._util.arrays import Array
from surefoot._util.failures import warn

FEWEST_QUERIES = 1 << 14
_CHECKED_QUERIES = 16


class FewRowsPath:
    """It has no canaries, so some of its answers, other ones each time, are found again."""

    def __init__(self, store: Store) -> None:
        self._store, self._compiles = cast(FewRowsStore, store), True

    def nearest(self, queries: Array) -> tuple[Nearest, Stats] | None:
        """None leaves the queries to the ordinary search. Raises DeviceFaultError."""
        count = queries.shape[0]
        if count < FEWEST_QUERIES or not self._compiles:
            return None
        try:
            if not (found := self._store.nearest_of_few(queries)):
                return None
        except CompileError as error:
            self._compiles = False
            warn(f"the scan for few rows is not used, as {error}; searches stay exact")
            return None
        except OutOfMemoryError:
            return None  # the ordinary search takes the queries in batches
        start = secrets.randbelow(max(1, count - _CHECKED_QUERIES + 1))
        some = slice(start, start + _CHECKED_QUERIES)
        (keys, ids), expected = found[0], self._store.compare_nearest(queries[some], None, 1)
        if not ((keys[some] == expected.keys) & (ids[some] == expected.ids)).all():
            raise DeviceFaultError("a query was given the wrong row")
        return found[0], Stats({found[1]: count})
