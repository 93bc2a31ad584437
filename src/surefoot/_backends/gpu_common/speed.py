"""How fast a device scans: a short timing, kept on disk for each device and driver.

Nothing else tells whether a card emulates the int8 dot product. The rates also size submissions.
"""

import contextlib
import hashlib
import json
from typing import NamedTuple

from surefoot._backends.gpu_common import submissions
from surefoot._backends.gpu_common.plan import MAXIMA_BYTES, RUN_BYTES
from surefoot._backends.gpu_common.protocol import SCAN_THREADS, KernelFactory, Runtime, Step
from surefoot._backends.gpu_common.rows import TILE
from surefoot._backends.gpu_common.slots import QUERY
from surefoot._backends.host import TILE_ROWS
from surefoot._protocols.backend import CompileError
from surefoot._protocols.bounds import Precision
from surefoot._protocols.metrics import Measure
from surefoot._util.cache import cache_folder
from surefoot._util.files import replacing
from surefoot._util.timing import best_time

# Raise it when the scan changes enough to make old timings wrong.
_VERSION = 1
_WORDS, _TILES, _BLOCKS = 64, 512, 8
_LONG_ENOUGH = 0.01
_MOST_WORKGROUPS = 64 * _TILES * _BLOCKS
# int8 lists more rows for the host to re-rank, and sends hard data on to a second scan.
_WORTHWHILE = 1.25
_PLAUSIBLE = (1e3, 1e16)


class Rates(NamedTuple):
    """Words of a row against words of a query, a second. An int8 word is four dimensions.

    The rate of a scan that was not timed, or does not compile, is 0.
    """

    int8: float
    float32: float
    uncompiled: tuple[tuple[Precision, str], ...] = ()

    @property
    def int8_is_faster(self) -> bool:
        return 4 * self.int8 >= _WORTHWHILE * self.float32


def cached_rates(
    runtime: Runtime, kernels: KernelFactory, timed: list[Precision], api: str, identity: object
) -> Rates:
    """The cache's key is `repr(identity)`. If it cannot be read or written, the scans are timed.

    Raises CompileError only if neither scan compiles. A failure is not kept, as the next version
    of a shader may compile.
    """
    name = f"{api}-{hashlib.sha256(repr((identity, _VERSION)).encode()).hexdigest()[:16]}.json"
    with contextlib.suppress(OSError, RuntimeError, ValueError, TypeError, KeyError):
        kept = json.loads((cache_folder() / name).read_bytes())
        if all(_PLAUSIBLE[0] < kept[precision] < _PLAUSIBLE[1] for precision in timed):
            return Rates(kept["int8"] if "int8" in timed else 0, kept["float32"])
    rates: dict[Precision, float] = {}
    uncompiled: dict[Precision, str] = {}
    for precision in timed:
        try:
            rates[precision] = _time_scan(runtime, kernels, precision)
        except CompileError as error:
            uncompiled[precision] = str(error)
            if len(uncompiled) == len(timed):
                raise
    if not uncompiled:
        with contextlib.suppress(OSError, RuntimeError, ValueError):
            cache_folder().mkdir(parents=True, exist_ok=True)
            with replacing(cache_folder() / name) as file:
                file.write(json.dumps(rates).encode())
    return Rates(rates.get("int8", 0), rates.get("float32", 0), tuple(uncompiled.items()))


def _time_scan(runtime: Runtime, kernels: KernelFactory, precision: Precision) -> float:
    """The real kernel on zeros, with more and more work until it takes long enough to time."""
    kernel = kernels(precision, Measure.PRODUCT).scan(SCAN_THREADS)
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

    def scan() -> None:
        tiles = min(workgroups // _BLOCKS, _TILES)
        params = {"words": _WORDS, "tiles": tiles, "runs": tiles, "slots": slots, "stripes": 1}
        step = Step(kernel, buffers, params, (_BLOCKS, tiles), cost=0)
        submissions.run(runtime, [step] * (workgroups // (_BLOCKS * tiles)))
        runtime.wait()

    workgroups = _BLOCKS
    while (best := best_time(scan)) < _LONG_ENOUGH and workgroups < _MOST_WORKGROUPS:
        workgroups *= 4 if best < _LONG_ENOUGH / 4 else 2
    return workgroups * SCAN_THREADS * TILE_ROWS * _WORDS / best
