"""`checked`: intercepts torch's matrix products, below autograd and autocast.

A kernel in torch's dispatcher sees only the products, on every thread. A dispatch mode would send
every other operator through Python too, so it serves only where torch is too old for that.
"""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from surefoot._matmul.framework import MIN_WORK, ProductCounts, as_min_work
from surefoot._util.eager import eager_callback
from surefoot._util.locks import Lock
from surefoot.torch import _cards
from surefoot.torch._products import MPS_OPERATORS, OPERATORS, Call, Operator

_REDISPATCHES = (
    hasattr(torch._ops.OpOverload, "redispatch")
    and "with_keyset" in inspect.signature(torch.library.Library.impl).parameters
)
# The last key before the device's own kernel. No product has a kernel there.
_KEY = "BackendSelect"


class _ThreadState(threading.local):
    checking = False
    """The check's own products pass through."""


_thread, _lock = _ThreadState(), Lock()
_blocks: list[tuple[int, ProductCounts]] = []
"""The `min_work` and the counts of each block that is open."""
_kernels: list[Any] = []


@contextlib.contextmanager
def checked(*, min_work: int = MIN_WORK) -> Iterator[ProductCounts]:
    """Check torch's large matrix products, forward and backward, and repair any that is wrong.

    It applies to every thread while the block is open, and yields counts that it keeps up to date:
    `checked`, `repaired`, `small` and `uncheckable`. Each repair gives a RuntimeWarning. That of
    a GPU's own repair comes with a later product, when a count is read, or as the block ends.

    min_work: the multiply-adds from which a product is checked. The default is 512 cubed.
    """
    block = as_min_work(min_work), ProductCounts(_cards.settle)
    with _lock:
        if _REDISPATCHES and not _kernels:
            _kernels.append(_register_kernels())
        _blocks.append(block)
    try:
        with contextlib.nullcontext() if _REDISPATCHES else _Mode(block):
            yield block[1]
    finally:
        with _lock:
            _blocks[:] = [each for each in _blocks if each is not block]
            if _kernels and not _blocks:
                _kernels.pop()._destroy()
        _cards.settle()


@cache
def _overloads() -> dict[Any, Operator]:
    aten: Any = torch.ops.aten
    found = {
        getattr(getattr(aten, name), overload): operator
        for name, operator in OPERATORS.items()
        for overload in ("default", "out", "dtype", "dtype_out")
        if overload in getattr(aten, name).overloads()
    }
    if torch.backends.mps.is_available():
        found |= {getattr(aten, name).default: each for name, each in MPS_OPERATORS.items()}
    return found


def _register_kernels() -> Any:
    below = torch._C._dispatch_keyset_full_after(getattr(torch._C.DispatchKey, _KEY))

    def kernel_for(overload: Any, operator: Operator) -> Callable[..., Any]:
        redispatch = overload._handle.redispatch_boxed

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            if counts := _wanting(operator, args, _blocks):
                run = partial(redispatch, keys & below, *args, **kwargs)
                return _make_checked(operator, Call(run, args, kwargs, counts))
            return redispatch(keys & below, *args, **kwargs)

        return eager_callback(kernel)

    library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call, unused-ignore]
    for overload, operator in _overloads().items():
        library.impl(overload, kernel_for(overload, operator), _KEY, with_keyset=True)  # type: ignore[no-untyped-call, unused-ignore]
    return library


class _Mode(TorchDispatchMode):
    def __init__(self, block: tuple[int, ProductCounts]) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self._blocks, self._operators = [block], _overloads()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run, operator = partial(func, *args, **(kwargs or {})), self._operators.get(func)
        if operator and (counts := _wanting(operator, args, self._blocks)):
            return _make_checked(operator, Call(run, args, kwargs or {}, counts))
        return run()


def _wanting(
    operator: Operator, args: Any, blocks: list[tuple[int, ProductCounts]]
) -> list[ProductCounts]:
    """The counts of the blocks for which the product is large. The others count it here."""
    _, left, right, axis = operator
    a = args[left]
    # Meta tensors are what torch.compile traces with. Off mps, `linear` calls another product.
    if _thread.checking or a.is_meta or (axis == 0 and not a.is_mps):
        return []
    try:
        work = a.numel() * (1 if axis is None else args[right].shape[axis])
    except (IndexError, RuntimeError):  # a scalar, which torch refuses, or a ragged tensor
        work = a.numel()
    found = []
    for min_work, counts in blocks:
        if work < min_work:
            counts.tally["small"] += 1
        else:
            found.append(counts)
    return found


def _make_checked(operator: Operator, call: Call) -> Any:
    _thread.checking = True
    try:
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            return operator.make(call)
    finally:
        _thread.checking = False
