"""surefoot's indexes as subclasses of an installed FAISS's, and conversion between the two.

FAISS's C++ code reaches an index through the attribute `this`, whether the index is to be a
quantizer, a shard or the target of k-means. Reading `this` on one of these turns the very object
into FAISS's own index, with the same rows. So the two libraries never hold two copies that could
come to differ.
"""

import copyreg
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from surefoot._util.arrays import HostArray
from surefoot._util.failures import warn
from surefoot._util.locks import Lock
from surefoot.faiss import _binary, _gpu, _indexes
from surefoot.faiss._base import AnyIndex, IdMap
from surefoot.faiss._binary import IndexBinary
from surefoot.faiss._files import serialize_index
from surefoot.faiss._routing import chosen_device
from surefoot.faiss._selectors import IDSelector
from surefoot.faiss._vectors import IdVector
from surefoot.formats._faiss import METRIC_NAMES

FLAT_NAMES = ("IndexFlat", "IndexFlatL2", "IndexFlatIP", "IndexBinaryFlat")
MAP_NAMES = ("IndexIDMap", "IndexIDMap2", "IndexBinaryIDMap", "IndexBinaryIDMap2")

bypassing = ContextVar("bypassing", default=False)
"""While it is true, the patch's wrappers pass each call to FAISS, uncounted."""
_converting = Lock()
# What a converted index keeps, beside its rows and ids.
_SETTINGS = ("verbose", "metric_arg", "is_trained", "use_heap", "query_batch_size")


@contextmanager
def faiss_itself() -> Iterator[None]:
    token = bypassing.set(True)
    try:
        yield
    finally:
        bypassing.reset(token)


class Convertible(AnyIndex):
    """Comes first among the bases, then surefoot's class, then FAISS's."""

    _faiss: ClassVar[Any]
    _faiss_class: ClassVar[Any]

    @property
    def this(self) -> Any:
        with _converting, faiss_itself():
            if isinstance(self, Convertible):  # unless another thread came first
                _to_faiss(self._flat)
        return vars(self)["this"]

    def __setattr__(self, name: str, value: Any) -> None:
        inner = name == "index" and isinstance(self, IdMap)
        read_only = isinstance(getattr(type(self), name, None), property)  # as ntotal is here
        if read_only or (inner and not isinstance(value, Convertible)):
            _ = self.this
            setattr(self, name, value)
            return
        if inner:
            vars(value).setdefault("_maps", weakref.WeakSet()).add(self)
        object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on surefoot: {self.ntotal} rows of {self.d} dimensions>"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """FAISS's own pickle, so that it loads without the patch and without surefoot."""
        if isinstance(self, IndexBinary):  # FAISS has none for these
            return self._faiss.deserialize_index_binary, (serialize_index(self),)
        rebuild = vars(copyreg)["_reconstructor"]
        state = {"this": serialize_index(self).tobytes()}
        return rebuild, (self._faiss_class, object, None), state

    def merge_from(self, otherIndex: Any, add_id: int = 0) -> None:
        if isinstance(otherIndex, AnyIndex):
            super().merge_from(otherIndex, add_id)  # type: ignore[safe-super]
        else:
            _ = self.this
            self.merge_from(otherIndex, add_id)

    def _selected(self, selector: Any) -> HostArray:
        """FAISS applies one of its own selectors, to an index whose rows are their positions."""
        if isinstance(selector, IDSelector) or not isinstance(selector, self._faiss.IDSelector):
            return super()._selected(selector)
        positions = np.arange(self.ntotal, dtype=np.int64)
        with faiss_itself():
            flat = self._faiss.IndexFlatL2(2)
            mapped = self._faiss.IndexIDMap(flat)
            mapped.add_with_ids(positions.view(np.float32).reshape(-1, 2), self._ids_at(positions))
            mapped.remove_ids(selector)
            left = self._faiss.vector_to_array(flat.codes).view(np.int64)
        mask = np.ones(len(positions), bool)
        mask[left] = False
        return mask


@functools.cache
def convertible_class(faiss: ModuleType, name: str) -> Any:
    """surefoot's class of this name. Those for GPUs turn into FAISS's classes for the CPU."""
    module = _binary if "Binary" in name else _indexes
    ours = getattr(_gpu if name.startswith("Gpu") else module, name)
    theirs = getattr(faiss, name.removeprefix("Gpu"))
    members = {"__module__": "surefoot.faiss", "_faiss": faiss, "_faiss_class": theirs}
    if issubclass(ours, IdMap):
        members |= {"index": None, "id_map": None}  # in place of FAISS's properties
    else:  # Programs also write through these, so the rows must be in FAISS's memory.
        names = ["xb"] if issubclass(ours, IndexBinary) else ["codes", "get_xb"]
        members |= {name: getattr(theirs, name) for name in names}
    kind = type(ours)(name, (Convertible, ours, theirs), members)
    for method, _ in inspect.getmembers(ours, inspect.isfunction):
        if not method.startswith("_"):
            setattr(kind, method, _following_conversion(method, getattr(kind, method)))
    return kind


def _following_conversion(name: str, ours: Callable[..., Any]) -> Callable[..., Any]:
    """A program may keep a bound method until after its index has turned into FAISS's."""

    @functools.wraps(ours)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        current = ours if isinstance(self, Convertible) else getattr(type(self), name)
        return current(self, *args, **kwargs)

    return method


def become(index: Any, other: Any) -> None:
    """`index` takes the class and the state of `other`, which is then dropped."""
    state = dict(vars(other))
    object.__setattr__(index, "__class__", type(other))
    vars(index).clear()
    for name, value in state.items():
        if isinstance(index, Convertible):
            setattr(index, name, value)
        else:
            vars(index)[name] = value


def why_faiss_keeps(faiss: Any, index: Any) -> str | None:
    """None if surefoot has an index like this one of FAISS's."""
    if type(index) in (faiss.Index, faiss.IndexBinary):  # as the `quantizer` of another index is
        index = _downcast(faiss, index)
    name = type(index).__name__
    if type(index) is not getattr(faiss, name, None):
        return f"{name} is the program's own subclass"
    if name in MAP_NAMES:
        if type(_downcast(faiss, index.index)).__name__ in MAP_NAMES:
            return "one id map is inside another"
        return why_faiss_keeps(faiss, index.index)
    if name not in FLAT_NAMES:
        return f"surefoot has no {name}"
    if index.metric_type not in METRIC_NAMES:
        return f"surefoot has no metric {index.metric_type}"
    if not getattr(_codes(faiss, index), "is_owned", True):
        return "the rows are mapped from a file"
    return None


def _downcast(faiss: Any, index: Any) -> Any:
    binary = isinstance(index, faiss.IndexBinary)
    return (faiss.downcast_IndexBinary if binary else faiss.downcast_index)(index)


def _codes(faiss: Any, flat: Any) -> Any:
    return flat.xb if isinstance(flat, faiss.IndexBinary) else flat.codes


def to_surefoot(faiss: Any, index: Any) -> None:
    """Convert an index that FAISS has just made, which nothing else refers to, if it is flat.

    FAISS keeps one whose rows surefoot refuses.
    """
    if why_faiss_keeps(faiss, index):
        return
    is_map = type(index).__name__ in MAP_NAMES
    theirs = _downcast(faiss, index.index) if is_map else index
    flat = object.__new__(convertible_class(faiss, type(theirs).__name__))
    try:
        flat._start(theirs.d, theirs.metric_type, "auto")
        if theirs.ntotal:
            codes = _codes(faiss, theirs)
            values = faiss.rev_swig_ptr(codes.data(), codes.size()).view(flat._rows.dtype)
            flat.add(values.reshape(theirs.ntotal, -1))
    except ValueError as error:
        vars(index)["_why_faiss"] = f"surefoot refuses the index: {error}"
        return
    ours = flat
    if is_map:
        ours = object.__new__(convertible_class(faiss, type(index).__name__))
        ours.index, ours.id_map = flat, IdVector(faiss.vector_to_array(index.id_map))
    become(index, ours)


def _to_faiss(flat: Any) -> None:
    """Convert a flat index, and the id maps around it. If that fails, nothing has changed."""
    faiss, maps = flat._faiss, [each for each in vars(flat).get("_maps", ()) if each.index is flat]
    twin, device = flat._faiss_class(flat.d), flat._rows.device
    twin.metric_type = flat.metric_type
    twins = [each._faiss_class(twin) for each in maps]  # It must still be empty for this.
    for block in flat._rows.blocks():
        twin.add(block)
    for ours, theirs in zip(maps, twins, strict=True):
        faiss.copy_array_to_vector(ours.id_map._array(), theirs.id_map)
        theirs.ntotal = ours.id_map.size()
        if hasattr(theirs, "construct_rev_map"):
            theirs.construct_rev_map()
    for ours, theirs in [(flat, twin), *zip(maps, twins, strict=True)]:
        for name, value in vars(ours).items():
            if name in _SETTINGS:
                setattr(theirs, name, value)
            elif name == "referenced_objects":
                vars(theirs)[name] = [*value, *vars(theirs).get(name, ())]
            elif name[0] != "_" and not isinstance(getattr(type(theirs), name, None), property):
                vars(theirs)[name] = value
        vars(theirs)["_why_faiss"] = f"FAISS's own code has used this {type(theirs).__name__}"
        become(ours, theirs)
    if device not in ("auto", "cpu", chosen_device("auto")):
        warn(f"this {type(flat).__name__} has left {device}, as FAISS's own code uses it")
