"""The test that each compiled scan must pass on the user's own card before it is used there.

Its codes are whole numbers, so every sum is exact in any order. A wrong layout of either operand
or of the sums changes nearly every maximum.
"""

import numpy as np

from surefoot._backends.opencl.card import Scratch
from surefoot._backends.opencl.layout import in_chunks, upload_queries
from surefoot._backends.opencl.scan import PackedFilter, PackedLists, PackedRows, ScanKernel
from surefoot._backends.opencl.sources import CHUNK_WORDS, GROUP, TILE
from surefoot._protocols.bounds import TILE_FACTORS, Precision
from surefoot._protocols.card_pruning import BLOCK_QUERIES
from surefoot._protocols.metrics import Measure
from surefoot._protocols.search import TileLists
from surefoot._util.arrays import HostArray

_TILES, _RUNS, _CHUNKS = 3, 2, 3
# With so many, about half of a query's groups hold no row with its label.
_LABELS = 40
_NO_ROW = np.iinfo(np.int16).min


def passes(
    scan: ScanKernel, precision: Precision, measure: Measure, inside: bool | None, listed: bool
) -> bool:
    """`inside` is that of a `Filter`, or None if the scan takes none."""
    card, integer = scan.card, precision == "int8"
    chunks, count = scan.shape.held_chunks or _CHUNKS, 2 * scan.team_queries + 3
    if listed:  # one list, of all the tiles in reverse
        count = min(count, BLOCK_QUERIES - 3)
    dims = chunks * CHUNK_WORDS[precision] * (4 if integer else 1)
    random = np.random.default_rng(0)
    values = random.integers(-128, 128, (count + _TILES * TILE, dims), np.int8)
    queries, rows = np.split(values.astype(precision), [count])
    allowed = random.random((_TILES, TILE // GROUP, GROUP)) < 0.8
    allowed[0, 0], allowed[1, 2] = True, False

    # With steps of 1 and no error, an upper bound is the sum itself.
    factors = np.zeros((2 * _TILES, len(TILE_FACTORS)), np.float32)
    factors[:, TILE_FACTORS.index("step")] = 1
    scratch = Scratch(card)
    codes = in_chunks(rows.view(np.uint32).reshape(_TILES, TILE, -1), precision)
    arrays = codes, factors, np.zeros(len(rows), np.float32)
    packed = PackedRows(precision, len(rows), chunks, *map(scratch.holding, arrays))
    own_factors = np.repeat(np.array([[1], [0], [0]], np.float32), count, axis=1)
    asked = upload_queries(scratch, queries.view(np.uint32), own_factors, precision)
    mask = scratch.holding(np.packbits(allowed, bitorder="little"))
    sums, passing = _sums(queries, rows, measure).reshape(count, *allowed.shape), None
    if inside is not None:
        labels = random.integers(_LABELS, size=allowed.shape, dtype=np.int32)
        named = random.integers(-1, _LABELS, count, np.int32)
        passing = PackedFilter(scratch.holding(labels), scratch.holding(named), inside)
        allowed = allowed & ((labels == named[:, None, None, None]) == inside)
    tiles = np.arange(_TILES, dtype=np.int32)[:: -1 if listed else 1]
    starts = np.array([0, _TILES], np.int32)
    lists = TileLists(starts, tiles, np.ones_like(tiles)) if listed else None
    own_lists = lists and PackedLists.of(scratch, lists)
    scanned = scan.run(scratch, packed, asked, mask, _RUNS, 0.0, passing, own_lists)

    best = np.where(allowed, sums, -np.inf).max(axis=3)[:, tiles]
    maxima = np.maximum(np.ceil(best / 2**packed.shift), _NO_ROW) if integer else best
    run_best = np.stack([best[:, run::_RUNS].max(axis=(1, 2)) for run in range(_RUNS)], axis=1)
    found = card.download(scanned.maxima, np.int16 if integer else np.float32, best.size)
    keys = card.download(scanned.run_bounds, np.uint32, 2 * run_best.size)
    bounds = np.where(keys >> 31, keys ^ np.uint32(1 << 31), ~keys).view(np.float32)
    return np.array_equal(found, maxima.swapaxes(0, 1).ravel()) and np.array_equal(
        bounds, np.repeat(run_best, 2)
    )


def _sums(queries: HostArray, rows: HostArray, measure: Measure) -> HostArray:
    """float32 holds them all. BLAS is avoided, as starting its threads takes longer."""
    queries, rows = queries.astype(np.float32), rows.astype(np.float32)
    if measure.by_product:
        return np.asarray(np.einsum("id,jd->ij", queries, rows))
    gaps = np.abs(queries[:, None] - rows)
    return np.asarray(-(gaps.sum(axis=2) if measure is Measure.MANHATTAN else gaps.max(axis=2)))
