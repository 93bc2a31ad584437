"""Loops whose step is a JAX function. `jax.grad`, `jax.jit`, `jax.vmap` and optax work inside it.

For a GPU JAX only traces the step, so a CPU build of it is enough.
"""

from collections.abc import Callable, Sequence
from typing import Any

from surefoot._util import install_advice

try:
    import jax as _jax
except ImportError as error:
    raise install_advice.import_error("surefoot.jax", "jax", error) from error

from surefoot._loop import jit as _jit
from surefoot._loop import loop as _loop
from surefoot._loop import parallel as _parallel
from surefoot.jax._checked import checked, matmul
from surefoot.jax._frontend import JaxFrontend as _JaxFrontend

__all__ = ["DataParallel", "Loop", "checked", "jit", "loop", "matmul"]


class Loop(_loop.Loop):
    """`surefoot.Loop` for a JAX step. The state, x and y are pytrees."""

    _frontend = _JaxFrontend()


class DataParallel(_parallel.DataParallel):
    """`surefoot.DataParallel` for JAX functions. The state and the batches are pytrees."""

    _frontend = _JaxFrontend()


class _Jitted(_jit.Jitted):
    _loop = Loop

    def _is_traced(self, leaf: Any) -> bool:
        return type(leaf) in (int, float) or super()._is_traced(leaf)

    def _resident_count(self, args: tuple[Any, ...]) -> int:
        leaves = _jax.tree_util.tree_leaves(args[0]) if len(args) > 1 else []
        return len(leaves) if all(isinstance(leaf, _jax.Array) for leaf in leaves) else 0


def jit(function: Callable[..., Any], device: str | Sequence[str] = "auto") -> Any:
    """The function, run on a device. Arrays and numbers are traced; booleans and text are fixed.

    The first of several arguments, such as a model's weights, stays on the device while the same
    JAX arrays are given. The result's `report` says where the last call ran.
    """
    return _Jitted(function, device)


loop = _loop.loop_function(Loop, __name__)
