"""Other libraries' search, exact and approximate, each set up as it runs fastest."""

import importlib
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from surefoot._bench.oracle import POWERS
from surefoot._util.arrays import Array, namespace
from surefoot._util.settings import threads

PACKAGES = (
    "faiss-cpu",
    "scikit-learn",
    "scikit-learn-intelex",
    "scipy",
    "pykdtree",
    "torch",
    "triton",
    "flashlib",
)
_DISTANCES_PER_BLOCK = 2_000_000_000
_TREES_MOST_DIMS = 8
_PROBES = (4, 8, 16, 32, 64, 128, 256)
_WINDOWS = (16, 32, 64, 128, 256, 512)
# FAISS warns of a list that is trained on fewer rows.
_LEAST_ROWS_PER_LIST = 39

Search = Callable[[Array], Array]
"""From queries to ids."""
Searches = dict[str, Search]
"""By setting, the cheapest first. An exact peer has one, named ""."""


@dataclass(frozen=True)
class Peer:
    module: str
    build: Callable[[Any, Array, int, str], Searches]
    """Builds an index from (the module, data, k, metric)."""
    metrics: tuple[str, ...] = ("euclidean",)
    dtype: str | None = "float32"
    """What it computes in. None takes float32 and float64 alike."""
    exact: bool = True
    trained: bool = False
    """Whether it first learns the data's structure, which is slow, and futile on uniform data."""
    dims: tuple[float, float] = (1, math.inf)
    """The fewest and the most that it is meant for."""

    def load(self) -> Any:
        """Raises ImportError if the library is not installed."""
        if self.module == "faiss":
            _name_the_processor_to_openblas()
        return importlib.import_module(self.module)

    def cast(self, rows: Array) -> Array:
        library = namespace(rows)
        return library.asarray(rows, dtype=getattr(library, self.dtype)) if self.dtype else rows

    def metric_for(self, metric: str) -> str | None:
        """What it searches with, if it can. For cosine it must be given unit vectors."""
        alike = ("euclidean", "inner_product") if metric == "cosine" else (metric,)
        return next((each for each in self.metrics if each in alike), None)

    def __call__(self, data: Array, queries: Array, k: int) -> Callable[[], Array]:
        """An exact peer's Euclidean search for these queries, with its index built."""
        searches = self.build(self.load(), self.cast(data), k, "euclidean")
        return partial(searches[""], self.cast(queries))


def _name_the_processor_to_openblas() -> None:
    # The OpenBLAS in FAISS's wheels does not know newer processors, and then runs up to 4.5 times
    # slower. It reads this when it is loaded.
    from numpy._core._multiarray_umath import __cpu_features__

    if __cpu_features__.get("AVX512_SKX") and os.environ.get("FAISS_SIMD_LEVEL") != "AVX2":
        os.environ["OPENBLAS_CORETYPE"] = "SkylakeX"
        os.environ.pop("OPENBLAS_L2_SIZE", None)


def _faiss_index(faiss: Any, description: str, data: Array, metric: str) -> Any:
    """Trained, but still empty."""
    code = getattr(faiss, f"METRIC_{_FAISS_METRICS[metric]}")
    index = faiss.index_factory(data.shape[1], description, code)
    index.train(data)
    return index


def _faiss_search(index: Any, k: int, parameters: Any = None) -> Search:
    return lambda queries: index.search(queries, k, params=parameters)[1]


def _faiss_flat(faiss: Any, data: Array, k: int, metric: str) -> Searches:
    index = _faiss_index(faiss, "Flat", data, metric)
    index.add(data)
    return {"": _faiss_search(index, k)}


def _faiss_panorama(faiss: Any, data: Array, k: int, metric: str) -> Searches:
    kind = "L2" if metric == "euclidean" else "IP"
    index = _faiss_index(faiss, f"PCA{data.shape[1]},Flat{kind}Panorama8_512", data, metric)
    # FAISS's PCA also subtracts the mean, which keeps distances but not products.
    faiss.downcast_VectorTransform(index.chain.at(0)).have_bias = kind == "L2"
    index.add(data)
    return {"": _faiss_search(index, k)}


def _faiss_ivf(faiss: Any, data: Array, k: int, metric: str) -> Searches:
    lists, probes = _lists_and_probes(len(data))
    index = _faiss_index(faiss, f"IVF{lists},Flat", data, metric)
    index.add(data)
    return {
        f"nprobe {count} of {lists}": _faiss_search(
            index, k, faiss.SearchParametersIVF(nprobe=count)
        )
        for count in probes
    }


def _faiss_hnsw(faiss: Any, data: Array, k: int, metric: str) -> Searches:
    index = _faiss_index(faiss, "HNSW32", data, metric)
    index.add(data)
    return {
        f"efSearch {size}": _faiss_search(index, k, faiss.SearchParametersHNSW(efSearch=size))
        for size in _windows(k)
    }


def _lists_and_probes(rows: int) -> tuple[int, Iterable[int]]:
    """The lists are a power of two, from 2 to 4 times the root of the rows."""
    most = min(4 * math.isqrt(rows), max(1, rows // _LEAST_ROWS_PER_LIST))
    lists = 1 << most.bit_length() - 1
    return lists, sorted({min(count, lists) for count in _PROBES})


def _windows(k: int) -> list[int]:
    """How many candidates a graph's search keeps. It needs at least k."""
    return sorted({max(size, k) for size in _WINDOWS} | {max(2 * k, _WINDOWS[-1])})


def _estimator(neighbours: Any, data: Array, k: int, metric: str) -> Searches:
    model = neighbours.NearestNeighbors(n_neighbors=k, algorithm="brute", metric=metric).fit(data)
    return {"": lambda queries: model.kneighbors(queries)[1]}


def _ckdtree(spatial: Any, data: Array, k: int, metric: str) -> Searches:
    # Splitting at the midpoint, as pykdtree does, builds in about half the time of the default.
    tree = spatial.cKDTree(data, balanced_tree=False, compact_nodes=False)
    power, most = POWERS.get(metric, 2), threads()

    def search(queries: Array) -> Array:
        return tree.query(queries, k, p=power, workers=min(most, len(queries)))[1].reshape(-1, k)

    return {"": search}


def _pykdtree(kdtree: Any, data: Array, k: int, metric: str) -> Searches:
    tree = kdtree.KDTree(data)
    return {"": lambda queries: tree.query(queries, k, sqr_dists=True)[1].reshape(-1, k)}


def _torch(torch: Any, data: Array, k: int, metric: str) -> Searches:
    squares = (data * data).sum(1)
    step = max(1, _DISTANCES_PER_BLOCK // len(data))

    def nearest(block: Array) -> Array:
        if metric == "inner_product":
            return (block @ data.T).topk(k).indices
        if metric == "euclidean":
            return torch.addmm(squares, block, data.T, alpha=-2).topk(k, largest=False).indices
        return torch.cdist(block, data, POWERS[metric]).topk(k, largest=False).indices

    return {"": lambda queries: torch.cat([nearest(b) for b in queries.split(step)])}


def _flashlib(flashlib: Any, data: Array, k: int, metric: str) -> Searches:
    return {"": lambda queries: flashlib.flash_knn(queries, data, k)[1]}


def _flashlib_ivf(flashlib: Any, data: Array, k: int, metric: str) -> Searches:
    lists, probes = _lists_and_probes(len(data))
    index = flashlib.flash_ivf_flat_build(data, lists)

    def search(count: int, queries: Array) -> Array:
        return flashlib.flash_ivf_flat_search(index, queries, k, nprobe=count)[1]

    return {f"nprobe {count} of {lists}": partial(search, count) for count in probes}


def _flashlib_cagra(flashlib: Any, data: Array, k: int, metric: str) -> Searches:
    index = flashlib.flash_cagra_build(data, graph_degree=32)

    def search(size: int, queries: Array) -> Array:
        # FlashLib's manual has a wider search as the faster from a window of 128.
        options = {"itopk_size": size, "search_width": 1 if size < 128 else 2}
        return flashlib.flash_cagra_search(index, queries, k, **options)[1]

    return {f"itopk {size}": partial(search, size) for size in _windows(k)}


_FAISS_METRICS = {
    "inner_product": "INNER_PRODUCT",
    "euclidean": "L2",
    "manhattan": "L1",
    "chebyshev": "Linf",
}
_BY_PRODUCT, _MINKOWSKI = ("inner_product", "euclidean"), ("euclidean", *POWERS)

CPU_PEERS = {
    "FAISS": Peer("faiss", _faiss_flat, tuple(_FAISS_METRICS)),
    "scikit-learn": Peer("sklearn.neighbors", _estimator, _MINKOWSKI, dtype=None),
    "scikit-learn-intelex": Peer("sklearnex.neighbors", _estimator, _MINKOWSKI, dtype=None),
}
"""Brute force, like `GPU_PEERS`."""
GPU_PEERS = {
    "torch": Peer("torch", _torch, (*_BY_PRODUCT, *POWERS)),
    "FlashLib": Peer("flashlib", _flashlib),
    "FlashLib fp16": Peer("flashlib", _flashlib, dtype="float16"),
}
CPU_INDEXES = {
    "cKDTree": Peer("scipy.spatial", _ckdtree, _MINKOWSKI, dtype=None, dims=(1, _TREES_MOST_DIMS)),
    "pykdtree": Peer("pykdtree.kdtree", _pykdtree, dtype=None, dims=(1, _TREES_MOST_DIMS)),
    "FAISS Panorama": Peer(
        "faiss",
        _faiss_panorama,
        ("euclidean", "inner_product"),
        trained=True,
        dims=(_TREES_MOST_DIMS + 1, math.inf),
    ),
    "FAISS IVF-Flat": Peer("faiss", _faiss_ivf, _BY_PRODUCT, exact=False, trained=True),
    "FAISS HNSW": Peer("faiss", _faiss_hnsw, tuple(_FAISS_METRICS), exact=False, trained=True),
}
GPU_INDEXES = {
    "FlashLib IVF-Flat": Peer("flashlib", _flashlib_ivf, exact=False, trained=True),
    "FlashLib CAGRA": Peer("flashlib", _flashlib_cagra, exact=False, trained=True),
}
