"""Counts how a search went, for its report."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Tally:
    settled: Counter[str] = field(default_factory=Counter)
    """Queries by the precision that proved their answer."""
    retried: int = 0
    """Queries that their first try did not settle."""
    faults: int = 0
    """Batches that the device got wrong, and that were done again."""

    def add(self, other: "Tally") -> None:
        self.settled.update(other.settled)
        self.retried += other.retried
        self.faults += other.faults

    @property
    def precision(self) -> str:
        return max(self.settled, key=self.settled.__getitem__, default="float64")
