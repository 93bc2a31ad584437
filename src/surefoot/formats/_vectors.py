"""What every reader returns."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Vectors:
    """The vectors in a file, and what the file says about them.

    Attributes:
        rows: One vector a row, in the file's own dtype (float64 for text). It may be a read-only
            memory map.
        ids: Each row's integer id, or None where rows simply count from 0. After rows were
            skipped, these are the numbers that the remaining rows had in the file.
        labels: Each row's word, or its cell in the id column, as text; or None.
        columns: The names of the columns that `rows` came from, where the file has names.
        metric: The metric that the file names, as `surefoot.Index` spells it; or None.
        skipped: The numbers, from 0, of the file's rows that `skip_incomplete` left out.
        notes: For people: what was used, left out or assumed. The wording may change.
        groups: Each row's group, if the file is a saved index that has them; or None.
    """

    rows: NDArray[Any]
    ids: NDArray[np.int64] | None = None
    labels: tuple[str, ...] | None = field(default=None, repr=False)
    columns: tuple[str, ...] | None = None
    metric: str | None = None
    skipped: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    notes: tuple[str, ...] = ()
    groups: NDArray[np.int64] | None = field(default=None, repr=False)
    _next_id: int = field(default=0, repr=False)
