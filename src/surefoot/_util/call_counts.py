"""Counts where a patch has sent another library's searches."""

from collections import Counter
from dataclasses import dataclass, field
from typing import ClassVar, Generic, TypeVar

from surefoot._util.locks import Lock


@dataclass(frozen=True)
class CallSummary:
    """Numbers of calls. Print it for a table."""

    library: ClassVar[str]
    """The one that is patched."""
    served: Counter[str] = field(default_factory=Counter)
    """By the device that did them."""
    declined: Counter[str] = field(default_factory=Counter)
    """By the reason for leaving them to the library."""

    def __str__(self) -> str:
        served, declined = self.served.total(), self.declined.total()
        lines = [f"surefoot did {served:,} of {served + declined:,} neighbour searches"]
        lines += [f"{n:9,} on {device}" for device, n in self.served.most_common()]
        lines += [f"{n:9,} by {self.library}: {why}" for why, n in self.declined.most_common()]
        return "\n".join(lines)


_S = TypeVar("_S", bound=CallSummary)


class CallCounts(Generic[_S]):
    """A running total, for any number of threads."""

    def __init__(self, kind: type[_S]) -> None:
        self._total = kind()
        self._lock = Lock()

    def summary(self) -> _S:
        with self._lock:
            return type(self._total)(self._total.served.copy(), self._total.declined.copy())

    def count_served(self, device: str) -> None:
        with self._lock:
            self._total.served[device] += 1

    def count_declined(self, reason: str) -> None:
        with self._lock:
            self._total.declined[reason] += 1

    def add(self, other: _S) -> None:
        with self._lock:
            self._total.served.update(other.served)
            self._total.declined.update(other.declined)

    def reset(self) -> None:
        with self._lock:
            self._total = type(self._total)()
