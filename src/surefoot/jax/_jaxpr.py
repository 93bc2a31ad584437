"""A jaxpr as a graph: its calls, branches and loops here, and other primitives by their rules."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from surefoot._graph import control, shapes
from surefoot._graph.builder import Builder, UnsupportedError, Value
from surefoot._protocols.ir import FLOATS, Spec
from surefoot.jax import _random
from surefoot.jax._primitives import Parameters, import_primitive, select

_CALLS = frozenset(
    {"pjit", "jit", "closed_call", "core_call", "remat", "remat2", "checkpoint"}
    | {"custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr"}
)
# equinox's primitives, which diffrax uses. JAX compiles each by tracing its implementation.
_TRACED = frozenset(
    {"unvmap_all", "unvmap_any", "unvmap_max", "select_if_vmap", "maybe_set"}
    | {"nonbatchable", "nondifferentiable_backward", "nontraceable"}
)
# A scan this short is written out, so that it fuses with what surrounds it.
_UNROLLED = 3


def import_jaxpr(builder: Builder, closed: Any, arguments: Sequence[Value]) -> list[Value]:
    return _Importer(builder, builder.constant(True)).call(closed, arguments)


class _Importer:
    """Every branch of a cond is computed. `taken` is false in those whose results are dropped,
    where a while loop must not start: it might never end."""

    def __init__(self, builder: Builder, taken: Value) -> None:
        self._builder, self._taken = builder, taken

    def call(self, closed: Any, arguments: Sequence[Value]) -> list[Value]:
        builder = self._builder
        jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, constant in zip(jaxpr.constvars, constants, strict=True):
            values[variable] = self._constant(constant, variable)

        def read(atom: Any) -> Value:
            return self._constant(atom.val, atom) if hasattr(atom, "val") else values[atom]

        for equation in jaxpr.eqns:
            name, specs = equation.primitive.name, [_spec(each) for each in equation.outvars]
            operands = [read(atom) for atom in equation.invars]
            try:
                results = self._equation(equation, operands, specs)
            except UnsupportedError as error:
                label = f"{name} ({error})" if str(error) else name
                builder.unsupported(label)  # it may have no results
                results = [builder.unsupported(label, spec) for spec in specs]
            for variable, result, spec in zip(equation.outvars, results, specs, strict=True):
                values[variable] = result.cast(spec.dtype).broadcast(spec.shape)
        return [read(atom) for atom in jaxpr.outvars]

    def _constant(self, array: Any, variable: Any) -> Value:
        spec = _spec(variable)
        array = jax.random.key_data(array) if _is_key(variable) else array
        return self._builder.constant(np.asarray(array), spec.dtype)

    def _equation(self, equation: Any, x: list[Value], specs: list[Spec]) -> list[Value]:
        name, p = equation.primitive.name, equation.params
        keys = [_dtype(each) for each in (*equation.invars, *equation.outvars) if _is_key(each)]
        if set(keys) - {_random.KEY}:
            raise UnsupportedError("keys other than threefry2x32's")
        if name in _CALLS:
            inner = next(p[key] for key in ("jaxpr", "call_jaxpr", "fun_jaxpr") if key in p)
            return self.call(inner, x)
        if name in _TRACED:
            examples = (jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in equation.invars)
            return self.call(jax.make_jaxpr(partial(equation.primitive.impl, **p))(*examples), x)
        if name == "scan":
            return self._scan(p, x, specs)
        if name == "while":
            return self._while(p, x)
        if name == "cond":
            return self._cond(p, *x)
        if name == "pure_callback" and _raises_for_equinox(p):
            return [self._poisoned(spec) for spec in specs]
        if keys and name not in _random.RULES:
            return self._for_each_word(equation, x, specs)
        return import_primitive(self._builder, name, p, x, specs)

    def _for_each_word(self, equation: Any, x: list[Value], specs: list[Spec]) -> list[Value]:
        """A primitive that moves keys about does the same to both of their words."""
        if not all(map(_is_key, equation.outvars)):
            raise UnsupportedError("of random keys")
        specs = [Spec(spec.shape[:-1], spec.dtype) for spec in specs]
        p = {**equation.params, "fill_value": 0}

        def word(n: int) -> list[Value]:
            pairs = zip(x, equation.invars, strict=True)
            words = [shapes.pick(v, v.ndim - 1, n) if _is_key(var) else v for v, var in pairs]
            made = import_primitive(self._builder, equation.primitive.name, p, words, specs)
            return [v.broadcast(spec.shape) for v, spec in zip(made, specs, strict=True)]

        return [shapes.stack(pair, pair[0].ndim) for pair in zip(word(0), word(1), strict=True)]

    def _poisoned(self, spec: Spec) -> Value:
        """A device cannot raise. It gives NaN, which the check of the state reports."""
        return self._builder.constant(np.nan if spec.dtype in FLOATS else 0, spec.dtype)

    def _cond(self, p: Parameters, which: Value, *x: Value) -> list[Value]:
        if which.known is not None:
            return self.call(p["branches"][int(which.known)], x)
        number = which.cast("int32")
        branches = [
            _Importer(self._builder, self._taken & (number >= n) & (number <= n)).call(branch, x)
            for n, branch in enumerate(p["branches"])
        ]
        return [select(which, cases) for cases in zip(*branches, strict=True)]

    def _while(self, p: Parameters, x: list[Value]) -> list[Value]:
        tested, fixed = p["cond_nconsts"], p["cond_nconsts"] + p["body_nconsts"]

        def test(importer: _Importer, given: list[Value], carry: list[Value]) -> Value:
            """Under vmap there is an answer for each member of the batch."""
            return importer.call(p["cond_jaxpr"], [*given[:tested], *carry])[0]

        def any_of(answers: Value) -> Value:
            return answers.reduce("max", range(answers.ndim))

        def body(inner: Builder, given: list[Value], state: list[Value]) -> tuple[Any, Any]:
            importer, (_, going, *carry) = _Importer(inner, inner.constant(True)), state
            after = importer.call(p["body_jaxpr"], [*given[tested:], *carry])
            if going.ndim:
                after = [
                    select(shapes.place_axes(going, range(going.ndim), old.ndim), (old, new))
                    for old, new in zip(carry, after, strict=True)
                ]
            answers = test(importer, given, after)
            return [any_of(answers), answers if going.ndim else going, *after], []

        going = test(self, x, x[fixed:])
        start = [any_of(going) & self._taken, going, *x[fixed:]]
        return control.while_loop(body, x[:fixed], start)[2:]

    def _scan(self, p: Parameters, x: list[Value], specs: list[Spec]) -> list[Value]:
        length, turned = p["length"], [0] if p["reverse"] else []
        if "num_consts" in p:
            fixed, carried = p["num_consts"], p["num_carry"]
        else:
            fixed, carried = (len(part) for part in p["ft_in"].unpack()[:2])
        constants, carry = x[:fixed], x[fixed : fixed + carried]
        stacks = [each.flip(turned) for each in x[fixed + carried :]]

        def body(inner: Builder, given: list[Value], now: list[Value]) -> tuple[Any, Any]:
            results = _Importer(inner, given[0]).call(p["jaxpr"], [*given[1:], *now])
            return results[:carried], results[carried:]

        given = [self._taken, *constants]
        if length > _UNROLLED:
            results = control.scan(self._builder, body, given, carry, stacks, length)
            carry, outputs = results[:carried], results[carried:]
        elif length:
            rows = []
            for i in range(length):
                row = [shapes.pick(each, 0, i) for each in stacks]
                carry, made = body(self._builder, given, [*carry, *row])
                rows.append(made)
            outputs = [shapes.stack(column, 0) for column in zip(*rows, strict=True)]
        else:
            outputs = [self._builder.full(spec.shape, 0, spec.dtype) for spec in specs[carried:]]
        return [*carry, *(each.flip(turned) for each in outputs)]


def _dtype(variable: Any) -> str:
    return str(getattr(variable.aval, "dtype", "bool"))


def _is_key(variable: Any) -> bool:
    return _dtype(variable).startswith("key")


def _spec(variable: Any) -> Spec:
    shape, dtype = tuple(getattr(variable.aval, "shape", ())), _dtype(variable)
    if _is_key(variable):
        return Spec((*shape, 2 if dtype == _random.KEY else 4), "uint32")
    # float0 is the gradient of an integer, which holds nothing.
    return Spec(shape, "bool" if "float0" in dtype else dtype)


def _raises_for_equinox(p: Parameters) -> bool:
    """Whether it is the callback of `equinox.error_if`, which diffrax uses."""
    function = getattr(p["callback"], "callback_func", None)
    return getattr(function, "__module__", None) == "equinox._errors"
