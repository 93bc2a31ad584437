"""Every shader that the wgpu backend can build, for checks that hand them to a compiler.

The backend's own code builds them, on a runtime that records shaders and needs no GPU.
"""

import inspect
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from shaders import loops

from surefoot._backends import wgpu as backend
from surefoot._backends.gpu_common.plan import MAXIMA_BYTES
from surefoot._backends.gpu_common.protocol import BLOCKS, GpuLimits
from surefoot._backends.wgpu.adapters import Adapter
from surefoot._backends.wgpu.assigner import scan_kernel
from surefoot._backends.wgpu.graph.runner import WgslCompiler
from surefoot._backends.wgpu.kernels import Kernels
from surefoot._backends.wgpu.product import WgpuMultiplier
from surefoot._backends.wgpu.runtime import Runtime, with_constants
from surefoot._backends.wgpu.tree import walk_kernel
from surefoot._graph.plan import make_plan
from surefoot._protocols.metrics import Measure

FOLDER = Path(backend.__file__).parent
# The values that each parameter of a method of Kernels can take.
_ARGUMENTS = {"block": BLOCKS, "filtered": (False, True)}
# A loop is scheduled differently on each of these.
_ADAPTERS = {
    "gpu": ("D3D12", "DiscreteGPU"),
    "metal": ("Metal", "IntegratedGPU"),
    "software": ("Vulkan", "CPU"),
}


class Shader(NamedTuple):
    name: str
    """Unique, and fit to be a file's name."""
    source: str
    """Whole WGSL, with its constants: `Runtime.pipeline(source, entry=entry)` compiles it."""
    entry: str


class RecordingRuntime(Runtime):
    """Notes each shader that it is asked for, and runs nothing."""

    def __init__(self, api="Vulkan", kind="DiscreteGPU"):
        self.adapter = Adapter(0, "recorder", "", api, kind, 0, 0, None)
        self.limits = GpuLimits(1 << 30, 1 << 30, 32 << 10, 1024, 65535)
        self.recorded = []

    def pipeline(self, source, constants=None, entry="main"):
        self.recorded.append((with_constants(source, constants), entry))

    def buffer(self, size, uniform=False):
        return SimpleNamespace(size=size)

    def _ignore(self, *arguments):
        pass

    write = dispatch = submit = wait = _ignore


def every_shader() -> Iterator[Shader]:
    """Each one once. A name begins with its kind: search, tree, product, stamp, loop or file."""
    seen, kinds = set(), (_searches(), _trees(), _kmeans(), _products(), _stamps(), _loops())
    for name, runtime in itertools.chain(*kinds):
        for number, (source, entry) in enumerate(runtime.recorded):
            if (source, entry) not in seen:
                seen.add((source, entry))
                yield Shader(f"{name}-{number}" if number else name, source, entry)
    for path in files_left_out([source for source, _ in seen]):
        source = path.read_text("utf-8")
        for entry in re.findall(r"@compute\b[^{]*?\bfn\s+(\w+)", source):
            yield Shader(f"file-{path.stem}-{entry}", source, entry)


def files_left_out(sources):
    """The backend's WGSL files that are part of none of these sources."""
    texts = {path: path.read_text("utf-8") for path in sorted(FOLDER.rglob("*.wgsl"))}
    return [path for path, text in texts.items() if not any(text in each for each in sources)]


def _searches():
    """Every public method of Kernels returns a pipeline."""
    methods = [item for item in vars(Kernels).items() if not item[0].startswith("_")]
    for precision, measure, (name, method) in itertools.product(MAXIMA_BYTES, Measure, methods):
        if precision == "int8" and not measure.by_product:
            continue
        _, *parameters = inspect.signature(method).parameters
        for arguments in itertools.product(*(_ARGUMENTS[each] for each in parameters)):
            runtime = RecordingRuntime()
            method(Kernels(runtime, precision, measure), *arguments)
            words = ["search", name, precision, measure.name.lower(), *map(str, arguments)]
            yield "-".join(words), runtime


def _trees():
    """Widths change only a constant, so each measure takes another."""
    for dims, measure in zip((3, 8, 1, 2, 5), Measure, strict=False):
        runtime = RecordingRuntime()
        walk_kernel(runtime, dims, measure)
        yield f"tree-{measure.name.lower()}-{dims}", runtime


def _kmeans():
    for precision in MAXIMA_BYTES:
        runtime = RecordingRuntime()
        scan_kernel(runtime, precision)
        yield f"kmeans-{precision}", runtime


def _products():
    for orders in itertools.product("CF", repeat=2):
        runtime = RecordingRuntime()
        multiplier = WgpuMultiplier(runtime)
        a, b = (multiplier.place(np.ones((3, 3), "f", order)[None]) for order in orders)
        multiplier.multiply_into(runtime.buffer(36), a, b, (1, 3, 3, 3))
        yield f"product-{''.join(orders)}", runtime


def _stamps():
    runtime = RecordingRuntime("Metal")
    runtime._make_stamps()
    yield "stamp", runtime


def _loops():
    for name, graph in loops.graphs():
        for label, adapter in _ADAPTERS.items():
            runtime = RecordingRuntime(*adapter)
            compiler = WgslCompiler(runtime)
            compiler.compile(make_plan(graph, compiler.suits_product))
            runtime.recorded.sort()  # they are compiled by several threads
            yield f"loop-{name}-{label}", runtime
