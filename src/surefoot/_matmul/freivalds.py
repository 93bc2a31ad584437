"""Freivalds' check of a product, which costs a few passes over memory.

For random vectors R, a row of C R - A (B R) is that row's error, projected. Sixteen projections
estimate its norm to within a small factor, whatever its pattern, so errors cannot cancel. The same
projections estimate the norm that the row should have. A row is flagged when the ratio of the two
exceeds what rounding usually gives. That threshold is statistical, as the worst-case bound is too
loose to detect anything; `recompute` decides whether a flagged row is wrong.
"""

import functools
import math
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import NamedTuple

import numpy as np

from surefoot._matmul.floats import FORMATS, Rounding, cast, summed_in
from surefoot._matmul.tiles import pieces
from surefoot._protocols.matmul import VECTORS
from surefoot._util.arrays import Array, HostArray, dtype_name, namespace, on_host, to_host
from surefoot._util.blas_threads import blas_threads
from surefoot._util.settings import threads

Project = Callable[[Array, Array], Array]

SMALL_SIDE = 256
"""No product of such matrices is worth starting a GPU for."""
# Bounds the random vectors' memory when a finished product has a very long inner dimension.
_INNER_AT_ONCE = 1 << 16
_VALUES_PER_THREAD = 1 << 20
_POOL_STARTS = 1 << 14
# The total magnitude of the projections of the number 1.
_LENGTH_OF_ONE = VECTORS / 2
_seeds = random.Random()


def tolerance(rounding: Rounding, inner: int, columns: int) -> float:
    """The relative error of a row above which it is flagged.

    One running sum of n terms is off by about 0.3 sqrt(n) units, and the estimate by up to four
    times. The projections are sums too. Measured by `benchmarks/product_threshold.py`.
    """
    units = 8 + 1.5 * math.sqrt(max(inner, columns))
    return units * rounding.summed.unit + 2 * (rounding.narrowing + rounding.terms)


def project_on_host(x: HostArray, vectors: HostArray) -> HostArray:
    return np.asarray(np.matmul(x, vectors))


def project_in_threads(x: HostArray, vectors: HostArray) -> HostArray:
    """In a thread pool, as BLAS's threads busy-wait and starve those that copy to a GPU."""
    rows, workers = x.shape[1], min(threads(), x.size // _VALUES_PER_THREAD)
    if workers < 2:
        return project_on_host(x, vectors)
    result = np.empty((max(len(x), len(vectors)), rows, vectors.shape[2]), vectors.dtype)

    def project(span: slice) -> None:
        with np.errstate(all="ignore"):
            np.matmul(x[:, span], vectors, out=result[:, span])

    with blas_threads(1), ThreadPoolExecutor(workers) as pool:
        list(pool.map(project, pieces(slice(0, rows), -(-rows // workers))))
    return result


def fresh_seed() -> int:
    return _seeds.getrandbits(63)


def small_product_passes(a: HostArray, b: HostArray, c: HostArray) -> bool:
    """`Freivalds.passes` in a dozen calls, for matrices of one type, of at most SMALL_SIDE.

    It makes no allowance for cancellation or for columns of zeros, and so flags more.
    """
    if len(a) < b.shape[1]:
        a, b, c = b.T, a.T, c.T
    probes, drawn, ones, tolerances = _small_constants(a.dtype, b.shape)
    lengths = ones.dot(abs(probes.dot(b)))
    vectors = drawn[fresh_seed() % _POOL_STARTS] / lengths
    expected = vectors.dot(b.T).dot(a.T)
    margins = tolerances.dot(abs(expected))
    expected -= vectors.dot(c.T)
    margins -= ones.dot(abs(expected))
    # `argmin` finds a NaN first, and is quicker than `min`.
    return margins.item(margins.argmin()) >= 0 and math.isfinite(lengths.dot(lengths))


@functools.lru_cache(256)
def _small_constants(dtype: np.dtype[np.floating], shape: tuple[int, int]) -> list[HostArray]:
    """Vectors for the columns' norms, many sets of vectors to choose from, and weights of sums."""
    (inner, columns), pool, stored = shape, _pool(dtype), FORMATS[dtype.name]
    strides = [dtype.itemsize * step for step in (1, columns, 1)]
    drawn = np.ndarray((_POOL_STARTS, VECTORS, columns), dtype, pool, strides=strides)
    ones = np.ones(VECTORS, dtype)
    tolerances = ones * tolerance(Rounding(stored, stored), inner, columns)
    return [pool[-VECTORS * inner :].reshape(VECTORS, inner), drawn, ones, tolerances]


@functools.cache
def _pool(dtype: np.dtype[np.floating]) -> HostArray:
    count = _POOL_STARTS + 2 * VECTORS * SMALL_SIDE
    return np.random.default_rng(fresh_seed()).uniform(-1, 1, count).astype(dtype)


class Library(NamedTuple):
    """What the check needs of arrays that are neither NumPy's nor torch's."""

    xp: ModuleType
    draw: Callable[[int], Array]
    """As what `_sampler` returns."""
    column_norms: Callable[[Array], Array]


class Freivalds:
    """The expected projections of the rows of `a @ b`, from the operands alone. Use it once.

    bias: (1, 1, columns), which is added to every row.
    """

    def __init__(
        self,
        a: Array,
        b: Array,
        rounding: Rounding,
        project: Project,
        bias: Array | None = None,
        library: Library | None = None,
    ) -> None:
        dtype = summed_in(dtype_name(a))
        xp, draw = library[:2] if library else (namespace(a), _sampler(a, dtype))
        if on_host(a):
            a, b = cast(a, dtype), cast(b, dtype)
        inner, columns = b.shape[1:]
        steps = pieces(slice(0, inner), _INNER_AT_ONCE)
        self._project = project
        self._tolerance = tolerance(rounding, inner, columns)

        # Columns are scaled by their norms, so that a large one cannot mask a small one's error.
        if library:
            self._lengths = library.column_norms(b)
        else:
            parts = [project(b[:, k].swapaxes(1, 2), draw(k.stop - k.start)) for k in steps]
            self._lengths = abs(_total(parts)).sum(2)
        if bias is not None:  # which is one more row of b
            self._lengths = self._lengths + _LENGTH_OF_ONE * abs(cast(bias[0], dtype))
        lengths = xp.where(self._lengths > 0, self._lengths, xp.amax(self._lengths, 1)[:, None])
        limit = FORMATS[dtype].huge ** 0.8
        self._vectors = draw(columns) / xp.clip(lengths, 1 / limit, limit)[:, :, None]

        # Random signs on the terms estimate a row's magnitude before cancellation.
        parts = []
        for k in steps:
            image = project(b[:, k], self._vectors)
            scrambled = image * xp.sign(draw(k.stop - k.start))
            parts.append(project(a[:, :, k], xp.concatenate([image, scrambled], axis=2)))
        both = _total(parts)
        self._expected = both[:, :, :VECTORS]
        self._sizes = xp.amax(abs(both).reshape(*both.shape[:2], 2, VECTORS).sum(3), 2)
        if bias is not None:
            shift = project(bias, self._vectors)
            self._expected, self._sizes = self._expected + shift, self._sizes + abs(shift).sum(2)
        if rounding.stored.tiny > FORMATS[dtype].tiny:  # a subnormal float16 has few digits
            least = ((self._vectors**2).sum(1) ** 0.5).sum(1) * rounding.stored.tiny
            self._sizes = self._sizes + least[:, None]
        # NaN where a size is infinite, so that no error is within it.
        self._allowed = self._sizes * self._tolerance + 0 * self._sizes

    def passes(self, c: Array) -> Array:
        """Whether no row is flagged, as one boolean on the device."""
        return (self._errors(c) <= self._allowed).all()

    def residuals(self, c: Array) -> HostArray:
        """(count, rows): each row's error in units of the tolerance; infinite if it is unknown."""
        both = namespace(c).stack([self._errors(c), self._sizes])
        errors, sizes = to_host(both).astype(np.float64)
        ratios = np.where(errors == 0, 0, errors / sizes / self._tolerance)
        return np.where(np.isfinite(errors) & np.isfinite(sizes), ratios, np.inf)

    def unbounded_columns(self) -> Array:
        """(count of b, columns): those that hold NaN or infinity, or values near to overflow."""
        return ~namespace(self._lengths).isfinite(self._lengths)

    def _errors(self, c: Array) -> Array:
        return abs(self._project(c, self._vectors) - self._expected).sum(2)


def _total(parts: list[Array]) -> Array:
    return sum(parts[1:], parts[0])


def _sampler(other: Array, dtype: str) -> Callable[[int], Array]:
    """Draws (1, length, VECTORS) values in [-1, 1), leaving the user's generators alone."""
    if on_host(other):
        source = np.random.default_rng(fresh_seed())
        return lambda length: 2 * source.random((1, length, VECTORS), np.dtype(dtype)) - 1
    torch = namespace(other)
    generator = torch.Generator(other.device).manual_seed(fresh_seed())
    kind = getattr(torch, dtype)
    return lambda length: other.new_empty((1, length, VECTORS), dtype=kind).uniform_(
        -1, 1, generator=generator
    )
