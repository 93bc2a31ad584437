"""Matrix products on the host, by the BLAS that NumPy was built with."""

import numpy as np

from surefoot._arrays import Array
from surefoot._blas_threads import blas_threads
from surefoot._errors import BadTypeError, OutOfMemoryError
from surefoot._product_protocol import Product, ProductLimits, ProductPrecision

_TILE_BYTES = 512 << 20


class BlasMultiplier:
    def limits(self, wanted_bytes: int) -> ProductLimits:
        return ProductLimits(True, min(wanted_bytes, _TILE_BYTES))

    def multiply(self, a: Array, b: Array, precision: ProductPrecision) -> Product:
        dtype = np.promote_types(a.dtype, np.float32)  # BLAS has no float16
        try:
            c = np.full((max(len(a), len(b)), a.shape[1], b.shape[2]), np.nan, dtype)
            with blas_threads(), np.errstate(all="ignore"):
                np.matmul(a.astype(dtype, copy=False), b.astype(dtype, copy=False), out=c)
        except MemoryError as error:
            raise OutOfMemoryError(f"the host is out of memory: {error}") from None
        return Product(c, dtype.name)

    def project(self, x: Array, vectors: Array) -> Array:
        raise BadTypeError("the CPU takes no tensors")
