"""Answers `import faiss`: with FAISS, wrapped as it loads, or without it with `surefoot.faiss`.

FAISS is loaded only when the program imports it. It reads the environment then, and brings an
OpenMP library, whose place in the order of imports matters.
"""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from surefoot.faiss import _wrappers
from surefoot.faiss._gpu_names import with_gpu_names_hidden
from surefoot.faiss._missing import CLASS_MODULES, no_such

_OURS = "surefoot.faiss"


class Importer:
    """A finder for `sys.meta_path`."""

    _blocked = False

    def install(self) -> None:
        if getattr(sys.modules.get("faiss"), "__file__", None):
            _wrappers.install(sys.modules["faiss"])
        else:  # None forbids the import, and a folder that is called faiss imports as nothing.
            self._blocked = sys.modules.pop("faiss", True) is None
        sys.meta_path.insert(0, self)

    def remove(self) -> None:
        if self not in sys.meta_path:
            return
        sys.meta_path.remove(self)
        _wrappers.remove()
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] == "faiss" and _is_ours(module):
                del sys.modules[name]
        if self._blocked:
            sys.modules["faiss"], self._blocked = None, False  # type: ignore[assignment]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == "faiss":
            return self._installed(name, path) or _alias(name, _OURS)
        if not name.startswith("faiss."):
            return None
        if not _is_ours(sys.modules.get("faiss")):
            # This one replaces FAISS's methods, so the patch must go on top again.
            return self._installed(name, path) if name == "faiss.contrib.torch_utils" else None
        inner = name.removeprefix("faiss.")
        if CLASS_MODULES.fullmatch(inner):
            return _alias(name, _OURS)
        if importlib.util.find_spec(f"{_OURS}.{inner}"):
            return _alias(name, f"{_OURS}.{inner}")
        raise ModuleNotFoundError(no_such(inner), name=name)

    def _installed(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        finders = () if self._blocked else [each for each in sys.meta_path if each is not self]
        try:
            spec = next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)
        except ImportError:
            return None
        if spec is None or spec.origin is None:
            return None
        spec.loader = _WrappingLoader(spec)
        return spec


def _is_ours(module: ModuleType | None) -> bool:
    return getattr(module, "__name__", "").startswith(_OURS)


def _alias(name: str, ours: str) -> ModuleSpec:
    return ModuleSpec(name, _AliasLoader(ours), origin=ours)


class _AliasLoader(Loader):
    def __init__(self, ours: str) -> None:
        self._ours = ours

    def exec_module(self, module: ModuleType) -> None:
        ours = importlib.import_module(self._ours)
        sys.modules[module.__name__] = with_gpu_names_hidden(ours) if self._ours == _OURS else ours


class _WrappingLoader(Loader):
    """Runs one of FAISS's modules on an unwrapped FAISS, and then wraps that."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        _wrappers.remove()
        try:
            self._loader.exec_module(module)
        finally:
            # After a failure too, such as torch's absence, unless FAISS itself did not load.
            if "__version__" in vars(sys.modules["faiss"]):
                _wrappers.install(sys.modules["faiss"])
