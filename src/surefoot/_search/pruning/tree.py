"""When a segment builds its k-d tree, and how far a query may go in it."""

from surefoot._protocols.pruning import TreeStore
from surefoot._protocols.search import Shortcut
from surefoot._search.pruning.costs import MEMORY_BOUND_QUERIES
from surefoot._util.locks import Lock

FIRST_TREE_DIMS = 4
"""Up to here a tree is built as quickly as a scan's copy, and so takes its place."""
# In more dimensions it takes as long as so many queries' scans (Zen 5, 1M x 8).
_QUERIES_WORTH_A_TREE = 1024
# A query that reads more of the rows than this, and finds nothing in them, is better scanned.
_SHARE_IN_VAIN, _FEWEST_ROWS_IN_VAIN = 1 / 8, 1 << 14


class Tree:
    """Thread-safe."""

    def __init__(self, store: TreeStore) -> None:
        self._store, self._lock = store, Lock()
        self._queries, self._built = 0, False
        self.most_rows = max(_FEWEST_ROWS_IN_VAIN, int(store.rows.shape[0] * _SHARE_IN_VAIN))

    def build(self) -> Shortcut | None:
        shortcut, self._built = self._store.build_tree(), True
        return shortcut

    def is_ready(self, count: int) -> bool:
        """Counts a call of so many queries, and builds the tree once enough have come."""
        if not self._built:
            with self._lock:
                self._queries += max(count, MEMORY_BOUND_QUERIES)
                if not self._built and self._queries >= _QUERIES_WORTH_A_TREE:
                    self.build()
        return self._built
