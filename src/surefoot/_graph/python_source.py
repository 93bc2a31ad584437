"""Builds a Python function line by line. It spares each operation an interpreter's bookkeeping."""

from collections.abc import Callable, Iterable
from typing import Any


class PythonSource:
    """The text holds no value. Each is passed in by `name_of`."""

    def __init__(self) -> None:
        self._objects: dict[str, Any] = {}

    def name_of(self, value: Any) -> str:
        name = f"c{len(self._objects)}"
        self._objects[name] = value
        return name

    def function(self, parameters: Iterable[str], lines: Iterable[str]) -> Callable[..., Any]:
        text = "\n    ".join([f"def step({', '.join(parameters)}):", *lines])
        # A worker tells its own long work from a hung driver by the module that is running.
        namespace = {**self._objects, "__name__": __name__}
        exec(compile(text, "<surefoot's step>", "exec"), namespace)
        function: Callable[..., Any] = namespace.pop("step")
        return function


def listed(names: Iterable[str]) -> str:
    """A list, as a value or as the target of an assignment."""
    return f"[{', '.join(names)}]"
