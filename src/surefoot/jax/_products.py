"""A primitive that stands for `dot_general`, and the rewriting of jaxprs to use it.

Its derivatives and its batching are JAX's own for `dot_general`, rewritten in turn. So a product
stays checked under any transformation, whether that is applied before the rewriting or after it.
"""

import functools
import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend import core, linear_util
from jax.interpreters import ad, batching, mlir


class Dot(NamedTuple):
    """A `dot_general`, by its parameters."""

    parameters: tuple[tuple[str, Any], ...]

    def __call__(self, a: Any, b: Any) -> Any:
        return lax.dot_general_p.bind(a, b, **dict(self.parameters))

    def parameter(self, name: str) -> Any:
        return dict(self.parameters)[name]

    def work(self, a: Any, b: Any) -> Any:
        """Its multiply-adds."""
        (_, inner), (_, batch) = self.parameter("dimension_numbers")
        free = (n for axis, n in enumerate(b.shape) if axis not in (*inner, *batch))
        return math.prod(a.shape) * math.prod(free)

    def without_transpose(self, side: int, permutation: Sequence[int]) -> "Dot | None":
        """The same product, for an operand before its transposition. None if there is none."""
        inner, batch = map(list, self.parameter("dimension_numbers"))
        free = [
            old for new, old in enumerate(permutation) if new not in (*inner[side], *batch[side])
        ]
        if free != sorted(free):  # the result's axes would change places
            return None
        for axes in (inner, batch):
            axes[side] = tuple(permutation[axis] for axis in axes[side])
        changed = {"dimension_numbers": (tuple(inner), tuple(batch))}
        return Dot(tuple((dict(self.parameters) | changed).items()))

    def stacks(self, a: Any, b: Any) -> tuple[Any, Any]:
        """(count, rows, inner) and (count, inner, columns). They keep the result's order."""

        def stack(x: Any, inner: Any, batch: Any) -> Any:
            free = [axis for axis in range(x.ndim) if axis not in (*inner, *batch)]
            lengths = [math.prod(x.shape[axis] for axis in axes) for axes in (batch, free, inner)]
            return x.transpose(*batch, *free, *inner).reshape(lengths)

        x, y = map(stack, (a, b), *self.parameter("dimension_numbers"))
        return x, y.swapaxes(1, 2)


class ProductRewriter(ABC):
    """Replaces a function's products. A subclass says which, and how they are then made."""

    def __init__(self) -> None:
        # JAX finds a compiled function by the identity of its jaxpr.
        self._rewritten: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self.compiled = jax.jit(functools.partial(_bind, by=self), static_argnums=2)

    @abstractmethod
    def replaces(self, dot: Dot, a: Any, b: Any, c: Any) -> bool:
        """Given the shapes and types of the operands and of the result."""

    @abstractmethod
    def multiply(self, dot: Dot, platform: str, a: Any, b: Any) -> Any:
        """`dot(a, b)`, in operations that JAX can trace."""

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Arguments are closed over, so they may be anything that the function takes."""
        traced, shapes = jax.make_jaxpr(lambda: function(*args, **kwargs), return_shape=True)()
        results = core.jaxpr_as_fun(self._rewrite(traced))()
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def _rewrite(self, value: Any) -> Any:
        """A jaxpr or an equation's parameter. The same object, if it has nothing to replace."""
        if type(value) in (tuple, list) or hasattr(value, "_make"):
            parts = list(map(self._rewrite, value))
            same = all(new is old for new, old in zip(parts, value, strict=True))
            return value if same else getattr(value, "_make", type(value))(parts)
        if not isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            return value
        if value not in self._rewritten:
            new = self._rewrite_jaxpr(value)
            self._rewritten[value] = None if new is value else new
        return self._rewritten[value] or value

    def _rewrite_jaxpr(self, jaxpr: Any) -> Any:
        if not isinstance(jaxpr, core.Jaxpr):
            inner = self._rewrite(jaxpr.jaxpr)
            return jaxpr if inner is jaxpr.jaxpr else core.ClosedJaxpr(inner, jaxpr.consts)
        transposes = {e.outvars[0]: e for e in jaxpr.eqns if e.primitive is lax.transpose_p}
        equations = [self._rewrite_equation(each, transposes) for each in jaxpr.eqns]
        same = all(new is old for new, old in zip(equations, jaxpr.eqns, strict=True))
        return jaxpr if same else jaxpr.replace(eqns=equations)

    def _rewrite_equation(self, equation: Any, transposes: dict[Any, Any]) -> Any:
        if equation.primitive is lax.dot_general_p:
            dot = Dot(tuple(equation.params.items()))
            if not self.replaces(dot, *(v.aval for v in (*equation.invars, *equation.outvars))):
                return equation
            # As XLA does for a plain product. For the check it would copy a transposed operand.
            operands = list(equation.invars)
            for side, operand in enumerate(equation.invars):
                source = isinstance(operand, core.Var) and transposes.get(operand)
                if source and (folded := dot.without_transpose(side, source.params["permutation"])):
                    dot, operands[side] = folded, source.invars[0]
            params = {"dot": dot, "by": self}
            return equation.replace(primitive=_product_p, invars=operands, params=params)
        if equation.primitive.name == "pallas_call":  # whose products are parts of a kernel
            return equation
        changed = {
            name: new
            for name, old in equation.params.items()
            if (new := self._rewrite_parameter(name, old)) is not old
        }
        return equation.replace(params=equation.params | changed) if changed else equation

    def _rewrite_parameter(self, name: str, value: Any) -> Any:
        """A custom derivative is a function, which JAX calls only if it differentiates later."""
        if not isinstance(value, linear_util.WrappedFun):
            return self._rewrite(value)

        def rule(*args: Any) -> Any:
            if name == "bwd":
                return self._call_with_zeros(value.call_wrapped, args)
            return self._rewrite(value.call_wrapped(*args))

        return linear_util.wrap_init(rule, debug_info=value.debug_info)

    def _call_with_zeros(self, function: Callable[..., Any], args: Any) -> Any:
        """For a function whose results may include symbolic zeros, which cannot be traced."""
        flattened = []

        def arrays() -> dict[int, Any]:
            leaves, structure = jax.tree.flatten(function(*args))
            flattened.append((leaves, structure))
            return {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray)}

        computed = self.call(arrays)
        ((leaves, structure),) = flattened
        return jax.tree.unflatten(structure, [computed.get(i, x) for i, x in enumerate(leaves)])


def _bind(a: Any, b: Any, dot: Dot, by: ProductRewriter) -> Any:
    return _product_p.bind(a, b, dot=dot, by=by)


def _abstract(a: Any, b: Any, dot: Dot, by: ProductRewriter) -> Any:
    return lax.dot_general_p.abstract_eval(a, b, **dict(dot.parameters))[0]


def _lower(context: Any, a: Any, b: Any, dot: Dot, by: ProductRewriter) -> Any:
    (platform, *_) = context.platforms or context.module_context.platforms
    multiply = functools.partial(by.multiply, dot, platform)
    return mlir.lower_fun(multiply, multiple_results=False)(context, a, b)


def _transpose(cotangent: Any, a: Any, b: Any, dot: Dot, by: ProductRewriter) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]

    def transposed() -> list[Any]:
        if ad.is_undefined_primal(a):
            return [*jax.linear_transpose(lambda x: dot(x, b), a.aval)(cotangent), None]
        return [None, *jax.linear_transpose(lambda y: dot(a, y), b.aval)(cotangent)]

    return list(by.call(transposed))


def _batch(operands: Any, axes: Any, dot: Dot, by: ProductRewriter) -> tuple[Any, int]:
    return by.call(jax.vmap(dot.__call__, tuple(axes)), *operands), 0


# A `Loop` on a GPU names it, as an operation that it cannot run.
_product_p = core.Primitive("surefoot.jax.checked")
_product_p.def_impl(lambda a, b, dot, by: by.compiled(a, b, dot))
_product_p.def_abstract_eval(_abstract)
mlir.register_lowering(_product_p, _lower)
ad.defjvp(
    _product_p,
    lambda tangent, a, b, **parameters: _bind(tangent, b, **parameters),
    lambda tangent, a, b, **parameters: _bind(a, tangent, **parameters),
)
ad.primitive_transposes[_product_p] = _transpose
batching.primitive_batchers[_product_p] = _batch
