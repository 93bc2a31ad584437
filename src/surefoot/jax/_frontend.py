"""JAX's pytrees and arrays, and tracing through a jaxpr."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from surefoot._graph.builder import Builder, Value
from surefoot._loop.frontend import Argument, Captured, Frontend, OnLeaves
from surefoot._util.arrays import HostArray
from surefoot.jax._jaxpr import import_jaxpr


class JaxFrontend(Frontend):
    how_to_cast = "array.astype(jnp.float32), or turn jax_enable_x64 off"

    def flatten(self, tree: Any) -> tuple[list[tuple[str, Any]], Any]:
        leaves, structure = jax.tree_util.tree_flatten_with_path(tree)
        return [(jax.tree_util.keystr(path), leaf) for path, leaf in leaves], structure

    def unflatten(self, structure: Any, leaves: Sequence[Any]) -> Any:
        return jax.tree_util.tree_unflatten(structure, leaves)

    def to_host(self, leaf: Any, real: str) -> HostArray:
        array = np.asarray(leaf)
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)

    def from_host(self, array: HostArray) -> Any:
        return jax.device_put(array)

    def trace(
        self, function: OnLeaves, builder: Builder, arguments: Sequence[Argument]
    ) -> tuple[list[Value], Captured]:
        closed = jax.make_jaxpr(function)(*(argument.example for argument in arguments))
        return import_jaxpr(builder, closed, [argument.value for argument in arguments]), Captured()
