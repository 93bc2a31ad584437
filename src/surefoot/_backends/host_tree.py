"""The native core's k-d tree, as the methods of a `TreeStore`."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import surefoot._native as _native
from surefoot._backends.host import HostStore
from surefoot._protocols.metrics import Measure
from surefoot._protocols.pruning import TreeAnswer, TreeRequest
from surefoot._protocols.search import Nearest, Shortcut, Within
from surefoot._util.arrays import HostArray, aligned_empty
from surefoot._util.settings import threads
from surefoot._util.validation import peak_range

_QUERIES_WORTH_SUMMARIES = 32


def tree_bytes(dims: int) -> int:
    """For each row, in a leaf and its share of the nodes."""
    rows = 1 << 20
    return 4 + math.ceil(8 * sum(map(math.prod, _native.tree_shapes(rows, dims))) / rows)


class HostTree(NamedTuple):
    """csrc/pruning/tree.h describes them."""

    leaves: HostArray
    positions: HostArray
    nodes: HostArray

    def stored_rows(self) -> HostArray:
        """In the tree's order, without the mark on zero vectors."""
        marked = self.positions
        return np.maximum(marked, ~marked) if marked.min() < 0 else marked


def build_host_tree(kernel: Any, rows: HostArray, ids: HostArray, measure: Measure) -> HostTree:
    leaves, nodes = (aligned_empty(shape, np.float64) for shape in _native.tree_shapes(*rows.shape))
    tree = HostTree(leaves, np.empty(len(rows), np.int32), nodes)
    _native.build_tree(kernel, measure, tree, rows, ids, threads())
    return tree


@dataclass
class _Summaries:
    allowed: HostArray | None
    groups: HostArray | None
    queries: int = 0
    children: HostArray | None = None


class HostTreeStore(HostStore):
    _summaries: _Summaries | None = None

    def build_tree(self) -> Shortcut | None:
        self.host_tree = build_host_tree(self._kernel, self.rows, self._ids, self.measure)
        self._tree = self._kernel, self.measure, self.host_tree
        dims = self.rows.shape[1]
        search: Shortcut = _native.TreeShortcut(*self._tree, dims, *peak_range(dims)).search
        return search

    def nearest_in_tree(
        self, queries: HostArray, request: TreeRequest, k: int
    ) -> TreeAnswer[Nearest]:
        count, settled = len(queries), np.empty(len(queries), bool)
        nearest = Nearest(np.empty((count, k)), np.empty((count, k), np.int64))
        read = _native.tree_nearest(
            *self._tree,
            queries,
            self._wanted(request, len(queries)),
            settled,
            k,
            *nearest,
            threads(),
        )
        return TreeAnswer(nearest, settled, read)

    def within_tree(
        self, queries: HostArray, request: TreeRequest, room: int
    ) -> TreeAnswer[Within] | None:
        counts, settled = np.empty(len(queries), np.int64), np.empty(len(queries), bool)
        found = _native.tree_within(
            *self._tree,
            queries,
            self._wanted(request, len(queries)),
            settled,
            room,
            counts,
            threads(),
        )
        return found and TreeAnswer(Within(counts, *found[:2]), settled, found[2])

    def _wanted(self, request: TreeRequest, count: int) -> tuple[Any, ...]:
        """With the nodes' summaries, once enough queries have come with its mask and groups.

        Those let a query skip a region that is removed, or that is all of one group.
        """
        if isinstance(request.limits, float):
            request = request._replace(limits=np.full(count, request.limits))
        allowed, groups = request.allowed, request.filter and request.filter.groups
        if allowed is None and groups is None:
            return *request, None
        known = self._summaries
        if known is None or known.allowed is not allowed or known.groups is not groups:
            known = self._summaries = _Summaries(allowed, groups)
        known.queries += count
        if known.children is None and known.queries >= _QUERIES_WORTH_SUMMARIES:
            _, measure, arrays = self._tree
            children = np.empty(arrays.nodes[:, 0].shape, np.int32)
            _native.summarize_tree(
                measure, arrays, self.rows.shape[1], allowed, groups, children, threads()
            )
            known.children = children
        return *request, known.children
