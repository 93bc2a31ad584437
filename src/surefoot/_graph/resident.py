"""A compiled step and its state on a device. It lives in the worker, if the device has one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from surefoot._errors import NoFloat64Error
from surefoot._graph.interpreter import InterpretedRunner
from surefoot._graph.numpy_library import NUMPY
from surefoot._graph.numpy_runner import NumpyRunner
from surefoot._graph.plan import compiled
from surefoot._protocols.ir import Graph
from surefoot._protocols.loop import Compiler, Runner
from surefoot._util.arrays import HostArray


class Outcome(NamedTuple):
    changed: list[HostArray]
    """The arrays of the state that `Graph.changing` lists."""
    outputs: list[HostArray]
    method: str


class ResidentStep:
    """The caller keeps a copy of the state, so an idle worker may end without losing anything."""

    def __init__(self, backend: Any, graph: Graph) -> None:
        engine = backend.graphs() if hasattr(backend, "graphs") else NUMPY
        if not engine.has_float64 and any(node.dtype == "float64" for node in graph.all_nodes()):
            raise NoFloat64Error("the device has no float64")
        self._runner: Runner
        if isinstance(engine, Compiler):
            self._runner = compiled(graph, engine, engine.compile)
        elif engine is NUMPY:
            self._runner = NumpyRunner(graph)
        else:
            self._runner = InterpretedRunner(graph, engine)
        self._loaded = False

    def advance(
        self, state: Sequence[HostArray] | None, steps: int, inputs: Sequence[HostArray]
    ) -> Outcome | None:
        """With `state` None, continue from the loaded state, or return None if there is none."""
        loaded, self._loaded = self._loaded, False
        if state is not None:
            self._runner.load(state)
        elif not loaded:
            return None
        changed, outputs = self._runner.advance(steps, inputs)
        self._loaded = True
        return Outcome(changed, outputs, self._runner.method)
