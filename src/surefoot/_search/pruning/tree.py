"""When a segment builds its k-d tree, and how far a query may go in it."""

from surefoot._protocols.pruning import TreeStore
from surefoot._protocols.search import Shortcut
from surefoot._search.budget import MemoryBudget
from surefoot._search.pruning.costs import MEMORY_BOUND_QUERIES
from surefoot._util.locks import Lock

# Up to here a tree is built as quickly as a scan's copy, and so takes its place. In more dimensions
# it takes as long as so many queries' scans (Zen 5, 1M x 8).
_FIRST_TREE_DIMS, _QUERIES_WORTH_A_TREE = 4, 1024
# So many are worth a tree even if some rows must then stream, which small calls would not repay.
_QUERIES_WORTH_STREAMING, _SMALL_CALL = 8 * _QUERIES_WORTH_A_TREE, 64
# A query that reads more of the rows than this, and finds nothing in them, is better scanned.
_SHARE_IN_VAIN, _FEWEST_ROWS_IN_VAIN = 1 / 8, 1 << 14


class Tree:
    """Thread-safe."""

    def __init__(self, store: TreeStore, budget: MemoryBudget | None) -> None:
        self._store, self._budget, self._lock = store, budget, Lock()
        self._queries, self._in_large_calls, self._built = 0, 0, False
        self.most_rows = max(_FEWEST_ROWS_IN_VAIN, int(store.rows.shape[0] * _SHARE_IN_VAIN))

    @property
    def comes_first(self) -> bool:
        """Whether to build it in place of the scan's copy. A budget has room once it was asked."""
        if self._budget:
            return self._budget.spare >= self._budget.footprint.tree
        return bool(self._store.rows.shape[1] <= _FIRST_TREE_DIMS)

    def build(self) -> Shortcut | None:
        shortcut, self._built = self._store.build_tree(), True
        return shortcut

    def is_ready(self, count: int) -> bool:
        """Counts a call of so many queries, and builds the tree once enough have come."""
        if not self._built:
            with self._lock:
                self._queries += max(count, MEMORY_BOUND_QUERIES)
                self._in_large_calls += count if count > _SMALL_CALL else 0
                if not self._built and self._queries >= _QUERIES_WORTH_A_TREE and self._has_room():
                    self.build()
        return self._built

    def _has_room(self) -> bool:
        rows, budget = len(self._store.rows), self._budget
        return not budget or budget.admits_tree(
            rows, self._in_large_calls >= _QUERIES_WORTH_STREAMING
        )
