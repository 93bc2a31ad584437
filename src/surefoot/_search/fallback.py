"""What happens when a device cannot compile a scan: the next one takes its queries.

Each failure is warned of once, and named in the report of every search that it affects. It is an
error only when no scan is left, as the caller may then prefer another device.
"""

import weakref
from collections.abc import Sequence

from surefoot._protocols.backend import CompileError, SearchBackend
from surefoot._protocols.bounds import Precision
from surefoot._protocols.metrics import Measure
from surefoot._protocols.search import Limits, Scan
from surefoot._util.failures import warn

# Shared by a backend's segments, so that a new one does not pack rows for a scan that cannot run.
_Reasons = dict[Precision, str]
_known: weakref.WeakKeyDictionary[SearchBackend, dict[tuple[Measure, int], _Reasons]]
_known = weakref.WeakKeyDictionary()


class Fallbacks:
    """Which of a segment's scans compile, as far as is known."""

    def __init__(
        self,
        backend: SearchBackend,
        measure: Measure,
        dims: int,
        limits: Limits,
        scans: Sequence[Scan],
    ) -> None:
        """`scans` are those of the backend's that suit the segment's size."""
        self._scans = scans
        self._offered = {scan.precision for scan in limits.scans}
        self._reasons = _known.setdefault(backend, {}).setdefault((measure, dims), {})
        for precision, reason in limits.uncompiled if scans else ():
            self._note(precision, reason)

    def scans(self, among: Sequence[Scan] = ()) -> list[Scan]:
        """Those that are left, cheapest first. They are the segment's, unless others are given."""
        return [scan for scan in among or self._scans if scan.precision not in self._reasons]

    def notes(self) -> tuple[str, ...]:
        """For a report."""
        noted = self._reasons and self._scans
        return tuple(map(_describe, self._reasons.copy().items())) if noted else ()

    def drop(self, precision: Precision, error: CompileError) -> None:
        """Raises the error if that was the backend's last scan."""
        if self._offered <= {precision, *self._reasons}:
            # The cause may lie in this call's sizes, so the next call starts afresh.
            for offered in self._offered:
                self._reasons.pop(offered, None)
            raise error
        self._note(precision, str(error))

    def _note(self, precision: Precision, reason: str) -> None:
        if precision not in self._reasons:
            self._reasons[precision] = reason
            note = _describe((precision, reason))
            warn(f"{note}; searches stay exact, but may be slower")


def _describe(failure: tuple[Precision, str]) -> str:
    return "the {} scan is not used, as {}".format(*failure)
