"""The files of `surefoot.Index.save`."""

import numpy as np

from surefoot._index.file import read_index
from surefoot.formats._options import Options
from surefoot.formats._source import Source
from surefoot.formats._vectors import Vectors


def read_saved_index(source: Source, options: Options) -> Vectors:
    index = read_index(source.name, source.file)
    counting = np.array_equal(index.ids, np.arange(len(index.ids)))
    rows = index.width.as_given(index.rows) if index.width else index.rows
    ids = None if counting else index.ids
    notes = () if index.groups is None else ("its rows have groups, which are not used here",)
    return Vectors(
        rows,
        ids,
        index.labels,
        metric=index.metric,
        notes=notes,
        groups=index.groups,
        _next_id=index.next_id,
    )
