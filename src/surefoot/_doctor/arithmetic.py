"""Whether a device computes correctly. These run in its worker.

surefoot repairs the faults that it meets, so these checks disable or count the repairs.
"""

import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import numpy as np

from surefoot._devices.device import Device
from surefoot._doctor.results import Result, Status
from surefoot._index.index import knn
from surefoot._matmul.functions import check_product, matmul
from surefoot._protocols import bounds
from surefoot._protocols.matmul import ProductPrecision
from surefoot._protocols.metrics import Measure, exact_keys
from surefoot._protocols.search import Request
from surefoot._util.arrays import HostArray, to_host

Multiply = Callable[[HostArray, HostArray], HostArray]

DIMS, K = 128, 10
"""Every search of the doctor's has this shape, so that its kernels are compiled once."""
FLOAT32_BITS = 24
FULL_SIDE = 10_000

_ROWS, _QUERIES = 20_000, 512
_SIDE, _SOFTWARE_SIDE = 2048, 512
# A product is repeated for so many seconds, within these counts.
_SECONDS, _FULL_SECONDS, _REPEATS = 1.0, 8.0, range(3, 21)
_SPLIT_BITS = 22
_NARROW_FORMATS = {11: "TF32 or float16", 8: "bfloat16"}
_ROUNDING_ROWS, _ROUNDING_QUERIES = 2048, 16
_HARDWARE = "Update the driver, undo any overclocking, and check the card's cooling and power."


def neighbours(device: Device) -> Result:
    rows, queries, distances, ids = _planted()
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # reported below
        found = knn(rows, queries, K, device=cast(Any, device))
    wrong = int(((found.ids != ids) | (found.distances != distances)).any(axis=1).sum())
    faults = found.report.faults
    figures = {"queries": _QUERIES, "wrong": wrong, "repaired_batches": faults}
    summary = f"{_QUERIES - wrong} of {_QUERIES} known answers exact among {_ROWS:,} rows"
    if not wrong and not faults:
        return Result("neighbours", Status.PASS, summary, figures=figures)
    if faults:
        summary += f"; batches that the device got wrong and did again: {faults}"
    remedies = ["Use another device until this check passes.", _HARDWARE]
    return Result("neighbours", Status.FAIL, summary, remedies=remedies, figures=figures)


def _planted() -> tuple[HostArray, HostArray, HostArray, HostArray]:
    """Rows, queries, distances and ids. Far from the origin, and with every neighbour in a tie."""
    random = np.random.default_rng(0)
    grid = random.integers(0, 4096, (_ROWS + _QUERIES, DIMS)).astype(np.float32)
    rows, queries = np.split(1024 + grid / 4096, [_ROWS])
    places = random.permutation(_ROWS)[: _QUERIES * K].reshape(_QUERIES, K // 2, 2)
    ids = np.sort(places).reshape(_QUERIES, K)
    distances = (np.arange(K) // 2 + 1) / 16  # other rows lie about 4.6 away
    rows[ids] = queries[:, None]
    rows[ids, random.integers(0, DIMS, ids.shape)] += distances
    return rows, queries, distances, ids


def products(device: Device, full: bool) -> Result:
    side = _SOFTWARE_SIDE if device.info.kind == "software" else FULL_SIDE if full else _SIDE
    remedies = [
        "sf.matmul finds and repairs such tiles; test other libraries' products on this device "
        "with sf.check_product.",
        _HARDWARE,
    ]
    result = repeat_products("products", _unchecked(device, "auto"), side, remedies)
    if result.status is Status.PASS and not full and device.info.kind != "software":
        larger = (
            f"Some devices fail only on larger products: --full tests {FULL_SIDE:,} x "
            f"{FULL_SIDE:,}, and torch's and JAX's own."
        )
        return replace(result, remedies=[larger])
    return result


def repeat_products(check: str, multiply: Multiply, side: int, remedies: list[str]) -> Result:
    a, b = np.random.default_rng(0).random((2, side, side), np.float32) - np.float32(0.5)
    seconds = _FULL_SECONDS if side >= FULL_SIDE else _SECONDS
    count, errors, stop = 0, [], np.inf
    while count < _REPEATS[0] or (count < _REPEATS[-1] and time.monotonic() < stop):
        # A tile that is left over from the last product must not be right for this one.
        a, b, count = b, a, count + 1
        c = multiply(a, b)
        stop = min(stop, time.monotonic() + seconds)  # from the first, which compiles kernels
        if tiles := check_product(a, b, c):
            rows, columns = tiles[0].rows, tiles[0].columns
            errors.append(
                f"product {count}: wrong tiles {len(tiles):,}, NaNs {np.isnan(c).sum():,}, first "
                f"at [{rows.start}:{rows.stop}, {columns.start}:{columns.stop}]"
            )
    figures = {"side": side, "products": count, "wrong": len(errors)}
    products = f"of {count} products of {side:,} x {side:,}"
    if errors:
        summary = f"{len(errors)} {products} wrong"
        return Result(check, Status.FAIL, summary, errors[:3], remedies, figures)
    return Result(check, Status.PASS, f"{count} {products} right", figures=figures)


def precision(device: Device) -> Result:
    side = _SOFTWARE_SIDE if device.info.kind == "software" else _SIDE // 2
    strict, usual = (bits_kept(_unchecked(device, each), side) for each in ("ieee", "auto"))
    figures = {"bits_ieee": strict, "bits_auto": usual}
    if strict == FLOAT32_BITS and usual >= _SPLIT_BITS:
        return Result("precision", Status.PASS, describe_bits(strict), figures=figures)
    remedy = (
        "The driver or the BLAS narrows float32. Unset whatever tells it to, such as "
        "NVIDIA_TF32_OVERRIDE or ONEDNN_DEFAULT_FPMATH_MODE, or use another device."
    )
    summary = describe_bits(min(strict, usual))
    return Result("precision", Status.FAIL, summary, remedies=[remedy], figures=figures)


def bits_kept(multiply: Multiply, side: int) -> int:
    """How many significant bits survive a product with the identity, on the worse side."""
    places = np.arange(side * side).reshape(side, side) % (FLOAT32_BITS - 1) + 1
    values, identity = (1 + 0.5**places).astype(np.float32), np.eye(side, dtype=np.float32)
    for_each_side = (multiply(values, identity), multiply(identity, values))
    # Narrowing changes every such value. A few wrong ones are a fault, which `products` reports.
    lost = [
        place
        for product in for_each_side
        for place in range(1, FLOAT32_BITS)
        if np.mean((product != values)[places == place]) > 0.5
    ]
    return min(lost, default=FLOAT32_BITS)


def describe_bits(bits: int) -> str:
    if bits == FLOAT32_BITS:
        return f"float32 products keep all {FLOAT32_BITS} bits"
    like = f", as in {_NARROW_FORMATS[bits]}" if bits in _NARROW_FORMATS else ""
    return f"float32 products keep only {bits} of {FLOAT32_BITS} bits{like}"


def _unchecked(device: Device, precision: ProductPrecision) -> Multiply:
    return lambda a, b: matmul(a, b, cast(Any, device), precision, check=False)


def rounding(device: Device) -> Result:
    """Checks the scans' error bound, on which every search's certificate relies."""
    scans = device.limits(Measure.SQUARED, DIMS).scans
    shares = {scan.precision: _share_of_bound(device, scan.precision) for scan in scans}
    if not shares:
        return Result("rounding", Status.NOT_APPLICABLE, "its backend has no scan")
    each = (f"{k} {'lost rows' if v is None else format(v, '.0%')}" for k, v in shares.items())
    summary = f"scans use this share of the declared bound: {', '.join(each)}"
    figures = {"share_of_bound": shares}
    if all(share is not None and share <= 1 for share in shares.values()):
        return Result("rounding", Status.PASS, summary, figures=figures)
    remedy = (
        "Searches on this device can miss neighbours. Use another device or backend, and report "
        "it with --report."
    )
    return Result("rounding", Status.FAIL, summary, remedies=[remedy], figures=figures)


def _share_of_bound(device: Device, precision: bounds.Precision) -> float | None:
    """Above 1 exactly when an upper bound is below its true score. None if rows are lost."""
    rows, queries = np.split(_hard_to_sum(precision), [_ROUNDING_ROWS])
    backend, count = device.backend, len(rows)
    store, origin = backend.store(rows, range(count), Measure.SQUARED, True), np.zeros(DIMS)
    store.pack(
        bounds.choose_normalization(origin, precision == "int8", store.compute_norms(origin)),
        precision,
    )
    prepared = store.prepare(backend.place(queries), precision)
    everything = Request(0, count, 1.0, np.full(len(queries), -np.inf, np.float32), None)
    starts, counts, listed, upper = map(to_host, store.shortlist(prepared, everything)[:4])

    rows, queries, terms = rows.astype(float), queries.astype(float), to_host(prepared.terms)
    keys = exact_keys(queries[:, None], rows, Measure.SQUARED)
    scores = bounds.least_score(keys, terms[:, :, None], DIMS)
    # All vectors have one length, and nothing is lost in packing them.
    squared_length = 2 * terms[1] * (rows[0] @ rows[0])
    allowances = (bounds.rounding(precision, DIMS) + bounds.MARGIN / 2) * squared_length
    share = 0.0
    for start, length, mine, allowance in zip(starts, counts, scores, allowances, strict=True):
        part = slice(start, start + length)
        if sorted(listed[part]) != list(range(count)) or not np.isfinite(upper[part]).all():
            return None
        share = max(share, float(1 - (upper[part] - mine[listed[part]]).min() / allowance))
    return share


def _hard_to_sum(precision: bounds.Precision) -> HostArray:
    """Shuffles of one positive vector that the precision holds exactly, so no error cancels."""
    random = np.random.default_rng(0)
    values = random.integers(1024, 2048, DIMS) / 1024
    if precision in ("int8", "int16"):
        values = np.floor(32 * values)
    elif precision == "float32":  # just under half a unit of TF32, which would drop it from each
        values += 2.0**-11 - 2.0**-23
    copies = np.tile(values.astype(np.float32), (_ROUNDING_ROWS + _ROUNDING_QUERIES, 1))
    return random.permuted(copies, axis=1)
