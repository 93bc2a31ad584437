"""Time loops of small steps beside JAX and torch, where they are installed.

Opening the device, tracing, compiling and checking count only in "first step"; sending the state
and the batches, and fetching the result, count always. Eager torch has its batches on the card
beforehand. "error" is the greatest difference from the CPU after the first steps, relative to the
largest value. With a wgpu device, the loop is also timed with a delay added to every submission, as
a busy display may add, beside a loop that submits each step and waits for it.
"""

import argparse
import importlib.util
import itertools
import os
import time
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import numpy as np

from surefoot._bench import loop_workloads
from surefoot._bench.loop_workloads import Workload
from surefoot._bench.table import format_table, publish
from surefoot._bench.timing import timed
from surefoot._devices import registry
from surefoot._devices.device import Device
from surefoot._errors import BadValueError
from surefoot._graph.plan import make_plan
from surefoot._loop.frontend import Flat
from surefoot._loop.loop import Loop
from surefoot._loop.program import trace
from surefoot._protocols.ir import Graph

_JAX, _TORCH = ("jax", "optax"), ("torch",)
_WORKLOADS = {"logistic": (), "mlp": _JAX, "rk4": _JAX, "cnn": _TORCH, "gpt": _TORCH}
"""Each with the packages that it needs."""
_COMPARED_STEPS, _COMPARED_LOSSES, _WRONG = 50, 4, 1e-3
# A model's step is far longer than the others, so it takes one for this many of theirs.
_SHORT_STEPS = 10
# Contenders that take one step at a time are timed for this long, not for every step.
_SAMPLE_SECONDS = 0.3

Line = tuple[str, float]
"""A contender, and its steps a second."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workloads", nargs="*", metavar="NAME", help=", ".join(_WORKLOADS))
    parser.add_argument("--device", help="by default the best wgpu GPU, or else the best device")
    parser.add_argument(
        "--steps", type=int, default=10_000, help="10,000 by default; a tenth for cnn and gpt"
    )
    parser.add_argument("--delay", type=float, default=8, metavar="MS", help="8 by default; or 0")


def run(args: argparse.Namespace) -> int:
    for name in args.workloads:
        if name not in _WORKLOADS:
            raise BadValueError(
                f"there is no workload {name!r}; choose from {', '.join(_WORKLOADS)}"
            )
        if not _can_run(name):
            raise BadValueError(f"the workload {name} needs {' and '.join(_WORKLOADS[name])}")
    if args.steps < 1 or not args.delay >= 0:
        raise BadValueError("--steps must be at least 1, and --delay at least 0")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the card
    started = time.perf_counter()
    device = _open(args.device)
    opening = time.perf_counter() - started
    names = args.workloads or [name for name in _WORKLOADS if _is_default(name, device)]
    runs = (
        (_measure_model if _WORKLOADS[name] == _TORCH else _measure)(name, device, args)
        for name in names
    )
    runs = ({**run, "first_step_seconds": opening + run["first_step_seconds"]} for run in runs)
    results = publish(runs, _describe, args.json, ("torch", "jax"))
    return int(not all(result["error"] < _WRONG for result in results))


def _can_run(name: str) -> bool:
    return all(map(importlib.util.find_spec, _WORKLOADS[name]))


def _is_default(name: str, device: Device) -> bool:
    """Without a real GPU, the models would take many minutes."""
    is_slow = _WORKLOADS[name] == _TORCH and device.info.kind in ("cpu", "software")
    return _can_run(name) and not is_slow


def _open(name: str | None) -> Device:
    if name:
        return registry.open_device(name)
    among = registry.gpu_drivers(loops=True)
    for gpu in registry.candidates(among):
        if registry.driver_of(gpu).benchmarks():
            return registry.open_found(gpu)
    return registry.open_best(among=among) or registry.open_device("cpu")


def _measure(name: str, device: Device, args: argparse.Namespace) -> dict[str, Any]:
    kind = Loop
    if name == "logistic":
        workload = loop_workloads.logistic(np)
    else:
        import jax.numpy as jnp

        from surefoot.jax import Loop as kind  # type: ignore[no-redef, assignment, unused-ignore]

        workload = getattr(loop_workloads, name)(jnp)

    def step(state: Any, _: None) -> tuple[Any, None]:
        return workload.step(state), None

    def flat(tree: Any) -> Flat:
        return Flat.of(kind._frontend, tree, "state")

    loop, on_cpu = (kind(step, where, progress=False) for where in (device, "cpu"))  # type: ignore[arg-type]
    first_step = _seconds(lambda: loop.run(workload.state, 1))
    found, expected = (
        flat(each.run(workload.state, _COMPARED_STEPS)[0]) for each in (loop, on_cpu)
    )
    pairs = zip(found.arrays, expected.arrays, strict=True)
    error = np.max([np.abs(a - b).max() / max(np.abs(b).max(), 1e-30) for a, b in pairs])

    def rate() -> float:
        return float(args.steps / timed(lambda: loop.run(workload.state, args.steps), 0.5)[0])

    lines = [("surefoot", rate())]
    if (driver := registry.driver_of(device.info)).benchmarks():
        state = flat(workload.state)
        graph = trace(kind._frontend, step, state, flat(None)).graph
        one_by_one = partial(device.run, _submit_and_wait, driver, graph, state.arrays)
        lines += one_by_one()
        if args.delay:
            lines += _delayed(device, args.delay, lambda: [("surefoot", rate()), one_by_one()[0]])
    if not args.no_peers:
        lines += _peers(name, args.steps, device)
    return _result(name, loop, device, first_step, error, lines)


def _measure_model(name: str, device: Device, args: argparse.Namespace) -> dict[str, Any]:
    import torch

    from surefoot import torch as surefoot_torch
    from surefoot._bench import loop_models

    steps = max(_COMPARED_LOSSES, args.steps // _SHORT_STEPS)
    training = getattr(loop_models, name)()
    batches = training.batches(steps)

    def begun(where: Any) -> tuple[Loop, float, Any]:
        """A new loop, the seconds to its first step, and its next losses."""
        loop = surefoot_torch.Loop(training.step(), where, progress=False)
        seconds = _seconds(lambda: loop.run((), inputs=[x[:1] for x in batches]))
        return loop, seconds, loop.run((), inputs=[x[1:_COMPARED_LOSSES] for x in batches])[1]

    loop, first_step, found = begun(device)
    expected = begun("cpu")[2]
    error = (found - expected).abs().max() / expected.abs().max()

    def rate() -> list[Line]:
        return [("surefoot", steps / timed(lambda: loop.run((), inputs=batches))[0])]

    lines = rate()
    if args.delay and registry.driver_of(device.info).benchmarks():
        lines += _delayed(device, args.delay, rate)
    if not args.no_peers and (card := registry.torch_device(device.info)):
        step, on_card = training.step(card), [x[:100].to(card) for x in batches]
        rows = itertools.cycle(zip(*on_card, strict=True))
        finish = partial(getattr(torch, torch.device(card).type).synchronize, card)
        eager = partial(_sampled, lambda: step((), next(rows)), finish)
        lines.append(("torch eager, GPU", max(eager() for _ in range(3))))
    return _result(name, loop, device, first_step, error, lines)


def _seconds(call: Callable[[], Any]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def _delayed(device: Device, milliseconds: float, measure: Callable[[], list[Line]]) -> list[Line]:
    benchmarks = registry.driver_of(device.info).benchmarks()
    assert benchmarks is not None
    device.run(benchmarks.delay, milliseconds / 1e3)
    try:
        return [(f"{label}, {milliseconds:g} ms delay", rate) for label, rate in measure()]
    finally:
        device.run(benchmarks.delay, 0)


def _result(
    name: str, loop: Loop, device: Device, first_step: float, error: Any, lines: list[Line]
) -> dict[str, Any]:
    assert loop.report is not None
    return {
        "workload": name,
        "steps": loop.report.steps,
        "device": device.info.name,
        "model": device.info.model,
        "method": loop.report.method,
        "first_step_seconds": first_step,
        "error": float(error),
        "steps_per_second": dict(lines),
    }


def _sampled(step: Callable[[], Any], finish: Callable[[], Any] = lambda: None) -> float:
    step()
    finish()
    started, count = time.perf_counter(), 0
    while time.perf_counter() - started < _SAMPLE_SECONDS:
        step()
        count += 1
    finish()
    return count / (time.perf_counter() - started)


def _submit_and_wait(backend: Any, driver: Any, graph: Graph, state: list[Any]) -> list[Line]:
    """The same kernels, timed in the backend's process, without round trips to a worker."""
    compiler = backend.graphs()
    runner = compiler.compile(make_plan(graph, compiler.suits_product))
    runner.load(state)
    runner.advance(1, [])
    return [
        ("submit and wait", _sampled(partial(driver.benchmarks().step, backend, runner))),
        ("submit and read back", _sampled(lambda: runner.advance(1, []))),
    ]


def _peers(name: str, steps: int, device: Device) -> Iterator[Line]:
    if name == "logistic":
        step, start = loop_workloads.logistic(np)
        plain = partial(reduce, lambda state, _: step(state), range(steps), start)
        yield "NumPy, CPU", steps / timed(plain, 0.5)[0]
    if importlib.util.find_spec("jax"):
        import jax

        for target in dict.fromkeys((jax.devices()[0], jax.devices("cpu")[0])):
            with jax.default_device(target):
                workload = getattr(loop_workloads, name)(jax.numpy)
                yield from _jax_lines(workload, steps, target.platform.upper())
    if name == "logistic" and device.info.vendor == "NVIDIA" and registry.torch_device(device.info):
        yield from _torch_lines(str(registry.torch_device(device.info)))


def _jax_lines(workload: Workload, steps: int, platform: str) -> Iterator[Line]:
    import jax

    start = jax.tree_util.tree_map(jax.numpy.asarray, workload.state)
    jitted, state = jax.jit(workload.step), start

    def step() -> None:
        nonlocal state
        state = jitted(state)

    yield f"jax.jit from Python, {platform}", _sampled(step, lambda: jax.block_until_ready(state))
    scan = jax.jit(lambda s: jax.lax.scan(lambda c, _: (workload.step(c), None), s, None, steps))
    seconds = timed(lambda: jax.block_until_ready(scan(start)), _SAMPLE_SECONDS)[0]
    yield f"jax.lax.scan, {platform}", steps / seconds


def _torch_lines(device: str) -> Iterator[Line]:
    import torch

    x, y = (torch.from_numpy(array).to(device) for array in loop_workloads.logistic_data())
    w = torch.zeros(64, device=device)

    def step() -> None:
        w.sub_(loop_workloads.LEARNING_RATE * (x.T @ (torch.sigmoid(x @ w) - y)))

    with torch.cuda.device(device):
        yield "torch eager, GPU", _sampled(step, torch.cuda.synchronize)
        graph: Any = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(100):
                step()
        seconds = timed(lambda: [graph.replay() for _ in range(100)], _SAMPLE_SECONDS)[0]
        yield "torch, CUDA graph of 100 steps", 10_000 / seconds


def _describe(result: dict[str, Any]) -> str:
    rates = result["steps_per_second"]
    rows = [(name, f"{r:,.0f}", f"{rates['surefoot'] / r:.2f}") for name, r in rates.items()]
    title = (
        f"{result['workload']}, {result['steps']:,} steps on {result['device']} ({result['model']})"
        f"\n{result['method']}; error {result['error']:.1e}; "
        f"first step after {result['first_step_seconds']:.1f} s"
    )
    return f"{title}\n{format_table(('', 'steps/s', 'surefoot / this'), rows)}\n"
