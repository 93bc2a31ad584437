"""Counts how a search went, for its report."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass
class Stats:
    settled: dict[str, int] = field(default_factory=dict)
    """Queries by the precision that certified their answer."""
    retried: int = 0
    """Queries that their first try did not settle."""
    faults: int = 0
    """Batches that the device got wrong, and that were done again."""
    pairs: dict[str, int] = field(default_factory=dict)
    """Rows times queries on each device, where they were sharded or under a memory limit."""
    streamed: int = 0
    """Those of the pairs whose rows did not stay on their device."""
    on_host: int = 0
    """Queries that a GPU's segments left to the CPU's scan."""
    fallbacks: tuple[str, ...] = ()
    """The scans that did not compile, in words."""
    considered: int = 0
    """Rows times queries, counted by the segments that may skip some."""
    skipped: int = 0
    """Those that were not read. A row of which only a prefix was read counts in part."""

    @classmethod
    def total(cls, parts: Iterable["Stats"]) -> "Stats":
        stats = cls()
        for part in parts:
            stats.add(part)
        return stats

    def add(self, other: "Stats") -> None:
        self.retried += other.retried
        self.faults += other.faults
        self.streamed += other.streamed
        self.on_host += other.on_host
        self.considered += other.considered
        self.skipped += other.skipped
        for mine, theirs in ((self.settled, other.settled), (self.pairs, other.pairs)):
            for name, count in theirs.items():
                mine[name] = mine.get(name, 0) + count
        if other.fallbacks:
            self.fallbacks = tuple(dict.fromkeys(self.fallbacks + other.fallbacks))

    @property
    def precision(self) -> str:
        return max(self.settled, key=self.settled.__getitem__, default="float64")

    @property
    def scanned(self) -> float:
        return 1 - self.skipped / self.considered if self.considered else 1.0

    def notes(self) -> list[str]:
        """For a report's reason."""
        share = self.streamed and self.streamed / sum(self.pairs.values())
        notes = [f"{share:.0%} of the rows streamed"] if share else []
        return notes + ["few rows were searched on the host, which is quicker"] * bool(self.on_host)
