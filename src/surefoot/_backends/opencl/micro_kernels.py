"""The scan's micro-kernels, and which of them suits a device. `kernels/scan.cl` explains them.

Only `AMPERE`'s shapes have been timed, with `surefoot bench knn` on an H100. The others are sized
to fit their cards' registers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from surefoot._backends.opencl.programs import read_source
from surefoot._backends.opencl.runtime import AMD, INTEL, NVIDIA

_XMX = "cl_intel_subgroup_matrix_multiply_accumulate"


class ScanShape(NamedTuple):
    """The sums that a team keeps in registers, in blocks, and how teams form a workgroup."""

    query_blocks: int
    row_blocks: int
    teams: int
    across: int
    """The most teams that take the same rows."""
    held_chunks: int = 0
    """Queries of up to so many chunks stay in registers."""


@dataclass(frozen=True)
class MicroKernel:
    name: str
    source: str
    lanes: int
    block_queries: int
    speedup: float
    """Its multiply-adds in the time of one of `Runtime.rate`'s operations, at the least."""
    shapes: tuple[ScanShape, ...]
    """For many queries: the first that suits their width is used."""
    few: ScanShape | None = None
    """For up to two of its teams' queries, if padding those to `shapes` would cost time."""


def _micro(name: str) -> str:
    return read_source(f"micro/{name}")


_ONE_BLOCK = ScanShape(1, 2, teams=4, across=2)
_AMD_SHAPES = (ScanShape(4, 2, teams=4, across=4),)
# With a second block of queries, Intel's compiler spills registers.
_INTEL_SHAPES = (ScanShape(1, 2, teams=16, across=16),)

PORTABLE = MicroKernel(
    "portable", _micro("portable"), 32, 8, 1, (ScanShape(2, 4, 8, 8),), ScanShape(1, 4, 8, 2)
)
FLOAT32 = MicroKernel(
    "float32", _micro("portable"), 32, 8, 1, (ScanShape(8, 8, 4, 4),), ScanShape(1, 8, 4, 2)
)
AMPERE = MicroKernel(
    "NVIDIA Ampere", _micro("ampere"), 32, 16, 32, (ScanShape(4, 2, 4, 1, 2), ScanShape(4, 8, 4, 2))
)
TURING = MicroKernel(
    "NVIDIA Turing", _micro("turing"), 32, 8, 16, (ScanShape(8, 2, 4, 4, 2), ScanShape(8, 8, 4, 4))
)
RDNA3 = MicroKernel("AMD RDNA3", _micro("rdna3"), 32, 16, 16, _AMD_SHAPES, _ONE_BLOCK)
RDNA4 = MicroKernel("AMD RDNA4", _micro("rdna4"), 32, 16, 32, _AMD_SHAPES, _ONE_BLOCK)
CDNA = MicroKernel(
    "AMD CDNA", _micro("cdna"), 64, 16, 16, (ScanShape(4, 2, 4, 4, 2), ScanShape(4, 4, 4, 4))
)
INTEL_MAX = MicroKernel("Intel Max and Arc B", _micro("xmx"), 16, 16, 16, _INTEL_SHAPES)
ARC_A = MicroKernel("Intel Arc A", _micro("xmx"), 8, 8, 16, _INTEL_SHAPES)

_AMD_TARGETS = {"gfx11": RDNA3, "gfx120": RDNA4}
_AMD_TARGETS |= dict.fromkeys(("gfx908", "gfx90a", "gfx942", "gfx950"), CDNA)


def nvidia_capability(device: Any) -> tuple[int, int]:
    """(0, 0) unless NVIDIA's own driver has the device."""
    if device.vendor_id != NVIDIA or "cl_nv_compiler_options" not in device.extensions.split():
        return 0, 0
    return device.compute_capability_major_nv, device.compute_capability_minor_nv


def micro_kernel_for(device: Any, has_eight_lanes: Callable[[], bool]) -> MicroKernel:
    """Intel's 16-lane kernel builds on Arc A too, without the instruction, so the width decides."""
    if (capability := nvidia_capability(device)) >= (7, 5):
        return AMPERE if capability >= (8, 0) else TURING
    if device.vendor_id == INTEL and _XMX in device.extensions.split():
        return ARC_A if has_eight_lanes() else INTEL_MAX
    targets = _AMD_TARGETS.items() if device.vendor_id == AMD else ()
    return next((kernel for name, kernel in targets if device.name.startswith(name)), PORTABLE)


def has_matrix_units(device: Any) -> bool:
    """Whether a vendor's micro-kernel would be tried. It needs no context."""
    return micro_kernel_for(device, lambda: False) is not PORTABLE
