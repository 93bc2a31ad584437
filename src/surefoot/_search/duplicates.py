"""Masks all but the first k copies of each row.

Equal rows tie for every query, and no precision separates them. But ties go to the lowest id, so
only the first k copies of a row can be among anyone's k nearest. A radius search measures only the
first copy, and the others are put into its answer afterwards.
"""

from dataclasses import dataclass

import numpy as np

from surefoot._protocols.search import Within
from surefoot._search.reductions import no_room
from surefoot._util.arrays import Array, HostArray, beside, computable, namespace, to_host

# Of scratch memory. A value is held in float64 twice, and twice more as it was given.
_AMPLE_BYTES, _BYTES_PER_VALUE = 128 << 20, 32


def has_duplicates(sample: HostArray) -> bool:
    """A sample of thousands of rows nearly always shows copies that are many enough to matter."""
    return len({row.tobytes() for row in sample}) < len(sample)


@dataclass(frozen=True)
class Copies:
    """Sets of equal rows. Set i is `ids[starts[i] : starts[i] + sizes[i]]`, in ascending order."""

    ids: HostArray
    starts: HostArray
    """In the order of the sets' first ids."""
    sizes: HostArray

    def restored(self, answer: Within, room: int) -> Within:
        """Each set's first row becomes the whole set. More than `room` pairs are refused."""
        counts, keys, found = answer
        firsts = self.ids[self.starts]
        sets = np.searchsorted(firsts, found).clip(max=len(firsts) - 1)
        is_set = firsts[sets] == found
        if not is_set.any():
            return answer
        sizes = np.where(is_set, self.sizes[sets], 1)
        offsets = np.append(0, np.cumsum(sizes))
        if offsets[-1] > room:
            raise no_room()
        sources = np.where(is_set, self.starts[sets], len(self.ids) + np.arange(len(found)))
        places = np.repeat(sources - offsets[:-1], sizes)
        places += np.arange(len(places))
        ids = np.append(self.ids, found)[places]

        # Where a set ties with other rows, their ids interleave.
        ends = np.cumsum(counts)
        differs = np.append(True, keys[1:] != keys[:-1])
        differs[ends[ends < len(keys)]] = True
        runs = np.cumsum(differs)
        mixed = np.isin(runs, runs[:-1][is_set[:-1] & ~differs[1:]])
        if mixed.any():
            at = np.flatnonzero(np.repeat(mixed, sizes))
            ids[at] = ids[at][np.lexsort((ids[at], np.repeat(runs[mixed], sizes[mixed])))]
        return Within(np.diff(offsets[ends], prepend=0), np.repeat(keys, sizes), ids)


class Duplicates:
    """The sets of equal rows in a matrix. Rows of different `groups` do not count as equal."""

    def __init__(
        self,
        rows: Array,
        ids: HostArray | range,
        workspace: int | None,
        groups: HostArray | None = None,
    ) -> None:
        self._count, self._ids = len(rows), ids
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
        self._latest_copies: tuple[HostArray | None, Copies] | None = None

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

    def copies(self, allowed: HostArray | None) -> Copies:
        """Of the allowed rows."""
        latest = self._latest_copies
        if latest is None or latest[0] is not allowed:
            present = slice(None) if allowed is None else allowed[self._members]
            members, sets = self._members[present], np.cumsum(self._leads)[present]
            given = self._ids
            ids = members + given.start if isinstance(given, range) else given[members]
            _, starts, sizes = np.unique(sets, return_index=True, return_counts=True)
            order = np.argsort(ids[starts])
            latest = self._latest_copies = allowed, Copies(ids, starts[order], sizes[order])
        return latest[1]


def _fingerprints(rows: Array) -> HostArray:
    xp = namespace(rows)
    weights = beside(np.random.default_rng(0).random(rows.shape[1]) + 1, rows)
    return to_host((xp.asarray(rows, dtype=xp.float64) * weights).sum(1))
