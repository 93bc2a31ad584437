"""`checked` and `matmul`.

Freivalds' check is compiled into the program. Only a product that fails it goes to the host.
"""

import functools
from collections.abc import Callable
from types import MethodType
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
from surefoot._matmul.freivalds import Library, Project, project_on_host
from surefoot._matmul.operands import Operands
from surefoot._protocols.matmul import VECTORS, ProductPrecision
from surefoot._util.arrays import HostArray
from surefoot.jax._nnx import call_with_modules
from surefoot.jax._products import Dot, ProductRewriter

_P = ParamSpec("_P")
_T = TypeVar("_T")

_ALGORITHM_TYPES = {"F16": "float16", "BF16": "bfloat16", "TF32": "tf32", "F32": "float32"}
_HASH_FACTORS = 0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35


class _Checker(ProductRewriter):
    def __init__(self, min_work: int) -> None:
        super().__init__()
        self._min_work, self.counts = min_work, ProductCounts()

    def replaces(self, dot: Dot, a: Any, b: Any, c: Any) -> bool:
        work = dot.work(a, b)
        if isinstance(work, int) and work < self._min_work:
            self.counts.tally["small"] += 1
            return False
        can = isinstance(work, int) and _rounding(dot, "cpu", a, b, c) is not None
        self.counts.tally["checked" if can else "uncheckable"] += 1
        return can

    def multiply(self, dot: Dot, platform: str, a: Any, b: Any) -> Any:
        c = _made(dot, a, b)
        rounding = _rounding(dot, platform, a, b, c)
        assert rounding is not None
        verified = functools.partial(self._verified, dot, platform, rounding)
        sharding = getattr(c.aval, "sharding", None)
        if getattr(getattr(sharding, "mesh", None), "explicit_axes", None):
            # Under explicit sharding, each of the check's own products would have to name one.
            return jax.sharding.auto_axes(verified, out_sharding=sharding)(a, b, c)
        return verified(a, b, c)

    def _verified(self, dot: Dot, platform: str, rounding: Rounding, a: Any, b: Any, c: Any) -> Any:
        def repaired(state: tuple[Any, Any]) -> tuple[Any, Any]:
            flagged, c = state
            repair = functools.partial(self._repair, dot, platform, rounding)
            values = jax.pure_callback(repair, _shape_of(c), a, b, c)
            # `where` keeps what else JAX has in the types, such as how they vary over a mesh.
            return jnp.zeros_like(flagged), jnp.where(True, values, c)

        x, y = dot.stacks(a, b)
        z = c.reshape(*x.shape[:2], y.shape[2])
        dtype = summed_in(jnp.promote_types(a.dtype, b.dtype).name)
        library = Library(jnp, _sampler(dtype), functools.partial(_column_norms, dtype))
        project = _one_after_another(functools.partial(_project, platform, rounding))
        passes = framework.quick_check(x, y, z, rounding, project, library=library)
        # It runs once at most. `cond` would copy a right product.
        return lax.while_loop(lambda state: state[0], repaired, (~passes, c))[1]

    def _repair(self, dot: Dot, platform: str, rounding: Rounding, *arrays: Any) -> HostArray:
        """On the host, as a callback must not use JAX."""
        *operands, c = (np.array(x, summed_in(x.dtype.name), order="C") for x in arrays)
        a, b = dot.stacks(*operands)
        stack, ways = c.reshape(*a.shape[:2], b.shape[2]), [framework.on_the_cpu] * 2
        if framework.has_finite_values(a, b) and (
            tiles := framework.repair(a, b, stack, rounding, project_on_host, ways)
        ):
            self.counts.tally["repaired"] += 1
            fault = framework.describe_fault(platform, a.shape, b.shape, tiles[0])
            framework.warn_of_repair(fault, on_cpu=platform != "cpu")
        with np.errstate(all="ignore"):
            return c.astype(arrays[2].dtype, copy=False)


def _made(dot: Dot, a: Any, b: Any) -> Any:
    # Without the barrier, the compiler may reassociate the check so that it never reads the result.
    return lax.optimization_barrier(dot(a, b))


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


def _project(platform: str, rounding: Rounding, x: Any, vectors: Any) -> Any:
    """On the matrix units, in no less precision than the product was allowed."""
    if x.dtype == jnp.bfloat16 and rounding.terms >= FORMATS["bfloat16"].unit:
        return jnp.matmul(x, vectors.astype(x.dtype), preferred_element_type=jnp.float32)
    precision: Any = lax.Precision.HIGHEST
    if platform == "cuda" and rounding.terms:
        # To TF32 here, as some kernels would truncate them and others not.
        vectors, precision = lax.reduce_precision(vectors, 8, 10), lax.Precision.DEFAULT
    return jnp.matmul(x.astype(vectors.dtype), vectors, precision=precision)


def _one_after_another(project: Project) -> Project:
    """XLA would otherwise join two projections on the same vectors, and copy a matrix to do so."""
    last = None

    def in_turn(x: Any, vectors: Any) -> Any:
        nonlocal last
        last = project(x, lax.optimization_barrier((vectors, last))[0])
        return last

    return in_turn


def _column_norms(dtype: str, b: Any) -> Any:
    """In one pass. Where squares would leave the type's range, magnitudes give an estimate."""
    sizes, root = abs(b.astype(dtype)), FORMATS[dtype].huge ** 0.3
    squares, total = (sizes * sizes).sum(1), sizes.sum(1)
    in_range = (total > 1 / root) & (total < root)
    return jnp.where(in_range, jnp.sqrt(squares), total / b.shape[1] ** 0.5)


def _sampler(dtype: str) -> Callable[[int], Any]:
    """A hash of the positions, which compiles much sooner than constants or `jax.random` do.

    It has no seed, as every process of a distributed job must compile the same program.
    """
    drawn = 0

    def draw(length: int) -> Any:
        nonlocal drawn
        bits = lax.iota(np.uint32, length * VECTORS) + np.uint32(drawn % 2**32)
        drawn += length * VECTORS
        for factor in _HASH_FACTORS:
            bits = bits * np.uint32(factor)
            bits ^= bits >> np.uint32(15)
        signed = lax.bitcast_convert_type(bits, np.int32).astype(dtype)
        return signed.reshape(1, length, VECTORS) * 2.0**-31

    return draw


def _shape_of(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)  # type: ignore[no-untyped-call, unused-ignore]


class CheckedFunction(Generic[_P, _T]):
    """What `checked` returns. `counts.repaired` counts at run time, and the rest when tracing."""

    def __init__(self, function: Callable[_P, _T], min_work: int) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._checker = function, _Checker(min_work)
        self.counts = self._checker.counts

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        result: _T = call_with_modules(self._checker.call, self._function, args, kwargs)
        return result

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """So that it can be a method."""
        return self if instance is None else MethodType(self, instance)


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
