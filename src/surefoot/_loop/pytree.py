"""Flattens and unflattens pytrees of tuples, lists, dicts and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any


@dataclasses.dataclass(frozen=True)
class Structure:
    kind: Any
    """A container's type, "leaf", or "fixed" for something that is passed through as it is."""
    keys: tuple[Any, ...] = ()
    children: tuple["Structure", ...] = ()
    original: Any = dataclasses.field(default=None, compare=False)
    """What is fixed, or an emptied copy of a dict or a dataclass."""

    def fixed(self) -> list[Any]:
        own = [self.original] if self.kind == "fixed" else []
        return own + [each for child in self.children for each in child.fixed()]

    def __str__(self) -> str:
        if isinstance(self.kind, str):
            return "array" if self.kind == "leaf" else type(self.original).__name__
        parts = [str(child) for child in self.children]
        if not issubclass(self.kind, list | tuple):
            parts = [f"{key}: {part}" for key, part in zip(self.keys, parts, strict=True)]
        return f"{self.kind.__name__}({', '.join(parts)})"


def flatten(
    tree: Any, is_fixed: Callable[[Any], bool] = lambda _: False
) -> tuple[list[tuple[str, Any]], Structure]:
    """Each leaf with its path, such as "[0]['w']". The order of a dict's keys does not matter."""
    leaves: list[tuple[str, Any]] = []

    def visit(x: Any, path: str) -> Structure:
        if x is None or is_fixed(x):
            return Structure("fixed", (id(x),), (), x)
        original: Any = None
        items: list[tuple[Any, str, Any]]
        if isinstance(x, list | tuple):
            fields = getattr(x, "_fields", None)
            items = [(n, f".{fields[n]}" if fields else f"[{n}]", y) for n, y in enumerate(x)]
        elif isinstance(x, dict):
            items = [(key, f"[{key!r}]", x[key]) for key in sorted(x, key=repr)]
            original = copy.copy(x)
            original.update(dict.fromkeys(x))
        elif dataclasses.is_dataclass(x) and not isinstance(x, type):
            items = [(f.name, f".{f.name}", getattr(x, f.name)) for f in dataclasses.fields(x)]
            original = copy.copy(x)
            for name, _, _ in items:
                object.__setattr__(original, name, None)
        else:
            leaves.append((path, x))
            return Structure("leaf")
        children = tuple(visit(child, path + step) for _, step, child in items)
        return Structure(type(x), tuple(key for key, _, _ in items), children, original)

    structure = visit(tree, "")
    return leaves, structure


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    kind, leaves = structure.kind, iter(leaves)  # the children share one iterator
    if isinstance(kind, str):
        return next(leaves) if kind == "leaf" else structure.original
    children = [unflatten(child, leaves) for child in structure.children]
    if issubclass(kind, list | tuple):
        return kind(*children) if hasattr(kind, "_fields") else kind(children)
    result = copy.copy(structure.original)
    for key, child in zip(structure.keys, children, strict=True):
        if isinstance(result, dict):
            result[key] = child
        else:
            object.__setattr__(result, key, child)
    return result
