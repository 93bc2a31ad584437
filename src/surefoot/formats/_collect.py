"""Gathers blocks of rows into `Vectors`, leaving out incomplete rows when that was asked for."""

from collections.abc import Callable, Sequence
from itertools import chain, compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surefoot._errors import BadValueError
from surefoot.formats._options import Options
from surefoot.formats._source import Source
from surefoot.formats._vectors import Vectors


class NoRowsError(BadValueError):
    """A table is sound but gives no rows, which is no fault in one shard among others."""

    skipped = 0

    @classmethod
    def of(cls, source: Source, problem: str, skipped: int = 0) -> "NoRowsError":
        error = cls(f"{source.name}: {problem}")
        error.skipped = skipped
        return error


class Collector:
    """Takes rows in which a reader has marked every value that it could not read as NaN."""

    def __init__(self, source: Source, options: Options) -> None:
        self._source = source
        self._options = options
        self._spool = options.spool()
        # Tuples of text are invisible to the garbage collector, which would rescan a long list.
        self._labels: list[tuple[str, ...]] = []
        self._complete: list[NDArray[np.bool_]] = []
        self._first_problem = ""
        self.seen = 0

    def add(
        self,
        rows: NDArray[Any],
        labels: Sequence[str] | None,
        problem: Callable[[int], str],
        complete: NDArray[np.bool_] | None = None,
    ) -> None:
        """Add a block. `problem(i)` says what is wrong with its row i, and where in the file."""
        finite = np.isfinite(rows).all(axis=1)
        complete = finite if complete is None else complete & finite
        if not complete.all():
            self._first_problem = self._first_problem or problem(int(complete.argmin()))
            if not self._options.skip_incomplete:
                raise self._source.error(f"{self._first_problem}. {self._remedy()}")
            rows = rows[complete]
        self._keep(rows, labels, complete)

    def _remedy(self) -> str:
        if self._options.role == "answers":  # No option applies to these.
            return "Write -1 where there is no answer"
        return (
            f"Correct it, choose other columns with {self._options.spell('columns')}, or leave "
            f"such rows out with {self._options.spell('skip_incomplete')}"
        )

    def add_complete(self, rows: NDArray[Any], labels: Sequence[str] | None) -> None:
        """Add a block that is known to have nothing wrong with it."""
        self._keep(rows, labels, np.ones(len(rows), bool))

    def _keep(
        self, rows: NDArray[Any], labels: Sequence[str] | None, complete: NDArray[np.bool_]
    ) -> None:
        self._spool.append(rows)
        if labels is not None:
            self._labels.append(tuple(compress(labels, complete.tolist())))
        self._complete.append(complete)
        self.seen += len(complete)

    def finish(self, columns: tuple[str, ...] | None, notes: Sequence[str]) -> Vectors:
        skipped = self.seen - self._spool.count
        if skipped and not self._spool.count:
            problem = f"every row is incomplete. First: {self._first_problem}"
            raise NoRowsError.of(self._source, problem, skipped)
        ids, left_out = None, np.empty(0, np.int64)
        if skipped:
            complete = np.concatenate(self._complete)
            ids, left_out = np.flatnonzero(complete), np.flatnonzero(~complete)
            note = (
                f"skipped {skipped:,} of {self.seen:,} rows as incomplete; the others keep their "
                f"row numbers. First: {self._first_problem}"
            )
            notes = [*notes, note]
        labels = tuple(chain.from_iterable(self._labels)) if self._labels else None
        return Vectors(self._spool.finish(), ids, labels, columns, None, left_out, tuple(notes))
