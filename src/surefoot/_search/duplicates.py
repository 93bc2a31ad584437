"""Masks all but the first k copies of each row.

Equal rows tie for every query, and no precision separates them. But ties go to the lowest id, so
only the first k copies of a row can be among anyone's k nearest.
"""

import numpy as np

from surefoot._util.arrays import Array, HostArray, beside, computable, namespace, to_host

# Of scratch memory. A value is held in float64 twice, and twice more as it was given.
_AMPLE_BYTES, _BYTES_PER_VALUE = 128 << 20, 32


def has_duplicates(sample: HostArray) -> bool:
    """A sample of thousands of rows nearly always shows copies that are many enough to matter."""
    return len({row.tobytes() for row in sample}) < len(sample)


class Duplicates:
    """The sets of equal rows in a matrix. Rows of different `groups` do not count as equal."""

    def __init__(
        self,
        rows: Array,
        ids: HostArray | range,
        workspace: int | None,
        groups: HostArray | None = None,
    ) -> None:
        self._count = len(rows)
        room = min(workspace or _AMPLE_BYTES, _AMPLE_BYTES)
        step = max(1, room // (_BYTES_PER_VALUE * rows.shape[1]))
        prints = np.concatenate(
            [_fingerprints(computable(rows[i : i + step])) for i in range(0, len(rows), step)]
        )
        order = np.lexsort([key for key in (ids, groups, prints) if isinstance(key, np.ndarray)])
        repeats = np.append(False, prints[order[1:]] == prints[order[:-1]])
        if groups is not None:
            repeats[1:] &= groups[order[1:]] == groups[order[:-1]]
        suspects = np.flatnonzero(repeats)
        for start in range(0, len(suspects), step):  # unequal rows may share a fingerprint
            places = suspects[start : start + step]
            later, earlier = (
                computable(rows[beside(order[at], rows)]) for at in (places, places - 1)
            )
            repeats[places] = to_host((later == earlier).all(1))
        grouped = repeats | np.append(repeats[1:], False)
        self._members = order[grouped]
        """Set after set, each by id."""
        self._leads = ~repeats[grouped]
        self._latest: tuple[int, HostArray | None, HostArray | None] | None = None

    def mask(self, allowed: HostArray | None, k: int) -> HostArray | None:
        """`allowed`, less every row that has k allowed copies with lower ids."""
        latest = self._latest
        if latest is None or latest[0] != k or latest[1] is not allowed:
            present = (
                np.ones(len(self._members), bool) if allowed is None else allowed[self._members]
            )
            before = np.cumsum(present) - present
            before -= np.maximum.accumulate(np.where(self._leads, before, 0))
            masked = allowed
            if len(surplus := self._members[present & (before >= k)]):
                masked = np.ones(self._count, bool) if allowed is None else allowed.copy()
                masked[surplus] = False
            latest = self._latest = k, allowed, masked
        return latest[2]


def _fingerprints(rows: Array) -> HostArray:
    xp = namespace(rows)
    weights = beside(np.random.default_rng(0).random(rows.shape[1]) + 1, rows)
    return to_host((xp.asarray(rows, dtype=xp.float64) * weights).sum(1))
