"""Flattens and unflattens pytrees of tuples, lists, dicts and dataclasses."""

import copy
import dataclasses
import functools
import itertools
import operator
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Sequence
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
        elif isinstance(x, dict | UserDict):
            items = [(key, f"[{key!r}]", x[key]) for key in sorted(x, key=repr)]
            original = copy.copy(x)
            for key in x:  # some subclasses refuse `update`
                original[key] = None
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
    return _assembled(structure, [unflatten(child, leaves) for child in structure.children])


def unflatten_each(structure: Structure, columns: Iterable[Iterable[Any]]) -> Iterator[Any]:
    """Many pytrees, from a column of values for each leaf. Without leaves it never ends."""
    kind, columns = structure.kind, iter(columns)
    if isinstance(kind, str):
        return iter(next(columns)) if kind == "leaf" else itertools.repeat(structure.original)
    children = [unflatten_each(child, columns) for child in structure.children]
    rows = zip(*children, strict=False) if children else itertools.repeat(())
    return rows if kind is tuple else map(functools.partial(_assembled, structure), rows)


def leaf_paths(structure: Structure) -> list[list[Callable[[Any], Any]]]:
    """For each leaf, the functions that lead to it from the root."""
    if isinstance(structure.kind, str):
        return [[]] if structure.kind == "leaf" else []
    has_items = issubclass(structure.kind, list | tuple | dict | UserDict)
    getter: Any = operator.itemgetter if has_items else operator.attrgetter
    children = zip(structure.keys, structure.children, strict=True)
    return [[getter(key), *path] for key, child in children for path in leaf_paths(child)]


def _assembled(structure: Structure, children: Sequence[Any]) -> Any:
    kind = structure.kind
    if issubclass(kind, list | tuple):
        return kind(*children) if hasattr(kind, "_fields") else kind(children)
    result = copy.copy(structure.original)
    for key, child in zip(structure.keys, children, strict=True):
        if isinstance(result, dict | UserDict):
            result[key] = child
        else:
            object.__setattr__(result, key, child)
    return result
