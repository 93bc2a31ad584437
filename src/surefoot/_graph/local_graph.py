"""Rewrites a graph for one device's rows of the batch, as its shardings say."""

from collections.abc import Sequence

from surefoot._graph.builder import Builder, Value
from surefoot._graph.sharding import Layout, Partial, Sharding, Split
from surefoot._protocols.ir import Graph, Node, Shape


class LocalGraph:
    """For the device that has `share` of a batch of so many `rows`."""

    def __init__(
        self, graph: Graph, shardings: Sequence[Sharding], rows: int, share: range
    ) -> None:
        self._graph, self._shardings, self._rows, self._share = graph, shardings, rows, share
        self._builder = builder = Builder()
        self._values: list[Value] = []
        self.received: dict[int, Value] = {}
        """The nodes that must come whole from the host. They follow the graph's own inputs."""
        for node_id, (node, sharding) in enumerate(zip(graph.nodes, shardings, strict=True)):
            local = self._local_node(node, sharding)
            if node.op == "constant":
                value = builder.constant(graph.constants[node_id])
            elif node.op in ("state", "input"):
                value = builder.source(node.op, local.spec)
            else:
                operands = list(map(self._as_needed, node.operands, sharding.operands))
                value = builder.add(node.op, operands, local.shape, local.dtype, local.parameters)
            self._values.append(value)

    def finish(self, outputs: Sequence[int]) -> Graph:
        """These nodes are its outputs, each as it lies."""
        graph = self._graph
        layouts = [self._shardings[node_id].result for node_id in graph.state]
        next_state = list(map(self._as_needed, graph.next_state, layouts))
        state, inputs, results = (
            [self._values[node_id] for node_id in part]
            for part in (graph.state, graph.inputs, outputs)
        )
        return self._builder.finish(state, [*inputs, *self.received.values()], next_state, results)

    def _as_needed(self, node_id: int, needed: Layout) -> Value:
        value, layout = self._values[node_id], self._shardings[node_id].result
        if layout == needed:
            return value
        if layout is not None:
            if node_id not in self.received:
                spec = self._graph.nodes[node_id].spec
                self.received[node_id] = self._builder.source("input", spec)
            value = self.received[node_id]
        if isinstance(needed, Partial) and self._share.start:  # it must count only once
            return self._builder.full(value.shape, 0, value.dtype)
        return self._own_rows(value, needed) if isinstance(needed, Split) else value

    def _own_rows(self, whole: Value, split: Split) -> Value:
        axis, inner = split
        outer = whole.shape[axis] // (self._rows * inner)
        rows = whole.reshape(_with_axis(whole.shape, axis, outer, self._rows, inner))
        shape = _with_axis(whole.shape, axis, outer * len(self._share) * inner)
        return rows.slice(axis + 1, self._share).reshape(shape)

    def _local_node(self, node: Node, sharding: Sharding) -> Node:
        if sharding.body:
            body, length = node.parameters
            local = LocalGraph(body, sharding.body, self._rows, self._share)
            return node._replace(parameters=(local.finish(body.outputs), length))
        if not isinstance(sharding.result, Split):
            return node
        axis, parameters = sharding.result.axis, node.parameters
        if node.op == "slice":
            start = self._shortened(parameters[axis][0])
            parameters = (*parameters[:axis], (start, 1), *parameters[axis + 1 :])
        shape = _with_axis(node.shape, axis, self._shortened(node.shape[axis]))
        return node._replace(shape=shape, parameters=parameters)

    def _shortened(self, length: int) -> int:
        return length // self._rows * len(self._share)


def _with_axis(shape: Shape, axis: int, *lengths: int) -> Shape:
    return (*shape[:axis], *lengths, *shape[axis + 1 :])
