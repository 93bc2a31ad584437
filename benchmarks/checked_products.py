"""What `checked` adds to a framework's own matrix products.

python benchmarks/checked_products.py torch --device cuda
python benchmarks/checked_products.py jax

Each figure is the median of some rounds that alternate between plain and checked products. A round
queues many products and then waits, so it counts what the check's wait costs the queue.
"""

import argparse
import contextlib
import statistics
import sys
import time

import numpy as np

ROUNDS = 5
PRECISIONS = ("float32", "tf32", "bfloat16", "float16")


def timed(run, calls, times):
    run(1)
    started = time.perf_counter()
    result = run(calls)
    times.append((time.perf_counter() - started) / calls)
    return result


def compare(label, plain, checked, calls, context=contextlib.nullcontext):
    """Each takes a number of calls, waits for them, and returns part of the last result."""
    seconds = [], []
    for _ in range(ROUNDS):
        expected = timed(plain, calls, seconds[0])
        with context():
            np.testing.assert_array_equal(timed(checked, calls, seconds[1]), expected)
    before, after = (1e6 * statistics.median(times) for times in seconds)
    print(f"{label:32}{before:10,.1f} us{after:10,.1f} us checked{after / before - 1:+9.1%}")
    sys.stdout.flush()


def with_torch(device, sizes, calls):
    import torch

    import surefoot.torch

    def both(label, work, calls):
        def run(count):
            for _ in range(count):
                result = work()
            return result.detach().flatten()[-64:].float().cpu().numpy()

        compare(label, run, run, calls, surefoot.torch.checked)

    for size in sizes:
        for name in PRECISIONS:
            torch.set_float32_matmul_precision("high" if name == "tf32" else "highest")
            a, b = torch.randn(2, size, size, device=device).to(getattr(torch, name, torch.float32))
            both(f"{size:,} square, {name}", lambda a=a, b=b: a @ b.T, calls)

    x = torch.randn(64, 128, device=device)
    layers = [each for _ in range(4) for each in (torch.nn.Linear(128, 128), torch.nn.GELU())]
    model = torch.nn.Sequential(*layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0)

    def step():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    both("too small: one product", lambda y=x.T: x @ y, 50 * calls)
    both("too small: an MLP's step", step, calls)


def with_jax(sizes, calls):
    import jax

    import surefoot.jax

    def runner(function, a, b):
        def run(count):
            for _ in range(count):
                result = function(a, b)
            return np.asarray(result[-1, -64:], np.float32)

        return run

    for size, name in [*((s, n) for s in sizes for n in PRECISIONS), (128, "float32")]:

        def product(a, b, precision="highest" if name == "float32" else None):
            return jax.numpy.matmul(a, b.T, precision=precision)

        dtype = name.replace("tf32", "float32")
        a, b = (jax.random.normal(jax.random.key(n), (size, size), dtype) for n in range(2))
        runs = (runner(jax.jit(f), a, b) for f in (product, surefoot.jax.checked(product)))
        compare(f"{size:,} square, {name}", *runs, calls)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("framework", choices=["torch", "jax"])
    parser.add_argument("--device", default="cpu", help="torch's name for it")
    parser.add_argument("--sizes", type=int, nargs="+", default=[4096])
    parser.add_argument("--calls", type=int, default=20, help="in each round")
    args = parser.parse_args()
    if args.framework == "torch":
        with_torch(args.device, args.sizes, args.calls)
    else:
        with_jax(args.sizes, args.calls)
