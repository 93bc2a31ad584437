"""Gives surefoot's flat indexes to every library that imports `faiss`."""

import sys
from typing import Any

import numpy as np

from surefoot._index.index import Index
from surefoot._util.locks import Lock
from surefoot.faiss._importer import Importer
from surefoot.faiss._routing import Options, counts, patches

_changing = Lock()
_importer = Importer()


class _Applied:
    def __init__(self, options: Options) -> None:
        self._options = options
        with _changing:
            if not patches:
                _importer.install()
                counts.reset()
                _forget_probes()
            patches.append(options)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        with _changing:
            if patches == [self._options]:
                unpatch()
            elif self._options in patches:
                patches.remove(self._options)


def patch(device: str = "auto") -> _Applied:
    """Make `faiss`'s flat indexes surefoot's, until `unpatch` or a `with` block's end.

    If FAISS is installed, whatever surefoot lacks stays FAISS's, and `summary()` says which did
    each search. If it is not, `import faiss` gives this module. It reaches every thread, and
    modules that have imported FAISS already, but no index that exists already.

    device: as for `surefoot.Index`. A named device that is missing is an error now; later, a
        search that FAISS does instead gives a RuntimeWarning.
    """
    Index(np.empty((0, 1)), device=device)  # Left unclosed, so that its worker stays.
    return _Applied(Options(device))


def unpatch() -> None:
    """Undo every `patch`. Indexes that were made under it keep working."""
    with _changing:
        patches.clear()
        _importer.remove()


def _forget_probes() -> None:
    """These libraries look for FAISS once, which may have been before it could be found."""
    if search := sys.modules.get("datasets.search"):
        vars(search)["_has_faiss"] = True
    utilities = sys.modules.get("transformers.utils.import_utils")
    probe: Any = getattr(utilities, "is_faiss_available", None)
    if hasattr(probe, "cache_clear"):
        probe.cache_clear()
