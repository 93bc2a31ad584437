"""Joins shards into one table, a shard at a time, and refuses those that do not belong together."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surefoot._errors import BadValueError
from surefoot._util.arrays import release_pages
from surefoot._util.progress import advance, listening
from surefoot.formats._collect import NoRowsError
from surefoot.formats._columns import NoSuchColumnError, simplify
from surefoot.formats._detect import Reader, is_index
from surefoot.formats._folders import Shards, partition_of
from surefoot.formats._options import Options
from surefoot.formats._source import Source, open_source
from surefoot.formats._spool import block_rows
from surefoot.formats._vectors import Vectors

_MOST_NOTES = 8


def read_shards(shards: Shards, options: Options, read_file: Reader) -> Vectors:
    paths = shards.paths
    keys = {simplify(key): key for key in partition_of(paths[0])}
    key = keys.get(simplify(str(options.id_column))) if options.id_column is not None else None
    each = replace(options, id_column=None) if key else options
    if len(paths) == 1 and not key:  # so that a matrix stays mapped
        with open_source(paths[0]) as source:
            vectors = read_file(source, each)
        return replace(vectors, notes=(f"using {paths[0]}", *vectors.notes))
    table, each = _Joined(options), replace(each, marks={})
    for done, path in enumerate(paths):
        advance(done, len(paths))
        with open_source(path) as source, listening(lambda done, total: None):
            try:
                table.add(source, partial(read_file, source, each), key)
            except NoSuchColumnError as error:
                if named := [it for it in options.columns or () if simplify(str(it)) in keys]:
                    problem = f"{named[0]!r} names a partition, which cannot be part of the vector"
                    raise shards.error(problem) from error
                raise
    _check_one_mark(shards, each)
    if table.first is None:
        raise shards.error(f"no shard has a complete row. {table.why_empty}")
    notes = [f"using {len(paths):,} files, from {paths[0]} to {paths[-1]}"]
    used = (key, *(table.first[1].columns or ()))
    if others := [name for name in keys.values() if name not in used]:
        notes.append(f"left out {', '.join(others)} (a partition)")
    return table.finish(notes)


def _check_one_mark(shards: Shards, options: Options) -> None:
    """Alone, a shard takes "1,234" for 1234, which another's decimal commas put in doubt."""
    marks = reversed((options.marks or {}).items())
    cells = {mark[0]: f"{name}, {mark[1]}" for name, mark in marks if mark}
    if len(cells) > 1:
        raise shards.error(
            f"{cells[True]}, with a decimal comma, but {cells[False]}, which may have either mark. "
            f"Name the decimal mark, '.' or ',', with {options.spell('decimal')}"
        )


class _Joined:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.first: tuple[str, Vectors] | None = None
        self.why_empty = ""
        self._spool = options.spool()
        self._seen = 0
        self._labels: list[tuple[str, ...]] = []
        self._skipped: list[NDArray[np.int64]] = []
        # An index's ids are its own, and other shards' rows are numbered on from shard to shard.
        self._ids: list[NDArray[np.int64]] = []
        self._has_own_ids = False
        self._notes: dict[str, str] = {}

    def add(self, source: Source, read: Callable[[], Vectors], key: str | None) -> None:
        try:
            shard = read()
        except NoRowsError as error:
            self.why_empty = self.why_empty or str(error)
            self._pass(error.skipped, np.arange(error.skipped))
            return
        count = len(shard.rows)
        if key is not None:
            shard = replace(shard, labels=(partition_of(source.name).get(key, ""),) * count)
        if count:
            self._append(shard.rows, self._column_order(source, shard))
            self._labels.append(shard.labels or ())
        if is_index(source):
            numbers = np.delete(np.arange(count + len(shard.skipped)), shard.skipped)
            self._ids.append(numbers if shard.ids is None else shard.ids)
            self._has_own_ids |= not np.array_equal(self._ids[-1], numbers)
        for note in shard.notes:
            self._notes.setdefault(note, source.name)
        self._pass(count + len(shard.skipped), shard.skipped)

    def _pass(self, count: int, skipped: NDArray[np.int64]) -> None:
        self._skipped.append(self._seen + skipped)
        self._seen += count

    def _append(self, rows: NDArray[Any], order: slice | list[int]) -> None:
        step = block_rows(rows.shape[1])
        for start in range(0, len(rows), step):
            self._spool.append(rows[start : start + step, order])
            release_pages(rows[start : start + step])

    def _column_order(self, source: Source, shard: Vectors) -> slice | list[int]:
        """How to put the shard's columns in the first shard's order. Raises if it is unlike it."""
        if self.first is None:
            rows = np.empty((0, shard.rows.shape[1]))
            self.first = source.name, replace(shard, rows=rows, ids=None)
        name, first = self.first
        width, wanted = shard.rows.shape[1], first.rows.shape[1]

        def unlike(this: str, that: str) -> BadValueError:
            return source.error(f"this shard has {this}, but {name} has {that}")

        ours, theirs = ([simplify(name) for name in it.columns or ()] for it in (shard, first))
        if sorted(ours) != sorted(theirs):
            error = unlike(*map(_columns, (shard, first)))
            if not (ours and theirs):
                raise error
            raise BadValueError(f"{error}. Name those to use with {self.options.spell('columns')}")
        if width != wanted:
            raise unlike(f"{width:,} dimensions", f"{wanted:,}")
        if shard.metric != first.metric:
            raise unlike(f"the metric {shard.metric}", str(first.metric))
        if (shard.labels is None) != (first.labels is None):
            raise unlike(*("no names" if it.labels is None else "names" for it in (shard, first)))
        if ours == theirs:
            return slice(None)
        if not len(set(ours)) == len(ours) == width:
            raise unlike(*map(_columns, (shard, first)))
        return list(map({name: at for at, name in enumerate(ours)}.__getitem__, theirs))

    def finish(self, notes: list[str]) -> Vectors:
        assert self.first is not None
        first_name, first = self.first
        skipped, ids = np.concatenate(self._skipped), None
        if self._has_own_ids:
            ids = np.concatenate(self._ids)
        elif len(skipped):
            ids = np.delete(np.arange(self._seen), skipped)
        told = [it if name == first_name else f"{name}: {it}" for it, name in self._notes.items()]
        notes += told[:_MOST_NOTES]
        if len(told) > _MOST_NOTES:
            notes.append(f"and {len(told) - _MOST_NOTES:,} more notes on other shards")
        if len(skipped):
            notes.append(f"skipped {len(skipped):,} of {self._seen:,} rows of all the shards")
        labels = None if first.labels is None else tuple(chain.from_iterable(self._labels))
        rows = self._spool.finish()
        return Vectors(rows, ids, labels, first.columns, first.metric, skipped, tuple(notes))


def _columns(vectors: Vectors) -> str:
    if not vectors.columns:
        return "no column names"
    more = f" and {len(vectors.columns) - 8:,} more" if len(vectors.columns) > 8 else ""
    return f"the columns {', '.join(vectors.columns[:8])}{more}"
