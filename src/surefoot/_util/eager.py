"""Keeps `torch.compile` from tracing surefoot's own Python, which it would fail on."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")


def eager(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """A compiled caller breaks its graph at this function, which runs as it is written."""
    disabled: list[Callable[_P, _T]] = []

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        # Importing the compiler takes seconds, and until then nothing can be compiling.
        if "torch._dynamo" not in sys.modules or not _may_be_compiling(sys.modules["torch"]):
            return function(*args, **kwargs)
        if not disabled:
            disabled.append(sys.modules["torch._dynamo"].disable(function))
        return disabled[0](*args, **kwargs)

    return call


def eager_callback(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """As `eager`, for a function that only C++ calls. In a recent torch it costs nothing."""
    try:
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP  # its own frame, and all that it enters
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except AttributeError:
        return eager(function)
    return function


def eager_methods(cls: type[_T]) -> type[_T]:
    """Makes a class's constructor and its own public methods `eager`."""
    for name, member in list(vars(cls).items()):
        if name == "__init__" or not name.startswith("_"):
            if isinstance(member, classmethod):
                setattr(cls, name, classmethod(eager(member.__func__)))
            elif inspect.isfunction(member):
                setattr(cls, name, eager(member))
    return cls


def _may_be_compiling(torch: Any) -> bool:
    """Whether this call is being traced, or the frames that it enters would be."""
    try:
        return bool(
            torch.compiler.is_compiling()
            or torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None
        )
    except AttributeError:  # an older torch cannot say
        return hasattr(sys.modules["torch._dynamo"], "disable")
