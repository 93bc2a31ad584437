"""Floating-point formats, by name, so that NumPy and torch are treated alike."""

from typing import NamedTuple

import numpy as np

from surefoot._util.arrays import Array, namespace, on_host


class Format(NamedTuple):
    unit: float
    """The unit roundoff: the greatest relative error of one rounding."""
    tiny: float
    """The least normal number. Many GPUs flush what is below it to zero."""
    huge: float


FORMATS = {
    "bfloat16": Format(2.0**-8, 2.0**-126, (2 - 2.0**-7) * 2.0**127),
    "float16": Format(2.0**-11, 2.0**-14, 65504.0),
    "float32": Format(2.0**-24, 2.0**-126, float(np.finfo(np.float32).max)),
    "float64": Format(2.0**-53, 2.0**-1022, float(np.finfo(np.float64).max)),
}


class Rounding(NamedTuple):
    """The formats in which a product was accumulated and stored."""

    summed: Format
    stored: Format
    terms: float = 0.0
    """A further relative error of each term, as from rounding the operands to TF32."""

    @property
    def narrowing(self) -> float:
        """The relative error of storing a finished sum."""
        return 0.0 if self.stored == self.summed else self.stored.unit


def summed_in(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"


def cast(array: Array, dtype: str) -> Array:
    """The same object if it has that type already."""
    if on_host(array):
        return array.astype(dtype, copy=False)
    return array.to(getattr(namespace(array), dtype))
