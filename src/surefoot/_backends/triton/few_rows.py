"""The nearest of few rows for very many queries, by k-means' kernels: the rows are its centres."""

import numpy as np
import torch

from surefoot._backends.gpu_common.assigner import CardAssigner, sample_centre
from surefoot._backends.triton.assigner import TritonAssignment
from surefoot._backends.triton.card import Card
from surefoot._backends.triton.launcher import Launcher
from surefoot._protocols.bounds import Precision, choose_normalization
from surefoot._protocols.metrics import Measure
from surefoot._protocols.search import Nearest


class FewRows:
    """A store's rows as float64, in order of id, as ties go to the first."""

    def __init__(self, card: Card, rows: torch.Tensor, ids: torch.Tensor, measure: Measure) -> None:
        self._card, self._measure, self._launcher = card, measure, Launcher()
        with card.in_use(), np.errstate(all="ignore"):
            self._ids, order = ids.sort()
            self._centres = rows[order].double()
            self._usable = measure is not Measure.CHORD or bool(self._centres.any(1).all())
            centre, _ = sample_centre(self._centres, measure)
            longest = TritonAssignment(card, rows, measure, self._launcher).longest(centre)
        self._normalization = choose_normalization(centre, False, longest)

    def nearest(self, queries: torch.Tensor) -> tuple[Nearest, Precision] | None:
        """None if a query is not finite or is too far, or under cosine if any vector is zero."""
        if not self._usable:
            return None
        with self._card.in_use():
            kernels = TritonAssignment(self._card, queries, self._measure, self._launcher)
        assigner = CardAssigner(kernels, None, self._measure, self._normalization)
        assigner.assign_own(self._centres.view(-1), len(self._centres))
        keys, labels, offsets = (each[: len(queries)] for each in assigner.nearest_own())
        with self._card.in_use():
            nearest = Nearest(keys[:, None], self._ids[labels][:, None])
            if not (keys + offsets).isfinite().all():
                return None
        assigner.check()
        return nearest, kernels.precision
