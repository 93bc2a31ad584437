"""Wraps scikit-learn's methods in place, which reaches the classes and estimators that exist."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from surefoot._index.index import Index
from surefoot._util.locks import Lock
from surefoot.sklearn import _cluster_routing, _hooks, _methods, _summary
from surefoot.sklearn._methods import Method
from surefoot.sklearn._routing import PatchRouter
from surefoot.sklearn._search import named_device
from surefoot.sklearn._summary import Summary

_changing = Lock()
_routers: list[PatchRouter] = []  # The last is in force.
_wrapped: dict[tuple[type, str], tuple[Method, Method]] = {}  # The original and its wrapper.


class _Applied:
    def __init__(self, router: PatchRouter) -> None:
        self._router = router
        with _changing:
            if not _routers:
                _summary.reset()
                _wrap()
            _routers.append(router)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        with _changing:
            _routers[:] = [router for router in _routers if router is not self._router]
            if not _routers:
                _unwrap()


def patch(device: str = "auto", *, force: bool = False) -> _Applied:
    """Send scikit-learn's neighbour searches to surefoot, until `unpatch` or a `with` block's end.

    It reaches whatever was imported or fitted before, every thread, and joblib's worker processes.
    Searches that surefoot cannot do, or that scikit-learn does sooner, stay with scikit-learn: see
    `summary()`, or the logger "surefoot.sklearn" at level INFO.

    device: as for `surefoot.Index`. A named device that is missing is an error now; later, a
        search that it cannot do gives a RuntimeWarning.
    force: also take the searches that scikit-learn does sooner.
    """
    _hooks.check_for_patch()
    Index(np.empty((0, 1)), device=device)  # Left unclosed, so that its worker stays.
    return _Applied(PatchRouter(device, force))


def unpatch() -> None:
    """Undo every `patch`."""
    with _changing:
        _routers.clear()
        _unwrap()


def _in_force() -> PatchRouter | None:
    last = _routers[-1:]  # One read, as another thread may be unpatching.
    return last[0] if last else None


def _wrap() -> None:
    makers: dict[tuple[type, str], Callable[[str, Method], Method]]
    makers = dict.fromkeys(_hooks.search_methods(), _routed)
    makers[_hooks.fitting_method()] = _announced
    makers[_hooks.lloyd_function()] = functools.partial(_cluster_routing.lloyd_steps, _in_force)
    makers[_hooks.argmin_class()] = functools.partial(_cluster_routing.argmin_reduction, _in_force)
    makers[_hooks.batch_class(), "__reduce__"] = _sent_with_batches
    for (owner, name), make in makers.items():
        if (owner, name) not in _wrapped:
            original = vars(owner)[name]
            wrapper = make(name, original)
            if not inspect.isclass(wrapper):
                functools.update_wrapper(wrapper, original)
            _wrapped[owner, name] = original, wrapper
            setattr(owner, name, wrapper)


def _unwrap() -> None:
    # A wrapper that another library has since wrapped stays, and passes its calls straight on.
    for (owner, name), (original, wrapper) in list(_wrapped.items()):
        if vars(owner)[name] is wrapper:
            setattr(owner, name, original)
            del _wrapped[owner, name]


def _routed(name: str, original: Method) -> Method:
    method = getattr(_methods, name)

    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (router := _in_force()) is None:
            return original(self, *args, **kwargs)
        return method(router, original, self, *args, **kwargs)

    return wrapper


def _announced(name: str, original: Method) -> Method:
    def wrapper(self: Any, X: Any, y: Any = None) -> Any:
        if (router := _in_force()) is not None:
            router.expect(self, X)
        return original(self, X, y)

    return wrapper


def _sent_with_batches(name: str, original: Method) -> Method:
    """The patch is pickled with each batch of joblib's work.

    A worker's initializer would miss pools that are running already, and would outlive `unpatch`.
    """

    def wrapper(self: Any) -> Any:
        reduced = original(self)
        if (router := _in_force()) is None:
            return reduced
        device = named_device(router.device) or "auto"
        return _PatchedBatch, (replace(router, device=device), *reduced)

    return wrapper


@dataclass
class _PatchedBatch:
    router: PatchRouter
    make_batch: Callable[..., Callable[[], list[Any]]]
    arguments: tuple[Any, ...]

    def __call__(self) -> "_CountedResults":
        with _Applied(self.router):
            before = _summary.summary()  # A forked worker has its parent's counts.
            results = _CountedResults(self.make_batch(*self.arguments)())
            after = _summary.summary()
        results.counts = Summary(after.served - before.served, after.declined - before.declined)
        return results


class _CountedResults(list[Any]):
    """Arrives in the parent as a plain list, and adds the worker's counts to the parent's."""

    counts: Summary

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _arrive, (list(self), self.counts)


def _arrive(results: list[Any], counts: Summary) -> list[Any]:
    _summary.add(counts)
    return results
