"""Loops whose step is a JAX function. `jax.grad`, `jax.jit`, `jax.vmap` and optax work inside it.

JAX only traces the step, so a CPU build of it is enough.
"""

from surefoot._util import install_advice

try:
    import jax as _jax  # noqa: F401
except ImportError as error:
    raise install_advice.import_error("surefoot.jax", "jax", error) from error

from surefoot._loop import loop as _loop
from surefoot._loop import parallel as _parallel
from surefoot.jax._checked import checked, matmul
from surefoot.jax._frontend import JaxFrontend as _JaxFrontend

__all__ = ["DataParallel", "Loop", "checked", "loop", "matmul"]


class Loop(_loop.Loop):
    """`surefoot.Loop` for a JAX step. The state, x and y are pytrees."""

    _frontend = _JaxFrontend()


class DataParallel(_parallel.DataParallel):
    """`surefoot.DataParallel` for JAX functions. The state and the batches are pytrees."""

    _frontend = _JaxFrontend()


loop = _loop.loop_function(Loop, __name__)
