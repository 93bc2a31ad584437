"""Cuts a step into stages for each device, with an exchange through the host after each.

A stage computes only what its exchange needs. Gradients are exchanged in several buckets, in the
order of the backward pass, so that one bucket travels while the devices compute the next.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from surefoot._graph.local_graph import LocalGraph
from surefoot._graph.numpy_library import NUMPY
from surefoot._graph.sharding import RULES, Split, shardings
from surefoot._protocols.ir import VIEWS, Graph, Node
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
        batch = [n for n in graph.inputs[:batch_inputs] if rows > 1 and graph.nodes[n].size]
        self._shardings = shardings(graph, dict.fromkeys(batch, Split(0)), rows)
        self._rounds = self._schedule()

    def unsplit_operations(self) -> set[str]:
        """Those that every device computes for the whole batch, as there is no rule for them."""
        return {
            node.op
            for node, sharding in zip(self.graph.nodes, self._shardings, strict=True)
            if node.op not in RULES
            and not sharding.body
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
        rewritten = LocalGraph(self.graph, self._shardings, self._rows, share)
        local = rewritten.finish([*itertools.chain(*self._rounds)])
        outputs, held = iter(local.outputs), {*local.state, *local.inputs}
        loop_results = defaultdict(list)
        for node_id, node in enumerate(local.nodes):
            if node.op == "result":
                loop_results[node.operands[0]].append(node_id)
        plans = []
        for sent in self._rounds:
            sends = {node_id: next(outputs) for node_id in sent}
            results = set(sends.values())
            if sent is self._rounds[-1]:
                results |= {local.next_state[i] for i in local.changing}
            members, reads = ancestors(local, results, held)
            # Only a loop's results can be kept.
            members |= {n for loop in members for n in loop_results[loop]}
            # A view is cheaper to make again than to keep.
            held |= {m for m in members if local.nodes[m].op not in (*VIEWS, "constant")}
            plans.append((members, reads, results, sends))
        stages = []
        for number, (members, reads, results, sends) in enumerate(plans):
            later = {key for plan in plans[number + 1 :] for key in plan[1]}
            writes = sorted(members & later | results)
            stages.append(Stage(subgraph(local, reads, writes), reads, writes, sends))
        count = len(self.graph.inputs)
        receives = dict(zip(rewritten.received, local.inputs[count:], strict=True))
        return DeviceStep(stages, local.state, local.inputs[:count], local.next_state, receives)

    def _schedule(self) -> list[list[int]]:
        """The nodes that each stage sends. Each goes as late as its first use allows."""
        graph = self.graph
        # Counted backwards: 0 is the last stage, whose exchange only the host receives.
        computed = dict.fromkeys((*graph.next_state, *graph.outputs), 0)
        sent = dict.fromkeys(graph.outputs, 0)
        sent |= {n: 1 for n in graph.next_state if self._shardings[n].is_exchanged_for(None)}
        for node_id in reversed(range(len(graph.nodes))):
            if node_id not in computed:
                continue
            stage = max(computed[node_id], sent.get(node_id, 0))
            needs = self._shardings[node_id].operands
            for operand, needed in zip(graph.nodes[node_id].operands, needs, strict=True):
                computed[operand] = max(computed.get(operand, 0), stage)
                if self._shardings[operand].is_exchanged_for(needed):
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
