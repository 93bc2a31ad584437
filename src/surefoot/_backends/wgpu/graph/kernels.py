"""WGSL for one kernel: the body of a function of `range`, `block`, `thread` and `table`."""

import re
from collections.abc import Iterator, Mapping, Sequence

from surefoot._backends.wgpu.graph import scalars
from surefoot._backends.wgpu.graph.layout import Address
from surefoot._backends.wgpu.graph.schedule import Task, TileTask, folds
from surefoot._backends.wgpu.graph.tiles import Tile
from surefoot._protocols.loop import Fold, Let, Product, Slot

# One thread adds up this many lanes' results between barriers.
_RADIX = 16
# Copies of a fold's body beyond this many instructions only slow the compiler down.
_UNROLLED_INSTRUCTIONS = 128
# Drivers regroup float arithmetic, which undoes a compensated sum, and makes (x * a) * b overflow
# where a * b does. So the result of each of these is hidden from the operations that it lists.
_SUMS, _PRODUCTS = ("add", "subtract", "negative"), ("multiply", "divide")
_HIDDEN_FROM = {
    **dict.fromkeys(("add", "subtract"), _SUMS + _PRODUCTS),
    **dict.fromkeys(_PRODUCTS, (*_PRODUCTS, "negative")),
}
_NAME = re.compile(r"\bv\d+\b")


class KernelSource:
    """With `tabled`, the offsets of its arrays are not in `text`: it reads them from the table."""

    def __init__(
        self, task: Task | TileTask, addresses: Mapping[Slot, Address], unroll: int, tabled: bool
    ) -> None:
        self._addresses, self._unroll, self._tabled = addresses, unroll, tabled
        self._places: dict[tuple[Slot, int], int] = {}
        self._made_by: dict[str, str] = {}
        lines = list(self._tile(task) if isinstance(task, TileTask) else self._elements(task))
        self.offsets = [addresses[slot].offset + offset for slot, offset in self._places]
        self.offsets += [0] * (-len(self.offsets) % 4)
        vectors = range(len(self.offsets) // 4)
        lines[:0] = (f"let t{n} = control.offsets[table + {n}u];" for n in vectors)
        names: dict[str, str] = {}
        self.text = _NAME.sub(lambda m: names.setdefault(m[0], f"v{len(names)}"), "\n".join(lines))

    def _element(self, slot: Slot, offset: int, index: str) -> str:
        address = self._addresses[slot]
        start = f"{address.offset + offset}u"
        if self._tabled:
            place = self._places.setdefault((slot, offset), len(self._places))
            start = f"t{place // 4}.{'xyzw'[place % 4]}"
        return f"{address.buffer}[{' + '.join(filter(None, (address.base, start, index)))}]"

    def _let(self, let: Let) -> str:
        if let.dtype == "float32":
            self._made_by[let.name] = let.op
            hidden = (
                f"opaque({x})" if let.op in _HIDDEN_FROM.get(self._made_by.get(x, ""), ()) else x
                for x in let.operands
            )
            let = let._replace(operands=tuple(hidden))
        return f"let {let.name} = {scalars.expression(let, self._element)};"

    def _lets(self, body: Sequence[Let | Fold | Product]) -> str:
        return " ".join(self._let(part) for part in body if isinstance(part, Let))

    def _tile(self, task: TileTask) -> Iterator[str]:
        puts = task.kernel.puts
        return Tile(task.product, task.tiling, self._lets, self._unroll > 1).source(
            self._lets(task.kernel.body),
            [scalars.to_word(put.name, put.dtype) for put in puts],
            [self._element(put.slot, 0, put.at) for put in puts],
        )

    def _elements(self, task: Task) -> Iterator[str]:
        kernel = task.kernel
        if task.lanes_adjacent:
            yield f"let lane = thread % {task.lanes}u;"
            yield f"let element = block * {task.elements}u + thread / {task.lanes}u;"
        else:
            yield f"let lane = thread / {task.elements}u;"
            yield f"let element = block * {task.elements}u + thread % {task.elements}u;"
        # Threads without an element must still reach the barriers.
        own, inside = f"min(element, {task.share - 1}u)", f"element < {task.share}u"
        if task.share < kernel.size:
            own = f"min(range * {task.share}u + {own}, {kernel.size - 1}u)"
            inside += f" && range * {task.share}u + element < {kernel.size}u"
        elif kernel.size == 1:
            inside += " && range == 0u"
        yield f"let i = {own};"
        together = 0
        if task.lanes > 1:
            together = 1 + max(n for n, part in enumerate(kernel.body) if isinstance(part, Fold))
        yield from self._lines(task, kernel.body[:together])
        yield f"if lane == 0u && {inside} {{"
        yield from self._lines(task, kernel.body[together:])
        for slot, name, dtype, at in kernel.puts:
            yield f"{self._element(slot, 0, at)} = {scalars.to_word(name, dtype)};"
        yield "}"

    def _lines(self, task: Task, body: Sequence[Let | Fold | Product]) -> Iterator[str]:
        for part in body:
            yield from self._fold(task, part) if isinstance(part, Fold) else [self._lets([part])]

    def _fold(self, task: Task, fold: Fold) -> Iterator[str]:
        """Loops are unrolled here: wgpu's guard against endless ones stops drivers doing it."""
        lanes, name = task.lanes, fold.name
        body = self._lets(fold.body)
        body += f" {name} = {scalars.arithmetic(fold.op, fold.dtype, name, fold.term)};"

        def term(counter: str) -> str:
            return f"{{ let {fold.counter} = {counter}; {body} }}"

        rounds, copies = _rounds(task, fold, self._unroll)
        looped = rounds * copies * lanes if rounds > 1 else 0
        yield f"var {name} = {scalars.identity(fold.op, fold.dtype)};"
        if looped:
            yield f"for (var k = 0u; k < {looped}u; k += {copies * lanes}u) {{"
            yield from (term(f"k + lane + {copy * lanes}u") for copy in range(copies))
            yield "}"
        for start in range(looped, fold.extent, lanes):
            guard = f"if lane < {fold.extent - start}u " * (start + lanes > fold.extent)
            yield guard + term(f"lane + {start}u")
        yield from _combine_lanes(task, fold)


def iterations(task: Task, unroll: int) -> int:
    """An upper limit on one thread's loop iterations, over all of a partition's blocks."""
    inner = sum(_rounds(task, fold, unroll)[0] + 1 for fold in folds(task.kernel))
    return (inner + 1) * task.blocks + 1


def _rounds(task: Task, fold: Fold, unroll: int) -> tuple[int, int]:
    """The iterations of a fold's loop, and the terms that a thread takes in each."""
    terms = fold.extent // task.lanes
    copies = max(1, min(unroll, terms, _UNROLLED_INSTRUCTIONS // (len(fold.body) + 1)))
    return terms // copies, copies


def _combine_lanes(task: Task, fold: Fold) -> Iterator[str]:
    """Every lane ends with the whole result, which a later fold may need."""
    name, left = fold.name, task.lanes
    gap = 1 if task.lanes_adjacent else task.elements
    share = f"partial[thread] = {scalars.to_word(name, fold.dtype)};"

    def gather(first: str, count: int, stride: int) -> Iterator[str]:
        for n in range(count):
            word = scalars.from_word(f"partial[{first} + {n * stride * gap}u]", fold.dtype)
            yield f"{name} = {scalars.arithmetic(fold.op, fold.dtype, name, word) if n else word};"

    if left == 1:
        return
    yield f"{share} workgroupBarrier();"
    while left > _RADIX:
        count = min(_RADIX, left // 4)
        left //= count
        yield f"if lane < {left}u {{"
        yield from gather("thread", count, left)
        yield f"{share} }} workgroupBarrier();"
    yield from gather(f"thread - lane * {gap}u", left, 1)
    yield "workgroupBarrier();"
