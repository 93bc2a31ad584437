"""A store's packed rows in the device's memory, and how the host sends them there."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from surefoot._backends.gpu_common.canaries import Canaries, CanaryAnswers
from surefoot._backends.gpu_common.checks import checksum
from surefoot._backends.gpu_common.protocol import Buffer, Gpu
from surefoot._backends.host import TILE_ROWS, PackedRows, RowPacker
from surefoot._protocols.bounds import TILE_FACTORS, Precision
from surefoot._protocols.hosting import Feed, Host
from surefoot._protocols.metrics import Measure
from surefoot._util.arrays import HostArray

TILE = np.dtype(
    [("factors", "f4", len(TILE_FACTORS)), ("allowed", "u1", TILE_ROWS // 8), ("number", "u4", 2)]
)
"""The number is one word, padded to two to keep the records aligned."""
GROUP_ROWS = TILE_ROWS // 2
GROUP = np.dtype([("bias", "f4", GROUP_ROWS), ("rows", "i4", GROUP_ROWS), ("checksum", "u4", 4)])
"""The checksum is one word, padded to four to keep the records aligned."""
LABELS = np.dtype([("labels", "i4", GROUP_ROWS), ("checksum", "u4", 4)])
"""For a group of rows. A row's label is its entry in `Filter.groups`."""
MOST_STRIPES = 4
"""So a store whose int8 codes fill one binding can hold its float32 ones too."""
_WORD = np.dtype(np.uint32)
_SAMPLED_ROWS = 8 * TILE_ROWS


class DeviceRows:
    """Beside the backend. Codes that exceed one binding are striped, tile by tile."""

    def __init__(
        self,
        gpu: Gpu,
        shape: tuple[int, int],
        precision: Precision,
        measure: Measure,
        canaries: Canaries,
        stripes: list[Buffer],
        groups: list[Buffer],
    ) -> None:
        self.tiles, self.words = shape
        self.precision, self.measure, self.canaries = precision, measure, canaries
        self.kernels = gpu.kernels(precision, measure)
        self.stripes, (self.groups,) = stripes, groups


class Table(NamedTuple):
    """Beside the backend: a buffer that the scan reads, and the sum of each tile's part."""

    buffer: Buffer
    checksums: HostArray
    records: HostArray | None = None
    """A copy of a table of tiles."""


class Tables(NamedTuple):
    tiles: Table
    """The tiles' factors, and which of their rows a search may return."""
    labels: Table | None
    listed: HostArray | None = None
    """The tiles to scan, if not all."""


class SentRows:
    """The caller's side. `rows`, and the tables, may stand for objects in a worker."""

    def __init__(
        self, host: Host, packer: RowPacker, precision: Precision, measure: Measure
    ) -> None:
        order, tiles = packer.order, packer.tiles
        bias = np.empty((tiles, TILE_ROWS), np.float32)
        factors = np.empty((tiles, len(TILE_FACTORS)), np.float32)
        some = packer.rows[order[:: -(-len(order) // _SAMPLED_ROWS)]]
        sample = replace(packer, rows=some).pack(np.arange(len(some), dtype=np.int32))
        answers = CanaryAnswers(sample.codes, precision, measure)

        # A feed is kept to be sent again, so these must not refer to this object.
        def make_codes(start: int, codes: HostArray) -> None:
            part = slice(start, start + len(codes))
            rows = order[part.start * TILE_ROWS : part.stop * TILE_ROWS]
            packer.pack(rows, PackedRows(codes, bias[part], factors[part]))
            answers.add(start, codes)

        def make_groups(start: int, groups: HostArray) -> None:
            rows = slice(start * GROUP_ROWS, (start + len(groups)) * GROUP_ROWS)
            _write_groups(groups, start, bias.reshape(-1)[rows], order[rows])

        stripes = _send(host, (tiles, packer.words, TILE_ROWS), _WORD, make_codes)
        groups = _send(host, (2 * tiles,), GROUP, make_groups)
        known = (tiles, packer.words), precision, measure, answers.canaries()
        self.rows = host.host(DeviceRows, *known, stripes, groups)
        self._host, self._order, self._factors = host, order, factors
        self._unfiltered = self._make_table(None)
        self._filtered: tuple[HostArray | None, Any] = None, None
        self._labels: tuple[HostArray | None, Any] = None, None

    def table(self, allowed: HostArray | None) -> Any:
        """The last filter's table is kept, as removed rows bring the same one to every search."""
        if allowed is None:
            return self._unfiltered
        last = self._filtered
        if last[0] is not allowed:
            last = self._filtered = allowed, self._make_table(allowed)
        return last[1]

    def labels(self, groups: HostArray) -> Any:
        last = self._labels
        if last[0] is not groups:
            table = np.zeros(2 * len(self._factors), LABELS)
            padding = len(table) * GROUP_ROWS - len(groups)
            table["labels"] = np.pad(groups[self._order], (0, padding)).reshape(len(table), -1)
            sums = checksum(table.reshape(len(self._factors), -1), axis=1)
            _add_checksums(table, 0)
            last = self._labels = groups, self._host.host(_upload_labels, table.view(_WORD), sums)
        return last[1]

    def _make_table(self, allowed: HostArray | None) -> Any:
        tiles = len(self._factors)
        flags = np.zeros((tiles, TILE_ROWS), bool)
        flags.reshape(-1)[: len(self._order)] = True if allowed is None else allowed[self._order]
        table = np.zeros(tiles, TILE)
        table["factors"], table["number"][:, 0] = self._factors, np.arange(tiles)
        table["allowed"] = np.packbits(flags, bitorder="little").reshape(tiles, -1)
        return self._host.host(_upload_tiles, table.view(_WORD))


def _upload_labels(gpu: Gpu, words: HostArray, checksums: HostArray) -> Table:
    return Table(gpu.runtime.upload(words), checksums.copy())


def _upload_tiles(gpu: Gpu, words: HostArray) -> Table:
    records = words.view(TILE).copy()
    return Table(gpu.runtime.upload(words), checksum(records[:, None], axis=1), records)


def _send(
    host: Host, shape: tuple[int, ...], dtype: np.dtype[Any], make: Callable[[int, HostArray], None]
) -> Any:
    entry_bytes = dtype.itemsize * math.prod(shape[1:])
    feed = Feed(shape, dtype, make, _write_stripes)
    return host.host(_reserve_stripes, shape[0], entry_bytes, feed=feed)


def _reserve_stripes(gpu: Gpu, count: int, entry_bytes: int) -> list[Buffer]:
    stripes = -(-count // (gpu.runtime.limits.binding_bytes // entry_bytes))
    return [gpu.runtime.buffer(len(range(i, count, stripes)) * entry_bytes) for i in range(stripes)]


def _write_stripes(gpu: Gpu, stripes: list[Buffer], start: int, piece: HostArray) -> None:
    for first in range(min(len(stripes), len(piece))):
        place, stripe = divmod(start + first, len(stripes))
        gpu.runtime.write(stripes[stripe], piece[first :: len(stripes)], place * piece[0].nbytes)


def _write_groups(groups: HostArray, start: int, bias: HostArray, order: HostArray) -> None:
    """Past the last row the bias is zero, not an infinity: the tile table hides those rows."""
    groups.view(_WORD).fill(0)
    whole, rest = divmod(len(order), GROUP_ROWS)
    for name, values in (("bias", bias[: len(order)]), ("rows", order)):
        groups[name][:whole] = values[: whole * GROUP_ROWS].reshape(whole, GROUP_ROWS)
        groups[name][whole : whole + 1, :rest] = values[whole * GROUP_ROWS :]
    _add_checksums(groups, start)


def _add_checksums(groups: HostArray, start: int) -> None:
    numbers = start + 1 + np.arange(len(groups), dtype=np.uint32)  # so that zeros do not add up
    groups["checksum"][:, 0] = checksum(groups.reshape(-1, 1), axis=1) + numbers
