"""Decides which kernel computes each node of a lowered graph, and which nodes are stored.

Stages are counted back from the end of the step, and a stage has one kernel for each array size.
Nodes are visited last to first, so that every read of a node is known when it is placed:

1. If its earliest readers want just the element that their kernel is writing, it joins that
   kernel. That is how a product, its bias, its activation and an optimiser's update become one.
2. Otherwise, if that repeats little work, each reader computes what it needs. That is how
   elementwise work moves into the loop of a reduction.
3. Otherwise it is stored, by a kernel one stage before its earliest reader.

A product's operands are always stored, and read through their views. A loop has a stage to itself,
after one that copies its operands.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from surefoot._graph.positions import Algebra, Position
from surefoot._protocols.ir import ELEMENTWISE, FLOATS, REDUCTIONS, SOURCES, VIEWS, Graph, Node
from surefoot._protocols.loop import Slot

# A reduction this short is unrolled, and then fuses like an elementwise operation.
_UNROLLED = 4
# Limits on computing a node more than once: copies of its code, and evaluations in all. So few
# evaluations leave most of a GPU idle, and cost less than another stage.
_COPIES, _EVALUATIONS = 4, 4096


class KernelKey(NamedTuple):
    """Identifies a kernel: a stage has one for each array size. Size 0 reads products' operands."""

    stage: int
    size: int


class Read(NamedTuple):
    """One element of a node that is not a view."""

    node_id: int
    at: Position


class Evaluation(NamedTuple):
    """How one kernel gets one element of a node."""

    key: KernelKey
    at: Position
    reads: list[Read]
    counter: Position | None = None
    """A reduction's loop counter, or a concatenation's coordinate along its axis."""
    ends: tuple[int, ...] = ()
    """For a concatenation, where each read's part ends."""


class Loop(NamedTuple):
    node: Node
    stage: int
    slots: list[Slot]
    """For its body's state, and then its stacked outputs."""


Use: TypeAlias = tuple[KernelKey, Position]


class Fusion:
    """`results` says where to put which nodes. Temporaries are numbered from `first_temporary`."""

    def __init__(
        self, graph: Graph, results: Sequence[tuple[Slot, int]], first_temporary: int
    ) -> None:
        self.graph = graph
        self.algebra = Algebra()
        self.evaluations: dict[int, list[Evaluation]] = {}
        self.puts: list[tuple[KernelKey, Slot, Read]] = []
        self.loops: list[Loop] = []
        self.stored: dict[int, Slot] = {}
        self.temporaries: list[tuple[int, int, int]] = []
        """The size of each, the stage that writes it, and the last that reads it."""
        self._first_temporary = first_temporary
        self._uses: dict[int, dict[Use, int]] = defaultdict(lambda: defaultdict(int))
        """With a bit for each put of that kernel that depends on the use."""
        self._puts_of_products = self._puts_of_folds = 0
        self._loop_results: dict[int, dict[int, int]] = defaultdict(dict)
        self._compared = {
            self._base_of(operand)
            for node in graph.nodes
            if node.op in ("equal", "not_equal", "bitcast")
            for operand in node.operands
            if graph.nodes[operand].dtype in FLOATS
        }
        for slot, node_id in results:
            self._put(0, slot, node_id)
        for node_id, node in reversed(list(enumerate(graph.nodes))):
            if node_id not in self._uses or node.op in SOURCES:
                continue
            if node.op == "result":
                self._loop_results[node.operands[0]][node.parameters[0]] = node_id
                self._uses[node.operands[0]].update(self._uses.pop(node_id))
            elif node.op == "loop":
                self._place_loop(node_id, [key.stage for key, _ in self._uses.pop(node_id)])
            else:
                self._assign_kernel(node_id, self._uses.pop(node_id))

    def read(self, node_id: int, at: Position) -> Read:
        """Resolves a chain of views to an element of the node beneath them."""
        algebra, nodes = self.algebra, self.graph.nodes
        while (node := nodes[node_id]).op in VIEWS:
            node_id = node.operands[0]
            shape = nodes[node_id].shape
            if node.op == "broadcast":
                at = self._before_broadcast(at, node, nodes[node_id])
            elif node.op != "reshape":
                coordinates = algebra.split(at, node.shape)
                if node.op == "transpose":
                    coordinates = [coordinates[node.parameters.index(a)] for a in range(len(shape))]
                elif node.op == "slice":
                    steps = zip(coordinates, node.parameters, strict=True)
                    coordinates = [algebra.total([(c, step)], start) for c, (start, step) in steps]
                elif node.op == "windows":
                    axis, step, dilation = node.parameters
                    within = coordinates.pop()
                    coordinates[axis] = algebra.total(
                        [(coordinates[axis], step), (within, dilation)]
                    )
                else:
                    for axis in node.parameters:
                        coordinates[axis] = algebra.mirror(coordinates[axis], shape[axis])
                at = algebra.join(coordinates, shape)
        return Read(node_id, at)

    def _assign_kernel(self, node_id: int, uses: dict[Use, int]) -> None:
        node = self.graph.nodes[node_id]
        stages = [key.stage for key, _ in uses]
        earliest, latest = max(stages), min(stages)
        key, own = KernelKey(earliest, node.size), self.algebra.element(node.size)
        is_product, is_fold = node.op == "matmul", self._extent(node) > _UNROLLED
        taken = self._puts_of_products if is_product or is_fold else 0
        taken |= self._puts_of_folds if is_product else 0
        puts = uses.get((key, own), 0)
        if stages.count(earliest) > 1 or not puts or puts & taken:
            if not is_product and not is_fold and self._may_recompute(node_id, list(uses)):
                self.evaluations[node_id] = [self._evaluation(node, *u, uses[u]) for u in uses]
                return
            key, puts = KernelKey(earliest + 1, node.size), 0
        if latest < key.stage:
            puts |= 1 << len(self.puts)
            self.stored[node_id] = self._temporary(node.size, key.stage, latest)
            self.puts.append((key, self.stored[node_id], Read(node_id, own)))
        self._puts_of_products |= puts * is_product
        self._puts_of_folds |= puts * is_fold
        self.evaluations[node_id] = [self._evaluation(node, key, own, puts)]

    def _may_recompute(self, node_id: int, uses: list[Use]) -> bool:
        nodes = self.graph.nodes
        node = nodes[node_id]
        if any(at.indirect or not key.size for key, at in uses):
            return False
        count = sum(key.size * (at.fold.high + 1 if at.fold else 1) for key, at in uses)
        if len(uses) == 1 and 2 * count <= 3 * node.size:  # as when it is padded
            return True
        # Two copies of a formula may round differently, and then x == max(x) would find nothing.
        if len(uses) > _COPIES or node_id in self._compared:
            return False
        # An outer product of its operands is cheaper to compute again than to store.
        grows = node.op in ELEMENTWISE and node.size > sum(nodes[o].size for o in node.operands)
        return grows or count <= max(node.size, _EVALUATIONS)

    def _evaluation(self, node: Node, key: KernelKey, at: Position, puts: int) -> Evaluation:
        algebra, nodes = self.algebra, self.graph.nodes
        operands, first = node.operands, nodes[node.operands[0]]
        if node.op == "matmul":
            return self._product(node, key)
        if node.op in ELEMENTWISE:
            reads = [self.read(o, self._before_broadcast(at, node, nodes[o])) for o in operands]
            evaluation = Evaluation(key, at, reads)
        elif node.op in REDUCTIONS:
            evaluation = self._reduction(node, key, at)
        elif node.op == "concat":
            evaluation = self._concatenation(node, key, at)
        else:
            group, row, column = algebra.split(at, node.shape)
            which = self.read(operands[1], algebra.join([group, row], node.shape[:2]))
            row = algebra.lookup(*which, first.shape[1])
            source = self.read(operands[0], algebra.join([group, row, column], first.shape))
            self._uses[which.node_id][key, which.at] |= puts
            evaluation = Evaluation(key, at, [source])
        for read in evaluation.reads:
            self._uses[read.node_id][key, read.at] |= puts
        return evaluation

    def _reduction(self, node: Node, key: KernelKey, at: Position) -> Evaluation:
        algebra, axes, extent = self.algebra, node.parameters, self._extent(node)
        shape = self.graph.nodes[node.operands[0]].shape

        def term(counter: Position) -> Read:
            kept = iter(algebra.split(at, node.shape))
            reduced = iter(algebra.split(counter, tuple(shape[axis] for axis in axes)))
            coordinates = [next(reduced if axis in axes else kept) for axis in range(len(shape))]
            return self.read(node.operands[0], algebra.join(coordinates, shape))

        if extent <= _UNROLLED:
            return Evaluation(key, at, [term(Position((), k)) for k in range(extent)])
        counter = algebra.counter(extent)
        return Evaluation(key, at, [term(counter)], counter)

    def _concatenation(self, node: Node, key: KernelKey, at: Position) -> Evaluation:
        (axis,) = node.parameters
        coordinates = self.algebra.split(at, node.shape)
        along, start, reads, ends = coordinates[axis], 0, [], []
        for operand in node.operands:
            shape = self.graph.nodes[operand].shape
            end = start + shape[axis]
            if along.offset < end and along.high >= start:
                coordinates[axis] = self.algebra.window(along, start, shape[axis])
                reads.append(self.read(operand, self.algebra.join(coordinates, shape)))
                ends.append(end)
            start = end
        return Evaluation(key, at, reads, along, tuple(ends))

    def _product(self, node: Node, key: KernelKey) -> Evaluation:
        algebra, (a, b) = self.algebra, node.operands
        (groups, rows, inner), columns = self.graph.nodes[a].shape, node.shape[2]
        group, k = algebra.axis("group", groups), algebra.axis("inner", inner)
        row, column = algebra.axis("line", rows), algebra.axis("line", columns)
        reads = [
            self.read(a, algebra.join([group, row, k], (groups, rows, inner))),
            self.read(b, algebra.join([group, k, column], (groups, inner, columns))),
        ]
        for read in reads:
            self._uses[read.node_id][KernelKey(key.stage, 0), read.at] = 0
        return Evaluation(key, algebra.element(node.size), reads)

    def _place_loop(self, node_id: int, readers: Sequence[int]) -> None:
        nodes, stage, last_read = self.graph.nodes, max(readers) + 1, min(readers)
        node = nodes[node_id]
        body, length = node.parameters
        slots = [self._temporary(nodes[o].size, stage + 1, last_read) for o in node.operands]
        for slot, operand in zip(slots, node.operands, strict=True):
            self._put(stage + 1, slot, operand)
        slots += [
            self._temporary(length * body.nodes[y].size, stage, last_read) for y in body.outputs
        ]
        self.stored |= {result: slots[n] for n, result in self._loop_results[node_id].items()}
        self.loops.append(Loop(node, stage, slots))

    def _put(self, stage: int, slot: Slot, node_id: int) -> None:
        if size := self.graph.nodes[node_id].size:
            key, read = KernelKey(stage, size), self.read(node_id, self.algebra.element(size))
            self._uses[read.node_id][key, read.at] |= 1 << len(self.puts)
            self.puts.append((key, slot, read))

    def _temporary(self, size: int, written: int, last_read: int) -> Slot:
        self.temporaries.append((size, written, last_read))
        return Slot("temporary", self._first_temporary + len(self.temporaries) - 1)

    def _before_broadcast(self, at: Position, node: Node, operand: Node) -> Position:
        if operand.size == node.size:
            return at
        coordinates = self.algebra.split(at, node.shape)[len(node.shape) - len(operand.shape) :]
        pairs = zip(coordinates, operand.shape, strict=True)
        return self.algebra.join([c if n > 1 else Position() for c, n in pairs], operand.shape)

    def _extent(self, node: Node) -> int:
        """How many terms each element has."""
        if node.op not in REDUCTIONS:
            return 1
        return math.prod(self.graph.nodes[node.operands[0]].shape[a] for a in node.parameters)

    def _base_of(self, node_id: int) -> int:
        while self.graph.nodes[node_id].op in VIEWS:
            node_id = self.graph.nodes[node_id].operands[0]
        return node_id
