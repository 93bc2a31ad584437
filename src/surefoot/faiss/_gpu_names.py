"""The names that only a GPU build of FAISS has. Programs take them as proof of a GPU."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from surefoot.faiss._gpu import get_num_gpus

GPU_NAMES = (
    "GpuClonerOptions",
    "GpuIndexBinaryFlat",
    "GpuIndexBinaryFlatConfig",
    "GpuIndexFlat",
    "GpuIndexFlatConfig",
    "GpuIndexFlatIP",
    "GpuIndexFlatL2",
    "GpuMultipleClonerOptions",
    "StandardGpuResources",
    "index_binary_cpu_to_gpu",
    "index_binary_gpu_to_cpu",
    "index_cpu_to_gpu",
    "index_gpu_to_cpu",
)


def module_getattr(module: ModuleType, look_up: Callable[[str], Any]) -> Callable[[str], Any]:
    """A `__getattr__` that hides them if there is no GPU. GPUs are looked for only when asked."""

    def attribute(name: str) -> Any:
        if name == "__all__":
            public = [each for each in vars(module) if not each.startswith("_")]
            return [*public, *GPU_NAMES] if get_num_gpus() else public
        if (name in GPU_NAMES or name.startswith("Gpu")) and not get_num_gpus():
            raise AttributeError(f"module 'faiss' has no attribute {name!r}, as there is no GPU")
        return look_up(name)

    return attribute


def with_gpu_names_hidden(ours: ModuleType) -> ModuleType:
    """`surefoot.faiss` as `import faiss` gives it."""
    module = ModuleType(ours.__name__, ours.__doc__)
    names = {*ours.__all__, "__file__", "__path__", "__spec__", "__version__"} - {*GPU_NAMES}
    vars(module).update({name: getattr(ours, name) for name in names})
    vars(module)["__getattr__"] = module_getattr(module, lambda name: getattr(ours, name))
    return module
