"""Runs a function of tensors that writes nothing in place, and builds its graph on the way."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, _decomp
from torch.utils.weak import WeakIdKeyDictionary

from surefoot._graph.builder import Builder, UnsupportedError, Value, about_dtype
from surefoot._protocols.ir import DTYPES, Spec
from surefoot._util.eager import eager
from surefoot.torch._operators import rule_for, spec_of
from surefoot.torch._result import Result
from surefoot.torch._tape import DispatchMode

# Core operators, which torch leaves whole unless it is asked.
_ALSO_DECOMPOSED = (
    *("addmv", "leaky_relu", "hardtanh", "elu", "native_group_norm", "linalg_vector_norm"),
    *("_native_batch_norm_legit_functional", "_native_batch_norm_legit_no_training"),
    *("_native_batch_norm_legit", "native_batch_norm", "native_batch_norm_backward", "var_mean"),
    *("nll_loss2d_forward", "nll_loss2d_backward"),
)


def import_function(
    builder: Builder,
    function: Callable[..., Sequence[Tensor]],
    examples: Sequence[Tensor],
    arguments: Sequence[Value],
) -> list[Value]:
    """Its results for the arguments. It is called once, on the examples."""
    importer = _Importer(builder)
    for example, argument in zip(examples, arguments, strict=True):
        importer.values[example] = argument
    with importer:
        results = function(*examples)
    return list(importer.imported(results))


@functools.cache
def _decompositions() -> dict[Any, Any]:
    """The public table takes half a second to add what each operator's `decompose` does anyway."""
    public = _decomp.core_aten_decompositions
    core: Any = getattr(_decomp, "_core_aten_decompositions_post_autograd", public)()
    more = [getattr(torch.ops.aten, name) for name in _ALSO_DECOMPOSED]
    return {**core, **_decomp.get_decompositions(more)}


class _Importer(DispatchMode):
    """It does the work of make_fx, which takes several times as long."""

    def __init__(self, builder: Builder) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self._builder = builder
        self.values: Any = WeakIdKeyDictionary()  # type: ignore[no-untyped-call, unused-ignore]

    def imported(self, x: Any) -> Any:
        """With values in place of tensors. A tensor that no operator made is a constant."""
        if isinstance(x, list | tuple):
            return [self.imported(each) for each in x]
        if not isinstance(x, Tensor):
            return x
        return self.values.get(x) or self._builder.constant(x.detach().cpu().numpy())

    @eager
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, rule = kwargs or {}, rule_for(func)
        if rule is None:
            with self:
                for decompose in filter(None, (_decompositions().get(func), func.decompose)):
                    if (result := decompose(*args, **kwargs)) is not NotImplemented:
                        return result
        operands, named = self.imported(args), {k: self.imported(x) for k, x in kwargs.items()}
        result = func(*args, **kwargs)
        several = isinstance(result, list | tuple)
        results = result if several else [result]
        specs = [spec_of(each) if isinstance(each, Tensor) else None for each in results]
        try:
            if rule is None:
                raise UnsupportedError
            first = Result(self._builder, args, specs[0] or Spec((), "bool"))
            made = rule(first, *operands, **named)
            values = [
                spec and value.cast(spec.dtype).broadcast(spec.shape)
                for value, spec in zip(made if several else [made], specs, strict=True)
            ]
        except TypeError as error:  # also an overload that the rule's signature does not cover
            label = f"{func.overloadpacket} ({error})" if str(error) else str(func.overloadpacket)
            if others := {spec.dtype for spec in specs if spec}.difference(DTYPES):
                label = about_dtype(min(others))
            values = [self._builder.unsupported(label, spec) for spec in specs]
        for tensor, value in zip(results, values, strict=True):
            if isinstance(tensor, Tensor):
                self.values[tensor] = value
        return result
