"""Cuts a step into stages for each device, with an exchange through the host after each.

A stage computes only what its exchange needs. Gradients are exchanged in several buckets, in the
order of the backward pass, so that one bucket travels while the devices compute the next.
"""

import functools
import itertools
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from surefoot._graph.builder import Builder, Value
from surefoot._graph.numpy_library import NUMPY
from surefoot._graph.sharding import RULES, Layout, Partial, Sharding, Split, shardings
from surefoot._protocols.ir import VIEWS, Graph, Node, Shape
from surefoot._util.arrays import HostArray

# Each bucket costs a submission and a call to the worker. torch's first bucket is as large.
LEAST_BUCKET_VALUES = 1 << 18
_MOST_BUCKETS = 6


class Stage(NamedTuple):
    """A graph without state. Its inputs and outputs are arrays that the device holds by key."""

    graph: Graph
    reads: list[int]
    writes: list[int]
    sends: dict[int, int]
    """The key of each node that goes to the host after this stage."""


class DeviceStep(NamedTuple):
    """One device's part of a step, with the keys of its arguments and of its next state."""

    stages: list[Stage]
    state: tuple[int, ...]
    inputs: tuple[int, ...]
    next_state: tuple[int, ...]
    receives: dict[int, int]
    """The key of each node that comes back whole from the host."""


class Partition:
    """A step whose first `batch_inputs` inputs have the batch's rows. With 1 row, none is split."""

    def __init__(self, graph: Graph, batch_inputs: int, rows: int) -> None:
        self.graph, self._rows = graph, rows
        self._shardings = shardings(graph, graph.inputs[: batch_inputs * (rows > 1)], rows)
        self._rounds = self._schedule()

    def operations_without_rule(self) -> set[str]:
        """Those that depend on the batch, and that every device nonetheless computes in full."""
        return {
            node.op
            for node in self.graph.nodes
            if node.op not in RULES
            and any(isinstance(self._shardings[o].result, Split) for o in node.operands)
        }

    def share_of(self, inputs: Sequence[HostArray], share: range) -> list[HostArray]:
        return [
            array[share.start : share.stop] if self._shardings[node_id].result else array
            for node_id, array in zip(self.graph.inputs, inputs, strict=True)
        ]

    def combine(self, node_id: int, parts: Sequence[HostArray]) -> HostArray:
        """The whole array, from every device's part in the order of their shares."""
        layout, node = self._shardings[node_id].result, self.graph.nodes[node_id]
        if isinstance(layout, Split):
            outer = node.shape[layout.axis] // (layout.inner * self._rows)
            shape = (*node.shape[: layout.axis], outer, -1, *node.shape[layout.axis + 1 :])
            joined = np.concatenate([part.reshape(shape) for part in parts], layout.axis + 1)
            return joined.reshape(node.shape)
        if layout is None:
            return parts[0]
        with NUMPY.in_use():
            return np.asarray(functools.reduce(getattr(np, layout.op), parts))

    def for_share(self, share: range) -> DeviceStep:
        """The step of the device that has these rows."""
        local, received = self._local_graph(share)
        outputs, held = iter(local.outputs), {*local.state, *local.inputs}
        plans = []
        for sent in self._rounds:
            sends = {node_id: next(outputs) for node_id in sent}
            results = set(sends.values())
            if sent is self._rounds[-1]:
                results |= {local.next_state[i] for i in local.changing}
            members, reads = ancestors(local, results, held)
            # A view is cheaper to make again than to keep.
            held |= {m for m in members if local.nodes[m].op not in (*VIEWS, "constant")}
            plans.append((members, reads, results, sends))
        stages = []
        for number, (members, reads, results, sends) in enumerate(plans):
            later = {key for plan in plans[number + 1 :] for key in plan[1]}
            writes = sorted(members & later | results)
            stages.append(Stage(subgraph(local, reads, writes), reads, writes, sends))
        count = len(self.graph.inputs)
        receives = dict(zip(received, local.inputs[count:], strict=True))
        return DeviceStep(stages, local.state, local.inputs[:count], local.next_state, receives)

    def _is_exchanged(self, node_id: int, needed: Layout) -> bool:
        return self._shardings[node_id].result not in (None, needed)

    def _schedule(self) -> list[list[int]]:
        """The nodes that each stage sends. Each goes as late as its first use allows."""
        graph = self.graph
        # Counted backwards: 0 is the last stage, whose exchange only the host receives.
        computed = dict.fromkeys((*graph.next_state, *graph.outputs), 0)
        sent = dict.fromkeys(graph.outputs, 0)
        sent |= {node_id: 1 for node_id in graph.next_state if self._is_exchanged(node_id, None)}
        for node_id in reversed(range(len(graph.nodes))):
            if node_id not in computed:
                continue
            stage = max(computed[node_id], sent.get(node_id, 0))
            needs = self._shardings[node_id].operands
            for operand, needed in zip(graph.nodes[node_id].operands, needs, strict=True):
                computed[operand] = max(computed.get(operand, 0), stage)
                if self._is_exchanged(operand, needed):
                    sent[operand] = max(sent.get(operand, 0), stage + 1)
        rounds = []
        for stage in range(max(sent.values(), default=0), 0, -1):
            rounds += self._buckets([n for n in sorted(sent) if sent[n] == stage])
        return [*rounds, [n for n in sorted(sent) if sent[n] == 0]]

    def _buckets(self, node_ids: list[int]) -> list[list[int]]:
        sizes = [self.graph.nodes[node_id].size for node_id in node_ids]
        enough = max(LEAST_BUCKET_VALUES, sum(sizes) / _MOST_BUCKETS)
        buckets: list[list[int]] = []
        filled = enough
        for node_id, size in zip(node_ids, sizes, strict=True):
            if filled >= enough:
                buckets.append([])
                filled = 0
            buckets[-1].append(node_id)
            filled += size
        return buckets

    def _local_graph(self, share: range) -> tuple[Graph, list[int]]:
        """It has one more input for each node that it receives, and outputs those that it sends."""
        graph, builder = self.graph, Builder()
        values: list[Value] = []
        received: dict[int, Value] = {}

        def as_needed(node_id: int, needed: Layout) -> Value:
            value, layout = values[node_id], self._shardings[node_id].result
            if layout == needed:
                return value
            if layout is not None:
                if node_id not in received:
                    received[node_id] = builder.source("input", graph.nodes[node_id].spec)
                value = received[node_id]
            if isinstance(needed, Partial) and share.start:
                return builder.full(value.shape, 0, value.dtype)
            return self._rows_of(value, needed, share) if isinstance(needed, Split) else value

        for node_id, (node, sharding) in enumerate(zip(graph.nodes, self._shardings, strict=True)):
            local = self._local_node(node, sharding, len(share))
            if node.op == "constant":
                values.append(builder.constant(graph.constants[node_id]))
            elif node.op in ("state", "input"):
                values.append(builder.source(node.op, local.spec))
            else:
                operands = list(map(as_needed, node.operands, sharding.operands))
                values.append(builder.add(node.op, operands, *local[2:]))
        next_state = [as_needed(node_id, None) for node_id in graph.next_state]
        state, inputs, sent = (
            [values[node_id] for node_id in part]
            for part in (graph.state, graph.inputs, itertools.chain(*self._rounds))
        )
        return builder.finish(state, [*inputs, *received.values()], next_state, sent), [*received]

    def _local_node(self, node: Node, sharding: Sharding, rows: int) -> Node:
        if not isinstance(sharding.result, Split):
            return node
        axis, parameters = sharding.result.axis, node.parameters
        if node.op == "slice":
            start = parameters[axis][0] // self._rows * rows
            parameters = (*parameters[:axis], (start, 1), *parameters[axis + 1 :])
        shape = _with_axis(node.shape, axis, node.shape[axis] // self._rows * rows)
        return node._replace(shape=shape, parameters=parameters)

    def _rows_of(self, whole: Value, split: Split, share: range) -> Value:
        axis, inner = split
        outer = whole.shape[axis] // (self._rows * inner)
        rows = whole.reshape(_with_axis(whole.shape, axis, outer, self._rows, inner))
        shape = _with_axis(whole.shape, axis, outer * len(share) * inner)
        return rows.slice(axis + 1, share).reshape(shape)


def _with_axis(shape: Shape, axis: int, *lengths: int) -> Shape:
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def ancestors(
    graph: Graph, results: Iterable[int], given: Container[int]
) -> tuple[set[int], list[int]]:
    """The nodes that must be computed for the results, and the given ones that those read."""
    members, reads, pending = set(), set(), list(results)
    while pending:
        node_id = pending.pop()
        if node_id in given:
            reads.add(node_id)
        elif node_id not in members:
            members.add(node_id)
            pending += graph.nodes[node_id].operands
    return members, sorted(reads)


def subgraph(graph: Graph, inputs: Sequence[int], outputs: Sequence[int]) -> Graph:
    """The graph without state that computes some nodes from others."""
    members, _ = ancestors(graph, outputs, set(inputs))
    new = {old: number for number, old in enumerate([*inputs, *sorted(members)])}
    nodes = [Node("input", (), *graph.nodes[old].spec, (new[old],)) for old in inputs]
    nodes += [
        graph.nodes[old]._replace(operands=tuple(new[o] for o in graph.nodes[old].operands))
        for old in sorted(members)
    ]
    constants = {new[old]: array for old, array in graph.constants.items() if old in members}
    ends = (tuple(new[old] for old in part) for part in (inputs, (), outputs))
    return Graph(tuple(nodes), constants, (), *ends)
