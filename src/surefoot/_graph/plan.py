"""Emits a fused graph as kernels of scalar instructions, for a backend to compile."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from surefoot._errors import OutOfMemoryError
from surefoot._graph.fusion import Evaluation, Fusion, Loop, Read
from surefoot._graph.lowering import lower
from surefoot._graph.positions import Atom, Position
from surefoot._protocols.backend import CompileError
from surefoot._protocols.ir import REDUCTIONS, Graph, Node
from surefoot._protocols.loop import (
    Compiler,
    Fold,
    Kernel,
    Let,
    Operand,
    Plan,
    Product,
    Put,
    Repeat,
    Slot,
    Stage,
    Temporary,
)
from surefoot._util.arrays import HostArray

_Compiled = TypeVar("_Compiled")


def make_plan(graph: Graph, suits_product: Callable[[int, int, int, int], bool]) -> Plan:
    changing, graph = graph.changing, lower(graph, suits_product)
    sources = {node_id: Slot("state", number) for number, node_id in enumerate(graph.state)}
    sources |= {node_id: Slot("input", number) for number, node_id in enumerate(graph.inputs)}
    results = [(Slot("next", number), graph.next_state[number]) for number in changing]
    results += [(Slot("output", number), node_id) for number, node_id in enumerate(graph.outputs)]
    planner = _Planner()
    return Plan(
        planner.stages(graph, sources, results) or [Stage(0, [])],
        graph.specs(graph.state),
        changing,
        graph.specs(graph.inputs),
        graph.specs(graph.outputs),
        planner.constants,
        planner.temporaries,
    )


def compiled(graph: Graph, compiler: Compiler, compile: Callable[[Plan], _Compiled]) -> _Compiled:
    """`compile` is one of the compiler's methods. Tiled products are left out if it refuses one."""
    try:
        return compile(make_plan(graph, compiler.suits_product))
    except CompileError as error:
        if all(node.op != "matmul" for node in lower(graph, compiler.suits_product).all_nodes()):
            raise
        message = f"the loop's products run as slower, fused kernels, as {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return compile(make_plan(graph, lambda *shape: False))


class _Planner:
    """What a step shares with the bodies of its loops."""

    def __init__(self) -> None:
        self.constants: list[HostArray] = []
        self.temporaries: list[Temporary] = []
        self._count = 0

    def stages(
        self, graph: Graph, sources: dict[int, Slot], results: Sequence[tuple[Slot, int]]
    ) -> list[Stage | Repeat]:
        first = len(self.temporaries)
        fusion = Fusion(graph, results, first)
        self.temporaries += [Temporary(size, 0, 0) for size, _, _ in fusion.temporaries]
        kernels = self._kernels(fusion, sources)
        stages: list[Stage | Repeat] = []
        numbers: dict[int, range] = {}
        for stage in range(max(kernels, default=-1), -1, -1):
            start = self._count
            if kernels[stage]:
                stages.append(self._stage(kernels[stage]))
            stages += [self._repeat(loop) for loop in fusion.loops if loop.stage == stage]
            numbers[stage] = range(start, self._count)
        for number, (size, made, read) in enumerate(fusion.temporaries, start=first):
            self.temporaries[number] = Temporary(size, numbers[made].start, numbers[read].stop - 1)
        return stages

    def _kernels(self, fusion: Fusion, sources: dict[int, Slot]) -> dict[int, list[Kernel]]:
        graph, slots = fusion.graph, fusion.stored | sources
        for node_id, array in graph.constants.items():
            if array.size > 1:
                slots[node_id] = Slot("constant", len(self.constants))
                self.constants.append(array)
        writers = {key: _Writer(graph, slots, key.size) for key, _, _ in fusion.puts}
        for node_id in sorted(fusion.evaluations):
            for evaluation in fusion.evaluations[node_id]:
                writers[evaluation.key].compute(node_id, evaluation)
        for key, slot, read in fusion.puts:
            put = Put(slot, writers[key].value(read), graph.nodes[read.node_id].dtype)
            writers[key].kernel.puts.append(put)
        kernels = defaultdict(list)
        for key, writer in writers.items():
            kernels[key.stage].append(writer.kernel)
        return kernels

    def _stage(self, kernels: list[Kernel]) -> Stage:
        self._count += 1
        return Stage(self._count - 1, kernels)

    def _repeat(self, loop: Loop) -> Repeat:
        """The body writes to temporaries of its own, and a last stage copies them into place."""
        (body, length), start = loop.node.parameters, self._count
        made = {n: body.next_state[n] for n in body.changing}
        made |= dict(enumerate(body.outputs, start=len(body.state)))
        own = {n: Slot("temporary", number) for number, n in enumerate(made, len(self.temporaries))}
        self.temporaries += [Temporary(0, 0, 0)] * len(own)
        sources = dict(zip(body.state, loop.slots, strict=False))
        stages = self.stages(body, sources, [(own[n], node_id) for n, node_id in made.items()])
        copies: dict[int, Kernel] = {}
        for n, node_id in made.items():
            size = body.nodes[node_id].size
            self.temporaries[own[n].number] = Temporary(size, start, self._count)
            if size:
                count = own[1] if n >= len(body.state) else None
                _copy(copies.setdefault(size, Kernel(size)), own[n], loop.slots[n], count)
        return Repeat([*stages, self._stage(list(copies.values()))], loop.slots[0], length)


def _copy(kernel: Kernel, source: Slot, target: Slot, count: Slot | None) -> None:
    """With `count`, which has already moved on, to the row before that of a stack."""
    word, zero, after, row, at = (f"v{5 * len(kernel.puts) + n}" for n in range(5))
    kernel.body.append(Let(word, "uint32", "load", ("i",), (source, 0)))
    if count is not None:
        kernel.body += [
            Let(zero, "index", "linear", (), ((), 0)),
            Let(after, "index", "load", (zero,), (count, 0)),
            Let(row, "index", "window", (after,), (1, 1 << 31)),
            Let(at, "index", "linear", (row, "i"), ((kernel.size, 1), 0)),
        ]
    kernel.puts.append(Put(target, word, "uint32", "i" if count is None else at))
    kernel.partitions[source] = 1  # any range of the body may still be reading the target


class _Writer:
    """One kernel. An instruction goes inside a fold only if it varies with that fold's counter."""

    def __init__(self, graph: Graph, slots: dict[int, Slot], size: int, prefix: str = "v") -> None:
        self.kernel, self._prefix = Kernel(size), prefix
        self._graph, self._slots = graph, slots
        self._names: dict[Any, str] = {}
        self._count = 0
        self._bodies: dict[Atom, list[Let]] = defaultdict(list)
        self._largest_load: dict[Atom, tuple[int, bool]] = {}

    def compute(self, node_id: int, evaluation: Evaluation) -> None:
        node, fold = self._graph.nodes[node_id], evaluation.at.fold
        if node.op == "matmul":
            self._names[Read(node_id, evaluation.at)] = self._product(node, evaluation.reads)
            return
        values = [self.value(read) for read in evaluation.reads]
        name = values[-1]
        if node.op in REDUCTIONS and evaluation.counter is not None:
            name = self._fold(node, evaluation.counter.terms[0][0], name)
        elif node.op in REDUCTIONS:
            name = values[0]
            for value in values[1:]:
                name = self._let(fold, node.dtype, REDUCTIONS[node.op], (name, value))
        elif node.op == "concat" and evaluation.counter is not None:
            for value, end in reversed(list(zip(values, evaluation.ends, strict=True))[:-1]):
                before = self._let(fold, "bool", "before", (self._index(evaluation.counter),), end)
                name = self._let(fold, node.dtype, "where", (before, value, name))
        elif node.op != "take":
            source = self._graph.nodes[node.operands[-1]].dtype
            name = self._let(fold, node.dtype, node.op, tuple(values), source)
        self._names[Read(node_id, evaluation.at)] = name

    def value(self, read: Read) -> str:
        if read not in self._names:
            node, fold = self._graph.nodes[read.node_id], read.at.fold
            if node.op == "constant" and node.size == 1:
                literal = self._graph.constants[read.node_id].item()
                self._names[read] = self._let(None, node.dtype, "literal", (), literal)
            else:
                index, slot = self._index(Position(read.at.terms)), self._slots[read.node_id]
                detail = (slot, read.at.offset)
                self._names[read] = self._let(fold, node.dtype, "load", (index,), detail)
                if slot.kind == "temporary":
                    partitions, count = self.kernel.partitions, self._partitions(read.at, node.size)
                    partitions[slot] = math.gcd(partitions.get(slot, 0), count)
                if fold is not None:
                    self._note_load(fold, read.at)
        return self._names[read]

    def _partitions(self, at: Position, size: int) -> int:
        """They line up where the leading digit of the kernel's element leads the position too."""
        for atom, factor in at.terms:
            leading = atom.kind == "digit" and atom.detail[1] is None
            counter, divisor = (atom.base.lone, atom.detail[0]) if leading else (atom, 1)
            if counter is not None and counter.detail == "element":
                count = atom.high + 1
                whole = count * divisor == self.kernel.size and count * factor == size
                if whole and at.high < size:
                    return count
        return 1

    def _product(self, node: Node, reads: Sequence[Read]) -> str:
        def operand(read: Read) -> Operand:
            writer = _Writer(self._graph, self._slots, 0, "w")
            term, lets = writer.value(read), cast(list[Let], writer.kernel.body)
            return Operand(lets, term, _run(read.at, "inner") > _run(read.at, "line"))

        shape = (*self._graph.nodes[node.operands[0]].shape, node.shape[2])
        product = Product(self._fresh(), cast(Any, shape), *map(operand, reads))
        self.kernel.body.append(product)
        return product.name

    def _note_load(self, fold: Atom, at: Position) -> None:
        # A load whose address is the same for every element is a broadcast, and does not count.
        alone = all(Position(((atom, 1),)).fold for atom, _ in at.terms) and self.kernel.size > 1
        adjacent = any(factor == 1 and fold in (atom, atom.fold) for atom, factor in at.terms)
        fastest = any(_is_lowest_digit(atom) for atom, _ in at.terms)
        load = (0 if alone else at.high + (fastest << 32), adjacent)
        self._largest_load[fold] = max(self._largest_load.get(fold, load), load)

    def _fold(self, node: Node, counter: Atom, term: str) -> str:
        contiguous = self._largest_load.get(counter, (0, False))[1]
        name, body = self._fresh(), self._bodies.pop(counter, [])
        op, extent = REDUCTIONS[node.op], counter.high + 1
        self.kernel.body.append(
            Fold(name, node.dtype, op, self._atom(counter), extent, body, term, contiguous)
        )
        return name

    def _index(self, at: Position) -> str:
        if at.lone is not None:
            return self._atom(at.lone)
        if at not in self._names:
            if at.high >= 1 << 31:
                raise OutOfMemoryError("the step indexes an array of over 2^31 elements")
            atoms = tuple(self._atom(atom) for atom, _ in at.terms)
            detail = (tuple(factor for _, factor in at.terms), at.offset)
            self._names[at] = self._let(at.fold, "index", "linear", atoms, detail)
        return self._names[at]

    def _atom(self, atom: Atom) -> str:
        if atom not in self._names:
            if atom.kind == "counter":
                name = self._fresh() if atom.detail == "fold" else atom.detail
                name = "i" if name == "element" else name
            elif atom.kind == "lookup":
                value = self.value(Read(atom.detail, atom.base))
                name = self._let(atom.fold, "index", "lookup", (value,), atom.high)
            else:
                name = self._let(
                    atom.fold, "index", atom.kind, (self._index(atom.base),), atom.detail
                )
            self._names[atom] = name
        return self._names[atom]

    def _let(
        self, fold: Atom | None, dtype: str, op: str, operands: tuple[str, ...], detail: Any = None
    ) -> str:
        let = Let(self._fresh(), dtype, op, operands, detail)
        (self.kernel.body if fold is None else self._bodies[fold]).append(let)
        return let.name

    def _fresh(self) -> str:
        self._count += 1
        return f"{self._prefix}{self._count}"


def _run(at: Position, counter: str) -> int:
    """How many adjacent words, up to a cache sector's, are read as a named counter advances."""
    runs = [0]
    for atom, factor in at.terms:
        if factor == 1 and atom.detail == counter:
            runs.append(atom.high + 1)
        elif factor == 1 and (atom.kind != "digit" or atom.detail[0] == 1):
            runs.append(min(atom.high + 1, _run(atom.base, counter)))
    return min(max(runs), 8)


def _is_lowest_digit(atom: Atom) -> bool:
    """Whether it changes from each element of the kernel to the next."""
    if atom.kind == "digit" and atom.detail[0] == 1 and atom.base.lone is not None:
        atom = atom.base.lone
    return bool(atom.detail == "element")
