"""Wraps an installed FAISS in place, which reaches the modules that have imported it already.

Its classes stay the same objects, so `isinstance`, subclasses and pickles work as before. Its
selectors, parameters and streams serve surefoot's indexes as they are.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from surefoot._errors import BadValueError
from surefoot._util.failures import warn
from surefoot.faiss import _binary, _files, _functions, _gpu, _routing, _vectors
from surefoot.faiss._base import AnyIndex
from surefoot.faiss._binary import IndexBinary
from surefoot.faiss._conventions import METRIC_L2
from surefoot.faiss._convertible import (
    FLAT_NAMES,
    MAP_NAMES,
    Convertible,
    become,
    bypassing,
    convertible_class,
    faiss_itself,
    to_surefoot,
    why_faiss_keeps,
)
from surefoot.faiss._gpu_names import GPU_NAMES, module_getattr
from surefoot.faiss._indexes import Index
from surefoot.formats._faiss import METRIC_NAMES

_Function: TypeAlias = Callable[..., Any]
_Handler: TypeAlias = Callable[..., Any]
"""Takes FAISS's module, FAISS's function, and then the call's arguments."""

_SEARCHES = ("search", "range_search", "search_and_reconstruct", "search_preassigned", "assign")
_GPU_COPIES = (
    "index_cpu_to_gpu",
    "index_cpu_to_all_gpus",
    "index_cpu_to_gpus_list",
    "index_cpu_to_gpu_multiple_py",
    "index_gpu_to_cpu",
    "index_binary_cpu_to_gpu",
    "index_binary_gpu_to_cpu",
)

_signature = functools.cache(inspect.signature)
# For each name of a class or of the module: FAISS's value, or None, and what took its place.
_replaced: dict[tuple[Any, str], tuple[Any, Any]] = {}


def install(faiss: ModuleType) -> None:
    if faiss.__name__ == "surefoot.faiss":
        return
    if not hasattr(faiss, "IndexFlat"):
        raise BadValueError(f"{faiss.__file__} is imported as faiss, but is not FAISS")
    for name in (*FLAT_NAMES, *MAP_NAMES):
        _wrap(faiss, getattr(faiss, name), "__init__", functools.partial(_construct, name))
        if "Binary" not in name:  # FAISS does not pickle those.
            _wrap(faiss, getattr(faiss, name), "__setstate__", _unpickle)
    for kind in _index_classes(faiss):
        for name in vars(kind).keys() & _SEARCHES:
            _wrap(faiss, kind, name, _search)
    for name, handler in _handlers().items():
        if name in vars(faiss):
            _wrap(faiss, faiss, name, handler)
    if _has_gpus(faiss):  # Its k-means must keep FAISS's own flat index on the GPU.
        for name in vars(faiss.Kmeans).keys() & ("__init__", "set_index", "train"):
            _wrap(faiss, faiss.Kmeans, name, _left_to_faiss)
    else:
        _replace(faiss, "__getattr__", module_getattr(faiss, functools.partial(_gpu_name, faiss)))
        _wrap(faiss, faiss, "get_num_gpus", lambda faiss, original: _gpu.get_num_gpus())
    _rebind({id(old): new for old, new in _functions_replaced()})


def remove() -> None:
    """A wrapper that has since been wrapped stays, and passes its calls straight on."""
    _rebind({id(new): old for old, new in _functions_replaced()})
    for (owner, name), (old, new) in list(_replaced.items()):
        if vars(owner).get(name) is new:
            del _replaced[owner, name]
            if old is None:
                delattr(owner, name)
            else:
                setattr(owner, name, old)


def _handlers() -> dict[str, _Handler]:
    """The functions that serialize an index call those that write and read one."""
    return {
        "read_index": _load,
        "index_factory": _load,
        "write_index": _ours_for(Index, _files.write_index),
        "clone_index": _ours_for(Index, _functions.clone_index),
        "downcast_index": _ours_for(Index, _functions.downcast_index),
        "read_index_binary": _load,
        "index_binary_factory": _load,
        "write_index_binary": _ours_for(IndexBinary, _files.write_index),
        "clone_binary_index": _ours_for(IndexBinary, _functions.clone_index),
        "downcast_IndexBinary": _ours_for(IndexBinary, _functions.downcast_index),
        "knn_hamming": _ours_for(object, _binary.knn_hamming),
        "vector_to_array": _ours_for(_vectors.Vector, _vectors.vector_to_array),
        "copy_array_to_vector": _ours_for(_vectors.Vector, _vectors.copy_array_to_vector),
        "rev_swig_ptr": _ours_for(np.ndarray, _vectors.rev_swig_ptr),
        "knn": functools.partial(_knn, _functions.knn),
        "knn_gpu": functools.partial(_knn, _gpu.knn_gpu),
        "omp_set_num_threads": _set_threads,
        **{name: functools.partial(_copy_between_devices, name) for name in _GPU_COPIES},
    }


def _wrap(faiss: ModuleType, owner: Any, name: str, handler: _Handler) -> None:
    original = getattr(owner, name)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if bypassing.get() or not _routing.patches:
            return original(*args, **kwargs)
        return handler(faiss, original, *args, **kwargs)

    _replace(owner, name, functools.wraps(original)(wrapper))


def _replace(owner: Any, name: str, value: Any) -> None:
    if (owner, name) not in _replaced:
        _replaced[owner, name] = vars(owner).get(name), value
        setattr(owner, name, value)


def _functions_replaced() -> Iterator[tuple[Any, Any]]:
    for (owner, _), (old, new) in _replaced.items():
        if inspect.ismodule(owner) and old is not None:
            yield old, new


def _rebind(replacements: dict[int, Any]) -> None:
    """Reach the names that `from faiss import ...` has bound in other modules."""
    for name, module in list(sys.modules.items()) if replacements else ():
        inside_faiss = name.partition(".")[0] == "faiss" and not name.startswith("faiss.contrib")
        if type(module) is ModuleType and not inside_faiss:
            names = vars(module)
            if not replacements.keys().isdisjoint(map(id, names.values())):  # a quick first look
                found = [(key, id(value)) for key, value in list(names.items())]
                names.update({key: replacements[old] for key, old in found if old in replacements})


def _index_classes(faiss: ModuleType) -> set[type]:
    classes = filter(inspect.isclass, vars(faiss).values())
    return {kind for kind in classes if issubclass(kind, (faiss.Index, faiss.IndexBinary))}


def _has_gpus(faiss: ModuleType) -> bool:
    """Whether this build of FAISS has GPU code of its own."""
    return vars(faiss).get("StandardGpuResources") not in (None, _gpu.StandardGpuResources)


def _gpu_name(faiss: ModuleType, name: str) -> Any:
    """What the patch adds to a FAISS without GPU code."""
    if name not in GPU_NAMES:
        raise AttributeError(f"module 'faiss' has no attribute {name!r}")
    if name in _GPU_COPIES:
        return functools.partial(_copy_between_devices, name, faiss, None)
    is_index = name.removeprefix("Gpu") in FLAT_NAMES
    return convertible_class(faiss, name) if is_index else getattr(_gpu, name)


def _construct(
    name: str, faiss: Any, original: _Function, index: Any, *args: Any, **kwargs: Any
) -> None:
    ours = convertible_class(faiss, name)
    if name in MAP_NAMES:
        flat = len(args) == 1 and isinstance(args[0], Convertible)
        supported = flat and args[0]._flat is args[0]
    else:
        supported = bool(args) and args[0] != 0 and all(each in METRIC_NAMES for each in args[1:])
    if supported and type(index) is ours._faiss_class:
        become(index, ours(*args, **kwargs))
    else:
        original(index, *args, **kwargs)


def _unpickle(faiss: Any, original: _Function, index: Any, state: Any) -> None:
    with faiss_itself():
        original(index, state)
        to_surefoot(faiss, index)


def _load(faiss: Any, original: _Function, *args: Any, **kwargs: Any) -> Any:
    with faiss_itself():
        index = original(*args, **kwargs)
        if index is not None:
            to_surefoot(faiss, index)
    return index


def _search(faiss: Any, original: _Function, index: Any, *args: Any, **kwargs: Any) -> Any:
    with faiss_itself():
        result = original(index, *args, **kwargs)
        reason = vars(index).get("_why_faiss") or why_faiss_keeps(faiss, index)
    _routing.count_declined(reason or "this flat index is older than the patch, or FAISS made it")
    return result


def _ours_for(kind: type, ours: _Function) -> _Handler:
    """Calls `ours` if an argument is of that kind."""

    def handler(faiss: Any, original: _Function, *args: Any, **kwargs: Any) -> Any:
        is_ours = any(isinstance(each, kind) for each in (*args, *kwargs.values()))
        return (ours if is_ours else original)(*args, **kwargs)

    return handler


def _knn(ours: _Function, faiss: Any, original: _Function, *args: Any, **kwargs: Any) -> Any:
    if ours is _gpu.knn_gpu and not _gpu.get_num_gpus():
        found = original(*args, **kwargs)
        _routing.count_declined("surefoot finds no GPU")
        return found
    metric = _signature(ours).bind(*args, **kwargs).arguments.get("metric", METRIC_L2)
    if metric in METRIC_NAMES or (ours is _gpu.knn_gpu and not _has_gpus(faiss)):
        return ours(*args, **kwargs)
    _routing.count_declined(f"surefoot has no metric {metric}")
    return original(*args, **kwargs)


def _left_to_faiss(faiss: Any, original: _Function, *args: Any, **kwargs: Any) -> Any:
    with faiss_itself():
        return original(*args, **kwargs)


def _set_threads(faiss: Any, original: _Function, num_threads: int) -> None:
    original(num_threads)
    if num_threads > 0:
        _functions.omp_set_num_threads(num_threads)


def _copy_between_devices(
    name: str, faiss: Any, original: _Function | None, *args: Any, **kwargs: Any
) -> Any:
    """Programs copy every index to a GPU once `get_num_gpus` has found one."""
    ours = getattr(_gpu, name)
    kinds = faiss.Index, faiss.IndexBinary
    index = next((each for each in (*args, *kwargs.values()) if isinstance(each, kinds)), None)
    theirs = index is not None and not isinstance(index, AnyIndex)
    # With no GPU, programs catch the error that FAISS gives.
    if original and ((theirs and _has_gpus(faiss)) or not _gpu.get_num_gpus()):
        return _left_to_faiss(faiss, original, *args, **kwargs)
    if not theirs:
        return ours(*args, **kwargs)
    if not name.endswith("gpu_to_cpu"):
        kind = type(index).__name__
        warn(f"this {kind} stays on the CPU, as FAISS was built without GPUs")
    binary = isinstance(index, faiss.IndexBinary)
    return (faiss.clone_binary_index if binary else faiss.clone_index)(index)
