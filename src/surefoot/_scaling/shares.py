"""Each device's part in a job, for reports."""

from collections.abc import Mapping

from surefoot._devices.roster import Roster

Shares = tuple[tuple[str, float], ...]
"""Names with fractions that add up to 1, the largest first."""


def shares_of(work: Mapping[str, int]) -> Shares:
    total = sum(work.values())
    return tuple((name, work[name] / total) for name in sorted(work, key=lambda n: -work[n]))


def described(shares: Shares, roster: Roster | None) -> list[str]:
    if len(shares) > 1:
        return ["shared as " + ", ".join(f"{name} {share:.0%}" for name, share in shares)]
    if roster is not None and len(roster.devices()) > 1:
        return [f"{shares[0][0]} finished it alone"]
    return []
