"""The prefix bound's axes, and how many rows each width of prefix would leave."""

from collections.abc import Iterator

import numpy as np

from surefoot._protocols.bounds import Precision
from surefoot._protocols.metrics import Measure
from surefoot._protocols.pruning import ORTHOGONALITY, Prefix
from surefoot._search.pruning.sample import Trial, squares
from surefoot._util.arrays import HostArray

# Widths are multiples of this. A wider prefix than that share of the row saves too little.
_WIDTH_STEP, _WIDEST_SHARE, _MOST_WIDTHS = 16, 0.7, 24


class PrincipalAxes:
    def __init__(self, rows: HostArray) -> None:
        """From normalized rows, about the normalization's centre."""
        self._axes = np.linalg.eigh(rows.T @ rows)[1][:, ::-1]

    def bounds(self, trial: Trial, step: int = _WIDTH_STEP) -> Iterator[tuple[int, HostArray]]:
        """Widths in such steps, each with the (queries, rows) products of the trial's prefixes."""
        widest = int(_WIDEST_SHARE * len(self._axes))
        axes = self._axes[:, :widest]
        step *= -(-widest // (step * _MOST_WIDTHS))
        vectors = trial.normalized_queries, trial.normalized_rows
        queries, rows = (each @ axes for each in vectors)
        rests = [squares(each) for each in vectors]
        products, done = np.zeros((len(queries), len(rows))), 0
        for width in range(step, widest + 1, step):
            more = queries[:, done : width - 1], rows[:, done : width - 1]
            products += more[0] @ more[1].T
            rests = [rest - squares(part) for rest, part in zip(rests, more, strict=True)]
            done = width - 1
            yield width, products + np.outer(*(np.sqrt(rest.clip(0)) for rest in rests))

    def prefix(self, width: int, whole: Precision) -> Prefix | None:
        """None if the axes come out less orthogonal than the proof needs.

        The axes and the tail are mixed by a rotation, or the first few would take all of a code's
        range.
        """
        rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(width, width)))[0]
        axes, tail = self._axes[:, : width - 1] @ rotation[:-1], rotation[-1].copy()
        skew = np.linalg.norm(axes.T @ axes + np.outer(tail, tail) - np.eye(width))
        if not max(skew, np.linalg.norm(axes @ tail)) <= ORTHOGONALITY / 2:
            return None
        return Prefix(axes, tail, whole)


def with_slack(prefix: Prefix, rows: HostArray, measure: Measure, tails: float) -> Prefix:
    """Of so many squared tails, from some normalized rows.

    Under a distance, a long tail's neighbours have long ones too.
    """
    usual = float(np.sqrt((squares(rows) - squares(rows @ prefix.axes)).clip(0)).mean())
    slack = (tails, tails * usual) if measure.biased else (0.0, tails**2 * usual)
    return prefix._replace(slack=slack)
