"""What the patch in force asks of a search, and the count of where searches ran."""

from dataclasses import dataclass

from surefoot._util.call_counts import CallCounts, CallSummary
from surefoot._util.failures import warn
from surefoot._util.settings import setting


class Summary(CallSummary):
    """Numbers of calls, in `served` and `declined`. Print it for a table."""

    library = "FAISS"


@dataclass(frozen=True, eq=False)
class Options:
    device: str


patches: list[Options] = []
"""The last is in force."""
counts = CallCounts(Summary)


def summary() -> Summary:
    """Where this process's searches have run since the patch was applied.

    The counts last after `unpatch`, until the patch is applied again.
    """
    return counts.summary()


def chosen_device(device: str) -> str:
    """The patch's device takes the place of "auto"."""
    last = patches[-1:]  # One read, as another thread may be unpatching.
    return last[0].device if last and device == "auto" else device


def count_served(device: str) -> None:
    if patches:
        counts.count_served(device)


def count_declined(reason: str) -> None:
    """It warns if the user has named a device."""
    counts.count_declined(reason)
    device = chosen_device("auto")
    if device == "auto":
        device = setting("device") or "auto"
    if device != "auto":
        warn(f"this search runs in FAISS, not in surefoot on {device}, as {reason}")
