"""Graphs of neighbours, with the arguments and conventions of PyTorch Geometric."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot._devices.selection import Wanted
from surefoot._errors import BadValueError
from surefoot._index.index import index_for
from surefoot._protocols.batches import Batch
from surefoot._util.arrays import to_host
from surefoot._util.eager import eager
from surefoot._util.validation import as_array, as_float
from surefoot.torch._knn import (
    as_count,
    check_batch,
    check_tensor,
    first_rows,
    problems_of,
    search_rows,
)
from surefoot.torch._registration import device_string, one_by_one, register

# Up to so many, finding the nearest and dropping the far ones is quicker than a radius search.
_MOST_NEAREST = 128
_FLOWS = ("source_to_target", "target_to_source")


def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
    *,
    device: Wanted = "auto",
) -> Tensor:
    """(2, edges): an edge to each point from each of its k nearest, or from all if there are fewer.

    Row 0 holds the neighbours, nearest first, and row 1 the points, in order.

    batch: the number of each point's cloud, ascending. No edge joins two clouds.
    loop: whether a point counts among its own k nearest.
    flow: "target_to_source" swaps the two rows.
    num_workers, batch_size: accepted, and not needed.
    """
    metric = "cosine" if cosine else "euclidean"
    return _graph(x, batch, as_count(k, "k"), None, loop, flow, metric, device)


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int | None = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
    *,
    device: Wanted = "auto",
) -> Tensor:
    """As `knn_graph`, with the neighbours at a distance below r. One at exactly r is left out.

    max_num_neighbors: a point that has more keeps the nearest. None keeps all.
    """
    r = r.item() if isinstance(r, Tensor) and not r.ndim else r
    r = r if type(r) is float else as_float(r, "r")
    if not r >= 0:
        raise BadValueError(f"r must be a distance, not {r}")
    most = None if max_num_neighbors is None else as_count(max_num_neighbors, "max_num_neighbors")
    return _graph(x, batch, most, r, loop, flow, "euclidean", device)


def _graph(
    x: Tensor,
    batch: Tensor | None,
    k: int | None,
    r: float | None,
    loop: bool,
    flow: str,
    metric: str,
    device: Wanted,
) -> Tensor:
    check_tensor(x, "x")
    x = x[:, None] if x.ndim == 1 else x
    if x.ndim != 2 or not x.shape[1]:
        raise BadValueError(
            f"x must have shape (points, dimensions), not {tuple(x.shape)}; clouds follow one "
            "another, and batch says which points are whose"
        )
    if batch is not None:
        check_batch(batch, "batch", x)
    if flow not in _FLOWS:
        raise BadValueError(f"flow must be {_FLOWS[0]!r} or {_FLOWS[1]!r}, not {flow!r}")
    edges: Tensor = _operator(x.detach(), batch, k, r, bool(loop), metric, device_string(device))
    return edges if flow == _FLOWS[0] else edges.flip(0)


@eager
def _edges(
    x: Tensor,
    batch: Tensor | None,
    k: int | None,
    r: float | None,
    loop: bool,
    metric: str,
    device: str,
) -> Tensor:
    clouds = problems_of(x, None, batch, None)
    others = clouds.row_counts - (not loop)
    k = min(k or len(x), int(others.max(initial=0)))
    if k < 1:
        return x.new_empty((2, 0), dtype=torch.int64)
    if r is not None and k > _MOST_NEAREST:
        return _edges_within(x, clouds, k, r, loop, device)
    distances, ids = search_rows(x, x if loop else None, clouds, k, metric, device)
    neighbours = ids if batch is None else ids + first_rows(batch, None, ids)
    points = torch.arange(len(x), device=ids.device)[:, None].expand_as(ids)
    edges = torch.stack([neighbours, points]).flatten(1)
    if r is not None or others.min() < k:
        edges = edges[:, (ids >= 0 if r is None else distances < r).flatten()]
    return edges.to(x.device).contiguous()


def _edges_within(x: Tensor, clouds: Batch, k: int, r: float, loop: bool, device: str) -> Tensor:
    rows, sizes = as_array(x, "x"), clouds.row_counts
    groups = np.repeat(np.arange(len(sizes)), sizes) if len(sizes) > 1 else None
    index = index_for(rows, "euclidean", device, len(rows), None, groups)
    offsets, distances, ids = map(to_host, index.radius(rows if loop else None, r, in_group=groups))
    points = np.repeat(np.arange(len(rows)), np.diff(offsets))
    kept = (distances < r) & (np.arange(len(ids)) - offsets[points] < k)
    return torch.from_numpy(np.stack([ids[kept], points[kept]])).to(x.device)


def _fake(x: Tensor, batch: Tensor | None, k: Any, r: float | None, loop: bool, *_: Any) -> Tensor:
    if batch is None and r is None:
        count = x.shape[0] * torch.sym_min(k, torch.sym_max(x.shape[0] - int(not loop), 0))
    else:
        count = torch.library.get_ctx().new_dynamic_size()
    return x.new_empty((2, count), dtype=torch.int64)


def _vmap(info: Any, axes: Any, *arguments: Any) -> Any:
    if arguments[3] is not None or axes[1] is not None:
        raise BadValueError(
            "vmap needs as many edges in each graph, so it can map knn_graph over x alone; join "
            "the clouds, and pass batch="
        )
    return torch.stack(one_by_one(_operator, info.batch_size, axes, arguments)), 0


_operator = register(
    "graph",
    "(Tensor x, Tensor? batch, int? k, float? r, bool loop, str metric, str device) -> Tensor",
    _edges,
    _fake,
    _vmap,
)
