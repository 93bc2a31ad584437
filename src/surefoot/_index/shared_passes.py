"""Lets small searches from several threads share one pass over the rows.

A pass for a few queries is limited by reading the rows, so more queries ride along for little.
Those that arrive during one pass make up the next. A lone search waits for nothing, but where
searches have just overlapped, the next pass waits a moment for their threads to come back.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from surefoot._errors import BadValueError
from surefoot._index.results import SearchResult
from surefoot._util.arrays import HostArray
from surefoot._util.locks import Lock

MOST_QUERIES = 8
"""In one call. With more, the products take longer than reading the rows."""
# The wait for returning threads, as a share of the last pass's time, and at most.
_WAIT_SHARE, _LONGEST_WAIT = 0.5, 0.002


class _Call(NamedTuple):
    queries: HostArray
    k: int
    started: float


class _Pass:
    def __init__(self) -> None:
        self.calls: list[_Call] = []
        self.results: list[SearchResult] = []
        """One for each call, or none if the pass failed."""
        self.running = Lock()


class _Turn:
    """Held while a pass runs. Passes of one kind take turns."""

    def __init__(self) -> None:
        self.lock = Lock()
        self.expected, self.deadline = 0, 0.0
        """How many calls the next pass waits for, and until when."""


class SharedPasses:
    """For one index. The first call to join a pass runs it, on its own thread.

    Locks are held only by `with`, so neither Ctrl-C nor a fork leaves a thread waiting. If a pass
    fails, each of its calls searches alone, and so gets the answer or the error that is its own.
    """

    def __init__(self) -> None:
        self._joining = Lock()
        self._open: dict[Hashable, _Pass] = {}
        self._turns: defaultdict[Hashable, _Turn] = defaultdict(_Turn)

    def search(
        self, queries: HostArray, k: int, search: Callable[[HostArray, int], SearchResult]
    ) -> SearchResult:
        """What `search(queries, k)` returns. Queries are a matrix of the index's width."""
        kind, mine = (queries.dtype, k.bit_length()), _Pass()
        with mine.running:
            with self._joining:
                joined, turn = self._open.setdefault(kind, mine), self._turns[kind]
                place = len(joined.calls)
                joined.calls.append(_Call(queries, k, time.perf_counter()))
            if joined is mine:
                with turn.lock:
                    while len(mine.calls) < turn.expected and time.perf_counter() < turn.deadline:
                        time.sleep(0)
                    self._close(kind, mine)
                    started, alone = time.perf_counter(), len(mine.calls) == 1
                    mine.results = [search(queries, k)] if alone else _together(mine.calls, search)
                    ended, following = time.perf_counter(), self._open.get(kind)
                    turn.expected = len(mine.calls) + (len(following.calls) if following else 0)
                    turn.deadline = ended + min(_WAIT_SHARE * (ended - started), _LONGEST_WAIT)
        with joined.running:
            self._close(kind, joined)  # its first call may have been interrupted before its turn
        return joined.results[place] if joined.results else search(queries, k)

    def _close(self, kind: Hashable, closing: _Pass) -> None:
        with self._joining:
            if self._open.get(kind) is closing:
                del self._open[kind]


def _together(
    calls: list[_Call], search: Callable[[HostArray, int], SearchResult]
) -> list[SearchResult]:
    try:
        found = search(
            np.concatenate([call.queries for call in calls]), max(call.k for call in calls)
        )
    except BadValueError:
        return []
    results, start = [], 0
    for queries, k, started in calls:
        arrays = tuple(array[start : start + len(queries), :k].copy() for array in found)
        retried, seconds = min(found.report.retried, len(queries)), time.perf_counter() - started
        report = replace(found.report, seconds=seconds, retried=retried)
        results.append(SearchResult(arrays, report))
        start += len(queries)
    return results
