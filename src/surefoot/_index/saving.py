"""Writes an index's segments to its file."""

from collections.abc import Iterable
from typing import IO

import numpy as np

from surefoot._index.file import write_index
from surefoot._index.labels import LabelSet
from surefoot._index.packed_labels import Labels
from surefoot._index.segments import SegmentList
from surefoot._util.arrays import to_host

_VALUES_PER_BLOCK = 1 << 23


def write_segments(
    file: IO[bytes], segments: SegmentList, labels: Iterable[str] | None
) -> LabelSet | None:
    """Write the rows as they are at one moment, and return the labels that the file has.

    Other threads may go on changing them.
    """
    with segments.writing:
        snapshot, label_set = segments.snapshot, segments.labels.current
        ids = snapshot.ids()
        if labels is not None:
            label_set = segments.labels.new_set(ids, Labels.pack(labels, len(ids)))
        packed = None if label_set is None else label_set.of(ids)
    # NumPy's promotions leave every value reading as the same float64.
    dtypes = [to_host(entry.rows(np.arange(1))).dtype for entry in snapshot.entries]
    if segments.width:
        dtypes = [np.dtype(np.uint8)]
    write_index(
        file,
        (to_host(rows) for rows, _ in snapshot.blocks(max(1, _VALUES_PER_BLOCK // segments.dims))),
        dtype=np.result_type(*dtypes or [np.dtype(np.float32)]),
        dims=segments.dims,
        ids=ids,
        metric=segments.metric.name,
        next_id=snapshot.next_id,
        labels=packed,
        groups=snapshot.groups(),
        width=segments.width,
    )
    return label_set
