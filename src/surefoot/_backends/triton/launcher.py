"""Launches a kernel again without Triton's dispatch, which takes longer than a small kernel."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from triton.runtime.errors import OutOfResources

from surefoot._protocols.backend import CompileError

EXACT = {"enable_fp_fusion": False}
"""Launch options under which each operation is rounded on its own."""
_MOST_REMEMBERED = 64
_PLAIN = (int, float, type(None))


class Compiled(NamedTuple):
    binary: Any
    grid: tuple[int, ...]
    constants: list[Any]
    """The compile-time arguments, which it takes after the others."""

    def on(self, stream: int) -> Callable[..., None]:
        """The launch, without the hooks of Triton's profiler, which take a third of its time."""
        binary = self.binary
        where = *self.grid, stream, binary.function, binary.packed_metadata
        return functools.partial(binary.run, *where, None, None, None)


class Launcher:
    """Remembers the binary that Triton chose for each grid and list of arguments.

    Two launches are alike only if all their numbers are equal, and their tensors have the same
    types and alignments. On AMD cards the choice also follows the tensors' sizes, so a launcher
    serves one store, where the numbers fix those. Use it under `Card.in_use`.
    """

    def __init__(self) -> None:
        self._ready: dict[Hashable, Compiled] = {}

    def __call__(
        self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any
    ) -> Compiled | None:
        """`options` has every compile-time parameter, and no other parameter, of the kernel."""
        signatures = [each if type(each) in _PLAIN else _signature(each) for each in arguments]
        key = (id(kernel), grid, *signatures, *options.values())
        if ready := self._ready.get(key):
            ready.binary[ready.grid](*arguments, *ready.constants)
        elif binary := launch(kernel, grid, *arguments, **options):  # the interpreter makes none
            if len(self._ready) >= _MOST_REMEMBERED:
                self._ready.clear()
            constants = [options[name] for name in kernel.arg_names[len(arguments) :]]
            ready = self._ready[key] = Compiled(binary, (*grid, 1, 1)[:3], constants)
        return ready


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> Any:
    """Through Triton's dispatch. Returns the binary, or raises CompileError if there is none."""
    try:
        return kernel[grid](*arguments, **options)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception as error:
        # The compiler's passes raise plain RuntimeErrors, as a failed launch does.
        if isinstance(error, OutOfResources) or not _compiles(kernel, grid, arguments, options):
            raise CompileError.of("Triton", f"{type(error).__name__}: {error}") from error
        raise


def _compiles(
    kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], options: dict[str, Any]
) -> bool:
    try:
        kernel.run(*arguments, grid=grid, warmup=True, **options)
    except Exception:
        return False
    return True


def _signature(argument: Any) -> Hashable:
    if isinstance(argument, torch.Tensor):
        return argument.dtype, argument.data_ptr() % 16
    return argument.base.dtype, *argument.block_shape  # a tensor descriptor
