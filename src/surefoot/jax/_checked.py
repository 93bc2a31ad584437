"""`checked` and `matmul`.

Freivalds' check is compiled into the program. Only a product that fails it goes to the host.
"""

import functools
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from surefoot._devices.selection import Wanted, select
from surefoot._loop.program import check_callable
from surefoot._matmul import framework, functions
from surefoot._matmul.floats import FORMATS, Rounding, summed_in
from surefoot._matmul.framework import MIN_WORK, ProductCounts, as_min_work
from surefoot._matmul.freivalds import VECTORS, Library, project_on_host
from surefoot._matmul.operands import Operands
from surefoot._protocols.matmul import ProductPrecision
from surefoot._util.arrays import HostArray
from surefoot.jax._products import Dot, ProductRewriter

_P = ParamSpec("_P")
_T = TypeVar("_T")

_ALGORITHM_TYPES = {"F16": "float16", "BF16": "bfloat16", "TF32": "tf32", "F32": "float32"}


class _Checker(ProductRewriter):
    def __init__(self, min_work: int) -> None:
        super().__init__()
        self._min_work, self.counts = min_work, ProductCounts()

    def replaces(self, dot: Dot, a: Any, b: Any, c: Any) -> bool:
        work = dot.work(a, b)
        if isinstance(work, int) and work < self._min_work:
            self.counts.small += 1
            return False
        can = isinstance(work, int) and _rounding(dot, "cpu", a, b, c) is not None
        self.counts.checked += can
        self.counts.uncheckable += not can
        return can

    def multiply(self, dot: Dot, platform: str, a: Any, b: Any) -> Any:
        # Without the barrier, the compiler may reassociate the check so that it never reads c.
        c = lax.optimization_barrier(dot(a, b))
        rounding = _rounding(dot, platform, a, b, c)
        assert rounding is not None
        verified = functools.partial(self._verified, dot, platform, rounding)
        sharding = getattr(c.aval, "sharding", None)
        if getattr(getattr(sharding, "mesh", None), "explicit_axes", None):
            # Under explicit sharding, each of the check's own products would have to name one.
            return jax.sharding.auto_axes(verified, out_sharding=sharding)(a, b, c)
        return verified(a, b, c)

    def _verified(self, dot: Dot, platform: str, rounding: Rounding, a: Any, b: Any, c: Any) -> Any:
        def repaired(c: Any) -> Any:
            # Its stacks are made here, so that a right product does not pay for copies.
            x, y = dot.stacks(a, b)
            repair = functools.partial(self._repair, platform, rounding)
            return _like(c, jax.pure_callback(repair, _shape_of(z), x, y, c.reshape(z.shape)))

        x, y = dot.stacks(a, b)
        z = c.reshape(*x.shape[:2], y.shape[2])
        library = Library(jnp, _sampler(summed_in(a.dtype.name)))
        passes = framework.quick_check(x, y, rounding, _project, library=library)
        return lax.cond(passes(z), lambda c: c, repaired, c)

    def _repair(self, platform: str, rounding: Rounding, *arrays: Any) -> HostArray:
        """On the host, as a callback must not use JAX."""
        a, b, c = (np.array(x, summed_in(x.dtype.name)) for x in arrays)
        ways = [framework.on_the_cpu] * 2
        if framework.has_finite_values(a, b) and (
            tiles := framework.repair(a, b, c, rounding, project_on_host, ways)
        ):
            self.counts.repaired += 1
            framework.warn_of_repair(platform, a, b, tiles[0], on_cpu=platform != "cpu")
        with np.errstate(all="ignore"):
            return c.astype(arrays[2].dtype, copy=False)


def _rounding(dot: Dot, platform: str, a: Any, b: Any, c: Any) -> Rounding | None:
    """What the product's `precision` allows on that platform. None if that is not known."""
    if any(x.dtype.name not in FORMATS for x in (a, b, c)):
        return None
    stored, precision = c.dtype.name, dot.parameter("precision")
    if isinstance(precision, lax.DotAlgorithmPreset) and precision.name != "DEFAULT":
        operands, _, summed, *_ = precision.name.split("_")
        if operands == "F64":
            return framework.rounding_of(stored)
        if operands not in _ALGORITHM_TYPES:
            return None
        return framework.rounding_of(stored, _ALGORITHM_TYPES[operands], _ALGORITHM_TYPES[summed])
    if isinstance(precision, lax.DotAlgorithm):
        return None
    types = {x.dtype.name for x in (a, b, c)}
    coarsest = max(types, key=FORMATS.__getitem__)
    narrowed = coarsest if len(types) > 1 else None
    if coarsest == "float32" and platform != "cpu" and precision != (lax.Precision.HIGHEST,) * 2:
        narrowed = "tf32" if platform in ("cuda", "rocm") else "bfloat16"
    return framework.rounding_of(stored, narrowed, summed_in(coarsest))


def _project(x: Any, vectors: Any) -> Any:
    if x.dtype == jnp.bfloat16:  # as widening x would take longer than this
        return jnp.matmul(x, vectors.astype(x.dtype), preferred_element_type=jnp.float32)
    return jnp.matmul(x.astype(vectors.dtype), vectors, precision=lax.Precision.HIGHEST)


def _sampler(dtype: str) -> Callable[[int], Any]:
    """The seed is fixed, as every process of a distributed job must compile the same program."""
    random = np.random.default_rng(0)
    return lambda length: jnp.asarray(random.uniform(-1, 1, (1, length, VECTORS)), dtype)


def _shape_of(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)  # type: ignore[no-untyped-call, unused-ignore]


def _like(old: Any, new: Any) -> Any:
    """The new values, with the old one's shape, and all else that JAX keeps in its type."""
    return jnp.where(True, new.reshape(old.shape), old)


class CheckedFunction(Generic[_P, _T]):
    """What `checked` returns. `counts.repaired` counts at run time, and the rest when tracing."""

    def __init__(self, function: Callable[_P, _T], min_work: int) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._checker = function, _Checker(min_work)
        self.counts = self._checker.counts

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        result: _T = self._checker.call(self._function, *args, **kwargs)
        return result


def checked(function: Callable[_P, _T], *, min_work: int = MIN_WORK) -> CheckedFunction[_P, _T]:
    """The function, with its large matrix products checked, and repaired if they are wrong.

    That includes those within `jit`, `grad`, `vmap`, `scan`, `cond` and `while_loop`, and those of
    its own derivatives. It must be a function that JAX can trace. Each repair gives a
    RuntimeWarning, and is counted in the result's `counts.repaired`.

    min_work: the multiply-adds from which a product is checked. The default is 512 cubed.
    """
    check_callable(function, "function")
    return CheckedFunction(function, as_min_work(min_work))


class _Multiplier(_Checker):
    """Hands every product to `surefoot.matmul`, unless it is on an accelerator and may stay."""

    def __init__(self, device: Wanted, precision: ProductPrecision) -> None:
        super().__init__(min_work=1)
        self._device, self._precision = device, precision

    def multiply(self, dot: Dot, platform: str, a: Any, b: Any) -> Any:
        if platform != "cpu" and self._device == "auto":
            return super().multiply(dot, platform, a, b)
        c = jax.eval_shape(dot.__call__, a, b)

        def on_host(x: Any, y: Any) -> HostArray:
            product = functions.matmul(np.asarray(x), np.asarray(y), self._device, self._precision)
            return np.asarray(product, c.dtype).reshape(c.shape)

        return jax.pure_callback(on_host, _shape_of(c), *dot.stacks(a, b))


@functools.cache
def _multiplier(device: Wanted, precision: ProductPrecision) -> _Multiplier:
    return _Multiplier(device, precision)


def matmul(a: Any, b: Any, device: Wanted = "auto", precision: ProductPrecision = "auto") -> Any:
    """`jax.numpy.matmul`, with the product and its derivatives' products checked and repaired.

    Under "auto", arrays on an accelerator are multiplied there by JAX, never in TF32. Otherwise
    `surefoot.matmul` does it, with these arguments.
    """
    functions.check_precision(precision)
    select(device)  # an error from within a callback would reach the caller as JAX's own
    a, b = jnp.asarray(a), jnp.asarray(b)
    Operands.of(*(np.broadcast_to(np.zeros((), _host_type(x)), x.shape) for x in (a, b)))
    names = device if isinstance(device, str) else tuple(device)
    return _multiplier(names, precision).call(jnp.matmul, a, b, precision=lax.Precision.HIGHEST)


def _host_type(x: Any) -> Any:
    return np.float32 if x.dtype == jnp.bfloat16 else x.dtype
