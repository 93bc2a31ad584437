"""Exact nearest-neighbour search and dependable compute on any GPU."""

import importlib
from typing import TYPE_CHECKING, Any

from surefoot._errors import DeviceFaultError as DeviceFaultError
from surefoot._errors import DeviceLostError as DeviceLostError
from surefoot._errors import DeviceUnavailableError as DeviceUnavailableError
from surefoot._errors import SurefootError as SurefootError

if TYPE_CHECKING:
    from surefoot._cluster.duplicates import duplicates as duplicates
    from surefoot._cluster.kmeans import kmeans as kmeans
    from surefoot._cluster.results import DuplicatesResult as DuplicatesResult
    from surefoot._cluster.results import KMeansResult as KMeansResult
    from surefoot._devices.hotplug import watch as watch
    from surefoot._devices.registry import devices as devices
    from surefoot._index.index import Index as Index
    from surefoot._index.index import knn as knn
    from surefoot._index.results import RadiusResult as RadiusResult
    from surefoot._index.results import SearchReport as SearchReport
    from surefoot._index.results import SearchResult as SearchResult
    from surefoot._loop.loop import Loop as Loop
    from surefoot._loop.loop import LoopReport as LoopReport
    from surefoot._loop.loop import loop as loop
    from surefoot._loop.non_finite import NonFiniteError as NonFiniteError
    from surefoot._loop.parallel import DataParallel as DataParallel
    from surefoot._loop.parallel import ParallelReport as ParallelReport
    from surefoot._matmul.functions import check_product as check_product
    from surefoot._matmul.functions import matmul as matmul
    from surefoot._matmul.job import ProductReport as ProductReport
    from surefoot._protocols.backend import DeviceInfo as DeviceInfo
    from surefoot._util.settings import configure as configure

# Each is imported on first use, so that `surefoot --help` does not wait even for NumPy.
_HOMES = {
    "DataParallel": "_loop.parallel",
    "DeviceInfo": "_protocols.backend",
    "DuplicatesResult": "_cluster.results",
    "Index": "_index.index",
    "KMeansResult": "_cluster.results",
    "Loop": "_loop.loop",
    "LoopReport": "_loop.loop",
    "NonFiniteError": "_loop.non_finite",
    "ParallelReport": "_loop.parallel",
    "ProductReport": "_matmul.job",
    "RadiusResult": "_index.results",
    "SearchReport": "_index.results",
    "SearchResult": "_index.results",
    "check_product": "_matmul.functions",
    "configure": "_util.settings",
    "devices": "_devices.registry",
    "duplicates": "_cluster.duplicates",
    "kmeans": "_cluster.kmeans",
    "knn": "_index.index",
    "loop": "_loop.loop",
    "matmul": "_matmul.functions",
    "watch": "_devices.hotplug",
}

__all__ = ["DeviceFaultError", "DeviceLostError", "DeviceUnavailableError", "SurefootError"]
__all__ += [*_HOMES]


def __dir__() -> list[str]:
    return sorted(__all__)


if not TYPE_CHECKING:  # a type checker would then accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'surefoot' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"surefoot.{_HOMES[name]}"), name)
        return value
