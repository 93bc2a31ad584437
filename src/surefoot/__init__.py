"""Exact nearest-neighbour search and dependable compute on any GPU."""

from surefoot._devices.discovery import devices
from surefoot._errors import DeviceLostError, SurefootError
from surefoot._index.index import Index, knn
from surefoot._matmul import check_product, matmul
from surefoot._settings import configure

__all__ = [
    "DeviceLostError",
    "Index",
    "SurefootError",
    "check_product",
    "configure",
    "devices",
    "knn",
    "matmul",
]
