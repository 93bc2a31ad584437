"""One device's part of a shared step. It lives in the worker, if the device has one."""

from collections.abc import Mapping, Sequence
from typing import Any

from surefoot._errors import DeviceLostError, NoFloat64Error
from surefoot._graph.interpreter import Interpreter
from surefoot._graph.numpy_library import NUMPY
from surefoot._graph.plan import compiled
from surefoot._graph.stages import DeviceStep
from surefoot._protocols.functions import Function, FunctionCompiler, Transfers
from surefoot._protocols.ir import Graph
from surefoot._protocols.loop import ArrayLibrary
from surefoot._util.arrays import Array, HostArray


class _InterpretedFunction:
    def __init__(self, graph: Graph, library: ArrayLibrary) -> None:
        self._library = library
        with library.in_use():
            self._interpreter = Interpreter(graph, library)

    def start(self, inputs: Sequence[Array]) -> list[Array]:
        with self._library.in_use():
            return self._interpreter.step((), inputs)[1]

    def finish(self) -> None:
        """A library's download waits for the work, and reports its failure."""


class _LibraryTransfers:
    def __init__(self, library: ArrayLibrary) -> None:
        self._library = library

    def upload(self, arrays: Sequence[HostArray]) -> list[Array]:
        with self._library.in_use():
            return list(map(self._library.upload, arrays))

    def download(self, arrays: Sequence[Array]) -> list[HostArray]:
        with self._library.in_use():
            return list(map(self._library.download, arrays))


class CompiledStages:
    """It holds no state, so it may be kept between runs while an idle worker ends."""

    def __init__(self, backend: Any, step: DeviceStep) -> None:
        engine = backend.graphs() if hasattr(backend, "graphs") else NUMPY
        graphs = [stage.graph for stage in step.stages]
        dtypes = {node.dtype for graph in graphs for node in graph.all_nodes()}
        if "float64" in dtypes and not engine.has_float64:
            raise NoFloat64Error("the device has no float64")

        def function(graph: Graph) -> Function:
            if not isinstance(engine, FunctionCompiler):
                return _InterpretedFunction(graph, engine)
            if not graph.outputs:  # there is nothing to compile
                return _InterpretedFunction(graph, NUMPY)
            return compiled(graph, engine, engine.function)

        self.step, self.functions = step, list(map(function, graphs))
        self.transfers: Transfers = (
            engine if isinstance(engine, FunctionCompiler) else _LibraryTransfers(engine)
        )


class Replica:
    """A copy of the state on one device, and the arrays of the step that is under way."""

    stateful = True

    def __init__(self, backend: Any, compiled: CompiledStages) -> None:
        self._step, self._functions = compiled.step, compiled.functions
        self._transfers = compiled.transfers
        self._state: dict[int, Array] | None = None
        self._held: dict[int, Array] = {}
        self._running: Function | None = None

    def load(self, state: Mapping[int, HostArray]) -> None:
        """Set some arrays of the state, by key."""
        self._state = (self._state or {}) | self._uploaded(state)

    def read(self, keys: Sequence[int]) -> list[HostArray]:
        """Some arrays of the state."""
        return self._downloaded(self._loaded_state(), keys)

    def advance(
        self, wanted: Sequence[int], given: Mapping[int, HostArray], stage: int | None
    ) -> list[HostArray]:
        """Finish the running stage and return the arrays `wanted`, having started the next.

        So the device computes while the host passes those arrays on.
        """
        state, step = self._loaded_state(), self._step
        if self._running is not None:
            self._running.finish()
        results, self._running = self._downloaded(self._held, wanted), None
        if stage is not None:
            held = self._held = (self._held if stage else state) | self._uploaded(given)
            self._running, (_, reads, writes, _) = self._functions[stage], step.stages[stage]
            held.update(zip(writes, self._running.start([held[key] for key in reads]), strict=True))
            if stage == len(step.stages) - 1:
                pairs = zip(step.state, step.next_state, strict=True)
                self._state = {old: held[new] for old, new in pairs}
        return results

    def _loaded_state(self) -> dict[int, Array]:
        if self._state is None:
            raise DeviceLostError("its worker has ended, and the state there with it")
        return self._state

    def _uploaded(self, arrays: Mapping[int, HostArray]) -> dict[int, Array]:
        uploaded = self._transfers.upload(list(arrays.values())) if arrays else []
        return dict(zip(arrays, uploaded, strict=True))

    def _downloaded(self, arrays: Mapping[int, Array], keys: Sequence[int]) -> list[HostArray]:
        return self._transfers.download([arrays[key] for key in keys]) if keys else []
