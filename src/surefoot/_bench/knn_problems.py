"""What `bench knn` searches: uniform data of a given shape, or a user's vectors."""

from dataclasses import dataclass, replace

import numpy as np

from surefoot._errors import BadValueError
from surefoot._protocols.metrics import METRICS, Measure, sphere_points
from surefoot._util.arrays import Array, HostArray, beside, to_host

_SEED = 123
_HELD_OUT_ON_GPU, _HELD_OUT_ON_CPU, _FILE_K = 10_000, 2000, 10


@dataclass(frozen=True)
class Shape:
    rows: int
    dims: int
    queries: int
    k: int


SHAPES = {
    "headline": Shape(10_000_000, 100, 10_000, 100),
    "sift": Shape(1_000_000, 128, 10_000, 10),
    "embed": Shape(1_000_000, 768, 10_000, 10),
    "single": Shape(10_000_000, 100, 1, 10),
    "cpu-headline": Shape(1_000_000, 100, 2000, 100),
    "cpu-sift": Shape(1_000_000, 128, 2000, 10),
    "cpu-embed": Shape(200_000, 768, 2000, 10),
    "cpu-single": Shape(1_000_000, 128, 1, 10),
}


@dataclass(frozen=True)
class Choices:
    """What the user asked for. None leaves it to the shape, or to the default for a file."""

    scale: float
    queries: int | None
    k: int | None

    def __post_init__(self) -> None:
        if not 0 < self.scale < np.inf:
            raise BadValueError(f"--scale must be above 0, not {self.scale}")


@dataclass(frozen=True)
class Problem:
    """Its arrays are both on the host, or both on the GPU where the peers are to run."""

    name: str
    data: Array
    queries: Array
    k: int
    metric: str
    queries_from: str | None = None
    """None for uniform data."""

    @property
    def shape(self) -> Shape:
        return Shape(len(self.data), self.data.shape[1], len(self.queries), self.k)

    def in_space(self) -> "Problem":
        """The same neighbours, by a metric that the oracle knows. Places become points in 3-D."""
        metric = METRICS[self.metric]
        if metric.measure is not Measure.SQUARED:
            return self
        data, queries = (
            beside(sphere_points(to_host(rows)), rows) if metric.on_sphere else rows
            for rows in (self.data, self.queries)
        )
        return replace(self, data=data, queries=queries, metric="euclidean")


def shape_named(name: str) -> Shape | None:
    sizes = name.split(",")
    if len(sizes) == 4 and all(size.isdecimal() and int(size) for size in sizes):
        return Shape(*map(int, sizes))
    return SHAPES.get(name)


def adjusted(name: str, shape: Shape, choices: Choices) -> Shape:
    rows, k = max(1, round(shape.rows * choices.scale)), choices.k or shape.k
    if k > rows:
        raise BadValueError(f"k is {k:,}, but {name} has only {rows:,} rows to search")
    return Shape(rows, shape.dims, choices.queries or shape.queries, k)


def uniform(shape: Shape, where: str | None) -> tuple[Array, Array]:
    sizes = (shape.rows, shape.dims), (shape.queries, shape.dims)
    if where is None:
        random = np.random.default_rng(_SEED)
        return random.random(sizes[0], np.float32), random.random(sizes[1], np.float32)
    import torch

    seeded = torch.Generator(where).manual_seed(_SEED)
    data, queries = (torch.rand(size, device=where, generator=seeded) for size in sizes)
    return data, queries


def from_vectors(
    name: str,
    rows: HostArray,
    second_file: tuple[str, HostArray] | None,
    metric: str,
    choices: Choices,
    where: str | None,
) -> Problem:
    """Without a second file, the queries are rows drawn at random and left out of the data.

    The arrays are copied, so that nobody is timed while a file's pages are read.
    """
    if choices.scale > 1:
        raise BadValueError(f"--scale is {choices.scale:g}, but it can only thin out a file's rows")
    order = np.random.default_rng(_SEED).permutation(len(rows))
    if second_file:
        source, queries = second_file
        count = choices.queries or len(queries)
        if not 0 < count <= len(queries):
            wanted = f"--queries is {count:,}, but " if count else ""
            raise BadValueError(f"{wanted}{source} has {len(queries):,} queries")
        queries = queries[:count]
    else:
        most = _HELD_OUT_ON_GPU if where else _HELD_OUT_ON_CPU
        count = choices.queries or max(1, min(most, len(rows) // 10))
        if count >= len(rows):
            raise BadValueError(
                f"{name} has too few rows, {len(rows):,}, to hold out {count:,} and search the "
                "rest. Lower --queries, or give a file of queries"
            )
        source, queries, order = "held out", rows[order[:count]], order[count:]
    shape = adjusted(name, Shape(len(order), rows.shape[1], count, _FILE_K), choices)
    data = rows[np.sort(order[: shape.rows])]
    return Problem(name, _placed(data, where), _placed(queries, where), shape.k, metric, source)


def _placed(rows: HostArray, where: str | None) -> Array:
    rows = np.array(rows, rows.dtype.newbyteorder("="), order="C")
    if where is None:
        return rows
    import torch

    # torch can do little with unsigned integers of more than a byte.
    if rows.dtype.kind == "u" and rows.itemsize > 1:
        rows = rows.astype(np.result_type(rows, np.float32))
    return torch.from_numpy(rows).to(where)
