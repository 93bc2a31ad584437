"""The adapters that wgpu offers, each device once."""

import functools
from dataclasses import dataclass, field
from typing import Any

# A card shows up under every graphics API that can drive it. OpenGL is never the only one that
# works for compute, so it is left out; of the others, the first to offer a model gets its cards.
_APIS = ("Metal", "Vulkan", "D3D12")
# wgpu does not name its Direct3D compiler, but offers these only with DXC.
_SHADER_MODEL_6 = {"shader-f16", "shader-int64", "subgroup"}


@dataclass(frozen=True)
class Adapter:
    """What wgpu says of one device. Twin cards differ only in `index`."""

    index: int
    model: str
    driver: str
    api: str
    """Metal, Vulkan or D3D12."""
    type: str
    """DiscreteGPU, IntegratedGPU, CPU or Unknown."""
    vendor_id: int
    device_id: int
    """Both ids are PCI's, or 0 under Metal."""
    handle: Any = field(compare=False, repr=False)
    """The wgpu.GPUAdapter."""

    @property
    def shader_model_5(self) -> bool:
        """Whether it is under Direct3D 12 with no sign of Shader Model 6, as when FXC compiles."""
        return self.api == "D3D12" and not _SHADER_MODEL_6 & set(self.handle.features)


@functools.cache
def list_adapters() -> tuple[Adapter, ...]:
    """In an order that is the same in every process. wgpu sees no card that is attached later."""
    import wgpu

    from surefoot._backends.wgpu import startup

    startup.shorten()
    return distinct(wgpu.gpu.enumerate_adapters_sync())


def distinct(handles: list[Any]) -> tuple[Adapter, ...]:
    """One Adapter for each device among these wgpu.GPUAdapter objects, software ones last."""
    owners: dict[tuple[int, int], str] = {}
    kept = []
    for api in _APIS:
        for handle in handles:
            info = handle.info
            model = (info["vendor_id"], info["device_id"])
            if info["backend_type"] == api and owners.setdefault(model, api) == api:
                kept.append(handle)
    # Mesa reorders its devices by which one drives the display. The sort is stable for twins.
    kept.sort(key=lambda handle: (handle.info["adapter_type"] == "CPU", handle.info["device"]))
    return tuple(_describe(index, handle) for index, handle in enumerate(kept))


def _describe(index: int, handle: Any) -> Adapter:
    info = handle.info
    return Adapter(
        index,
        model=info["device"],
        driver=info["description"],
        api=info["backend_type"],
        type=info["adapter_type"],
        vendor_id=info["vendor_id"],
        device_id=info["device_id"],
        handle=handle,
    )
