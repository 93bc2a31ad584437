"""The first argument of every rule for a torch operator."""

from collections.abc import Sequence
from typing import Any

from surefoot._graph.builder import Builder, Value
from surefoot._protocols.ir import Spec


class Result:
    """What torch says that an operator gives; of several results, the first."""

    def __init__(self, builder: Builder, arguments: Sequence[Any], spec: Spec) -> None:
        self.builder, self.arguments = builder, arguments
        """As torch has them, with their strides."""
        self.shape, self.dtype = spec

    def of(self, x: Any, dtype: str | None = None) -> Value:
        """A value or a Python number, by default in the result's dtype."""
        dtype = dtype or self.dtype
        return x.cast(dtype) if isinstance(x, Value) else self.builder.constant(x, dtype)
