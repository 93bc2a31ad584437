"""NumPy as the interpreter's array library."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from surefoot._util.arrays import HostArray


class _Namespace:
    """NumPy 1.26 has the standard's functions, but not all of its names."""

    concat = staticmethod(np.concatenate)
    permute_dims = staticmethod(np.transpose)
    pow = np.power
    atan2 = np.arctan2
    bitwise_invert = np.invert
    bitwise_left_shift = np.left_shift
    bitwise_right_shift = np.right_shift
    max = np.maximum.reduce
    min = np.minimum.reduce
    sum = np.add.reduce
    prod = np.multiply.reduce
    round = np.rint
    bool = np.bool_

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    @staticmethod
    def reshape(x: HostArray, shape: tuple[int, ...]) -> HostArray:
        return x.reshape(shape)

    @staticmethod
    def astype(x: HostArray, dtype: Any) -> HostArray:
        return x.astype(dtype)

    @staticmethod
    def bitcast(x: HostArray, dtype: str) -> HostArray:
        return x.view(dtype)

    @staticmethod
    def windows(x: HostArray, axis: int, span: int, step: int) -> HostArray:
        every = np.lib.stride_tricks.sliding_window_view(x, span, axis)
        return every[(slice(None),) * axis + (slice(None, None, step),)]

    @staticmethod
    def argsort(x: HostArray, stable: Any) -> HostArray:
        return np.argsort(x, kind="stable" if stable else None)

    @staticmethod
    def erf(x: HostArray) -> Any:
        from scipy.special import erf

        return erf(x)

    @staticmethod
    def take_rows(rows: HostArray, positions: HostArray) -> Any:
        return rows[np.arange(len(rows))[:, None], positions]

    @staticmethod
    def add_rows(rows: HostArray, positions: HostArray, additions: HostArray) -> HostArray:
        result = rows.copy()
        np.add.at(result, (np.arange(len(rows))[:, None], positions), additions)
        return result


class NumpyLibrary:
    name = "NumPy"
    has_float64 = True
    xp: Any = _Namespace()

    def in_use(self) -> AbstractContextManager[Any]:
        return np.errstate(all="ignore")  # as on a GPU; the state is checked afterwards

    def upload(self, array: HostArray) -> HostArray:
        return array

    def download(self, array: HostArray) -> HostArray:
        return np.array(array, order="C")

    def can_record(self) -> bool:
        return False

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        return work


NUMPY = NumpyLibrary()
