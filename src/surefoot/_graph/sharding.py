"""Finds how each array of a step lies across devices that hold different rows of the batch.

An array is whole on every device, split along the axis that carries the batch, or a partial result
of a reduction over the batch. Each operation says how it needs its operands. Where they lie
otherwise, the devices exchange them. So any graph gives one device's results: a rule only saves
work, and an operation without one takes whole operands.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from surefoot._protocols.ir import ELEMENTWISE, REDUCTIONS, SOURCES, Graph, Node, Shape


class Split(NamedTuple):
    """Position p along `axis` belongs to the batch's row p // inner % rows."""

    axis: int
    inner: int = 1


class Partial(NamedTuple):
    """Every device has an array of the whole shape, and `op` combines them."""

    op: str


Layout: TypeAlias = Split | Partial | None
"""None is the whole array."""


class Sharding(NamedTuple):
    """How an operation needs its operands, and how its result then lies."""

    operands: Sequence[Layout]
    result: Layout
    body: Sequence["Sharding"] = ()
    """Of a loop that each device runs on its own rows."""

    def is_exchanged_for(self, needed: Layout) -> bool:
        """A whole array can be laid out in any way without an exchange."""
        return self.result not in (None, needed)


class _Operation(NamedTuple):
    node: Node
    shapes: list[Shape]
    splits: list[Split | None]
    """How the operands lie now. At least one is split."""
    rows: int


_SUM = Partial("add")
# These commute with a sum over devices, so a weight that is used many times is exchanged once.
_LINEAR = ("reshape", "transpose", "add")


def shardings(
    graph: Graph, sources: Mapping[int, Layout], rows: int, in_loop: bool = False
) -> list[Sharding]:
    """For each node, given how the state and the inputs lie."""
    found: list[Sharding] = []
    for node_id, node in enumerate(graph.nodes):
        layouts = [found[operand].result for operand in node.operands]
        splits = [layout if isinstance(layout, Split) else None for layout in layouts]
        shapes = [graph.nodes[operand].shape for operand in node.operands]
        # A loop adds its partial sums to a total that starts out whole.
        summands = {_SUM, None} if in_loop and node.op == "add" else {_SUM}
        sharding = None
        if node.op in SOURCES:
            sharding = Sharding((), sources.get(node_id))
        elif node.op in _LINEAR and _SUM in layouts and summands.issuperset(layouts):
            sharding = Sharding([_SUM] * len(layouts), _SUM)
        elif any(splits) and node.op in RULES:
            sharding = RULES[node.op](_Operation(node, shapes, splits, rows))
        elif any(splits) and node.op == "loop":
            sharding = _loop(node.parameters[0], splits, rows)
        elif node.op == "result" and (loop := found[node.operands[0]]).body:
            body = graph.nodes[node.operands[0]].parameters[0]
            sharding = Sharding([None], _loop_results(body, loop)[node.parameters[0]])
        found.append(sharding or Sharding([None] * len(layouts), None))
    return found


def _loop(body: Graph, splits: Sequence[Split | None], rows: int) -> Sharding | None:
    """Each device runs the loop on its own rows, if the body then needs no exchange."""
    state: list[Layout] = list(splits)
    while True:
        inner = shardings(body, dict(zip(body.state, state, strict=True)), rows, in_loop=True)
        after = [old or inner[n].result for old, n in zip(state, body.next_state, strict=True)]
        if after == state:
            break
        state = after
    uses = list(zip(body.next_state, state, strict=True))
    for node, sharding in zip(body.nodes, inner, strict=True):
        uses += zip(node.operands, sharding.operands, strict=True)
    other_than_sums = any(isinstance(each, Partial) and each != _SUM for each in state)
    if state[0] or other_than_sums or any(inner[n].is_exchanged_for(need) for n, need in uses):
        return None
    return Sharding(state, None, inner)


def _loop_results(body: Graph, loop: Sharding) -> list[Layout]:
    outputs = [loop.body[node_id].result for node_id in body.outputs]
    stacked = [Split(y.axis + 1, y.inner) if isinstance(y, Split) else y for y in outputs]
    return [*loop.operands, *stacked]


def _first(splits: Sequence[Split | None]) -> Split:
    return next(split for split in splits if split)


def _elementwise(o: _Operation) -> Sharding:
    """Operands are aligned at their last axes."""
    missing = [len(o.node.shape) - len(shape) for shape in o.shapes]
    axis, inner = _first(
        [s and Split(s.axis + m, s.inner) for s, m in zip(o.splits, missing, strict=True)]
    )
    needed = [
        Split(axis - m, inner) if axis >= m and shape[axis - m] > 1 else None
        for shape, m in zip(o.shapes, missing, strict=True)
    ]
    return Sharding(needed, Split(axis, inner))


def _reshape(o: _Operation) -> Sharding | None:
    split, shape = _first(o.splits), o.node.shape
    stride = split.inner * math.prod(o.shapes[0][split.axis + 1 :])
    for axis, length in enumerate(shape):
        inner, rest = divmod(stride, math.prod(shape[axis + 1 :]))
        if not rest and length % (inner * o.rows) == 0:
            return Sharding([split], Split(axis, inner))
    return None


def _transpose(o: _Operation) -> Sharding:
    split = _first(o.splits)
    return Sharding([split], Split(o.node.parameters.index(split.axis), split.inner))


def _slice(o: _Operation) -> Sharding | None:
    """Along the split axis, only whole runs of the batch may be taken."""
    split = _first(o.splits)
    (start, step), run = o.node.parameters[split.axis], split.inner * o.rows
    if step != 1 or start % run or o.node.shape[split.axis] % run:
        return None
    return Sharding([split], split)


def _flip(o: _Operation) -> Sharding | None:
    split = _first(o.splits)
    return None if split.axis in o.node.parameters else Sharding([split], split)


def _windows(o: _Operation) -> Sharding | None:
    split = _first(o.splits)
    return None if split.axis == o.node.parameters[0] else Sharding([split], split)


def _concat(o: _Operation) -> Sharding | None:
    split = _first(o.splits)
    if any(shape[split.axis] % (split.inner * o.rows) for shape in o.shapes):
        return None
    return Sharding([split] * len(o.shapes), split)


def _reduce(o: _Operation) -> Sharding:
    split, axes = _first(o.splits), o.node.parameters
    if split.axis in axes:
        return Sharding([split], Partial(REDUCTIONS[o.node.op]))
    return Sharding([split], Split(split.axis - sum(a < split.axis for a in axes), split.inner))


def _by_letters(signature: str, gathered: str = "") -> Callable[[_Operation], Sharding | None]:
    """The rule for axes that are named as in `einsum`. One that the result lacks is summed over.

    The axes in `gathered` cannot be split.
    """
    before, result = signature.split("->")
    operands = before.split(",")

    def rule(o: _Operation) -> Sharding | None:
        for own, split in zip(operands, o.splits, strict=True):
            if split and (letter := own[split.axis]) not in gathered:
                *needed, made = (
                    Split(axes.index(letter), split.inner) if letter in axes else None
                    for axes in (*operands, result)
                )
                return Sharding(needed, made or _SUM)
        return None

    return rule


def _scatter_add(o: _Operation) -> Sharding | None:
    """If each device adds some of the updates, the rows that they go into must count only once."""
    sharding = _by_letters("gnr,gj,gjr->gnr", "n")(o)
    if sharding and sharding.result == _SUM:
        return Sharding([_SUM, *sharding.operands[1:]], _SUM)
    return sharding


RULES: dict[str, Callable[[_Operation], Sharding | None]] = {
    **dict.fromkeys((*ELEMENTWISE, "broadcast"), _elementwise),
    **dict.fromkeys(REDUCTIONS, _reduce),
    "reshape": _reshape,
    "transpose": _transpose,
    "slice": _slice,
    "flip": _flip,
    "windows": _windows,
    "concat": _concat,
    "argsort": _by_letters("gn->gn", "n"),
    "matmul": _by_letters("gmk,gkn->gmn"),
    "take": _by_letters("gnr,gj->gjr", "n"),
    "scatter_add": _scatter_add,
}
