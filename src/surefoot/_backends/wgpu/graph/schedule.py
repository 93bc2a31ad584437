"""Shares a plan's stages among dispatches, and each kernel's work among threads.

A dispatch costs more than a small stage does. So the kernels of a stage share one dispatch, and so
does a run of small stages, with a barrier after each. A barrier holds only within a workgroup, so
such a run has several only if each reads nothing that another writes, as when a batch's rows pass
through a network. If one workgroup takes the whole step, it repeats it, and one dispatch takes
thousands of steps.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from surefoot._backends.wgpu.graph.split import split
from surefoot._backends.wgpu.graph.tiles import Tiling, choose_tiling
from surefoot._protocols.loop import Fold, Kernel, Let, Product, Repeat, Slot, Stage


@dataclass(frozen=True)
class Tuning:
    """Estimates from the cost of a dispatch, 6 us (H200, Vulkan). See `surefoot bench loop`."""

    threads: int = 256
    solo_threads: int = 1024
    """The most threads of a workgroup that runs alone."""
    solo_work: int = 300
    """The scalar operations for each of those threads that take as long as a dispatch."""
    cores: int = 128
    """How many workgroups it takes to give each multiprocessor one."""
    busy_threads: int = 1 << 15
    """Folds are shared among more threads until a dispatch has this many."""
    adjacent: int = 8
    """How many neighbouring threads should read neighbouring words."""
    unroll: int = 8
    product_work: int = 1 << 21
    """The multiply-adds from which a tiled product is faster than a fold."""
    largest_tile: int = 128
    code: int = 40
    """About the most kB of WGSL in a launch. NVIDIA compiles 40 in 0.6 s, and 110 in over 5 s."""


SOFTWARE = Tuning(
    threads=64,
    solo_threads=64,
    solo_work=1000,
    cores=1,
    busy_threads=64,
    unroll=1,
    product_work=1 << 18,
    largest_tile=32,
)
"""lavapipe pays for every thread and barrier, and compiles an unrolled load very slowly."""


@dataclass(frozen=True)
class Task:
    """A kernel, cut into blocks of one workgroup each. `lanes` threads share an element."""

    kernel: Kernel
    threads: int
    lanes: int
    lanes_adjacent: bool
    share: int
    """The elements in each of its launch's partitions."""

    @property
    def elements(self) -> int:
        """In each block."""
        return self.threads // self.lanes

    @property
    def blocks(self) -> int:
        """In each partition."""
        return -(-self.share // self.elements)


@dataclass(frozen=True)
class TileTask:
    """A kernel with a product. Each block is a tile of it."""

    kernel: Kernel
    product: Product
    tiling: Tiling

    @property
    def blocks(self) -> int:
        return self.tiling.tiles(self.product.shape)


class Loop(NamedTuple):
    """A `Repeat` that the shader runs."""

    stages: "Stages"
    flag: Slot
    repeats: int | None


Stages: TypeAlias = Sequence[list[Task] | Loop]


@dataclass(frozen=True, eq=False)
class Wide:
    """A launch of one stage, with a workgroup for each block."""

    tasks: Sequence[Task | TileTask]
    threads: int

    @property
    def workgroups(self) -> int:
        return max(1, sum(task.blocks for task in self.tasks))


@dataclass(frozen=True, eq=False)
class Run:
    """A launch of several stages. Each workgroup takes every block of one partition in turn."""

    stages: Stages
    threads: int
    workgroups: int
    overlapping: range = range(0)
    """The numbers of the stages that may be under way at once."""


class HostLoop(NamedTuple):
    """A `Repeat` whose launches the host submits again and again."""

    parts: Sequence["Wide | Run | HostLoop"]
    flag: Slot
    repeats: int | None


Launch: TypeAlias = Wide | Run


def schedule(stages: Sequence[Stage | Repeat], tuning: Tuning) -> list[Launch | HostLoop]:
    works = [_largest_work(stage) for stage in stages]
    small = tuning.solo_work * tuning.solo_threads
    if max(works) <= small:
        return [_run(stages, 1, tuning)]
    parts: list[Launch | HostLoop] = []
    start = 0
    while start < len(stages):
        end, partitions = start + 1, 1
        for stop, count in enumerate(_partitions(stages[start:], tuning.cores), start + 1):
            threads = max(tuning.solo_threads, tuning.threads * count)
            if max(works[start:stop]) > tuning.solo_work * threads:
                break
            end, partitions = stop, count
        first = stages[start]
        if end > start + 1 or (isinstance(first, Repeat) and works[start] <= small):
            parts.append(_run(stages[start:end], partitions, tuning))
        elif isinstance(first, Repeat):
            parts.append(HostLoop(schedule(first.stages, tuning), first.flag, first.repeats))
        else:
            tasks = [_wide_task(part, tuning) for kernel in first.kernels for part in split(kernel)]
            tasks.sort(key=_block_work, reverse=True)  # so that the slowest start first
            parts += [Wide(some, tuning.threads) for some in _short_shaders(tasks, tuning.code)]
        start = end
    return parts


def launches(parts: Sequence[Launch | HostLoop]) -> Iterator[Launch]:
    for part in parts:
        yield from launches(part.parts) if isinstance(part, HostLoop) else [part]


def folds(kernel: Kernel) -> list[Fold]:
    return [part for part in kernel.body if isinstance(part, Fold)]


def _partitions(stages: Sequence[Stage | Repeat], most: int) -> Iterator[int]:
    """For each longer run from the first stage, how many workgroups could share it."""
    common, written = 0, set[Slot]()
    for stage in stages:
        if isinstance(stage, Repeat):
            common = 1
        else:
            reads = (item for kernel in stage.kernels for item in kernel.partitions.items())
            common = math.gcd(common, *(count for slot, count in reads if slot in written))
            written.update(put.slot for kernel in stage.kernels for put in kernel.puts)
        yield next(count for count in range(most, 0, -1) if common % count == 0)


def _run(stages: Sequence[Stage | Repeat], partitions: int, tuning: Tuning) -> Run:
    def kernels(of: Sequence[Stage | Repeat]) -> Iterator[Kernel]:
        for stage in of:
            yield from stage.kernels if isinstance(stage, Stage) else kernels(stage.stages)

    def share(kernel: Kernel) -> int:
        return -(-kernel.size // partitions)

    def tasks(of: Sequence[Stage | Repeat]) -> Stages:
        return [
            [_task(kernel, share(kernel), threads, threads, tuning) for kernel in stage.kernels]
            if isinstance(stage, Stage)
            else Loop(tasks(stage.stages), stage.flag, stage.repeats)
            for stage in of
        ]

    widths = (share(k) * max(map(_most_lanes, folds(k)), default=1) for k in kernels(stages))
    most = tuning.solo_threads if partitions == 1 else tuning.threads
    threads = min(most, max(32, _power_above(max(widths, default=1))))
    numbers = [stage.number for stage in stages if isinstance(stage, Stage) and partitions > 1]
    overlapping = range(numbers[0], numbers[-1] + 1) if numbers else range(0)
    return Run(tasks(stages), threads, partitions, overlapping)


def _short_shaders(tasks: Sequence[Task | TileTask], most: int) -> list[list[Task | TileTask]]:
    """Tasks that are alike share their code, so they stay together and count once."""
    alike = defaultdict(list)
    for task in tasks:
        shape = task.product.shape if isinstance(task, TileTask) else ()
        alike[task.kernel.size, len(task.kernel.body), shape].append(task)
    groups: list[list[Task | TileTask]] = [[]]
    total = 0
    for same in alike.values():
        code = 7 if isinstance(same[0], TileTask) else 1 + 2 * len(folds(same[0].kernel))
        if total and total + code > most:
            groups, total = [*groups, []], 0
        groups[-1] += same
        total += code
    return groups


def _wide_task(kernel: Kernel, tuning: Tuning) -> Task | TileTask:
    for part in kernel.body:
        if isinstance(part, Product):
            tiling = choose_tiling(part.shape, tuning.threads, tuning.cores, tuning.largest_tile)
            return TileTask(kernel, part, tiling)
    return _task(kernel, kernel.size, tuning.threads, tuning.busy_threads, tuning)


def _task(kernel: Kernel, share: int, threads: int, busy: int, tuning: Tuning) -> Task:
    if not folds(kernel):
        return Task(kernel, threads, 1, False, share)
    longest = max(folds(kernel), key=lambda fold: fold.extent)
    lanes = max(1, busy // _power_above(share))
    if longest.contiguous:
        lanes = max(lanes, tuning.adjacent)
    else:
        lanes = min(lanes, threads // min(tuning.adjacent, _power_above(share)))
    lanes = min(lanes, threads, _most_lanes(longest))
    return Task(kernel, threads, lanes, longest.contiguous, share)


def _most_lanes(fold: Fold) -> int:
    """Combining lanes takes barriers, which cost more than summing a few terms each."""
    return 1 if fold.extent <= 16 else _power_above(fold.extent) // 4


def _largest_work(stage: Stage | Repeat) -> float:
    """Of any one stage in it. It is infinite with a tiled product, which no run may hold."""
    if isinstance(stage, Stage):
        parts = itertools.chain.from_iterable(kernel.body for kernel in stage.kernels)
        tiled = any(isinstance(part, Product) for part in parts)
        return math.inf if tiled else sum(map(_work, stage.kernels))
    return max(_largest_work(each) for each in stage.stages)


def _block_work(task: Task | TileTask) -> int:
    if isinstance(task, TileTask):
        return task.tiling.rows * task.tiling.columns * task.product.shape[2]
    return _work(task.kernel) // task.blocks


def _work(kernel: Kernel) -> int:
    def count(body: Sequence[Let | Fold | Product]) -> int:
        return sum(
            part.extent * (count(part.body) + 1)
            if isinstance(part, Fold)
            else isinstance(part, Let) and part.dtype != "index" and part.op != "literal"
            for part in body
        )

    return kernel.size * (count(kernel.body) + len(kernel.puts))


def _power_above(n: int) -> int:
    return 1 << (n - 1).bit_length()
