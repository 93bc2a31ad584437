"""FAISS's flat indexes, with or without FAISS: import this as `faiss`, or call `patch`."""

from typing import Any

from surefoot.faiss import _missing
from surefoot.faiss._conventions import (
    METRIC_INNER_PRODUCT,
    METRIC_L1,
    METRIC_L2,
    METRIC_Linf,
    is_similarity_metric,
)
from surefoot.faiss._files import (
    IO_FLAG_MMAP,
    IO_FLAG_MMAP_IFC,
    IO_FLAG_READ_ONLY,
    deserialize_index,
    read_index,
    serialize_index,
    write_index,
)
from surefoot.faiss._functions import (
    clone_index,
    downcast_index,
    index_factory,
    knn,
    normalize_L2,
    omp_get_max_threads,
    omp_set_num_threads,
    pairwise_distances,
)
from surefoot.faiss._gpu import (
    GpuClonerOptions,
    GpuIndexFlat,
    GpuIndexFlatConfig,
    GpuIndexFlatIP,
    GpuIndexFlatL2,
    GpuMultipleClonerOptions,
    StandardGpuResources,
    get_num_gpus,
    index_cpu_to_all_gpus,
    index_cpu_to_gpu,
    index_cpu_to_gpu_multiple_py,
    index_cpu_to_gpus_list,
    index_gpu_to_cpu,
    knn_gpu,
)
from surefoot.faiss._heap import ResultHeap, merge_knn_results
from surefoot.faiss._indexes import (
    Index,
    IndexFlat,
    IndexFlatIP,
    IndexFlatL2,
    IndexIDMap,
    IndexIDMap2,
)
from surefoot.faiss._kmeans import (
    ClusteringInitMethod_KMEANS_PLUS_PLUS,
    ClusteringInitMethod_RANDOM,
    ClusteringParameters,
    Kmeans,
)
from surefoot.faiss._patch import patch, unpatch
from surefoot.faiss._routing import summary
from surefoot.faiss._selectors import (
    IDSelector,
    IDSelectorAll,
    IDSelectorAnd,
    IDSelectorArray,
    IDSelectorBatch,
    IDSelectorBitmap,
    IDSelectorNot,
    IDSelectorOr,
    IDSelectorRange,
    IDSelectorXOr,
    PyCallbackIDSelector,
    SearchParameters,
)
from surefoot.faiss._streams import (
    BufferedIOReader,
    BufferedIOWriter,
    FileIOReader,
    FileIOWriter,
    IOReader,
    IOWriter,
    PyCallbackIOReader,
    PyCallbackIOWriter,
    VectorIOReader,
    VectorIOWriter,
)
from surefoot.faiss._vectors import copy_array_to_vector, rev_swig_ptr, swig_ptr, vector_to_array

__all__ = [
    "IO_FLAG_MMAP",
    "IO_FLAG_MMAP_IFC",
    "IO_FLAG_READ_ONLY",
    "METRIC_INNER_PRODUCT",
    "METRIC_L1",
    "METRIC_L2",
    "BufferedIOReader",
    "BufferedIOWriter",
    "ClusteringInitMethod_KMEANS_PLUS_PLUS",
    "ClusteringInitMethod_RANDOM",
    "ClusteringParameters",
    "FileIOReader",
    "FileIOWriter",
    "GpuClonerOptions",
    "GpuIndexFlat",
    "GpuIndexFlatConfig",
    "GpuIndexFlatIP",
    "GpuIndexFlatL2",
    "GpuMultipleClonerOptions",
    "IDSelector",
    "IDSelectorAll",
    "IDSelectorAnd",
    "IDSelectorArray",
    "IDSelectorBatch",
    "IDSelectorBitmap",
    "IDSelectorNot",
    "IDSelectorOr",
    "IDSelectorRange",
    "IDSelectorXOr",
    "IOReader",
    "IOWriter",
    "Index",
    "IndexFlat",
    "IndexFlatIP",
    "IndexFlatL2",
    "IndexIDMap",
    "IndexIDMap2",
    "Kmeans",
    "METRIC_Linf",
    "PyCallbackIDSelector",
    "PyCallbackIOReader",
    "PyCallbackIOWriter",
    "ResultHeap",
    "SearchParameters",
    "StandardGpuResources",
    "VectorIOReader",
    "VectorIOWriter",
    "clone_index",
    "copy_array_to_vector",
    "deserialize_index",
    "downcast_index",
    "get_num_gpus",
    "index_cpu_to_all_gpus",
    "index_cpu_to_gpu",
    "index_cpu_to_gpu_multiple_py",
    "index_cpu_to_gpus_list",
    "index_factory",
    "index_gpu_to_cpu",
    "is_similarity_metric",
    "knn",
    "knn_gpu",
    "merge_knn_results",
    "normalize_L2",
    "omp_get_max_threads",
    "omp_set_num_threads",
    "pairwise_distances",
    "patch",
    "read_index",
    "rev_swig_ptr",
    "serialize_index",
    "summary",
    "swig_ptr",
    "unpatch",
    "vector_to_array",
    "write_index",
]

__version__ = "1.16.1"
"""The release of FAISS whose interface this follows. Libraries check it before they use FAISS."""


def __getattr__(name: str) -> Any:
    return _missing.attribute(name)
