"""The formula on the lists of `_backends/sparse.py`."""

import torch
import triton
import triton.language as tl

from surefoot._backends.sparse import SparseCopy
from surefoot._backends.triton import transfer
from surefoot._backends.triton.card import Card, cdiv
from surefoot._backends.triton.formula import keys_of, with_terms
from surefoot._backends.triton.launcher import EXACT
from surefoot._protocols.metrics import Measure
from surefoot._util.arrays import HostArray

_ROWS = 32
_NO_COLUMN = tl.constexpr(2**31 - 1)


@triton.jit(do_not_specialize=["query_count", "count"])
def compare_sparse(
    queries: tl.tensor,
    matrix: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    query_count: tl.tensor,
    count: tl.tensor,
    MEASURE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """As `rerank.compare`. Each lane merges the query's and a row's lists of one partial sum."""
    me = tl.program_id(0) % query_count
    at = tl.program_id(0) // query_count * ROWS + tl.arange(0, ROWS)
    row = tl.load(rows + at, at < count, 0)
    mine = queries + me * 8 + tl.zeros((ROWS, 1), tl.int32) + tl.arange(0, 8)[None, :]
    theirs = matrix + row[:, None] * 8 + tl.arange(0, 8)[None, :]
    i, i_end, j, j_end = tl.load(mine), tl.load(mine + 1), tl.load(theirs), tl.load(theirs + 1)
    zero = (tl.sum(i_end - i, 1) == 0) | (tl.sum(j_end - j, 1) == 0)
    partial = tl.zeros((ROWS, 8), tl.float64)
    for _ in range(tl.max(i_end - i + j_end - j)):
        q_column = tl.load(queries + 4 * i, i < i_end, _NO_COLUMN)
        x_column = tl.load(matrix + 4 * j, j < j_end, _NO_COLUMN)
        in_query = (q_column <= x_column) & (i < i_end)
        in_row = (x_column <= q_column) & (j < j_end)
        q = tl.load(queries.to(tl.pointer_type(tl.float64)) + 2 * i + 1, in_query, 0.0)
        x = tl.load(matrix.to(tl.pointer_type(tl.float64)) + 2 * j + 1, in_row, 0.0)
        partial = with_terms(partial, q, x, MEASURE)
        i += in_query.to(tl.int32)
        j += in_row.to(tl.int32)
    tl.store(out + me.to(tl.int64) * count + at, keys_of(partial, zero, MEASURE, ROWS), at < count)


class SparseFormula:
    """For one store. Use it under `Card.in_use`."""

    def __init__(self, card: Card, rows: torch.Tensor, measure: Measure) -> None:
        def upload(lists: HostArray) -> torch.Tensor:
            own = transfer.upload(lists, card.device)
            transfer.wait(card.device)  # the next search may be on another stream
            return own

        self._card, self._measure = card, int(measure)
        self.copy = SparseCopy(rows, measure, upload)

    def keys(self, queries: torch.Tensor, rows: torch.Tensor) -> torch.Tensor | None:
        """[query][row], for the rows at these positions. None unless all are sparse."""
        if not (lists := self.copy.beside(queries)):
            return None
        keys = self._card.empty(len(queries), len(rows), dtype=torch.float64)
        compare_sparse[(len(queries) * cdiv(len(rows), _ROWS),)](
            *(transfer.upload(lists[1], self._card.device), lists[0], rows, keys, *keys.shape),
            MEASURE=self._measure,
            ROWS=_ROWS,
            **EXACT,
        )
        return keys
