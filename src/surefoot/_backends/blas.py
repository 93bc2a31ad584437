"""Matrix products on the host, by the BLAS that NumPy was built with."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from surefoot._protocols.matmul import Product, ProductLimits, ProductPrecision
from surefoot._util.arrays import Array, HostArray, to_host
from surefoot._util.blas_threads import blas_threads
from surefoot._util.failures import host_errors
from surefoot._util.settings import threads

_TILE_BYTES = 512 << 20
_BYTES_PER_THREAD = 4 << 20


class BlasMultiplier:
    def limits(self, wanted_bytes: int) -> ProductLimits:
        return ProductLimits(True, min(wanted_bytes, _TILE_BYTES))

    def multiply(self, a: Array, b: Array, precision: ProductPrecision) -> Product:
        dtype = np.promote_types(a.dtype, np.float32)  # BLAS has no float16
        with host_errors(), blas_threads():
            c = np.empty((max(len(a), len(b)), a.shape[1], b.shape[2]), dtype)
            _poison(c.reshape(-1))
            np.matmul(a.astype(dtype, copy=False), b.astype(dtype, copy=False), out=c)
        return Product(c, dtype.name)


class DriverlessBackend:
    """What the backends that compute in host memory have in common."""

    driverless = True

    def place(self, array: Array) -> HostArray:
        return to_host(array)

    def multiplier(self) -> BlasMultiplier:
        return BlasMultiplier()

    def release(self) -> None:
        """Nothing is kept between calls."""


def _poison(values: HostArray) -> None:
    """With threads, as BLAS would have taken the new memory's page faults with all of its own."""
    parts = min(threads(), values.nbytes // _BYTES_PER_THREAD)
    if parts < 2:
        values.fill(np.nan)
        return
    with ThreadPoolExecutor(parts) as pool:
        list(pool.map(lambda part: part.fill(np.nan), np.array_split(values, parts)))
