"""Writes an .npz file a block at a time, so that no array need fit in memory."""

import math
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surefoot._cli.messages import say
from surefoot._util.arrays import release_pages
from surefoot._util.progress import advance

_BLOCK_BYTES = 1 << 22
# Labels are padded to the longest unless that takes this many times their own length, and more
# characters than this in all.
_MOST_PADDING, _FEW_CHARACTERS = 16, 1 << 20


def flat_blocks(array: NDArray[Any], value_bytes: int = 8) -> Iterator[NDArray[Any]]:
    """Its values in order. Those of a memory map do not stay in memory."""
    flat, step = array.reshape(-1), max(1, _BLOCK_BYTES // value_bytes)
    for start in range(0, len(flat), step):
        advance(start, len(flat))
        yield flat[start : start + step]
        release_pages(flat[start : start + step])


def write_array(archive: zipfile.ZipFile, key: str, array: NDArray[Any]) -> None:
    _write(archive, key, array.shape, array.dtype, flat_blocks(array))


def write_labels(
    archive: zipfile.ZipFile, key: str, names: NDArray[Any], positions: NDArray[Any] | None = None
) -> None:
    """`names[positions]`, in a form that, unlike an array of objects, loads without pickle."""
    positions = np.arange(len(names)) if positions is None else positions
    uses = np.zeros(len(names), np.int64)
    for block in flat_blocks(positions):
        np.add.at(uses, block, 1)
    lengths = np.fromiter(map(len, names), np.int64, len(names))
    longest = int(lengths[uses > 0].max(initial=1))
    # Every label comes with an id and a distance, which take as much as four characters.
    if positions.size * longest <= max(_FEW_CHARACTERS, _MOST_PADDING * int(uses @ (lengths + 4))):
        padded = (names[block] for block in flat_blocks(positions, 4 * longest))
        _write(archive, key, positions.shape, np.dtype(f"U{longest}"), padded)
        return
    say(f"a few labels are very long, so {key} is written as {key}_utf8 and {key}_offsets")
    sizes = np.fromiter((len(name.encode()) for name in names), np.int64, len(names))
    total = int(uses @ sizes)
    blocks = flat_blocks(positions, 8 + math.ceil(total / positions.size))
    text = (np.frombuffer("".join(names[block]).encode(), np.uint8) for block in blocks)
    _write(archive, f"{key}_utf8", (total,), np.dtype(np.uint8), text)
    offsets = _running_totals(sizes[block] for block in flat_blocks(positions))
    _write(archive, f"{key}_offsets", (positions.size + 1,), np.dtype(np.int64), offsets)


def _running_totals(blocks: Iterable[NDArray[Any]]) -> Iterator[NDArray[Any]]:
    totals = np.zeros(1, np.int64)
    yield totals
    for block in blocks:
        totals = totals[-1] + np.cumsum(block)
        yield totals


def _write(
    archive: zipfile.ZipFile,
    key: str,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    blocks: Iterable[NDArray[Any]],
) -> None:
    with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(member, header)
        for block in blocks:
            member.write(block.astype(dtype).tobytes())
