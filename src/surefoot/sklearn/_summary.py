"""The log, and the count of where the patch has sent searches."""

import logging

from surefoot._util.call_counts import CallCounts, CallSummary

log = logging.getLogger("surefoot.sklearn")


class Summary(CallSummary):
    """Numbers of calls, in `served` and `declined`. Print it for a table."""

    library = "scikit-learn"


_counts = CallCounts(Summary)
count_served, count_declined = _counts.count_served, _counts.count_declined
add, reset = _counts.add, _counts.reset


def summary() -> Summary:
    """Where searches have run since the patch was applied, those in joblib's workers included.

    The counts last after `unpatch`, until the patch is applied again.
    """
    return _counts.summary()
