"""An update that uses float64, after a gradient that does not, runs on the host.

Many GPUs lack the type, and NumPy reaches it easily, as in Adam's `0.9 ** count`.
"""

from collections.abc import Callable, Sequence

from surefoot._devices.device import Device
from surefoot._graph.interpreter import Interpreter
from surefoot._graph.numpy_library import NUMPY
from surefoot._graph.stages import ancestors, subgraph
from surefoot._loop.shared_step import SharedStep
from surefoot._protocols.ir import SOURCES, Graph
from surefoot._util.arrays import HostArray


def after_float64(graph: Graph) -> set[int]:
    """The nodes of that type, and all that are computed from them."""
    found: set[int] = set()
    for node_id, node in enumerate(graph.nodes):
        within = node.parameters[0].all_nodes() if node.op == "loop" else [node]
        if any(each.dtype == "float64" for each in within) or not found.isdisjoint(node.operands):
            found.add(node_id)
    return found


class HostUpdate:
    """As a `SharedStep`, but the host holds the state, computes `on_host`, and sends the rest.

    share: makes the devices' step from a graph and the number of its inputs that have rows.
    """

    def __init__(
        self,
        graph: Graph,
        batch_inputs: int,
        on_host: set[int],
        share: Callable[[Graph, int], SharedStep],
    ) -> None:
        sources, results = graph.inputs + graph.state, graph.next_state + graph.outputs
        others = {n for n, node in enumerate(graph.nodes) if node.op not in SOURCES} - on_host
        _, handed_over = ancestors(graph, results, others)
        _, read = ancestors(graph, handed_over, set(sources))
        self._read = [i for i, node_id in enumerate(sources) if node_id in read]
        on_devices = subgraph(graph, [sources[i] for i in self._read], handed_over)
        self._shared = share(on_devices, sum(i < batch_inputs for i in self._read))
        self._rest = Interpreter(subgraph(graph, [*sources, *handed_over], results), NUMPY)
        self._state: list[HostArray] = []

    @property
    def split(self) -> dict[Device, range]:
        return self._shared.split

    @property
    def is_checked(self) -> bool:
        return self._shared.is_checked

    def begin(self, state: Sequence[HostArray]) -> None:
        self._state = list(state)
        self._shared.begin(())

    def step(self, inputs: Sequence[HostArray]) -> list[HostArray]:
        sources, count = [*inputs, *self._state], len(self._state)
        handed_over = self._shared.step([sources[i] for i in self._read])
        with NUMPY.in_use():
            results = list(map(NUMPY.download, self._rest.step((), sources + handed_over)[1]))
        self._state = results[:count]
        return results[count:]

    def state(self) -> list[HostArray]:
        return self._state

    def end(self) -> None:
        self._shared.end()
