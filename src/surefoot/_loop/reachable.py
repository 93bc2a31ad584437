"""Snapshots of the Python state that a step can reach, which a trace takes as fixed.

The walk follows closures, containers and attributes. It follows globals and classes only in the
user's own code, as a library's hold caches and registries that change by themselves.
"""

import array
import collections
import contextlib
import dis
import enum
import functools
import gc
import io
import itertools
import operator
import pickle
import random
import sys
import types
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

Place = tuple[int, Any]
"""An object's id, and the key of one of its entries."""
_Read = Callable[[Any], Mapping[Any, Any]]

# A data set may be in reach. Of a longer container only the entries' identities are compared, and
# of the arrays past so many bytes in all only their own. What is nearer to the step comes first.
_MOST_ENTRIES, _MOST_BYTES, _MOST_OBJECTS = 10_000, 256 << 20, 200_000
_QUICK_BYTES = 1 << 20
_COMPARED_DEPTH = 4
_ABSENT = object()
_VALUES = (bool, int, float, complex, str, bytes, range, slice, type(None), np.generic, enum.Enum)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)
# The standard library's other objects, such as loggers and locks, do not steer a computation.
_STANDARD_RECORDS = frozenset(("types", "argparse", "collections", "configparser", "functools"))


class Change(NamedTuple):
    path: str
    place: Place
    fills: bool
    """Whether there was nothing before, or None, as when a cache is filled."""
    of_arrays: bool
    """Whether nothing differs but which of a framework's arrays are held."""


class _Watched(NamedTuple):
    holder: Any
    read: _Read
    entries: dict[Any, Any]
    path: str
    form: str
    """Makes an entry's path from the holder's and the key."""


class Snapshot:
    """`roots` are named objects. Changes at the places `ignored` do not count."""

    def __init__(self, roots: Iterable[tuple[str, Any]], ignored: Collection[Place] = ()) -> None:
        self._ignored = ignored
        self._watched: list[_Watched] = []
        self._home: str | None = None
        """The step's package, which is the user's own code even if it is installed."""
        self._bytes = 0
        self._queue = collections.deque(roots)
        seen: dict[int, Any] = {}
        while self._queue and len(seen) < _MOST_OBJECTS:
            path, x = self._queue.popleft()
            if id(x) not in seen and not _is_value(x) and not _is_framework_array(x):
                seen[id(x)] = x
                self._visit(path, x)
        self._queue.clear()
        # Most are a module's empty tables of hooks, which one call can look at.
        self._empty = [each.holder for each in self._watched if _is_empty_container(each)]
        self._filled = [each for each in self._watched if not _is_empty_container(each)]

    def has_changed(self, quickly: bool = False) -> bool:
        """`quickly` leaves out the values of the arrays past the first megabyte."""
        return next(self.changes(quickly), None) is not None

    def changes(self, quickly: bool = False) -> Iterator[Change]:
        for holder, read, old, path, form in self._watched if any(self._empty) else self._filled:
            new = old if quickly and read is _slow_checksum else read(holder)
            if len(new) == len(old) and (not old or _identical(old, new)):
                continue
            if old.keys() == new.keys() and not _in_one_order(old, new) and read is not _members:
                yield Change(path, (id(holder), None), False, False)
            for key in {**old, **new}:
                before, after = old.get(key, _ABSENT), new.get(key, _ABSENT)
                if (id(holder), key) not in self._ignored and not _equal(before, after, False):
                    fills = before is _ABSENT or before is None
                    name = _path(form, path, key)
                    yield Change(name, (id(holder), key), fills, _equal(before, after, True))

    def _watch(self, holder: Any, read: _Read, path: str, form: str = "{0}") -> None:
        entries = dict(read(holder))
        self._watched.append(_Watched(holder, read, entries, path, form))
        self._follow(entries, path, form)

    def _follow(self, entries: Mapping[Any, Any], path: str, form: str) -> None:
        if len(entries) <= _MOST_ENTRIES:
            for key, x in entries.items():
                if not _is_value(x):
                    self._queue.append((_path(form, path, key), x))

    def _visit(self, path: str, x: Any) -> None:
        kind = type(x)
        if kind is types.FunctionType:
            self._visit_function(path, x)
        elif issubclass(kind, types.ModuleType | type):
            if self._is_users(x.__module__ if isinstance(x, type) else x.__name__):
                self._watch(x, _definitions, x.__name__, "{0}.{1}")
                self._queue += [(path, base) for base in x.__mro__] if isinstance(x, type) else []
        elif issubclass(kind, np.ndarray | bytearray | array.array):
            size = np.asarray(x).nbytes
            if (total := self._bytes + size) <= _MOST_BYTES:
                self._watch(x, _checksum if total <= _QUICK_BYTES else _slow_checksum, path)
                self._bytes = total
        elif issubclass(kind, _GENERATORS):
            if not isinstance(x, random.SystemRandom):
                self._watch(x, lambda each: {"state": pickle.dumps(each)}, path)
        elif _derives_from(kind, "surefoot._"):
            self._queue += [(k, v) for k, v in _attributes(x).items() if callable(v)]
        elif _derives_from(kind, "torch.utils.data"):  # watched, but not entered
            self._watched.append(_Watched(x, _attributes, dict(_attributes(x)), path, "{0}.{1}"))
        elif _derives_from(kind, "torch.optim.optimizer"):
            self._watch(x, _optimizer_attributes, path, "{0}.{1}")
            self._queue.append((path, kind))
        elif not issubclass(kind, io.IOBase):
            self._visit_object(path, x)

    def _visit_function(self, path: str, function: types.FunctionType) -> None:
        module = str(function.__globals__.get("__name__"))
        package = module.partition(".")[0]
        if self._home is None and not _is_known_library(package):
            self._home = package
        self._watch(function, _closure, path, "{1}")
        self._watch(function, vars, function.__name__, "{0}.{1}")
        if self._is_users(module):
            self._watch(function, _globals, path, "{1}")

    def _visit_object(self, path: str, x: Any) -> None:
        kind = type(x)
        if issubclass(kind, dict):
            self._watch(x, _items, path, "{0}[{1!r}]")
        elif issubclass(kind, list | collections.deque):
            self._watch(x, lambda each: dict(enumerate(each)), path, "{0}[{1}]")
        elif issubclass(kind, tuple):
            self._follow(dict(enumerate(x)), path, "{0}[{1}]")
        elif issubclass(kind, set):
            self._watch(x, _members, path)
        elif kind in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
            owner = "self" if path == "step" else path
            self._queue += [(owner, x.__self__), (path, getattr(x, "__func__", None))]
        elif issubclass(kind, functools.partial | staticmethod | classmethod | property):
            self._queue += [(path, part) for part in gc.get_referents(x)]
        elif kind.__module__ in ("builtins", "itertools") and issubclass(kind, Iterator):
            self._watch(x, _position, path)
        is_record = kind.__module__ in _STANDARD_RECORDS and kind is not collections.OrderedDict
        if is_record or not _is_standard(kind.__module__):
            self._watch(x, _attributes, path, "{0}.{1}")
            self._queue.append((path, kind))

    def _is_users(self, module: str) -> bool:
        package = str(module).partition(".")[0]
        if package == self._home:
            return True
        file = str(getattr(sys.modules.get(module), "__file__", ""))
        installed = "site-packages" in file or "dist-packages" in file
        return not (installed or _is_known_library(package))


def global_generators() -> list[tuple[str, Any]]:
    """Roots for what `random.random()` and `np.random.rand()` draw from."""
    functions: dict[str, Any] = {"random": random.random, "np.random": np.random.rand}
    return [(f"the generator of {name}", each.__self__) for name, each in functions.items()]


def _is_empty_container(watched: _Watched) -> bool:
    kind = type(watched.holder)
    return kind in (dict, collections.OrderedDict, list, set) and not watched.entries


def _is_standard(module: str) -> bool:
    return str(module).partition(".")[0] in sys.stdlib_module_names


def _is_value(x: Any) -> bool:
    return issubclass(type(x), _VALUES)  # isinstance would run a proxy's own code


def _derives_from(kind: type, package: str) -> bool:
    return any(str(base.__module__).startswith(package) for base in kind.__mro__)


def _path(form: str, path: str, key: Any) -> str:
    return form.format(path, key if isinstance(key, _VALUES) else "...")


def _is_known_library(package: str) -> bool:
    return package in ("surefoot", "numpy", "torch", "jax") or _is_standard(package)


def _is_framework_array(x: Any) -> bool:
    """A tensor, a JAX array or a tracer. A trace follows their values by itself."""
    kind = type(x)
    concrete = issubclass(kind, np.ndarray | np.generic)
    return not concrete and hasattr(kind, "shape") and hasattr(kind, "dtype")


def _identical(old: Mapping[Any, Any], new: Mapping[Any, Any]) -> bool:
    return all(map(operator.is_, old.values(), new.values())) and _in_one_order(old, new)


def _in_one_order(old: Mapping[Any, Any], new: Mapping[Any, Any]) -> bool:
    """By hash, as the keys may be tensors, whose == gives no answer."""
    return [*map(hash, old)] == [*map(hash, new)]


def _equal(a: Any, b: Any, any_arrays: bool, depth: int = _COMPARED_DEPTH) -> bool:
    """With `any_arrays`, a framework's arrays all count as equal, and records are looked into."""
    if a is b or (any_arrays and _is_framework_array(a) and _is_framework_array(b)):
        return True
    if type(a) is not type(b) or not depth or _is_framework_array(a):
        return False
    if isinstance(a, (*_VALUES, types.MethodType, set, frozenset)):
        return bool(a == b) or (isinstance(a, float) and repr(a) == repr(b))
    if isinstance(a, np.ndarray):
        return any_arrays and np.array_equal(a, b)
    if isinstance(a, tuple) or (any_arrays and isinstance(a, list)):
        a, b = dict(enumerate(a)), dict(enumerate(b))
    elif not any_arrays:
        return False
    elif not isinstance(a, dict):
        a, b = _attributes(a), _attributes(b)
        if not a:
            return False
    return a.keys() == b.keys() and all(_equal(a[k], b[k], any_arrays, depth - 1) for k in a)


def _items(x: dict[Any, Any]) -> Mapping[Any, Any]:
    return x if type(x) in (dict, collections.OrderedDict) else dict(dict.items(x))


def _members(x: set[Any]) -> Mapping[Any, Any]:
    return dict.fromkeys(x, True)


def _definitions(x: Any) -> Mapping[str, Any]:
    """Those of a module or a class, without what Python itself keeps there."""
    return {
        name: value
        for name, value in vars(x).items()
        if not name.startswith("__") or isinstance(value, types.FunctionType)
    }


def _attributes(x: Any) -> Mapping[str, Any]:
    found: dict[str, Any] = {}
    with contextlib.suppress(AttributeError):
        found = object.__getattribute__(x, "__dict__")
    kind: type = type(x)
    for slot in _slots(kind):
        with contextlib.suppress(AttributeError):
            found = {**found, slot.__name__: slot.__get__(x)}
    return found


def _optimizer_attributes(x: Any) -> Mapping[str, Any]:
    """In torch 2.2 a scheduler counts an optimiser's steps, only to warn of a wrong order."""
    found = dict(_attributes(x))
    if hasattr(found.get("step"), "_with_counter"):
        found.pop("_step_count", None)
    return found


@functools.lru_cache(1024)
def _slots(kind: type) -> list[Any]:
    members = (x for base in kind.__mro__ if "__slots__" in vars(base) for x in vars(base).values())
    return [x for x in members if isinstance(x, types.MemberDescriptorType)]


def _closure(function: types.FunctionType) -> Mapping[str, Any]:
    """With the defaults of its arguments."""
    code = function.__code__
    names = code.co_varnames[: code.co_argcount]
    found = dict(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False))
    found |= {**(function.__kwdefaults__ or {}), "the code of a function": code}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    return found


def _globals(function: types.FunctionType) -> Mapping[str, Any]:
    scope = function.__globals__
    return {name: scope[name] for name in _global_names(function.__code__) if name in scope}


@functools.lru_cache(1024)
def _global_names(code: types.CodeType) -> list[str]:
    names = {each.argval for each in dis.get_instructions(code) if "GLOBAL" in each.opname}
    inner = (_global_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return sorted(names.union(*inner))


def _checksum(x: Any) -> Mapping[str, Any]:
    values = np.asarray(x)
    data = values.tobytes() if values.dtype.hasobject else values.ravel().view(np.uint8).data
    return {"shape": values.shape, "values": zlib.crc32(data)}


_slow_checksum = functools.partial(_checksum)
"""The same, told apart by its identity."""


def _position(iterator: Any) -> Mapping[Any, Any]:
    """What a built-in iterator holds: the iterators that it reads, or a generator's variables."""
    held = (x for x in gc.get_referents(iterator) if not isinstance(x, types.FrameType))
    found: dict[Any, Any] = {"left": operator.length_hint(iterator), **dict(enumerate(held))}
    if isinstance(iterator, itertools.count):
        found["count"] = repr(iterator)
    if frame := getattr(iterator, "gi_frame", None):
        found["instruction"] = frame.f_lasti
    return found
