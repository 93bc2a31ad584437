"""Spoils what torch's own kernels return, as a faulty device would."""

import contextlib
import warnings

import torch


@contextlib.contextmanager
def faulty_kernel(name, fault, calls, device="cpu"):
    """`fault(result)` edits the results of those calls of an operator, counted from 0.

    The check's own narrow products are left alone and not counted.
    """
    key, made = torch.device(device).type.upper(), []
    original = torch.library.get_kernel(f"aten::{name}", key)

    def kernel(keys, *args, **kwargs):
        result = original.call_boxed(keys, *args, **kwargs)
        if result.ndim == 1 or result.shape[-1] not in (16, 32):
            if len(made) in calls:
                fault(result)
            made.append(tuple(result.shape))
        return result

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of overriding a kernel
        library.impl(name, kernel, key, with_keyset=True)
    try:
        yield made
    finally:
        library._destroy()


def nan_tile(c):
    (c if c.ndim > 1 else c[:, None])[..., 8:24, :12] = torch.nan


def finite_error(c):
    """One entry, by three times the typical one."""
    c[(-1,) * c.ndim] += 3 * c.double().square().mean().sqrt().to(c.dtype)


def normal(*shape, **options):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.to(**options) if options else values


@contextlib.contextmanager
def precision(name):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision({"tf32": "high", "medium": "medium"}.get(name, "highest"))
    try:
        yield getattr(torch, name, torch.float32)
    finally:
        torch.set_float32_matmul_precision(before)
