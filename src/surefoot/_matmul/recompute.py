"""Recomputes in float64 the rows that Freivalds' check flagged, and finds their wrong entries.

With u the unit roundoff and S = sum |a b| over an entry's n terms, its error e is
- right, if e <= (4 + 2 sqrt(n)) u S, which random rounding stays under in any order;
- wrong, if e > (4 + 2 n) u S, which no order can exceed, even in a unit that truncates;
- and in between, right only if its own partial sums are large enough to explain it. Equal terms
  round the same way every time, and really do come near the worst case.
"""

import math
from collections.abc import Iterator

import numpy as np

from surefoot._matmul.floats import Rounding, cast
from surefoot._matmul.tiles import pieces
from surefoot._protocols.matmul import MOST_LANES, EntryBound
from surefoot._util.arrays import Array, HostArray, beside, namespace, on_host, to_host

_ROWS_AT_ONCE = 512
_HOST_VALUES, _DEVICE_VALUES = 1 << 22, 1 << 25


def wrong_entries(
    a: Array, b: Array, c: Array, rows: HostArray, rounding: Rounding
) -> Iterator[tuple[HostArray, HostArray]]:
    """(rows, columns) of the wrong entries in those rows of the matrix c, a few at a time."""
    xp, (inner, columns) = namespace(a), b.shape
    budget = _HOST_VALUES if on_host(a) else _DEVICE_VALUES
    for some in pieces(slice(0, len(rows)), max(1, min(_ROWS_AT_ONCE, 4 * budget // inner))):
        chosen = beside(rows[some], a)
        # A NaN in a row of a must fill that row of c, which is much cheaper to confirm.
        chosen = chosen[~(xp.isnan(a[chosen]).any(1) & xp.isnan(c[chosen]).all(1))]
        if not len(chosen):
            continue
        x = cast(a[chosen], "float64")
        for span in pieces(slice(0, columns), max(1, budget // max(inner, len(x)))):
            given = to_host(c[chosen, span]).astype(np.float64)
            down, across = np.nonzero(_wrong(x, cast(b[:, span], "float64"), given, rounding))
            if len(down):
                yield to_host(chosen)[down], across + span.start


def entry_bound(rounding: Rounding, inner: int) -> EntryBound:
    """What `_wrong` allows, for a kernel."""
    (summed, stored, terms), root = rounding, math.sqrt(inner)
    slack = terms + 4 * rounding.narrowing / root
    of_sizes = (4 + 2 * root) * summed.unit + slack
    return EntryBound(
        of_sizes=of_sizes,
        of_value=rounding.narrowing,
        of_partial_sums=4 * summed.unit,
        most_of_sizes=(4 + 2 * inner) * summed.unit + slack,
        constant=inner * summed.tiny + (terms * root + rounding.narrowing) * stored.tiny,
        least_factor=summed.tiny / (terms or of_sizes),
        overflow=stored.huge,
    )


def _wrong(x: Array, y: Array, given: HostArray, rounding: Rounding) -> HostArray:
    inner, (summed, stored, term_error) = len(y), rounding
    exact = to_host(x @ y)
    (x_sizes, x_totals, x_finite), (y_sizes, y_totals, y_finite) = _sizes(x), _sizes(y.T)
    sizes = to_host(x_sizes @ y_sizes.T)

    # Subnormal operands and terms may count as zero.
    slack = summed.tiny * (inner + x_totals[:, None] + y_totals)
    limit = summed.huge
    if term_error:  # which covers pieces of a sum that are stored narrowly, and so their range too
        slack += term_error * (sizes + math.sqrt(inner) * stored.tiny)
        limit = stored.huge
    if rounding.narrowing:  # some libraries also store partial sums that narrowly
        slack += stored.unit * (abs(exact) + 4 * sizes / math.sqrt(inner) + stored.tiny)
    usual = (4 + 2 * math.sqrt(inner)) * summed.unit * sizes + slack
    worst = (4 + 2 * inner) * summed.unit * sizes + slack
    bounded = [np.clip(each, -stored.huge, stored.huge) for each in (given, exact)]
    errors = np.where(np.isfinite(given), abs(given - exact), abs(bounded[0] - bounded[1]))

    finite = x_finite[:, None] & y_finite
    as_in_numpy = (given == exact) | (np.isnan(given) & np.isnan(exact))
    # Whether a partial sum overflows, and so whether infinity or NaN results, depends on the order.
    overflowed = (sizes + worst >= limit) & ~(np.isfinite(given) & np.isfinite(sizes))
    wrong = np.where(finite, ~(errors <= worst), ~as_in_numpy) & ~overflowed

    borderline = finite & ~overflowed & ~wrong & (errors > usual)
    rows = np.flatnonzero(borderline.any(axis=1))
    if len(rows):  # only each row's worst borderline entry is tested
        columns = np.where(borderline, errors / usual, 0)[rows].argmax(axis=1)
        terms = to_host(x[beside(rows, x)] * y.T[beside(columns, y)])
        # Truncation doubles a rounding, and a sum that restarts in blocks doubles a partial sum.
        explained = usual[rows, columns] + 4 * summed.unit * _partial_sums(terms)
        unexplained = rows[errors[rows, columns] > explained]
        wrong[unexplained] |= borderline[unexplained]
    return np.asarray(wrong)


def _sizes(rows: Array) -> tuple[Array, HostArray, HostArray]:
    """The finite magnitudes, each row's sum of them, and whether they are all of the row."""
    xp = namespace(rows)
    sizes = abs(rows)
    totals = to_host(sizes.sum(1))
    if np.isfinite(totals).all():
        return sizes, totals, np.ones(len(rows), bool)
    finite = xp.isfinite(sizes)
    sizes = xp.where(finite, sizes, 0)
    return sizes, to_host(sizes.sum(1)), to_host(finite.all(1))


def _partial_sums(terms: HostArray) -> HostArray:
    """For each row, the total magnitude of its partial sums, under the worst interleaving."""
    terms = np.pad(terms, ((0, 0), (0, -terms.shape[1] % MOST_LANES)))
    totals = [
        abs(terms.reshape(len(terms), -1, 1 << power).cumsum(axis=1)).sum(axis=(1, 2))
        for power in range(MOST_LANES.bit_length())
    ]
    return np.asarray(np.max(totals, axis=0))
