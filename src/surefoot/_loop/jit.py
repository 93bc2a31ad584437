"""A function on a device, as a loop of one step."""

import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from surefoot._devices.selection import Wanted, parse
from surefoot._loop.feeds import Stacked
from surefoot._loop.frontend import Flat
from surefoot._loop.loop import Loop, LoopReport
from surefoot._loop.program import check_callable
from surefoot._util.eager import eager
from surefoot._util.locks import Lock

_KEPT_VARIANTS = 8
_TRACED = object()


@dataclass(eq=False)
class _Variant:
    """The function for one structure of arguments, with one set of those that are not traced."""

    structure: Any
    fixed: list[Any]
    loop: Loop
    resident: list[Any] | None = None
    """The arrays that the loop holds as its state."""

    def suits(self, structure: Any, fixed: list[Any]) -> bool:
        return structure == self.structure and all(
            a is b or (type(a) is type(b) and a == b)
            for a, b in zip(fixed, self.fixed, strict=True)
        )


class Jitted:
    """A function that runs on a device. `report` is that of its last call."""

    _loop: ClassVar[type[Loop]]

    def __init__(self, function: Callable[..., Any], device: Wanted) -> None:
        check_callable(function, "function")
        parse(device)
        functools.update_wrapper(self, function, updated=())
        self._function, self._device = function, device
        self._variants: list[_Variant] = []
        self._lock = Lock()
        self.report: LoopReport | None = None

    def _is_traced(self, leaf: Any) -> bool:
        return hasattr(leaf, "dtype") and hasattr(leaf, "shape") and not isinstance(leaf, type)

    def _resident_count(self, args: tuple[Any, ...]) -> int:
        """How many of the first leaves are immutable arrays, and likely to be given again."""
        return 0

    def _version(self, argument: Any) -> int:
        """It rises when the function writes to the argument."""
        return 0

    def _write(self, argument: Any, values: Any) -> None:
        raise NotImplementedError

    def _call(self, args: Any, kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    @eager
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        frontend = self._loop._frontend
        found, structure = frontend.flatten((args, kwargs))
        leaves = [leaf for _, leaf in found]
        fixed = [_TRACED if self._is_traced(leaf) else leaf for leaf in leaves]
        arrays = [leaf for leaf, kept in zip(leaves, fixed, strict=True) if kept is _TRACED]
        count = self._resident_count(args)
        with self._lock:
            variant = self._variant(structure, fixed)
            held, variant.resident = variant.resident, None
            same = held is not None and len(held) == count and all(map(operator.is_, held, leaves))
            x = Flat.of(frontend, arrays[count:], "argument")
            feed = Stacked(x.with_arrays([array[None] for array in x.arrays]), 1)
            outputs = variant.loop._run(None if same else arrays[:count], feed).outputs
            variant.resident, self.report = leaves[:count], variant.loop.report
        assert outputs is not None
        result, written = outputs.first()
        for n, values in written.items():
            self._write(arrays[count + n], values)
        return result

    def _variant(self, structure: Any, fixed: list[Any]) -> _Variant:
        variant = next((each for each in self._variants if each.suits(structure, fixed)), None)
        if variant is None:
            frontend = self._loop._frontend
            held = frontend.held_by(structure)

            # A loop watches what its step refers to, and so the modules among the arguments.
            def step(state: Any, x: Any, _: Any = held) -> Any:
                arrays = itertools.chain(state, x)
                leaves = [next(arrays) if leaf is _TRACED else leaf for leaf in fixed]
                before = list(map(self._version, x))
                result = self._call(*frontend.unflatten(structure, leaves))
                written = {n: a for n, a in enumerate(x) if self._version(a) != before[n]}
                return state, (result, written)

            loop = self._loop(step, self._device, check_finite=False, progress=False)
            variant = _Variant(structure, fixed, loop)
            self._variants = [variant, *self._variants][:_KEPT_VARIANTS]
        return variant
