"""FAISS's GPU calls, for a GPU of any vendor."""

# ruff: noqa: E741 (FAISS names an argument I)

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from surefoot._devices.registry import gpus
from surefoot._util.arrays import Array
from surefoot.faiss._base import AnyIndex
from surefoot.faiss._binary import IndexBinaryFlat
from surefoot.faiss._conventions import METRIC_L2, FaissError, into
from surefoot.faiss._functions import nearest
from surefoot.faiss._indexes import IndexFlat, IndexFlatIP, IndexFlatL2
from surefoot.faiss._missing import full_name, not_supported
from surefoot.faiss._tensors import like

_Index = TypeVar("_Index", bound=AnyIndex)


class StandardGpuResources:
    """surefoot manages a GPU's memory and streams itself, so there is nothing to hold or to set."""

    def noTempMemory(self) -> None:
        pass

    def setTempMemory(self, size: int) -> None:
        pass

    def setPinnedMemory(self, size: int) -> None:
        pass

    def setDefaultNullStreamAllDevices(self) -> None:
        pass

    def syncDefaultStreamCurrentDevice(self) -> None:
        """Every call has finished when it returns."""


@dataclass
class GpuIndexFlatConfig:
    device: int = 0
    useFloat16: bool = False
    """Ignored: answers are exact either way."""


@dataclass
class GpuClonerOptions:
    """None of these changes a flat index here, whose answers are always exact."""

    useFloat16: bool = False
    useFloat16CoarseQuantizer: bool = False
    usePrecomputed: bool = False
    reserveVecs: int = 0
    storeTransposed: bool = False
    verbose: bool = False
    use_cuvs: bool = False


@dataclass
class GpuMultipleClonerOptions(GpuClonerOptions):
    shard: bool = False
    """Ignored: the rows are always sharded."""
    shard_type: int = 1
    common_ivf_quantizer: bool = False


class GpuIndexFlat(IndexFlat):
    def __init__(
        self,
        resources: Any,
        d: int,
        metric: int = METRIC_L2,
        config: GpuIndexFlatConfig | None = None,
    ) -> None:
        super().__init__(d, metric, device=_gpu(config.device if config else 0))


class GpuIndexFlatL2(IndexFlatL2):
    def __init__(self, resources: Any, d: int, config: GpuIndexFlatConfig | None = None) -> None:
        super().__init__(d, device=_gpu(config.device if config else 0))


class GpuIndexFlatIP(IndexFlatIP):
    def __init__(self, resources: Any, d: int, config: GpuIndexFlatConfig | None = None) -> None:
        super().__init__(d, device=_gpu(config.device if config else 0))


@dataclass
class GpuIndexBinaryFlatConfig:
    device: int = 0


class GpuIndexBinaryFlat(IndexBinaryFlat):
    def __init__(
        self, resources: Any, d: int, config: GpuIndexBinaryFlatConfig | None = None
    ) -> None:
        super().__init__(d, device=_gpu(config.device if config else 0))


def get_num_gpus() -> int:
    return len(gpus())


def index_cpu_to_gpu(resources: Any, device: int, index: _Index, options: Any = None) -> _Index:
    """A copy on the GPU with this place among those of `surefoot.devices()`."""
    return _copy_to(_gpu(device), index)


def index_cpu_to_all_gpus(index: _Index, co: Any = None, ngpu: int = -1) -> _Index:
    """A copy that is shared out among every GPU, or the first `ngpu`."""
    return index_cpu_to_gpus_list(index, co, None, ngpu)


def index_cpu_to_gpus_list(
    index: _Index, co: Any = None, gpus: Iterable[int] | None = None, ngpu: int = -1
) -> _Index:
    """A copy that is shared out among the GPUs with these numbers; by default as above."""
    if gpus is None:
        gpus = range(max(1, get_num_gpus() if ngpu == -1 else ngpu))
    if not (names := dict.fromkeys(map(_gpu, gpus))):
        raise FaissError("the list of GPUs is empty")
    return _copy_to(",".join(names), index)


def index_cpu_to_gpu_multiple_py(
    resources: Sequence[Any], index: _Index, co: Any = None, gpus: Iterable[int] | None = None
) -> _Index:
    """As `index_cpu_to_gpus_list`; by default on one GPU for each of the resources."""
    return index_cpu_to_gpus_list(index, co, gpus, len(resources))


def index_gpu_to_cpu(index: _Index) -> _Index:
    """A copy on the CPU."""
    return _copy_to("cpu", index)


index_binary_cpu_to_gpu, index_binary_gpu_to_cpu = index_cpu_to_gpu, index_gpu_to_cpu


def knn_gpu(
    res: Any,
    xq: Any,
    xb: Any,
    k: int,
    D: Array | None = None,
    I: Array | None = None,
    metric: int = METRIC_L2,
    device: int = -1,
    use_cuvs: bool = False,
    vectorsMemoryLimit: int = 0,
    queriesMemoryLimit: int = 0,
) -> tuple[Array, Array]:
    """`knn` on the GPU with this number; -1 is the first.

    If `vectorsMemoryLimit` is given, the sum of the two limits is the search's `memory_limit`.
    """
    limit = vectorsMemoryLimit + queriesMemoryLimit if vectorsMemoryLimit else None
    distances, ids = nearest(xq, xb, k, metric, _gpu(0 if device == -1 else device), limit)
    return like(xq, into(D, distances, "D")), like(xq, into(I, ids, "I"))


def first_gpus(count: int) -> str:
    """As a `device`."""
    return ",".join(map(_gpu, range(count)))


def _copy_to(device: str, index: _Index) -> _Index:
    if not isinstance(index, AnyIndex):
        raise not_supported(full_name(index))
    return index._clone(device)


def _gpu(number: int) -> str:
    names = [gpu.name for gpu in gpus()]
    if not 0 <= number < len(names):
        raise FaissError(f"there is no GPU {number}; present: {', '.join(names) or 'none'}")
    return names[number]
