"""JAX's pytrees and arrays, and tracing through a jaxpr."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from surefoot._graph.builder import Builder, Value
from surefoot._loop.frontend import FlatStep, Frontend, Lowered, Recording
from surefoot._loop.stepper import Stepper
from surefoot._protocols.ir import Spec
from surefoot._util.arrays import HostArray
from surefoot.jax._jaxpr import import_jaxpr
from surefoot.jax._native import Compiled


@dataclass(frozen=True)
class _Structure:
    tree: Any
    key_kinds: tuple[Any, ...]
    """For each leaf, the implementation of the random key whose bits it holds, or None."""

    def __str__(self) -> str:
        keys = sum(kind is not None for kind in self.key_kinds)
        return f"{self.tree} with {keys} typed random keys" if keys else str(self.tree)


class JaxFrontend(Frontend):
    how_to_cast = "array.astype(jnp.float32), or turn jax_enable_x64 off"

    def flatten(self, tree: Any) -> tuple[list[tuple[str, Any]], Any]:
        found, structure = jax.tree_util.tree_flatten_with_path(tree)
        kinds = tuple(jax.random.key_impl(x) if _is_key(x) else None for _, x in found)
        leaves = [(jax.tree_util.keystr(path), _bits(leaf)) for path, leaf in found]
        return leaves, _Structure(structure, kinds)

    def unflatten(self, structure: Any, leaves: Sequence[Any]) -> Any:
        pairs = zip(leaves, structure.key_kinds, strict=True)
        return structure.tree.unflatten([_key(leaf, kind) for leaf, kind in pairs])

    def to_host(self, leaf: Any, real: str) -> HostArray:
        array = np.asarray(leaf)
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)

    def from_host(self, array: HostArray) -> Any:
        return jax.device_put(array)

    def record(self, step: FlatStep, previous: Any) -> Recording:
        return _JaxRecording(step)


def _is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jax.numpy.issubdtype(x.dtype, jax.dtypes.prng_key)


def _bits(x: Any) -> Any:
    return jax.random.key_data(x) if _is_key(x) else x


def _key(bits: Any, kind: Any) -> Any:
    if kind is not None and isinstance(bits, list):  # outputs of several shapes
        return [_key(each, kind) for each in bits]
    return bits if kind is None else jax.random.wrap_key_data(bits, impl=kind)


class _JaxRecording(Recording):
    runs_natively = True

    def __init__(self, step: FlatStep) -> None:
        super().__init__(step)
        # A new function each time, as JAX keeps the trace of one that it has seen.
        self._closed = jax.make_jaxpr(lambda *x: step(*x))(*step.state.examples, *step.x.examples)
        self.results = [Spec(each.shape, str(each.dtype)) for each in self._closed.out_avals]
        self._outline = list(_outline(self._closed))

    def repeats(self, other: Any) -> bool:
        """Only plain parameters count, as a primitive may make the others anew for each trace."""
        ours, theirs = ([x for x in r._outline if isinstance(x, int | str)] for r in (self, other))
        return ours == theirs

    def is_identical(self, other: "_JaxRecording") -> bool:
        return self._outline == other._outline

    def native(self) -> Stepper:
        return Compiled(self, self._closed)

    def _lower(self, builder: Builder, arguments: list[Value]) -> Lowered:
        return Lowered(import_jaxpr(builder, self._closed, arguments))


def _outline(x: Any) -> Iterator[Any]:
    """A jaxpr's primitives, wiring, constants and parameters. It needs no rule for any of them."""
    if isinstance(x, tuple | list):
        yield len(x)
        for each in x:
            yield from _outline(each)
    elif hasattr(x, "eqns"):
        jaxpr = getattr(x, "jaxpr", x)
        yield from _outline(getattr(x, "consts", ()))
        numbers: dict[int, int] = {}
        yield from _operands([*jaxpr.constvars, *jaxpr.invars], numbers)
        for equation in jaxpr.eqns:
            name, parameters = equation.primitive.name, list(equation.params.values())
            if name.startswith(("custom_jvp", "custom_vjp")):  # its derivative is no longer needed
                parameters = [each for each in parameters if hasattr(each, "eqns")]
            yield name
            yield from _operands([*equation.invars, *equation.outvars], numbers)
            yield from _outline(parameters)
        yield from _operands(jaxpr.outvars, numbers)
    elif isinstance(x, jax.core.Tracer):  # which an earlier call left behind
        yield id(x)
    elif hasattr(x, "__array__") and not isinstance(x, type):
        yield hashlib.blake2b(np.asarray(_bits(x)).tobytes()).hexdigest()
    else:
        yield repr(x) if isinstance(x, float | complex) else x


def _operands(atoms: Sequence[Any], numbers: dict[int, int]) -> Iterator[Any]:
    for atom in atoms:
        yield atom.aval
        if hasattr(atom, "val"):
            yield from _outline(atom.val)
        else:
            yield numbers.setdefault(id(atom), len(numbers))
