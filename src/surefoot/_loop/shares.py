"""Splits a batch among devices by their speed."""

import statistics
from collections.abc import Sequence

import numpy as np

# Each new size of share is another compilation. So speeds are judged on this many steps, then on
# twice as many each time, and shares change only for a gain that repays it.
_FIRST_LOOK, _LONGEST_LOOK = 8, 512
_WORTHWHILE = 0.85
# A batch norm refuses a single row, and a variance over one is NaN.
_LEAST_ROWS = 2


class Shares:
    """A device's time is taken as proportional to its rows. Fixed costs make that untrue, but
    repeating the correction still leads to the split at which all devices finish together.
    """

    def __init__(self, members: Sequence[str]) -> None:
        self._weights = dict.fromkeys(members, 1.0)
        self._rates: dict[str, list[float]] = {member: [] for member in members}
        self._look = _FIRST_LOOK

    def drop(self, member: str) -> None:
        del self._weights[member], self._rates[member]

    def split(self, rows: int) -> dict[str, int]:
        """Everyone has some if there are enough, so that their speed stays known."""
        least = min(_LEAST_ROWS, rows)
        members = sorted(self._weights, key=self._weights.__getitem__, reverse=True)
        members = members[: rows // least]
        weights = np.array([self._weights[member] for member in members])
        ideal = weights / weights.sum() * rows
        counts = np.maximum(least, ideal.astype(int))
        while excess := counts.sum() - rows:
            gaps = counts - ideal
            if excess > 0:
                counts[np.argmax(np.where(counts > least, gaps, -np.inf))] -= 1
            else:
                counts[np.argmin(gaps)] += 1
        shares = dict(zip(members, counts.tolist(), strict=True))
        return {member: shares[member] for member in self._weights if member in shares}

    def observe(self, member: str, rows: int, seconds: float) -> None:
        self._rates[member] = [*self._rates[member][-_LONGEST_LOOK:], rows / max(seconds, 1e-9)]

    def reconsider(self, rows: int) -> None:
        """Call it between steps."""
        if any(len(rates) < self._look for rates in self._rates.values()):
            return
        speeds = {member: statistics.median(rates) for member, rates in self._rates.items()}
        self._rates = {member: [] for member in speeds}
        self._look = min(2 * self._look, _LONGEST_LOOK)

        def slowest() -> float:
            return max(count / speeds[member] for member, count in self.split(rows).items())

        before, weights = slowest(), self._weights
        self._weights = speeds
        if slowest() > _WORTHWHILE * before:
            self._weights = weights
