"""An open device, as the layers above see it."""

from dataclasses import dataclass

from surefoot._arrays import Array, HostArray
from surefoot._metrics import Measure
from surefoot._protocol import Backend, DeviceInfo, Limits
from surefoot._search.segment import Segment


@dataclass(frozen=True)
class Device:
    info: DeviceInfo
    backend: Backend

    def limits(self, measure: Measure, dims: int) -> Limits:
        return self.backend.limits(measure, dims)

    def segment(
        self,
        rows: Array,
        ids: HostArray | range,
        measure: Measure,
        copy: bool,
        label: str,
        first_row: int,
    ) -> Segment:
        return Segment(self.backend, rows, ids, measure, copy, label, first_row)

    def release(self) -> None:
        self.backend.release()
