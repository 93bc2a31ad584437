"""An index whose rows stay on a cluster's workers."""

import contextlib
import functools
from typing import Any, Self

import distributed

from surefoot._devices.selection import Wanted, check_names
from surefoot._errors import BadTypeError, DeviceUnavailableError
from surefoot._index import index
from surefoot._index.bits import BitWidth
from surefoot._index.segments import SegmentList
from surefoot._protocols.metrics import Metric
from surefoot._search.searcher import Workload
from surefoot._util.arrays import Array
from surefoot._util.validation import check_angles
from surefoot.dask._arrays import as_rows, is_lazy, packed
from surefoot.dask._cluster import ClusterFactory
from surefoot.dask._shard import Recipe
from surefoot.dask._workers import compute


class Index(index.Index):
    """A `surefoot.Index` whose rows stay on the workers' own devices between searches.

    It has the same methods and gives the same answers, as NumPy arrays; `add` takes Dask arrays
    too. If a worker retires or pauses, its rows move to another. If it dies, they are built again
    from the client's copy, or from the Dask array's graph, which must then give the same rows.

    data: a Dask array or DataFrame, or anything that `surefoot.Index` takes.
    device, memory_limit: as each worker is to understand them.
    client: a `distributed.Client`, or a scheduler's address. By default it is the current client;
        if there is none, a worker is started in this process.
    replicate: whether each worker holds all the rows and takes some of the queries, which scales
        better. By default it does if the rows take at most 512 MiB and fit with ease.
    """

    # An index that is loaded or unpickled skips `__init__`.
    _wanted_client: Any = None
    _client: Any = None
    _replicate: bool | None = None

    def __init__(
        self,
        data: Any,
        metric: str = "euclidean",
        device: Wanted = "auto",
        ids: Any = None,
        memory_limit: int | None = None,
        copy: bool = True,
        *,
        groups: Any = None,
        client: Any = None,
        replicate: bool | None = None,
    ) -> None:
        if replicate is not None and not isinstance(replicate, bool):
            raise BadTypeError(f"replicate must be True, False or None, not {replicate!r}")
        self._wanted_client, self._replicate = client, replicate
        check_names(device)
        try:
            super().__init__(data, metric, device, ids, memory_limit, copy, groups=groups)
        except BaseException:
            self._owned.close()
            raise

    @functools.cached_property
    def _owned(self) -> contextlib.ExitStack:
        """The client and the cluster, if this index opened them."""
        return contextlib.ExitStack()

    def _as_rows(self, value: Any, name: str, metric: Metric) -> Array:
        """Sines are taken on the client alone, since machines may round them differently."""
        self._client = self._client or connect(self._wanted_client, self._owned)
        rows = as_rows(value, name, self._client)
        if metric.on_sphere:
            rows = compute(self._client, rows) if is_lazy(rows) else rows
            check_angles(rows, name)
        return rows

    def _packed(self, width: BitWidth, rows: Array, name: str) -> Array:
        return packed(width, rows, name) if is_lazy(rows) else super()._packed(width, rows, name)

    def _new_segments(
        self, device: Wanted, data: Array, metric: Metric, workload: Workload
    ) -> SegmentList:
        check_names(device)
        client = self._client or connect(self._wanted_client, self._owned)
        self._client = client or _start_one(self._owned)
        factory = ClusterFactory(
            self._client, Recipe(metric.name, device, workload), self._replicate
        )
        return SegmentList(factory, metric, data.shape[1], workload)

    def close(self) -> None:
        """Free the workers' memory, and close the client if this index opened it."""
        super().close()
        self._owned.close()

    def __copy__(self) -> Self:
        """On the same cluster, which a pickle does not name."""
        twin = type(self).__new__(type(self))
        twin._wanted_client, twin._replicate = self._wanted_client, self._replicate
        twin.__setstate__(self.__getstate__())
        return twin


def connect(client: Any, owned: contextlib.ExitStack) -> Any:
    """The client that was given, one for an address, the current one, or None."""
    if isinstance(client, distributed.Client):
        return client
    if client is None:
        try:
            return distributed.get_client()
        except ValueError:
            return None
    if not isinstance(client, str | distributed.deploy.Cluster):
        raise BadTypeError(f"client must be a distributed.Client or an address, not {client!r}")
    try:
        return owned.enter_context(distributed.Client(client, set_as_default=False))
    except (OSError, ValueError) as error:
        raise DeviceUnavailableError(f"no Dask scheduler answers at {client}: {error}") from error


def _start_one(owned: contextlib.ExitStack) -> Any:
    """On loopback, and without taking the dashboard's port from a cluster of the user's."""
    private: dict[str, Any] = {"protocol": "tcp", "host": "127.0.0.1"}
    private |= {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    cluster = owned.enter_context(distributed.LocalCluster(n_workers=1, processes=False, **private))
    return owned.enter_context(distributed.Client(cluster, set_as_default=False))
