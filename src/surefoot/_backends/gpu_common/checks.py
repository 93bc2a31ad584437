"""The host's integrity checks on what the kernels report, before it accepts a shortlist.

Every record that one kernel hands to the next has a checksum, or a *tag*: a hash of its contents,
its position and a nonce. Each kernel verifies what it reads, and the host verifies the last.
docs/wgpu.md says what that catches and what it can miss.
"""

from typing import Any

import numpy as np

from surefoot._errors import DeviceFaultError
from surefoot._util.arrays import HostArray

# NumPy combines an array with another sooner than with a scalar.
_FACTOR, _TERM, _SHIFT = (np.array(each, np.uint32) for each in (0x9E3779B1, 0x7F4A7C15, 15))


def _record(fields: str) -> np.dtype[Any]:
    return np.dtype([(name, np.uint32) for name in fields.split()])


GROUP_REPORT = _record("count threshold groups answer query runs mismatch tag")
"""From `list_groups`, for each slot."""
ROW_REPORT = _record("count threshold groups verified start written checksum tag")
"""From `list_rows`, for each re-scan task."""


def fold(digest: HostArray, *words: HostArray) -> HostArray:
    """Mix uint32 words into a digest, one after another. A change in any one changes it."""
    for word in words:
        mixed = (digest ^ word) * _FACTOR + _TERM
        digest = mixed ^ (mixed >> _SHIFT)
    return digest


def checksum(array: HostArray, axis: int | None = None) -> Any:
    """The sum of the array's 32-bit words, modulo 2^32."""
    return array.view(np.uint32).sum(axis, np.uint32)


def check_group_reports(
    reports: HostArray, nonces: HostArray, runs: int, queries: HostArray, answers: HostArray
) -> None:
    """`queries` holds each slot's checksum, and `answers` a canary's answer, or else -1."""
    _require(_tags_match(reports, nonces), "the selection of groups did not finish")
    _require(reports["query"] == queries, "a query was damaged on its way to the device")
    _require(reports["runs"] == runs, "a part of the scan did not finish, or was overwritten")
    _require(reports["mismatch"] == 0, "the scan's maxima changed after it stored them")
    _require((answers < 0) | (reports["answer"] == answers), "the scan got a known answer wrong")


def check_row_reports(
    reports: HostArray, nonce: int, group_reports: HostArray, capacity: int
) -> None:
    """`group_reports` are those of the slots that were re-scanned."""
    nonces = np.full(len(reports), nonce, np.uint32)
    _require(_tags_match(reports, nonces), "the selection of rows did not finish")
    _require(
        reports["groups"] == group_reports["groups"], "other groups were re-scanned than listed"
    )
    _require(reports["threshold"] >= group_reports["threshold"], "a threshold was lowered")
    _require(reports["verified"] == group_reports["count"], "the re-scan disagrees with the scan")
    expected = np.where(reports["count"] <= capacity, reports["count"], 0)
    _require(reports["written"] == expected, "a shortlist was not written in full")
    ends = reports["start"].astype(np.int64) + expected
    _require(ends <= expected.sum(dtype=np.int64), "a shortlist was written in the wrong place")


def check_pairs(pairs: HostArray, reports: HostArray) -> None:
    valid = checksum(pairs) == reports["checksum"].sum(dtype=np.uint32)
    _require(valid, "the shortlists changed on their way back")


def _tags_match(records: HostArray, nonces: HostArray) -> HostArray:
    *fields, tag = records.view(np.uint32).reshape(len(records), -1).T
    return np.asarray(tag == fold(nonces, *fields, np.arange(len(records), dtype=np.uint32)))


def _require(valid: Any, problem: str) -> None:
    if np.count_nonzero(valid) < np.size(valid):
        raise DeviceFaultError(problem)
