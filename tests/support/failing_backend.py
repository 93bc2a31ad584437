"""A backend that fails in one way, at search, products and loops alike, while a file exists."""

from dataclasses import replace
from pathlib import Path

from support.stand_ins import misbehave
from surefoot._backends.cpu.backend import CpuBackend
from surefoot._errors import OutOfMemoryError
from surefoot._graph.numpy_library import NumpyLibrary


class FailingBackend(CpuBackend):
    def __init__(self, trigger):
        super().__init__()
        self._trigger = Path(trigger)

    def _is_wrong(self):
        """Any other failure happens here."""
        failure = self._trigger.read_text() if self._trigger.exists() else None
        if failure in ("lost", "hang"):
            misbehave({"lost": "kill", "hang": "spin"}[failure])
        if failure == "no memory":
            raise OutOfMemoryError("the card is full")
        if failure == "RuntimeError":
            raise RuntimeError("CUDA error: unspecified launch failure")
        return failure == "wrong"

    def limits(self, measure, dims):
        """Like a GPU it has no dense scan, whose shortcut would pass by the failures."""
        return replace(super().limits(measure, dims), dense=False)

    def place(self, array):
        self._is_wrong()
        return super().place(array)

    def store(self, *arguments):
        store = super().store(*arguments)
        shortlist = store.shortlist

        def too_low(*arguments):
            listed = shortlist(*arguments)
            if self._is_wrong():
                listed[3][:] -= 2.0**62
            return listed

        store.shortlist = too_low
        return store

    def multiplier(self):
        multiplier = super().multiplier()
        multiply = multiplier.multiply

        def off_by_one(*arguments):
            product = multiply(*arguments)
            return product._replace(values=product.values + self._is_wrong())

        multiplier.multiply = off_by_one
        return multiplier

    def graphs(self):
        is_wrong = self._is_wrong

        class OffByOne(NumpyLibrary):
            def download(self, array):
                return super().download(array) + is_wrong()

        return OffByOne()
