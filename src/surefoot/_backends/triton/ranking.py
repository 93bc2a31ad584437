"""The float64 half of a GPU store: exact keys, and the selection by (key, id)."""

import sys
from typing import NamedTuple

import numpy as np
import torch

from surefoot._backends.ranges import RangeSearch, joined_rows
from surefoot._backends.triton import transfer, tuning
from surefoot._backends.triton.card import Card, cdiv
from surefoot._backends.triton.joined import Queries, parts_of
from surefoot._backends.triton.launcher import EXACT, Launcher
from surefoot._backends.triton.recording import Scratch
from surefoot._backends.triton.rerank import compare, rerank, rerank_blocks
from surefoot._backends.triton.small_ranges import SmallRanges
from surefoot._backends.triton.sort import sort_lists
from surefoot._backends.triton.sort_short import LONGEST_COUNTED, sort_short
from surefoot._backends.triton.sparse import SparseFormula
from surefoot._protocols.batches import Settled
from surefoot._protocols.metrics import Measure
from surefoot._protocols.search import Certificate, Nearest, Prepared, Ranges, Shortlist, Within
from surefoot._util.arrays import HostArray, join, sort_pairs, to_host

# From this share of the rows on, sorting them all is quicker than selecting first.
_SHARE_TO_SORT = 1 / 32
# Selecting from a block of keys takes about this much for each.
_BYTES_PER_KEY, _MOST_KEYS = 48, 1 << 26
# A range's pair is listed, sorted and kept, and its row is uploaded.
_BYTES_PER_PAIR = 96
_COMPARED_ROWS = 128
# A thread that has slept wakes late and then runs slowly for a while, which cost 10,000 queries on
# 700,000 x 384 over 0.5 of their 8.3 ms (H200). So a wait of up to some tens of milliseconds spins.
_SLEEP_FROM_WORK = 2e13


class Lists(NamedTuple):
    """Each query's re-ranked rows, in no order."""

    listed: Nearest
    counts: torch.Tensor
    certificate: torch.Tensor
    """As `rerank` describes it."""
    bucketed: bool = False
    """Whether `sort_lists` has had its turn."""


class Ranking(RangeSearch):
    def __init__(
        self, card: Card, rows: torch.Tensor, ids: HostArray | range, measure: Measure
    ) -> None:
        self.card = card
        self.rows = rows
        self.count, self._values = len(rows), rows.numel()
        self.launch = Launcher()
        self.scratch = Scratch(card, self.launch)
        self.measure = int(measure)
        self._small_ranges = SmallRanges(card)
        self._sparse = SparseFormula(card, rows, measure)
        self.confined, self._cap = False, 1 << 62
        self._ids_ascend = isinstance(ids, range) or bool((ids[1:] > ids[:-1]).all())
        self._ids = (
            torch.arange(ids.start, ids.stop, device=card.device)
            if isinstance(ids, range)
            else transfer.upload(ids, card.device)
        )
        transfer.wait(card.device)  # the next search may be on another stream

    def confine(self, workspace: int) -> None:
        self.confined, self._cap = True, workspace
        self._sparse.copy.is_possible = False

    def workspace(self, wanted: int) -> int:
        """How many of the `wanted` bytes a call may take."""
        return self.card.workspace(min(wanted, self._cap))

    def rerank_nearest(
        self, prepared: Prepared, shortlist: Shortlist, k: int
    ) -> tuple[Nearest, Certificate]:
        with self.card.in_use():
            nearest = _pairs(self.scratch, prepared.queries.shape[0], k)
            lists = self._queue_nearest(self.scratch, prepared, shortlist, nearest)
            return nearest, self._finish_rerank(lists, nearest)

    def _queue_nearest(
        self, scratch: Scratch, prepared: Prepared, shortlist: Shortlist, nearest: Nearest
    ) -> Lists:
        """Fill `nearest`, but for any lists that are left to `_finish_rerank`, without waiting."""
        (count, dims), k = prepared.queries.shape, nearest.keys.shape[1]
        shape = tuning.rerank_shape(count, dims, k, shortlist.capacity, self.card.processors)
        return self._queue_rerank(
            scratch, prepared.queries, prepared.terms, shortlist, nearest, shape
        )

    def _rerank(
        self,
        queries: Queries,
        terms: torch.Tensor,
        shortlist: Shortlist,
        k: int,
        shape: tuning.RerankShape,
    ) -> tuple[Nearest, Certificate]:
        nearest = _pairs(self.scratch, queries.shape[0], k)
        lists = self._queue_rerank(self.scratch, queries, terms, shortlist, nearest, shape)
        return nearest, self._finish_rerank(lists, nearest)

    def _queue_rerank(
        self,
        scratch: Scratch,
        queries: Queries,
        terms: torch.Tensor,
        shortlist: Shortlist,
        nearest: Nearest,
        shape: tuning.RerankShape,
    ) -> Lists:
        (count, dims), k = queries.shape, nearest.keys.shape[1]
        capacity = max(k, shortlist.capacity)
        longest = LONGEST_COUNTED if shape.counted else None
        listed, counts = _pairs(scratch, count, capacity), shortlist.counts
        certificate = scratch.empty(6 + shape.slices, count, dtype=torch.float64)
        blocks = {"QUERIES": shape.queries} if shape.queries > 1 else {}
        scratch.launch(
            rerank_blocks if blocks else rerank,
            (cdiv(count, shape.queries), shape.slices),
            *(*parts_of(queries), self.rows, self._ids, *shortlist[:5], terms, *listed, *nearest),
            *(certificate, dims, self.rows.stride(0), capacity, k, count if blocks else longest),
            MEASURE=self.measure,
            ROWS=shape.rows,
            UNROLLED=shape.unrolled,
            **blocks,
            num_warps=shape.warps,
            num_stages=1,
            **EXACT,
        )
        lists = Lists(listed, counts, certificate)
        if not shape.counted:
            return self._queue_sort(scratch, lists, nearest, shape.sorted_width)
        if k > LONGEST_COUNTED:
            sort_lists(scratch, listed, counts, LONGEST_COUNTED + 1, nearest, certificate[4:6])
        return lists._replace(bucketed=k > LONGEST_COUNTED)

    def _queue_sort(self, scratch: Scratch, lists: Lists, nearest: Nearest, width: int) -> Lists:
        """By `sort_short` at this width, or if it is 0 by `sort_lists`."""
        listed, counts, certificate, _ = lists
        (count, capacity), k = listed.keys.shape, nearest.keys.shape[1]
        if not width:
            sort_lists(scratch, listed, counts, 0, nearest, certificate[4:6])
            return lists._replace(bucketed=True)
        scratch.launch(
            sort_short,
            (count,),
            *(*listed, counts, scratch.empty(count, width, dtype=torch.int32), *nearest),
            *(certificate, capacity, listed.ids.stride(0), k, LONGEST_COUNTED),
            **tuning.sort_options(width, count, self.card.processors),
            **EXACT,
        )
        return lists

    def _finish_rerank(self, lists: Lists, nearest: Nearest) -> Certificate:
        """Waits, and sorts the lists that the certificate shows unsorted."""
        listed, counts, certificate, bucketed = lists
        self._sleep_if_long(len(counts))
        host = transfer.download(certificate)
        if host[5].any() and not bucketed:
            sort_lists(self.scratch, listed, counts, LONGEST_COUNTED + 1, nearest, certificate[4:6])
            host = transfer.download(certificate)
        self._sort_the_rest(listed, nearest, host[4:6])
        lowest = host[6] if len(host) == 7 else host[6:].min(axis=0)
        return Certificate(host[3], host[:3], host[4], lowest)

    def rerank_within(
        self, prepared: Prepared, shortlist: Shortlist, limit: float
    ) -> tuple[Within, Certificate]:
        with self.card.in_use():
            counts = shortlist.counts
            longest, listed = torch.stack([counts.max(), counts.sum()]).tolist()
            shape = tuning.rerank_shape_for(len(counts), longest, listed, self.card.processors)
            arguments = prepared.queries, prepared.terms, shortlist, longest or 1, shape
            nearest, certificate = self._rerank(*arguments)
            certificate.bounds[:] = limit
            return _up_to(*nearest, limit), certificate

    def formula_beats_scans(self, queries: torch.Tensor) -> bool:
        with self.card.in_use():
            return self._sparse.copy.beats_scans(queries)

    def compare_nearest(self, queries: torch.Tensor, allowed: HostArray | None, k: int) -> Nearest:
        with self.card.in_use():
            rows = self._by_id(allowed)
            max_keys = self.workspace(_BYTES_PER_KEY * _MOST_KEYS) // _BYTES_PER_KEY
            if max(LONGEST_COUNTED, _SHARE_TO_SORT * len(rows)) < k and len(rows) <= max_keys:
                blocks = queries.split(max_keys // len(rows))
                answers = [self._first_of_all(block, rows, k) for block in blocks]
            else:
                step = min(len(rows), max(k, max_keys // 64))
                blocks = queries.split(max(1, max_keys // (step + k)))
                answers = [self._best(block, rows.split(step), k) for block in blocks]
            return Nearest(*map(join, zip(*answers, strict=True)))

    def compare_within(
        self, queries: torch.Tensor, allowed: HostArray | None, limit: float
    ) -> Within:
        with self.card.in_use():
            rows = self._by_id(allowed)
            max_keys = self.workspace(_BYTES_PER_KEY * len(queries) * len(rows)) // _BYTES_PER_KEY
            answers = []
            for block in queries.split(max(1, max_keys // len(rows))):
                keys, order = self._keys(block, rows).sort(dim=1, stable=True)
                answers.append(_up_to(keys, self._ids[rows][order], limit))
                del keys, order
            return Within(*(np.concatenate(column) for column in zip(*answers, strict=True)))

    def nearest_in_ranges(self, queries: torch.Tensor, ranges: Ranges, k: int) -> Nearest:
        with self.card.in_use():
            return super().nearest_in_ranges(queries, ranges, k)

    def within_ranges(self, queries: torch.Tensor, ranges: Ranges, limit: float) -> Within:
        with self.card.in_use():
            return super().within_ranges(queries, ranges, limit)

    def _narrowed(self, queries: torch.Tensor, ranges: Ranges, k: int) -> Settled | None:
        stored = (self.rows, self._ids, Measure(self.measure))
        return self._small_ranges.in_ranges(*stored, queries, ranges, k, self._cap)

    def _room_for(self, ranges: Ranges, k: int) -> tuple[int, int]:
        wanted = min(_MOST_KEYS, len(ranges.counts) * (int(ranges.counts.max(initial=0)) + 2))
        return max(1, self.workspace(_BYTES_PER_PAIR * wanted) // _BYTES_PER_PAIR), 2

    def _sorted_within(
        self, queries: torch.Tensor, part: Ranges, longest: int, limit: float
    ) -> Within:
        return _up_to(*self._sorted_nearest(queries, part, longest), limit)

    def _sorted_nearest(self, queries: torch.Tensor, ranges: Ranges, k: int) -> Nearest:
        """By the re-rank, whose certificate is not wanted."""
        count, longest = len(queries), int(ranges.counts.max())
        starts, counts, rows = (transfer.upload(x, self.card.device) for x in joined_rows(ranges))
        bounds = rows.new_zeros(max(len(rows), count), dtype=torch.float32)
        terms = rows.new_zeros((3, count), dtype=torch.float64)
        shortlist = Shortlist(starts, counts, rows, bounds, bounds, longest)
        listed = int(ranges.counts.sum())
        shape = tuning.rerank_shape_for(count, longest, listed, self.card.processors)
        return self._rerank(queries, terms, shortlist, k, shape)[0]

    def _sleep_if_long(self, queries: int) -> None:
        if queries * self._values > _SLEEP_FROM_WORK:
            transfer.wait(self.card.device)

    def _sort_the_rest(self, listed: Nearest, nearest: Nearest, status: HostArray) -> None:
        """Sort the lists that `sort_lists` left unsorted, and put their k-th keys in `status`."""
        (bounds, lengths), k = status, nearest.keys.shape[1]
        if not len(chosen := lengths.nonzero()[0]):
            return
        width = max(k, int(lengths.max()))
        where, counts = transfer.upload(np.stack([chosen, lengths[chosen]]), self.card.device, int)
        unused = torch.arange(width, device=self.card.device) >= counts[:, None]
        keys, ids = sort_pairs(
            listed.keys[where, :width].masked_fill_(unused, np.inf),
            listed.ids[where, :width].masked_fill_(unused, -1),
        )
        nearest.keys[where], nearest.ids[where] = keys[:, :k], ids[:, :k]
        bounds[chosen] = to_host(keys[:, k - 1])

    def _first_of_all(self, queries: torch.Tensor, rows: torch.Tensor, k: int) -> Nearest:
        count = len(queries)
        listed = Nearest(self._keys(queries, rows), self._ids[rows].expand(count, -1))
        nearest, status = (
            _pairs(self.scratch, count, k),
            self.card.empty(2, count, dtype=torch.float64),
        )
        sort_lists(self.scratch, listed, rows.new_full((count,), len(rows)), 0, nearest, status)
        self._sort_the_rest(listed, nearest, to_host(status))
        return nearest

    def _by_id(self, allowed: HostArray | None) -> torch.Tensor:
        """The allowed rows in the order of their ids, so that a stable sort settles ties."""
        if allowed is None:
            rows = torch.arange(len(self.rows), device=self.card.device)
        else:
            rows = transfer.upload(np.flatnonzero(allowed), self.card.device)
        return rows if self._ids_ascend else rows[self._ids[rows].argsort()]

    def _keys(self, queries: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        if (keys := self._sparse.keys(queries, rows)) is not None:
            return keys
        keys = self.card.empty(len(queries), len(rows), dtype=torch.float64)
        compare[(len(queries) * cdiv(len(rows), _COMPARED_ROWS),)](
            *(queries, self.rows, rows, keys, queries.shape[1]),
            *(queries.stride(0), self.rows.stride(0), len(queries), len(rows)),
            MEASURE=self.measure,
            ROWS=_COMPARED_ROWS,
            **EXACT,
        )
        return keys

    def _best(self, queries: torch.Tensor, chunks: tuple[torch.Tensor, ...], k: int) -> Nearest:
        """Every array here stays in the order of ids until the last sort."""
        keys, ids = _pairs(self.scratch, len(queries), 0)
        for rows in chunks:
            new_keys, new_ids = _lowest(self._keys(queries, rows), self._ids[rows][None], k)
            keys, ids = _lowest(torch.cat([keys, new_keys], 1), torch.cat([ids, new_ids], 1), k)
        keys, order = keys.sort(dim=1, stable=True)
        return Nearest(keys, ids.gather(1, order))


def _pairs(scratch: Scratch, count: int, width: int) -> Nearest:
    keys = scratch.empty(count, width, dtype=torch.float64)
    return Nearest(keys, scratch.empty(count, width, dtype=torch.int64))


def _lowest(keys: torch.Tensor, ids: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's k lowest keys, the leftmost of any that tie, in their present order."""
    ids = ids.expand_as(keys)
    if keys.shape[1] <= k:
        return keys, ids
    last = keys.topk(k, dim=1, largest=False, sorted=False).values.amax(1, keepdim=True)
    below, tied = keys < last, keys == last
    kept = below | (tied & (tied.cumsum(1, dtype=torch.int32) <= k - below.sum(1, keepdim=True)))
    columns = kept.nonzero()[:, 1].view(-1, k)
    return keys.gather(1, columns), ids.gather(1, columns)


def _up_to(keys: torch.Tensor, ids: torch.Tensor, limit: float) -> Within:
    kept = keys <= min(limit, sys.float_info.max)  # never the padding
    places = kept.ravel().nonzero()[:, 0]
    return Within(to_host(kept.sum(1)), *(transfer.download(x.take(places)) for x in (keys, ids)))
