"""What checking a framework's own products needs, whether that is torch or JAX.

The framework runs Freivalds' check on its device. Only a product that fails it comes here, to be
recomputed and, if it is wrong, repaired, unless the device's own kernels do that too.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from surefoot._errors import BadValueError, DeviceFaultError
from surefoot._matmul.check import Check
from surefoot._matmul.floats import FORMATS, Rounding, cast, summed_in
from surefoot._matmul.freivalds import Freivalds, Library, Project
from surefoot._matmul.tiles import Tile
from surefoot._util.arrays import Array, beside, dtype_name, namespace, to_host
from surefoot._util.failures import host_errors, warn
from surefoot._util.validation import as_integer

MIN_WORK = 1 << 27
"""The multiply-adds of a product of 512 square. Below that the check's fixed cost dominates."""

# Matrix units may truncate to TF32's 10 bits rather than round.
_OPERAND_UNITS = {"tf32": 2.0**-10, "bfloat16": 2.0**-8, "float16": 2.0**-11}

Multiply = Callable[[Array, Array], Array]


class ProductCounts:
    """The matrix products that a program has made under `checked`.

    Reading a count waits for the products that a GPU has yet to check.
    """

    def __init__(self, settle: Callable[[], None] = lambda: None) -> None:
        self.tally = dict.fromkeys(("checked", "repaired", "small", "uncheckable"), 0)
        self._settle = settle

    @property
    def checked(self) -> int:
        return self._settled("checked")

    @property
    def repaired(self) -> int:
        """Those of the checked ones that were wrong."""
        return self._settled("repaired")

    @property
    def small(self) -> int:
        """Those below `min_work`."""
        return self.tally["small"]

    @property
    def uncheckable(self) -> int:
        """Large ones of a kind that cannot be checked, or with a NaN or infinity in an operand."""
        return self._settled("uncheckable")

    def _settled(self, outcome: str) -> int:
        self._settle()
        return self.tally[outcome]

    def __repr__(self) -> str:
        return f"ProductCounts({', '.join(f'{n}={self._settled(n)}' for n in self.tally)})"

    def __str__(self) -> str:
        return (
            f"{self.checked:,} matrix products checked, {self.repaired:,} repaired; "
            f"{self.small:,} too small to check, {self.uncheckable:,} that cannot be checked"
        )


def as_min_work(value: Any) -> int:
    work = as_integer(value, "min_work")
    if work < 0:
        raise BadValueError(f"min_work must be at least 0, not {work}")
    return max(work, 1)  # an empty product has nothing to check


@functools.cache
def rounding_of(stored: str, operands: str | None = None, summed: str | None = None) -> Rounding:
    """For a product whose `operands` may first be rounded to a narrower format."""
    accumulator = FORMATS[summed or summed_in(stored)]
    result = max(accumulator, FORMATS[stored])  # the coarser
    terms = 2 * _OPERAND_UNITS.get(operands or "", 0)
    # A library that splits the inner dimension may store the pieces in the result's type.
    return Rounding(accumulator, result, terms + result.unit * (result != accumulator))


def quick_check(
    a: Array,
    b: Array,
    c: Array,
    rounding: Rounding,
    project: Project,
    bias: Array | None = None,
    library: Library | None = None,
) -> Array:
    """Whether no row of `c = a @ b + bias` is flagged, as one boolean on the device."""
    if bias is None and a.shape[1] < b.shape[2]:  # as in `Check`
        a, b, c = (x.swapaxes(1, 2) for x in (b, a, c))
    return Freivalds(a, b, rounding, project, bias, library).passes(c)


def has_finite_values(*arrays: Array) -> bool:
    return all(bool(namespace(array).isfinite(array).all()) for array in arrays)


def on_the_cpu(a: Array, b: Array) -> Array:
    """A `Multiply` that does not rely on the device, nor on any setting of the framework."""
    x, y = (cast(to_host(each), summed_in(dtype_name(each))) for each in (a, b))
    return beside(x @ y, a)


def repair(
    a: Array, b: Array, c: Array, rounding: Rounding, project: Project, ways: Sequence[Multiply]
) -> list[Tile]:
    """Make wrong tiles of the stack `c` again, in place, by one way after another. Returns them."""
    tiles: list[Tile] = []
    with host_errors():
        while (bad := Check(a, b, rounding, project).tile_to_repair(c)) is not None:
            if len(tiles) == len(ways):
                raise DeviceFaultError(
                    f"a matrix product was wrong {len(ways) + 1} times running, last in {bad}"
                )
            x, y = (each if len(each) == 1 else each[bad.matrices] for each in (a, b))
            c[tuple(bad)] = ways[len(tiles)](x[:, bad.rows], y[:, :, bad.columns])
            tiles.append(bad)
    return tiles


def describe_fault(device: str, a_shape: Sequence[int], b_shape: Sequence[int], tile: Tile) -> str:
    """The shapes are those of stacks."""
    shapes = " by ".join(" x ".join(map(str, s[s[0] == 1 :])) for s in (a_shape, b_shape))
    return f"a matrix product of {shapes} on {device} was wrong in {tile}"


def warn_of_repair(fault: str, on_cpu: bool = False) -> None:
    warn(f"{fault}, and was repaired" + " on the CPU" * on_cpu)


def warn_of_slow_checks(problem: str) -> None:
    warn(f"{problem}; products are checked with torch's operators, which takes longer")
