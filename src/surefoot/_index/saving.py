"""Between a table and the index file."""

from collections.abc import Iterable
from typing import IO, NamedTuple

import numpy as np

from surefoot._arrays import HostArray, to_host
from surefoot._index.table import Table
from surefoot._storage import write_index
from surefoot._storage.labels import Labels

_VALUES_PER_BLOCK = 1 << 23


class KnownLabels(NamedTuple):
    """The labels of the file that an index came from, kept so that saving again loses nothing."""

    ids: HostArray
    labels: Labels

    def of(self, ids: HostArray) -> Labels:
        """An id that had no label gets its own digits."""
        if np.array_equal(ids, self.ids):
            return self.labels
        known = dict(zip(self.ids.tolist(), self.labels.decode(), strict=True))
        return Labels.pack([known.get(id_, str(id_)) for id_ in ids.tolist()], len(ids))


def write_table(
    file: IO[bytes], table: Table, labels: Iterable[str] | None, known: KnownLabels | None
) -> None:
    """Write the table as it is at one moment. Other threads may go on changing it."""
    snapshot = table.snapshot()
    kept = [part.ids_at(part.positions(alive)) for part, alive in snapshot.parts]
    ids = np.concatenate([np.empty(0, np.int64), *kept])
    # NumPy's promotions leave every value reading as the same float64.
    dtypes = [to_host(part.rows(np.arange(1))).dtype for part, _ in snapshot.parts]
    packed = None if labels is None else Labels.pack(labels, len(ids))
    if labels is None and known is not None:
        packed = known.of(ids)
    write_index(
        file,
        (to_host(rows) for rows, _ in snapshot.blocks(max(1, _VALUES_PER_BLOCK // table.dims))),
        dtype=np.result_type(*dtypes or [np.dtype(np.float32)]),
        dims=table.dims,
        ids=ids,
        metric=table.metric.name,
        next_id=snapshot.next_id,
        labels=packed,
    )
