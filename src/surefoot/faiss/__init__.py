"""FAISS's flat indexes on surefoot: `import surefoot.faiss as faiss`. FAISS is not needed."""

from typing import Any

from surefoot.faiss import _missing
from surefoot.faiss._conventions import METRIC_INNER_PRODUCT, METRIC_L1, METRIC_L2, METRIC_Linf
from surefoot.faiss._files import (
    IO_FLAG_MMAP,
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
    swig_ptr,
    vector_to_array,
)
from surefoot.faiss._gpu import (
    GpuIndexFlatConfig,
    GpuIndexFlatIP,
    GpuIndexFlatL2,
    StandardGpuResources,
    get_num_gpus,
    index_cpu_to_all_gpus,
    index_cpu_to_gpu,
    index_gpu_to_cpu,
)
from surefoot.faiss._indexes import (
    Index,
    IndexFlat,
    IndexFlatIP,
    IndexFlatL2,
    IndexIDMap,
    IndexIDMap2,
)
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

__all__ = [
    "IO_FLAG_MMAP",
    "IO_FLAG_READ_ONLY",
    "METRIC_INNER_PRODUCT",
    "METRIC_L1",
    "METRIC_L2",
    "GpuIndexFlatConfig",
    "GpuIndexFlatIP",
    "GpuIndexFlatL2",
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
    "Index",
    "IndexFlat",
    "IndexFlatIP",
    "IndexFlatL2",
    "IndexIDMap",
    "IndexIDMap2",
    "METRIC_Linf",
    "PyCallbackIDSelector",
    "SearchParameters",
    "StandardGpuResources",
    "clone_index",
    "deserialize_index",
    "downcast_index",
    "get_num_gpus",
    "index_cpu_to_all_gpus",
    "index_cpu_to_gpu",
    "index_factory",
    "index_gpu_to_cpu",
    "knn",
    "normalize_L2",
    "omp_get_max_threads",
    "omp_set_num_threads",
    "read_index",
    "serialize_index",
    "swig_ptr",
    "vector_to_array",
    "write_index",
]


def __getattr__(name: str) -> Any:
    return _missing.attribute(name)
