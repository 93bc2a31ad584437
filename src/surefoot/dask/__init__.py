"""Exact nearest neighbours, k-means and checked products on Dask arrays and dask.distributed."""

from surefoot._util import install_advice

try:
    import dask.array  # noqa: F401
    import distributed  # noqa: F401
except ImportError as error:
    raise install_advice.import_error("surefoot.dask", "dask", error) from error

from surefoot.dask._index import Index
from surefoot.dask._kmeans import kmeans
from surefoot.dask._knn import knn
from surefoot.dask._matmul import matmul

__all__ = ["Index", "kmeans", "knn", "matmul"]
