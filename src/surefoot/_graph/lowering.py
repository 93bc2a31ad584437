"""Rewrites a graph in the operations that fuse: elementwise ones, takes, and sums and products
that are short enough for one workgroup."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from surefoot._graph.builder import Builder, Value, apply
from surefoot._graph.maths import product_by_sums
from surefoot._graph.sorting import merge_sort, scatter
from surefoot._protocols.ir import REDUCTIONS, Graph, Node

# A longer reduction is split in two, so that many workgroups share it.
_LONGEST, _CHUNK = 8192, 2048
# A product is split along its inner axis, in parts of at least this length, until it has enough
# results to fill a GPU with tiles.
_SHORTEST_PART, _ENOUGH_RESULTS = 256, 1 << 20
# A constant is copied into another layout only between this many rows and this many values.
_FEWEST_ROWS, _MOST_COPIED = 128, 1 << 22


def lower(graph: Graph, suits_product: Callable[..., bool]) -> Graph:
    """Only the products that suit a tiled kernel are left as products."""

    def expanded(node: Node, operands: list[Value]) -> Value | None:
        if node.op == "scatter_add":
            return scatter("sum", *operands)
        if node.op == "matmul" and suits_product(*operands[0].shape, node.shape[2]):
            return _split_product(*operands)
        return product_by_sums(*_coalesced(*operands)) if node.op == "matmul" else None

    def shortened(node: Node, operands: list[Value]) -> Value | None:
        if node.op == "loop":
            body, length = node.parameters
            parameters: tuple[Any, ...] = (lower(body, suits_product), length)
            return operands[0].builder.add("loop", operands, (), "bool", parameters)
        if node.op in REDUCTIONS:
            return _split_reduction(node.op, operands[0], node.parameters)
        return merge_sort(*operands) if node.op == "argsort" else None

    return _rewritten(_rewritten(_without_transposed_products(graph), expanded), shortened)


def _without_transposed_products(graph: Graph) -> Graph:
    """(a b)^T becomes b^T a^T, which fuses with its readers. JAX writes a weight's gradient so."""
    nodes = graph.nodes
    readers = Counter(o for node in nodes for o in node.operands)
    readers.update((*graph.next_state, *graph.outputs))

    def turned(node: Node, operands: list[Value]) -> Value | None:
        if node.op != "transpose":
            return None
        chain, (product,) = [node.operands[0]], operands
        if nodes[chain[0]].op == "reshape" == product.node.op:
            chain, product = [*chain, nodes[chain[0]].operands[0]], product.operands[0]
        if product.node.op != "matmul" or any(readers[each] > 1 for each in chain):
            return None
        order, shape = list(node.parameters), operands[0].shape
        first = next(axis for axis, source in enumerate(order) if source != axis)
        middle = order[first]
        swapped = order[first:] == [*range(middle, len(order)), *range(first, middle)]
        sizes = math.prod(shape[:first]), math.prod(shape[first:middle])
        if not swapped or sizes != product.shape[:2]:
            return None
        b, a = (x.transpose((0, 2, 1)) for x in product.operands)
        result = a.builder.add("matmul", [a, b], (*a.shape[:2], b.shape[2]), node.dtype)
        return result.reshape(node.shape)

    return _rewritten(graph, turned)


def _rewritten(graph: Graph, rule: Callable[[Node, list[Value]], Value | None]) -> Graph:
    builder = Builder()
    values: list[Value] = []
    for node_id, node in enumerate(graph.nodes):
        operands = [values[operand] for operand in node.operands]
        if node.op == "constant":
            value = builder.constant(graph.constants[node_id])
        elif node.op in ("state", "input"):
            value = builder.source(node.op, node.spec)
        else:
            value = rule(node, operands) or builder.add(node.op, operands, *node[2:])
        values.append(value)
    parts = (graph.state, graph.inputs, graph.next_state, graph.outputs)
    return builder.finish(*([values[node_id] for node_id in part] for part in parts))


def _coalesced(a: Value, b: Value) -> tuple[Value, Value]:
    """Lays out a constant that multiplies a vector, so that adjacent threads read adjacent words.

    Otherwise several threads must share each row, and meet at barriers to add up their sums.
    """
    if b.shape[2] == 1 and _worth_a_copy(a, a.shape[1]):
        a = a.builder.constant(a.transpose((0, 2, 1)).known).transpose((0, 2, 1))
    elif a.shape[1] == 1 and _worth_a_copy(b, b.shape[2]):
        b = b.builder.constant(b.known)
    return a, b


def _worth_a_copy(matrix: Value, rows: int) -> bool:
    return matrix.known is not None and rows >= _FEWEST_ROWS and matrix.size <= _MOST_COPIED


def _split_product(a: Value, b: Value) -> Value:
    (count, rows, inner), columns = a.shape, b.shape[2]
    shape = (count, rows, columns)
    wanted = min(inner // _SHORTEST_PART, _ENOUGH_RESULTS // math.prod(shape))
    fewest = -(-inner // _LONGEST)
    if wanted <= 4 and fewest == 1:  # adding the parts up takes a stage
        return a.builder.add("matmul", [a, b], shape, a.dtype)
    wanted = max(wanted, fewest)
    even = [n for n in range(max(fewest, wanted // 2), 2 * wanted) if inner % n == 0]
    parts = min(even, key=lambda n: abs(n - wanted), default=wanted)
    length = inner // parts
    whole, rest = range(parts * length), range(parts * length, inner)
    left = a.slice(2, whole).reshape((count, rows, parts, length)).transpose((0, 2, 1, 3))
    operands = [
        left.reshape((count * parts, rows, length)),
        b.slice(1, whole).reshape((count * parts, length, columns)),
    ]
    sums = a.builder.add("matmul", operands, (count * parts, rows, columns), a.dtype)
    result = sums.reshape((count, parts, rows, columns)).reduce("sum", [1])
    return result + product_by_sums(a.slice(2, rest), b.slice(1, rest)) if rest else result


def _split_reduction(op: str, x: Value, axes: Sequence[int]) -> Value:
    extent = math.prod(x.shape[axis] for axis in axes)
    if extent <= _LONGEST:
        return x.reduce(op, axes)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape, last = tuple(x.shape[axis] for axis in kept), len(kept)
    x = x.transpose((*kept, *axes)).reshape((*shape, extent))
    whole = extent - extent % _CHUNK
    chunks = x.slice(last, range(whole)).reshape((*shape, whole // _CHUNK, _CHUNK))
    result = _split_reduction(op, chunks.reduce(op, [last + 1]), [last])
    if whole < extent:
        result = apply(
            REDUCTIONS[op], result, x.slice(last, range(whole, extent)).reduce(op, [last])
        )
    return result
