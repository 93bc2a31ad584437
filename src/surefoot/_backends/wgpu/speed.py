"""How fast an adapter scans: a short timing, kept on disk for each adapter and driver.

Nothing else tells whether `dot4I8Packed` is one instruction or a dozen. The rates also size the
submissions.
"""

import contextlib
import hashlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import wgpu

from surefoot._backends.host import TILE_ROWS
from surefoot._backends.wgpu import kernels
from surefoot._backends.wgpu.kernels import SCAN_THREADS, Kernels, Step
from surefoot._backends.wgpu.plan import MAXIMA_BYTES, RUN_BYTES
from surefoot._backends.wgpu.rows import TILE
from surefoot._backends.wgpu.runtime import Runtime
from surefoot._backends.wgpu.slots import QUERY
from surefoot._bounds import Precision
from surefoot._metrics import Measure

# Raise it when the scan changes enough to make old timings wrong.
_VERSION = 1
_WORDS, _TILES, _BLOCKS = 64, 512, 8
_LONG_ENOUGH = 0.01
_MOST_WORKGROUPS = 64 * _TILES * _BLOCKS
# int8 lists more rows for the host to re-rank, and sends hard data on to a second scan.
_WORTHWHILE = 1.25
_PLAUSIBLE = (1e3, 1e16)


class Rates(NamedTuple):
    """Words of a row against words of a query, a second. An int8 word is four dimensions."""

    int8: float
    float32: float

    @property
    def int8_pays(self) -> bool:
        return 4 * self.int8 >= _WORTHWHILE * self.float32


def scan_rates(runtime: Runtime) -> Rates:
    """A cache that cannot be read or written only costs the timing."""
    adapter = runtime.adapter
    identity = (adapter.model, adapter.driver, adapter.api, adapter.device_id, wgpu.__version__)
    name = f"wgpu-{hashlib.sha256(repr((identity, _VERSION)).encode()).hexdigest()[:16]}.json"
    with contextlib.suppress(OSError, RuntimeError, ValueError, TypeError):
        rates = Rates(**json.loads((_cache_folder() / name).read_bytes()))
        if all(_PLAUSIBLE[0] < rate < _PLAUSIBLE[1] for rate in rates):
            return rates
    rates = Rates(_time_scan(runtime, "int8"), _time_scan(runtime, "float32"))
    with contextlib.suppress(OSError, RuntimeError):
        _write_atomically(_cache_folder() / name, json.dumps(rates._asdict()))
    return rates


def _time_scan(runtime: Runtime, precision: Precision) -> float:
    """The real kernel on zeros, with more and more work until it takes long enough to time."""
    pipeline = Kernels(runtime, precision, Measure.PRODUCT).scan(SCAN_THREADS)
    slots = _BLOCKS * SCAN_THREADS
    sizes = {
        "rows": _TILES * _WORDS * TILE_ROWS * 4,
        "tiles": _TILES * TILE.itemsize,
        "codes": slots * _WORDS * 4,
        "queries": slots * QUERY.itemsize,
        "maxima": slots * _TILES * MAXIMA_BYTES[precision],
        "runs": slots * _TILES * RUN_BYTES,
    }
    buffers = {name: runtime.buffer(size) for name, size in sizes.items()}

    def seconds(workgroups: int) -> float:
        tiles = min(workgroups // _BLOCKS, _TILES)
        params = {"words": _WORDS, "tiles": tiles, "runs": tiles, "slots": slots, "shelves": 1}
        step = Step(pipeline, buffers, params, (_BLOCKS, tiles), cost=0)
        start = time.perf_counter()
        kernels.run(runtime, [step] * (workgroups // (_BLOCKS * tiles)))
        runtime.wait()
        return time.perf_counter() - start

    workgroups = _BLOCKS
    seconds(workgroups)  # some drivers compile at the first dispatch
    while (best := min(seconds(workgroups) for _ in range(3))) < _LONG_ENOUGH:
        if workgroups >= _MOST_WORKGROUPS:
            break
        workgroups *= 4 if best < _LONG_ENOUGH / 4 else 2
    return workgroups * SCAN_THREADS * TILE_ROWS * _WORDS / best


def _cache_folder() -> Path:
    """Raises RuntimeError for a user without a home."""
    if chosen := os.environ.get("SUREFOOT_CACHE_DIR"):
        return Path(chosen)
    if base := os.environ.get("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME"):
        return Path(base, "surefoot")
    return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "surefoot"


def _write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_text(text, "utf-8")
        draft.replace(path)
