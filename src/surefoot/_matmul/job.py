"""One product: its bands go to the devices, and their checked tiles to the output."""

import threading
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from surefoot._devices import registry
from surefoot._devices.device import Device
from surefoot._devices.device_set import DeviceSet, Shares
from surefoot._devices.executor import Executor, Task
from surefoot._devices.partition import assign
from surefoot._matmul import speed
from surefoot._matmul.floats import summed_in
from surefoot._matmul.operands import Operands
from surefoot._matmul.output import Output
from surefoot._matmul.runner import Options, Runner, Stats
from surefoot._matmul.tiles import Tile
from surefoot._matmul.whole import FirstTry
from surefoot._util import progress
from surefoot._util.arrays import synchronize
from surefoot._util.failures import warn
from surefoot._util.locks import Lock


@dataclass(frozen=True)
class ProductReport:
    """Where a product was made, and how it went."""

    device: str
    """If the work moved, where it ended. If several shared it, their names with commas."""
    reason: str
    """Why it ran there."""
    precision: str
    """The arithmetic of most of the work: "float32", "float64", or "float16x3" for the split."""
    seconds: float
    checked: bool
    repairs: int
    """How many times a tile was found wrong. Each was made again."""
    _shares: Shares = field(default=(), repr=False)

    @property
    def shares(self) -> dict[str, float]:
        """The part of the result that each device made."""
        return dict(self._shares) or {self.device: 1.0}


class Job:
    """A band is a slice of the result along one axis. On one device it is the whole result."""

    def __init__(
        self,
        devices: DeviceSet,
        operands: Operands,
        options: Options,
        output: Output,
        flagged: FirstTry | None = None,
    ) -> None:
        """flagged: a first try at the product, which failed a quick check."""
        self._flagged = [flagged] if flagged else []
        self._devices, self._operands = devices, operands
        self._options, self._output = options, output
        shape, self._size = operands.whole.shape, operands.whole.size
        # Bands along the longest side repeat the least of the other operand.
        many = shape[0] >= 4 * len(devices.available())
        self._axis = 0 if many else 1 + (shape[2] > shape[1])
        self._stats = Stats()
        self._lengths: Counter[str] = Counter()
        """Of the bands, by the device that made them."""
        self._unfinished: dict[range, deque[Tile]] = {}
        self._written = 0
        self._writing = Lock()
        self._caller = threading.get_ident()

    def run(self) -> None:
        operands, devices = self._operands, self._devices
        if not (self._size and operands.inner):
            return
        holder = registry.holder(operands.home) if devices.shared else None
        home = holder.name if holder else ""
        costs = speed.costs(devices, operands, self._options, self._axis, home)

        def split(span: range) -> dict[Device, range]:
            bands = assign(span, devices.available(), costs, home)
            if len(bands) > 1:  # each thread has its own stream
                self._output.allocate()
                synchronize(operands.home)
            return bands

        bands = split(range(operands.whole.shape[self._axis]))
        self._host_busy = len(bands) > 1 and any(device.info.kind == "cpu" for device in bands)
        try:
            for task, _ in Executor(devices, self._prepare, split, costs).run(bands.items()):
                self._lengths[task.device.name] += len(task.span)
        finally:
            with self._writing:  # a straggler may be in its last write
                pass
        given_up = {info.name for info in devices.failures}
        repairs = [f"{name}, {tile}" for name, tile in self._stats.repairs if name not in given_up]
        if repairs:
            times = f"{len(repairs)} times, first " * (len(repairs) > 1)
            warn(f"a matrix product was wrong and was repaired ({times}on {repairs[0]})")

    def report(self, seconds: float) -> ProductReport:
        methods, repairs = self._stats.methods, len(self._stats.repairs)
        method = methods.most_common(1)[0][0] if methods else summed_in(self._operands.dtype)
        device, reason, shares = self._devices.describe(self._lengths)
        return ProductReport(device, reason, method, seconds, self._options.check, repairs, shares)

    def _band(self, span: range) -> Tile:
        sides = list(self._operands.whole)
        sides[self._axis] = slice(span.start, span.stop)
        return Tile(*sides)

    def _prepare(self, task: Task) -> Callable[[], None]:
        """A device that takes over a whole band makes only what the failed one left undone."""
        pending = None if task.backup else self._unfinished.pop(task.span, None)
        return partial(self._make, task, pending or deque([self._band(task.span)]))

    def _make(self, task: Task, pending: deque[Tile]) -> None:
        operands = self._operands
        try:
            runner = Runner(task.device, operands, self._options, self._stats, self._host_busy)
            if self._flagged and self._flagged[0].device == task.device:
                runner.made = self._flagged.pop().product
            for tile, values in runner.drain(pending):
                with self._writing:
                    if task.cancelled:
                        return
                    self._output.write(tile, values)
                    if threading.get_ident() != self._caller:
                        synchronize(operands.home)
                    self._written = min(self._written + tile.size, self._size)
                    progress.advance(self._written, self._size)
                del values  # the next tile needs its memory
        except BaseException:
            self._unfinished[task.span] = pending
            raise
