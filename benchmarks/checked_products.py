"""What checking adds to matrix products: a framework's own, and small ones through `sf.matmul`.

python benchmarks/checked_products.py torch floors training matmul --device cuda --profile
python benchmarks/checked_products.py jax

Each figure is the median of some rounds that alternate between plain and checked products. A round
queues many products and then waits, so it counts what any wait of the check costs the queue.
"""

import argparse
import collections
import contextlib
import functools
import operator
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import surefoot as sf

ROUNDS = 5
PRECISIONS = ("float32", "tf32", "bfloat16", "float16")


def timed(run, calls, times):
    run(1)
    started = time.perf_counter()
    result = run(calls)
    times.append((time.perf_counter() - started) / calls)
    return result


def compare(label, plain, checked, calls, context=contextlib.nullcontext, atol=0):
    """Each takes a number of calls, waits for them, and returns part of the last result."""
    seconds = [], []
    for _ in range(ROUNDS):
        expected = timed(plain, calls, seconds[0])
        with context():
            found = timed(checked, calls, seconds[1])
        np.testing.assert_allclose(found, expected, rtol=0, atol=atol, equal_nan=False)
    before, after = (1e6 * statistics.median(times) for times in seconds)
    added = f"{after / before - 1:+9.1%}"
    print(f"{label:36}{before:10,.1f} us{after:10,.1f} us checked{added}", flush=True)


def repeated(work, fetch):
    def run(count):
        for _ in range(count):
            result = work()
        return fetch(result)

    return run


def last_values(tensor):
    return tensor.detach().flatten()[-64:].float().cpu().numpy()


def compare_in_torch(label, work, calls, args):
    import surefoot.torch

    run = repeated(work, last_values)
    compare(label, run, run, calls, surefoot.torch.checked)
    if args.profile:
        with surefoot.torch.checked() as counts:
            print_profile(run)
        assert counts.repaired == counts.uncheckable == 0


def print_profile(run, calls=5):
    """The microseconds of each of the check's kernels in one call."""
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        run(calls)
    kernels = collections.Counter()
    for event in profiler.events():
        if event.name.startswith(("draw_vectors", "project_", "compare_rows", "repair_rows")):
            kernels[event.name] += event.device_time / calls
    if kernels:
        print("   ", ", ".join(f"{name} {us:,.1f}" for name, us in kernels.items()), flush=True)


def with_torch(args):
    import torch

    for size in args.sizes:
        for name in args.precisions:
            torch.set_float32_matmul_precision("high" if name == "tf32" else "highest")
            dtype = getattr(torch, name, torch.float32)
            a, b = torch.randn(2, size, size, device=args.device).to(dtype)
            compare_in_torch(f"{size:,} square, {name}", lambda a=a, b=b: a @ b.T, args.calls, args)
    x = torch.randn(64, 128, device=args.device)
    compare_in_torch("too small: one product", lambda y=x.T: x @ y, 25 * args.calls, args)


def with_floors(args):
    """What any check must pay that looks at a product in Python, waits, or reads the result."""
    import torch

    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    redispatch = torch.ops.aten.mm.default._handle.redispatch_boxed

    @contextlib.contextmanager
    def passing_on():
        with torch.library._scoped_library("aten", "IMPL") as library:
            kernel = lambda keys, a, b: redispatch(keys & below, a, b)  # noqa: E731
            library.impl("mm", kernel, "BackendSelect", with_keyset=True)
            yield

    def product_and_sum(a, b):
        (c := a @ b.T).sum()
        return c

    torch.set_float32_matmul_precision("highest")
    x = torch.randn(64, 128, device=args.device)
    run = repeated(lambda y=x.T: x @ y, last_values)
    compare("too small: only passed on by Python", run, run, 25 * args.calls, passing_on)
    for size in args.sizes:
        a, b = torch.randn(2, size, size, device=args.device)
        plain = repeated(lambda a=a, b=b: a @ b.T, lambda c: c[0, 0].item())
        waiting = repeated(lambda a=a, b=b: (a @ b.T)[0, 0].item(), float)
        compare(f"{size:,} square, float32: only a wait", plain, waiting, args.calls)
        torch.set_float32_matmul_precision("high")
        for name, x, y in [("tf32", a, b), ("bfloat16", a.bfloat16(), b.bfloat16())]:
            plain = repeated(lambda x=x, y=y: x @ y.T, last_values)
            reading = repeated(functools.partial(product_and_sum, x, y), last_values)
            compare(f"{size:,} square, {name}: only a sum", plain, reading, args.calls)
        torch.set_float32_matmul_precision("highest")


def with_training(args):
    import torch
    from torch import nn

    def step_of(model, x, dtype=None):
        model, x = model.to(args.device), x.to(args.device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0)

        def step():
            optimizer.zero_grad()
            with torch.autocast(x.device.type, dtype, enabled=dtype is not None):
                loss = (model(x) - x).square().mean()
            loss.backward()
            optimizer.step()
            return loss

        return step

    torch.set_float32_matmul_precision("highest")
    layers = [each for _ in range(4) for each in (nn.Linear(128, 128), nn.GELU())]
    step = step_of(nn.Sequential(*layers), torch.randn(64, 128))
    compare_in_torch("too small: an MLP's step", step, args.calls, args)

    (size, *_), options = args.sizes, {"batch_first": True, "norm_first": True}
    with torch.device(args.device):
        shape = size // 2, 16, 2 * size  # the width, the heads, and the hidden width
        layers = [nn.TransformerEncoderLayer(*shape, 0, "gelu", **options) for _ in range(4)]
        tokens = torch.randn(16, size // 4, size // 2)
    step = step_of(nn.Sequential(*layers), tokens, torch.bfloat16)
    compare_in_torch("a transformer's step, bfloat16", step, 3, args)


def with_matmul(args):
    """Beside NumPy on the CPU, and beside torch on a GPU."""
    if args.device == "cpu":
        sizes, calls, place, fetch = [64], 25 * args.calls, np.asarray, np.asarray
    else:
        import torch

        torch.set_float32_matmul_precision("highest")
        sizes, calls, fetch = [1024, *args.sizes], args.calls, last_values

        def place(x):
            return torch.from_numpy(x).to(args.device)

    for size in sizes:
        a, b = place(np.random.default_rng(0).standard_normal((2, size, size), np.float32))
        plain, checked = (
            repeated(lambda f=f, a=a, b=b.T: f(a, b), fetch) for f in (operator.matmul, sf.matmul)
        )
        compare(f"sf.matmul, {size:,} square", plain, checked, calls, atol=size * 1e-6)


def with_jax(args):
    import jax

    import surefoot.jax

    def last_row(result):
        return np.asarray(jax.block_until_ready(result[1]), np.float32)

    for size, name in [*((s, n) for s in args.sizes for n in args.precisions), (128, "float32")]:

        def product(a, b, precision="highest" if name == "float32" else None):
            c = jax.numpy.matmul(a, b.T, precision=precision)
            return c, c[-1, -64:]

        def waiting(a, b, product=product):
            """The least that lets the host repair a product: a loop that is never entered."""
            c, last = jax.lax.optimization_barrier(product(a, b))
            state = jax.numpy.isnan(c[0, 0]), last
            state = jax.lax.while_loop(lambda it: it[0], lambda it: (~it[0], -it[1]), state)
            return c, state[1]

        values = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
        a, b = (jax.device_put(x.astype(name.replace("tf32", "float32"))) for x in values)
        runs, seconds = [], []
        for function in (product, surefoot.jax.checked(product), waiting):
            started = time.perf_counter()
            runs.append(repeated(functools.partial(jax.jit(function), a, b), last_row))
            runs[-1](1)
            seconds.append(time.perf_counter() - started)
        compare(f"{size:,} square, {name}", *runs[:2], args.calls)
        compare("    only a wait", *runs[::2], args.calls)
        print("    compiled in {:.1f} s, and in {:.1f} s checked".format(*seconds), flush=True)
        if args.profile:
            print_jax_profile(runs[1])


def print_jax_profile(run, calls=5):
    """The microseconds of each kernel and copy in one call, in their order."""
    import jax

    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            run(calls)
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    kernels = collections.Counter()
    for plane in (each for each in profile.planes if "GPU" in each.name):
        for line in (each for each in plane.lines if each.name.startswith("Stream")):
            for event in line.events:
                kernels[event.name[:40]] += event.duration_ns / 1000 / calls
    print("   ", ", ".join(f"{name} {us:,.1f}" for name, us in kernels.items()), flush=True)


PARTS = {
    "torch": with_torch,
    "floors": with_floors,
    "training": with_training,
    "matmul": with_matmul,
    "jax": with_jax,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--device", default="cpu", help="torch's name for it")
    parser.add_argument("--sizes", type=int, nargs="+", default=[4096])
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--calls", type=int, default=20, help="in each round")
    parser.add_argument("--profile", action="store_true", help="time the check's kernels, on CUDA")
    arguments = parser.parse_args()
    for part in arguments.parts:
        PARTS[part](arguments)
