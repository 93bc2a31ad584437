"""The tiled product: which tile suits a shape, and WGSL for one tile.

A workgroup copies `depth` terms of its rows and columns into two panels of workgroup memory, and
each thread adds their products to blocks of 4 x 4 results in registers. A small tile has fewer
blocks than threads, and then several slices of the threads share the terms. The sums go through
the same memory to the rest of the kernel, so that its code is needed only once.

A vector in a panel holds four lines that are a quarter of the tile apart. So neighbouring threads
load, and later write, neighbouring words.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from surefoot._protocols.loop import Let, Operand, Product

Shape = tuple[int, int, int, int]

_SIDES = (16, 32, 64, 128)
# Of 16 bytes each: with `partial`, within the 32 KiB that every GPU has.
_MOST_VECTORS = 1536
# In multiply-adds of a multiprocessor: loading a value, and waiting for a load. On an H200 the
# CNN of `surefoot bench loop` runs alike with a wait of half or three times this.
_LOAD, _LATENCY = 16, 20_000


class Tiling(NamedTuple):
    rows: int
    columns: int
    threads: int

    @property
    def blocks(self) -> tuple[int, int]:
        """How many a thread has, down and across."""
        count = max(1, self.rows * self.columns // (16 * self.threads))
        return (2, 2) if count == 4 else (count, 1) if self.rows > self.columns else (1, count)

    @property
    def slices(self) -> int:
        return max(1, 16 * self.threads // (self.rows * self.columns))

    @property
    def depth(self) -> int:
        """Enough for each thread to load a vector of each panel."""
        return max(16, 4 * self.slices, 4 * self.threads // min(self.rows, self.columns))

    @property
    def vectors(self) -> int:
        """A panel's rows have a spare one, which keeps stores on different banks."""
        return max(4 * self.threads, self.depth * ((self.rows + self.columns) // 4 + 2))

    def tiles(self, shape: Shape) -> int:
        return shape[0] * -(-shape[1] // self.rows) * -(-shape[3] // self.columns)


def choose_tiling(shape: Shape, threads: int, cores: int, largest: int) -> Tiling:
    def cost(tiling: Tiling) -> float:
        rows, columns, depth = tiling.rows, tiling.columns, tiling.depth
        # Each block reads two vectors for 16 multiply-adds; blocks side by side share them.
        reads = sum(tiling.blocks) / (tiling.blocks[0] * tiling.blocks[1])
        each = depth * (rows * columns * (1 + reads / 4) + _LOAD * (rows + columns))
        waves = -(-tiling.tiles(shape) // cores)
        return (-(-shape[2] // depth) + 1) * (waves * each + _LATENCY)

    sides = [side for side in _SIDES if side <= largest]
    tilings = (Tiling(rows, columns, threads) for rows in sides for columns in sides)
    return min(
        (
            each
            for each in tilings
            if each.vectors <= _MOST_VECTORS and threads <= each.rows * each.columns <= 64 * threads
        ),
        key=cost,
    )


class Tile:
    """`lines` gives the WGSL of instructions. Without `unrolled`, code is kept short."""

    def __init__(
        self,
        product: Product,
        tiling: Tiling,
        lines: Callable[[Sequence[Let]], str],
        unrolled: bool,
    ) -> None:
        self._product, self._tiling, self._lines, self._unrolled = product, tiling, lines, unrolled
        self._blocks = list(itertools.product(*map(range, tiling.blocks)))
        self._down = tiling.rows // 4 // tiling.blocks[0]
        self._across = tiling.columns // 4 // tiling.blocks[1]
        self._second_panel = tiling.depth * (tiling.rows // 4 + 1)

    def source(self, body: str, words: Sequence[str], targets: Sequence[str]) -> Iterator[str]:
        """The rest of the kernel is `body`, after which each word goes to its target."""
        tiling, (_, rows, inner, columns) = self._tiling, self._product.shape
        down, across = -(-rows // tiling.rows), -(-columns // tiling.columns)
        # FXC takes many times longer over a loop whose end it knows.
        yield "let unknown = control.zero;"
        yield f"let group = block / {down * across}u;"
        yield f"let top = block / {across}u % {down}u * {tiling.rows}u;"
        yield f"let left = block % {across}u * {tiling.columns}u;"
        yield from (f"var sums{p}{q} = mat4x4<f32>();" for p, q in self._blocks)
        loads = [
            *self._loads("a", self._product.a, "top", rows, tiling.rows, 0),
            *self._loads("b", self._product.b, "left", columns, tiling.columns, self._second_panel),
        ]
        # The next panels are on their way while the last are multiplied.
        yield f"for (var k = 0u; k < {inner + tiling.depth}u + unknown; k += {tiling.depth}u) {{"
        yield from (load for load, _ in loads)
        yield "if k > 0u {"
        yield from self._multiply()
        yield "} workgroupBarrier();"
        yield from (store for _, store in loads)
        yield "workgroupBarrier(); }"
        yield from self._finish(body, words, targets)

    def _loads(
        self, name: str, operand: Operand, corner: str, length: int, side: int, panel: int
    ) -> Iterator[tuple[str, str]]:
        """A thread's loads, each with its store. Lines past the end repeat the last one."""
        depth, threads, inner = self._tiling.depth, self._tiling.threads, self._product.shape[2]
        slots, element = side // 4, self._lines(operand.body)
        for start in range(0, slots * depth, threads):
            if operand.contiguous:
                term, slot = f"thread % {depth}u", f"thread / {depth}u + {start // depth}u"
            else:
                term, slot = f"thread / {slots}u + {start // slots}u", f"thread % {slots}u"
            vector = f"{name}{start}"
            load = f"var {vector} = vec4<f32>(); if k + {term} < {inner}u {{"
            load += f" let inner = k + {term};"
            for n, component in enumerate("xyzw"):
                line = f"{corner} + {slot} + {n * slots}u"
                line = f"min({line}, {length - 1}u)" if length % side else line
                load += (
                    f" {{ let line = {line}; {element} {vector}.{component} = {operand.term}; }}"
                )
            yield load + " }", f"panels[{panel}u + ({term}) * {slots + 1}u + {slot}] = {vector};"

    def _multiply(self) -> Iterator[str]:
        tiling, down, across = self._tiling, self._down, self._across
        pitches = (tiling.rows // 4 + 1, tiling.columns // 4 + 1)
        yield f"let part = thread / {down * across}u;"
        yield f"let a = part * {pitches[0]}u + thread / {across}u % {down}u;"
        yield f"let b = {self._second_panel}u + part * {pitches[1]}u + thread % {across}u;"

        def term(n: str) -> str:
            xs = (f"panels[a + {n} * {pitches[0]}u + {p * down}u]" for p in range(tiling.blocks[0]))
            ys = (
                f"panels[b + {n} * {pitches[1]}u + {q * across}u]" for q in range(tiling.blocks[1])
            )
            lets = [f"let x{p} = {x};" for p, x in enumerate(xs)]
            lets += [f"let y{q} = {y};" for q, y in enumerate(ys)]
            lets += [f"sums{p}{q} = add_outer(sums{p}{q}, x{p}, y{q});" for p, q in self._blocks]
            return f"{{ {' '.join(lets)} }}"

        if self._unrolled:
            yield from (term(f"{n}u") for n in range(0, tiling.depth, tiling.slices))
        else:
            yield f"for (var n = 0u; n < {tiling.depth}u; n += {tiling.slices}u) {term('n')}"

    def _finish(self, body: str, words: Sequence[str], targets: Sequence[str]) -> Iterator[str]:
        tiling, (_, rows, _, columns) = self._tiling, self._product.shape
        threads, down, across = tiling.threads, self._down, self._across
        places, each = down * across, 16 // tiling.slices
        # Several elements load before any stores, as a load cannot pass a store to its buffer.
        copies = range(min(each, 4) if self._unrolled else 1)
        yield f"for (var own = 0u; own < {len(self._blocks)}u + unknown; own++) {{"
        for number, (p, q) in enumerate(self._blocks):
            stores = (f"panels[thread + {n * threads}u] = sums{p}{q}[{n}];" for n in range(4))
            yield f"if own == {number}u {{ {' '.join(stores)} }}"
        yield "workgroupBarrier();"
        yield f"for (var n = 0u; n < {each}u + unknown; n += {len(copies)}u) {{"
        for c in copies:
            yield f"let e{c} = thread + (n + {c}u) * {threads}u;"
            yield (
                f"let row{c} = top + e{c} / {across}u % {down}u"
                f" + own / {tiling.blocks[1]}u * {down}u"
                f" + e{c} / {4 * places}u * {tiling.rows // 4}u;"
            )
            yield (
                f"let column{c} = left + e{c} % {across}u + own % {tiling.blocks[1]}u * {across}u"
                f" + e{c} / {places}u % 4u * {tiling.columns // 4}u;"
            )
            yield f"let inside{c} = (row{c} < {rows}u) & (column{c} < {columns}u);"
            yield (
                f"let i{c} = (group * {rows}u + min(row{c}, {rows - 1}u)) * {columns}u"
                f" + min(column{c}, {columns - 1}u);"
            )
            yield " ".join(f"var word{c}_{n} = 0u;" for n in range(len(words)))
            at = f"e{c} % {places}u + e{c} / {4 * places}u * {threads}u"
            parts = (
                f"panels[at + {s * places}u][e{c} / {places}u % 4u]" for s in range(tiling.slices)
            )
            yield f"{{ let i = i{c}; let at = {at}; let {self._product.name} = {' + '.join(parts)};"
            yield body
            yield " ".join(f"word{c}_{n} = {word};" for n, word in enumerate(words)) + " }"
        for c in copies:
            stores = (f"{target} = word{c}_{n};" for n, target in enumerate(targets))
            yield f"if inside{c} {{ let i = i{c}; {' '.join(stores)} }}"
        yield "} workgroupBarrier(); }"
